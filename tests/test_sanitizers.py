"""The C runtime under AddressSanitizer and ThreadSanitizer."""

import platform
import subprocess
from pathlib import Path

import pytest

import hlprims.runtime

RUNTIME = Path(hlprims.runtime.__file__).parent / "c"
SOURCES = [RUNTIME / f"{name}.c" for name in ("cpu", "errors", "pool", "scratch")]


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_callers_resizes_and_failures(sanitizer, tmp_path):
    flags = ["-g", "-O1", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    probe = ["cc", *flags, "-x", "c", "-", "-o", tmp_path / "probe"]
    if subprocess.run(probe, input=b"int main(void) {}", capture_output=True).returncode:
        pytest.skip(f"this compiler has no -fsanitize={sanitizer}")
    program, driver = tmp_path / "stress", Path(__file__).parent / "c/stress.c"
    subprocess.run(["cc", *flags, f"-I{RUNTIME}", driver, *SOURCES, "-o", program], check=True)

    # Older sanitizers cannot place their shadow memory beside widely randomised addresses.
    fixed = ["setarch", platform.machine(), "--addr-no-randomize"]
    prefix = [] if subprocess.run([*fixed, "true"], capture_output=True).returncode else fixed
    done = subprocess.run([*prefix, program], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")

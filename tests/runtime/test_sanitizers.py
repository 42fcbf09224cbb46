"""The C runtime under AddressSanitizer and ThreadSanitizer."""

import subprocess
from pathlib import Path

import pytest
from programs import sanitized

import hlprims.runtime

RUNTIME = Path(hlprims.runtime.__file__).parent / "c"
SOURCES = [RUNTIME / f"{name}.c" for name in ("cpu", "errors", "pool", "scratch")]


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_callers_resizes_and_failures(sanitizer, tmp_path):
    flags, prefix = sanitized(sanitizer, tmp_path)
    program, driver = tmp_path / "stress", Path(__file__).parents[1] / "c/stress.c"
    subprocess.run(["cc", *flags, f"-I{RUNTIME}", driver, *SOURCES, "-o", program], check=True)

    done = subprocess.run([*prefix, program], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")

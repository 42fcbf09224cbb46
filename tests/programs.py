"""Finding and running the other programs that tests need."""

import os
import platform
import shutil
import subprocess
import sysconfig

import pytest


def tool(name):
    """Return a program's path. CI installs them all, so there a missing one is a failure."""
    path = shutil.which(name, path=f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def run(*command, **environment):
    env = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sanitized(sanitizer, tmp_path):
    """Return the flags to compile with, and the words to put before the program."""
    flags = ["-g", "-O1", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    probe = ["cc", *flags, "-x", "c", "-", "-o", tmp_path / "probe"]
    if subprocess.run(probe, input=b"int main(void) {}", capture_output=True).returncode:
        pytest.skip(f"this compiler has no -fsanitize={sanitizer}")
    # Older sanitizers cannot place their shadow memory beside widely randomised addresses.
    fixed = ["setarch", platform.machine(), "--addr-no-randomize"]
    return flags, [] if subprocess.run([*fixed, "true"], capture_output=True).returncode else fixed

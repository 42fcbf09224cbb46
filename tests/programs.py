"""Finding and running the other programs that tests need."""

import os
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

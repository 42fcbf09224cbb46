"""Build the wheel from the sdist, check that it holds every module, and run it elsewhere."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SMOKE_TEST = """
import sys, numpy as np, hlprims as hp
assert hp.__file__.startswith(sys.argv[1]), hp.__file__
y = hp.conv(np.float32([[[1, 2, 3, 4]]]), np.float32([[[1, 10]]]), dilation=2)
assert y.tolist() == [[[31, 42]]], y

from hlprims import explore
from pixel_shuffle import pixel_shuffle
x = np.float32([1, 2, 3, 4]).reshape(1, 4, 1, 1)
plan = hp.plan(pixel_shuffle, x, 2)
explore.tune(plan, 1)
y = hp.load(hp.build({"up": plan}, "bundle", targets=["generic"])).up(x)
assert y.tolist() == [[[[1, 2], [3, 4]]]], y
"""


def shipped_files() -> set[str]:
    return {
        str(Path(folder, name).relative_to(ROOT / "src"))
        for folder, _, names in os.walk(ROOT / "src/hlprims", followlinks=True)
        for name in names
        if not name.endswith((".pyc", ".so"))
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        build = subprocess.run(
            [sys.executable, "-m", "build", "--outdir", scratch, ROOT],
            capture_output=True,
            text=True,
        )
        if build.returncode:
            sys.exit(build.stdout + build.stderr)
        (wheel,) = Path(scratch).glob("*.whl")
        site = Path(scratch, "site")
        with zipfile.ZipFile(wheel) as archive:
            if missing := shipped_files() - set(archive.namelist()):
                sys.exit(f"the wheel lacks {', '.join(sorted(missing))}")
            archive.extractall(site)
        shutil.copy(ROOT / "examples/pixel_shuffle.py", scratch)
        env = os.environ | {"PYTHONPATH": str(site), "HLPRIMS_CACHE_DIR": scratch}
        subprocess.run([sys.executable, "-c", SMOKE_TEST, site], cwd=scratch, env=env, check=True)
        print(f"{wheel.name} is whole, and runs")


if __name__ == "__main__":
    main()

"""Install hlprims as a stranger would, and take an ONNX file with a free size to a C program.

One wheel goes to the oldest Python with the oldest packages that we allow, and to the newest.
Then the git URL does.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FROM_PYTHON = """
import numpy as np, onnx, onnx.parser, hlprims as hp, hlprims.onnx
assert "site-packages" in hp.__file__, hp.__file__
onnx.save(onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 17]>
    net (float[1, 1, L] x) => (float[1, 1, M] y) <float[1, 1, 2] w = {1, 10}> {
        y = Conv<dilations = [2]>(x, w) }'''), "net.onnx")
for dtype in ("float32", "bfloat16"):
    model = hlprims.onnx.compile("net.onnx", dtype=dtype)
    for x, y in (([1, 2, 3, 4], [31, 42]), ([1, 2, 3, 4, 5], [31, 42, 53])):
        assert model.run({"x": np.float32([[x]])})[0].tolist() == [[y]], x
"""
FROM_C = """#include <net.h>
int main(void) {
    float x[] = {1, 2, 3, 4, 5}, y[3];
    net_model *model;
    int failed = net_create(WEIGHTS, &model);
    for (int64_t length = 4; length <= 5 && !failed; length++)
        failed = net_set_shapes(model, (int64_t[]){1, 1, length}) || net_run(model, x, y) ||
                 y[0] != 31 || y[length - 3] != 11 * length - 2;
    return failed;
}
"""
CMAKE = """cmake_minimum_required(VERSION 3.16)
project(user C)
find_package(net 0.1 REQUIRED)
add_executable(user user.c)
target_compile_definitions(user PRIVATE WEIGHTS="${net_WEIGHTS}")
target_link_libraries(user PRIVATE net::net)
"""


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")


def oldest_packages() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["onnx"]
    return [re.sub(">=([0-9.]+).*", r"==\1", requirement) for requirement in wanted]


def check(python: Path, *requirements: str) -> None:
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        run(python.absolute(), "-m", "venv", home / "venv")
        programs, own = home / "venv/bin", ("env", f"HLPRIMS_CACHE_DIR={home}/cache")
        run(programs / "pip", "install", "--no-compile", *requirements, cwd=home)
        run(*own, programs / "python", "-c", FROM_PYTHON, cwd=home)
        build = ["compile", "net.onnx", "-o", "net", "--shape", "x=1x1x4..99"]
        run(*own, programs / "hlprims", *build, cwd=home)
        (home / "user.c").write_text(FROM_C)
        (home / "CMakeLists.txt").write_text(CMAKE)
        run(cmake, "-B", "build", f"-DCMAKE_PREFIX_PATH={home}/net", cwd=home)
        run(cmake, "--build", "build", cwd=home)
        run(home / "build/user")
    print(f"{python}: {' '.join(requirements)} works", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("oldest", type=Path, help="an interpreter")
    parser.add_argument("newest", type=Path)
    pythons = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "build", "--outdir", folder)
        (wheel,) = Path(folder).glob("*.whl")
        check(pythons.oldest, f"{wheel}[onnx]", *oldest_packages())
        check(pythons.newest, f"{wheel}[onnx]")
    check(pythons.newest, f"hlprims[onnx] @ git+{ROOT.as_uri()}")

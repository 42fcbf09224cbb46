"""What it costs to build a bundle of ResNet-50's layers, and how large that is."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hlprims.cli.batch_files import Reader

KERNEL = """
[[kernel]]
name = "layer{number}"
op = "conv"
problem = '{problem}'
bias = true
post = ["relu"]
"""


def main() -> None:
    layers = Reader("conv").read(Path(__file__).parent / "shapes/resnet50.txt")
    kernels = [
        KERNEL.format(number=number, problem=line.text) for number, line in enumerate(layers)
    ]
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "kernels.toml")
        spec.write_text('name = "resnet50"\n' + "".join(kernels))
        command = [sys.executable, "-m", "hlprims", "build", spec, "-o", folder]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        size = Path(folder, "lib/libresnet50.so").stat().st_size
    figures = {
        f"Building ResNet-50's {len(kernels)} layers for three targets": f"{seconds:.0f} s",
        "Its shared library": f"{size / 1e6:.1f} MB",
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()

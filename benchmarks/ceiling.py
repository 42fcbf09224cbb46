"""The most that more cores could gain on whole networks, by the simulation of makespan.c."""

import argparse
import ctypes
import importlib.util
import json
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

CASES = ("resnet18", "resnet50", "mobilenet_v2", "unet", "yolo", "vit")
CORES = (8, 16, 64)
EXPLAINED = 16
"""The cores on which the layers that hold a network down are named."""
RUNS = 20
OUTSIDE = "the call itself"

Clock = Callable[[], float]


def simulated_runtime(folder: str) -> Clock:
    """Build the runtime around makespan.c, and have hlprims import that. Return its clock."""
    package = importlib.util.find_spec("hlprims")
    assert package and package.origin and "hlprims" not in sys.modules
    source, library = Path(package.origin).parent / "runtime/c", f"{folder}/runtime.so"
    cc = ["cc", "-std=gnu11", "-O2", "-fPIC", f"-I{source}", f"-I{sysconfig.get_path('include')}"]
    renamed = {"pool": "halide_do_par_for=real_loop", "executor": "clock_gettime=simulated_clock"}
    for name, symbols in renamed.items():
        subprocess.run([*cc, "-c", f"-D{symbols}", source / f"{name}.c"], cwd=folder, check=True)
    parts = [f"{path.stem}.o" if path.stem in renamed else path for path in source.glob("*.c")]
    link = ["-shared", "-pthread", "-Wl,-soname,libhlprims_runtime.so", "-o", library]
    makespan = Path(__file__).resolve().with_name("makespan.c")
    subprocess.run([*cc, *link, *parts, makespan], cwd=folder, check=True)

    native = importlib.util.spec_from_file_location("hlprims.runtime._native", library)
    assert native
    sys.modules[native.name] = importlib.util.module_from_spec(native)
    clock = ctypes.PyDLL(library).simulated_seconds
    clock.restype = ctypes.c_double
    return clock


def measure(model: Any, inputs: Mapping[str, Any], clock: Clock) -> dict[str, Any]:
    """Return the gains over one thread, and the layers that lose the most, worst first.

    Each layer counts with its shortest time, and so does the rest of the call.
    """
    import numpy as np

    import hlprims as hp
    from hlprims.graph.report import rows_of

    ready = model._run(*model._call(inputs))[0]
    names = [row.problem or row.operations for row in rows_of(ready.layers)] + [OUTSIDE]
    best = {cores: np.full(len(names), np.inf) for cores in (1, *CORES)}
    for cores in [*best] * RUNS:
        hp.set_num_threads(cores)
        seconds = np.zeros(len(names))
        # The user's own call then times its layers, with no further step in Python.
        type(ready).__call__.__defaults__ = None, seconds, ()
        start = clock()
        model.run(inputs)
        seconds[-1] = clock() - start - seconds.sum()
        best[cores] = np.minimum(best[cores], seconds)
    type(ready).__call__.__defaults__ = None, None, ()

    # Layers of one problem count together.
    alone, together = best[1], best[EXPLAINED]
    places = {name: np.equal(names, name) for name in names}
    sums = {name: (alone[at].sum(), together[at].sum()) for name, at in places.items()}
    worst = sorted(sums.items(), key=lambda item: item[1][0] / EXPLAINED - item[1][1])
    return {
        "ms": alone.sum() * 1e3,
        "gains": {cores: alone.sum() / best[cores].sum() for cores in CORES},
        "layers": [
            {"problem": name, "gain": one / many, "share": many / together.sum()}
            for name, (one, many) in worst
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="networks of networks.py, or ONNX files")
    parser.add_argument("--layers", type=int, default=1, help="how many of the worst to name")
    options, records = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        clock = simulated_runtime(folder)
        import hlprims.onnx
        from hlprims.measure.models import sample_inputs

        for case in options.cases or CASES:
            model = hlprims.onnx.compile(
                case if case.endswith(".onnx") else _exported(case, folder)
            )
            found = measure(model, sample_inputs(model), clock)
            records.append({"case": case, **found, "layers": found["layers"][: options.layers]})
    print(json.dumps(records, indent=1))


def _exported(case: str, folder: str) -> str:
    import models
    import networks
    import torch

    model, path = models.initialised(networks.NETWORKS[case]()).eval(), f"{folder}/{case}.onnx"
    networks.export(model, torch.randn(1, 3, 224, 224), path)
    return path


if __name__ == "__main__":
    main()

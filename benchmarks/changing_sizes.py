"""The speed of kernels for any size, as a share of that of kernels for one, on maps of 28 and up.

changing_sizes.py PRIMITIVE SHAPES [KEY=VALUE ...], with keys such as layout, algorithm and isa
"""

import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import hlprims as hp
from hlprims.cli.batch_files import Reader
from hlprims.engine import kernels
from hlprims.engine.recipe import Recipe
from hlprims.measure.timing import best_times
from hlprims.measure.trial import Trial, job_for
from hlprims.problems.notation import Layer

LEAST_MAP = 28


def main(primitive: str, shapes: str, *settings: str) -> None:
    options = dict(setting.split("=", 1) for setting in settings)
    isa = options.pop("isa", None)
    pairs = {}
    for line in Reader(primitive).read(Path(shapes)):
        fixed = replace(Recipe.described(primitive, options | {"problem": line.text}), isa=isa)
        maps = [t for t in fixed.problem.inputs + fixed.problem.outputs if "ow" in t.labels]
        if all(tensor.shape[-1] >= LEAST_MAP for tensor in maps):
            general = replace(fixed, problem=fixed.problem.with_dynamic_sizes())
            pairs[Layer.parse(line.text).name] = fixed, general
    list(kernels.compile_all(job_for(recipe) for pair in pairs.values() for recipe in pair))

    hp.set_num_threads(1)
    shares = {}
    for name, pair in pairs.items():
        trials = list(map(Trial, pair))
        for trial in trials:
            trial.check()
        fixed_time, general_time = best_times([trial.run for trial in trials], 0.06, False)
        shares[name] = fixed_time / general_time
    shares["geometric mean"] = statistics.geometric_mean(shares.values())
    print(json.dumps({name: round(share, 2) for name, share in shares.items()}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])

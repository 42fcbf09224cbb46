"""Halide's own autoschedulers, as schedules that can stand in a comparison."""

from pathlib import Path
from typing import Any

from hlprims.problems.checks import one_of
from hlprims.runtime.threads import get_num_threads
from hlprims.schedules.custom import CustomSchedule

NAMES = ("Adams2019", "Mullapudi2016", "Li2018")


def autoscheduler(name: str = "Adams2019", **parameters: object) -> CustomSchedule:
    """Return a schedule that leaves the loop nest to Halide. The parameters go to it as text."""
    one_of("an autoscheduler", name, NAMES)
    given = {"parallelism": get_num_threads(), **parameters}

    def schedule(_: object, inputs: Any, outputs: Any, target: Any) -> None:
        import halide as hl

        hl.load_plugin(str(next(Path(hl.install_dir()).glob(f"lib*/*_{name.lower()}.so"))))
        for tensor, buffer in [*inputs, *((out.tensor, out.func) for out in outputs)]:
            buffer.set_estimates([(0, extent) for extent in reversed(tensor.extents)])
        settings = hl.AutoschedulerParams(name, {key: str(given[key]) for key in given})
        pipeline = hl.Pipeline([out.func for out in outputs])
        pipeline.apply_autoscheduler(hl.Target(target.features), settings)

    schedule.__name__ = name
    return CustomSchedule(schedule)

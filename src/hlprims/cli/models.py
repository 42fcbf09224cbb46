"""The arguments that name an ONNX file and its shapes, which several commands share."""

import argparse
import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from hlprims.cli import sample_files
from hlprims.engine import schedule_text
from hlprims.graph.model import Model
from hlprims.graph.named import Named, with_shapes, with_shared_sizes
from hlprims.graph.samples import calibrated
from hlprims.graph.scheduling import Schedules
from hlprims.graph.simplify import DTYPES
from hlprims.measure.peers.engines import Inputs
from hlprims.runtime.threads import set_num_threads

WORD = "onnx"
"""It stands in a primitive's place, and may be left out before a file that ends in .onnx."""
ALL = "all"
_SIZE = r"([0-9]{1,10})(?:\.\.([0-9]{1,10})(?::([1-9][0-9]{0,9}))?)?"


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", type=Path, metavar="FILE.onnx")
    add(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=1x3x224x224",
        help="the sizes that the file leaves free; compile also takes ranges, as in 1..8x1..256",
    )
    add(
        "--value",
        action="append",
        metavar="NAME",
        help="a value of the graph to compute, in place of its own outputs; it may be repeated",
    )
    dtypes = [*DTYPES, *[ALL] * command.prog.startswith("hlprims bench")]
    add("--dtype", choices=dtypes, default="float32", help="that of a float model's products")
    add(
        "--calibration",
        type=Path,
        metavar="FILE.npz",
        help="samples of the inputs, with which --dtype int8 keeps convolutions in bytes",
    )
    add("--algorithm", choices=["auto", "direct", "winograd"], default="auto")


def add_schedules(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--schedule",
        action="append",
        default=[],
        metavar="LAYER=SCHEDULE",
        help=f"a schedule is {schedule_text.FORMS}; source alone is for all layers",
    )


class File:
    """The file that the arguments name, with a number or a range for each size."""

    def __init__(self, arguments: argparse.Namespace, takes_ranges: bool = False) -> None:
        try:
            from hlprims.onnx.source import OnnxSource
        except ModuleNotFoundError as error:
            raise RuntimeError(str(error)) from None
        if getattr(arguments, "threads", None) is not None:
            set_num_threads(arguments.threads)
        given, self._algorithm = dict(map(_shape, arguments.shape)), arguments.algorithm
        self._schedules = _schedules(getattr(arguments, "schedule", ()))
        self._source = source = OnnxSource(arguments.file, arguments.value)
        self._inputs = inputs = with_shared_sizes(source.inputs, with_shapes(source.inputs, given))
        if free := [i for i in inputs if not (i.is_bounded() if takes_ranges else i.is_fixed())]:
            what = "a number or a range such as 1..8" if takes_ranges else "one number"
            raise ValueError(
                f"some sizes are free; give {what} for each N in: {' '.join(map(_flag, free))}"
            )

    def samples(self, path: Path) -> Sequence[Inputs]:
        return sample_files.read(path, self._inputs)

    def model(self, dtype: str, calibration: Sequence[Inputs] | None = None) -> Model:
        source, shapes = self._source, {each.name: each.shape for each in self._inputs}
        precision = calibrated(Model, source, shapes, dtype, calibration)
        return Model(
            source, shapes, precision, self._algorithm, is_eager=False, schedules=self._schedules
        )


def read(arguments: argparse.Namespace, takes_ranges: bool = False) -> Model:
    file = File(arguments, takes_ranges)
    return file.model(
        arguments.dtype, arguments.calibration and file.samples(arguments.calibration)
    )


@contextlib.contextmanager
def for_peers(arguments: argparse.Namespace) -> Iterator[str]:
    """Yield the path of a file that has the same outputs as the model."""
    if not arguments.value:
        yield str(arguments.file)
        return
    import onnx

    from hlprims.onnx.selection import selected

    with tempfile.TemporaryDirectory() as folder:
        part, path = selected(onnx.load(arguments.file), arguments.value), f"{folder}/part.onnx"
        onnx.save(part, path, save_as_external_data=True)
        yield path


def _schedules(texts: Sequence[str]) -> Schedules:
    forms = f"source|default|{schedule_text.KNOBS}|{schedule_text.FILE_AND_NAME}"
    named = {}
    for text in (text for text in texts if text != "source"):
        if not (found := re.fullmatch(f"(.+?)=({forms})", text)):
            raise ValueError(
                f"--schedule takes source, or LAYER= and then {schedule_text.FORMS}, not {text!r}"
            )
        if found[1] in named:
            raise ValueError(f"--schedule names the layer {found[1]!r} twice")
        named[found[1]] = found[2]
    return Schedules(named, "source" in texts)


def _flag(free: Named) -> str:
    sizes = (str(size) if isinstance(size, int) else "N" for size in free.shape or "NN")
    return f"--shape {free.name}={'x'.join(sizes)}"


def _shape(text: str) -> tuple[str, tuple[range, ...]]:
    if not (found := re.fullmatch(rf"(?P<name>.+)=(?P<sizes>{_SIZE}([xX,]{_SIZE})*)?", text)):
        raise ValueError(
            "--shape takes a name and sizes, such as x=1x3x224x224, ids=1..8x1..256 or, in steps "
            f"of 32, x=1x3x32..640:32x640, not {text!r}"
        )
    sizes = re.findall(_SIZE, found["sizes"] or "")
    return found["name"], tuple(range(int(a), int(b or a) + 1, int(c or 1)) for a, b, c in sizes)

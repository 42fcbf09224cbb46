"""Prints a pipeline with the names by which a schedule knows its loops."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable
from unittest import mock

import halide as hl

from hlprims.algorithms.base import AXES_JOINT
from hlprims.generators import pipeline
from hlprims.generators.job import Job

_AXIS = r"(?:[xyzw]|\d+)"
"""What Halide puts after a domain's name and a dollar, to name one of its axes."""


def loop_name(name: str) -> str:
    """Return `ky` for the second axis of the domain that `domain(kx=3, ky=3)` makes."""
    domain, _, axis = name.rpartition("$")
    if not (domain and re.fullmatch(_AXIS, axis)):
        return name
    names, place = domain.split(AXES_JOINT), int(axis) if axis.isdigit() else "xyzw".index(axis)
    return names[place] if place < len(names) else f"{domain}_{axis}"


def func_name(name: str) -> str:
    """Leave out the numbers by which Halide keeps the Funcs of a process apart."""
    return re.sub(r"[$@]\d+|_\d+(?=_intm|_global_wrapper)", "", name).replace(
        "_global_wrapper", "_in"
    )


def in_statement(statement: str) -> str:
    return re.sub(rf"\b\w+{AXES_JOINT}\w+\${_AXIS}\b", lambda axis: loop_name(axis[0]), statement)


def loop_nest(job: Job) -> str:
    """Return the loops as Halide prints them, but each by its last name alone."""
    # Halide cannot read back a stored prefetch of an input, and does not print one.
    with contextlib.ExitStack() as stack:
        for owner in (hl.Func, hl.Stage):
            stack.enter_context(mock.patch.object(owner, "prefetch", lambda stage, *_, **__: stage))
        outputs = [output.func for output in pipeline.scheduled(job.nominal()).outputs]
    # Its printer cuts a name at its dollar, and so loses the `$y` that tells a domain's axes
    # apart. It gets a copy of the pipeline in which another character stands for the dollar.
    stored, parameters = hl.serialize_pipeline(hl.Pipeline(outputs), get_params=True)
    stored = re.sub(rb"(?s)(?<=(..)\0\0)[A-Za-z][\w.$]*(?=\0)", _without_dollars, stored)
    text = _printed(hl.deserialize_pipeline(stored, parameters).print_loop_nest)
    text = re.sub(r"(?:produce|consume|store) \S+|\S+\(\.\.\.\)", lambda m: func_name(m[0]), text)

    def last(loop: re.Match[str]) -> str:
        *earlier, name = (loop_name(part) for part in loop[2].replace("@", "$").split("."))
        # `vectorize(x, 8)` and its like leave the inner loop's name to a counter.
        is_numbered = earlier and re.fullmatch(r"[vr]\d+", name)
        return loop[1] + (f"{earlier[-1]}_inner" if is_numbered else name)

    return re.sub(r"(?m)^( *(?:for|parallel|vectorized|unrolled) )([^ :]+)", last, text)


def _without_dollars(name: re.Match[bytes]) -> bytes:
    is_string = int.from_bytes(name[1], "little") == len(name[0])  # Each follows its length.
    # A number that ends a Func's name stays, since it is also in those of its buffer's sizes.
    dollars = rb"\$" if AXES_JOINT.encode() in name[0] else rb"\$(?=[xyzw]|[\d$]+_)"
    return re.sub(dollars, b"@", name[0]) if is_string else name[0]


def _printed(function: Callable[[], object]) -> str:
    """Return what Halide writes straight to standard error."""
    with tempfile.TemporaryFile("w+") as file:
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            function()
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        file.seek(0)
        return file.read()

"""Recognises activations that an exporter has spelled out.

There are many spellings of GELU alone, so none is matched by its form. A run of arithmetic on one
value is evaluated on probes, and compared with the functions that a single post-op computes.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims.graph import ops
from hlprims.graph.ir import Graph, Link, Value
from hlprims.graph.kinds.kernels import function_of
from hlprims.ops import scalar_reference

_FAR = np.geomspace(8, 1e38, 60)
PROBES = np.concatenate([-_FAR, np.random.default_rng(0).uniform(-8, 8, 400), _FAR])
SLACK = np.where(abs(PROBES) < 4, 1e-7, 1e-13)
"""Constants in float32 move a curve a little, but an epsilon that guards its tail must not pass."""
KNOWN = [
    *map(Link, ("gelu", "swish", "hardswish", "mish")),
    Link("gelu", (True,)),
    Link("swish", (1.702,)),
]
MAX_NODES = 16


class _Curve(NamedTuple):
    """A function of one value."""

    argument: Value
    at_probes: NDArray[Any]
    values: list[Value]
    """Those on the way, and last the result."""


def recognise(graph: Graph) -> None:
    curves: dict[Value, _Curve] = {}
    readers = graph.readers()
    for value in graph.values():
        if not (curve := _extended(value, curves)):
            continue
        *inside, _ = curve.values
        is_private = all(reader in curve.values for each in inside for reader in readers[each])
        if inside and is_private and (link := _known(curve.at_probes)):
            made = ops.unary(link.name, curve.argument, *link.numbers)
            value.become(made, [each.node for each in inside if each.node])
        else:
            curves[value] = curve


def _extended(value: Value, curves: Mapping[Value, _Curve]) -> _Curve | None:
    node = value.node
    assert node
    if not (name := function_of(value)) or not (node.chain[0].is_post_op or name == "erf"):
        return None
    given = [curves.get(read) or _Curve(read, PROBES, []) for read in node.reads]
    argument, *others = {curve.argument for curve in given}
    values = [*dict.fromkeys(each for curve in given for each in curve.values), value]
    if others or argument.data is not None or len(values) > MAX_NODES:
        return None
    if name in ("round", "prelu", "where"):
        return None  # Steps could hide between the probes.
    result = scalar_reference.evaluate(node.chain[0].op, *(curve.at_probes for curve in given))
    return _Curve(argument, result, values)


def _known(curve: NDArray[Any]) -> Link | None:
    return next((link for link in KNOWN if np.allclose(curve, _curve(link), 1e-5, SLACK)), None)


@functools.cache
def _curve(link: Link) -> NDArray[Any]:
    return scalar_reference.evaluate(link.op, PROBES)

"""From a simplified graph to a program.

Each value gets a place: a view of a block. A primitive is asked about those views, and whatever it
cannot take as it lies is copied.
"""

from collections.abc import Collection, Sequence

from hlprims.engine.program import Operand, Program
from hlprims.engine.views import View
from hlprims.graph import layouts
from hlprims.graph.ir import Graph, Value
from hlprims.graph.layouts import Order
from hlprims.graph.lowering.control import lower_nodes
from hlprims.graph.lowering.jobs import Jobs
from hlprims.graph.lowering.places import Places
from hlprims.graph.lowering.steps import Place, Steps
from hlprims.problems import dims, guards
from hlprims.problems.tensor import Tensor, ordered

__all__ = ["Jobs", "lower"]


def lower(
    graph: Graph,
    jobs: Jobs,
    inputs: Sequence[Order] | None = None,
    outputs: Sequence[Order | None] | None = None,
    has_room: bool = False,
    names: Collection[str] = (),
) -> Program:
    """Inputs and outputs are in C order, or in those given. One with None may lie as it comes.

    `names` are those of the layers in earlier parts of the model.
    """
    orders = [layouts.plain(v.ndim) for v in graph.inputs] if inputs is None else inputs
    wanted = [layouts.plain(v.ndim) for v in graph.outputs] if outputs is None else outputs
    return guards.settled(lambda: _lowered(graph, Steps(jobs, names), orders, wanted, has_room))


def _lowered(
    graph: Graph,
    steps: Steps,
    orders: Sequence[Order],
    wanted: Sequence[Order | None],
    has_room: bool,
) -> Program:
    pairs = list(zip(graph.inputs, orders, strict=True))
    given = [
        Place.new(View.dense(v.shape, v.dtype, order), slot)
        for slot, (v, order) in enumerate(pairs)
    ]
    places = Places(graph, steps, given, wanted)
    lower_nodes(places)
    outputs, slot = [], len(given)
    for value, order in zip(graph.outputs, wanted, strict=True):
        is_known = has_room or not any(map(dims.stage, value.shape))
        outputs.append(_output(places, value, order, slot if is_known else None))
        slot += is_known
    # The arrays give each symbol its value, also one that has been found equal to another.
    arrays = [Tensor("", v.first_shape, ordered(order), v.dtype) for v, order in pairs]
    return Program(arrays, outputs, steps.made)


def _output(places: Places, value: Value, order: Order | None, slot: int | None) -> Operand:
    """A result that fills a block of its own is computed right in the caller's array."""
    place = places.of(value)
    order = order or place.view.order
    is_whole = place.view.nbytes == place.block.nbytes and place.view.is_dense(order)
    if is_whole and place.block.is_in_arena:
        place.block.slot = slot
    else:
        source, place = place, Place.new(View.dense(value.shape, value.dtype, order), slot)
        places.steps.copy(source, place, value.node)
    return place.operand(Tensor("", value.shape, ordered(order), value.dtype))

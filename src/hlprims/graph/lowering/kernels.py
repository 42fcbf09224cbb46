"""A node as the call of its primitive's kernel."""

from collections.abc import Collection

from hlprims.engine import memory, quantized
from hlprims.engine.arrays import Constant
from hlprims.engine.requests import Request
from hlprims.engine.views import View
from hlprims.graph import layouts
from hlprims.graph.ir import Node, Value
from hlprims.graph.kinds.kernels import Convolution, Gemm, Kernel, argument
from hlprims.graph.kinds.traced import Traced
from hlprims.graph.lowering.places import Places
from hlprims.graph.lowering.steps import Place, Steps, recipe_for
from hlprims.problems import dims, guards
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor


def call(places: Places, value: Value, node: Node, op: Kernel) -> None:
    given = _activations(places, node)
    passed = {v: argument(v, given[v].view if v in given else None) for v in node.reads}
    order = places.layouts.choose(value, [place.view for place in given.values()])
    if order is None:
        order = tuple(recipe_for(op.request(node, passed.__getitem__)).problem.outputs[0].order)
    home = places.home(value, order)
    request = op.request(node, passed.__getitem__, home.view)
    recipe = recipe_for(request)
    problem, result = recipe.problem, recipe.problem.outputs[0]
    if not guards.agree(result.shape, value.shape):
        raise AssertionError(f"{op} gives {result.shape}, and not {value.shape}")

    sources = {
        name: next(v for v in passed if passed[v] is a) for name, a in request.arrays.items()
    }
    operands = _constants(
        places.steps, request, problem, [n for n, v in sources.items() if v in given]
    )
    constants, pitches = [name for name in sources if name in operands], {}
    for tensor in (tensor for tensor in problem.inputs if tensor.name not in operands):
        source = sources[tensor.name]
        pitches[tensor.name] = pitch = _pitch(given[source].view, tensor, op)
        is_usable = pitch is not None
        operands[tensor.name] = (
            given[source] if is_usable else places.copied(source, Place.of(tensor), node)
        )

    pitches[result.name] = pitch = _pitch(home.view, result, op)
    out = Place.of(result) if pitch is None else home
    is_own = places.is_own(out)
    for tensor in (
        tensor for tensor in problem.inputs if tensor.in_place and tensor.name in sources
    ):
        # A sum takes the place of its residual.
        residual, place = sources[tensor.name], operands[tensor.name]
        is_alike = is_own and place.view == out.view and node.reads.count(residual) == 1
        if is_alike and places.is_last_use(residual, place, value):
            out = place
    operands[result.name] = out
    places.steps.call(
        recipe, operands, node.origins, constants, tuple((n, p) for n, p in pitches.items() if p)
    )
    places.settle(value, out, is_own)


def call_traced(places: Places, node: Node, op: Traced) -> list[Place]:
    """The primitive sees its inputs as they lie, and gets a copy of any that it wants otherwise."""
    request, recipe = op.posed([places.of(value).view for value in node.inputs])
    problem, sources = recipe.problem, dict(zip(op.names, node.inputs, strict=True))
    operands = _constants(places.steps, request, problem, op.names)
    constants = [name for name in request.arrays if name in operands]
    for tensor in (tensor for tensor in problem.inputs if tensor.name in sources):
        place = places.of(source := sources[tensor.name])
        is_usable = place.view.lies_like(View.of(tensor))
        operands[tensor.name] = (
            place if is_usable else places.copied(source, Place.of(tensor), node)
        )
    results = {tensor.name: Place.of(tensor) for tensor in problem.outputs}
    places.steps.call(recipe, operands | results, node.origins, constants)
    return list(results.values())


def _activations(places: Places, node: Node) -> dict[Value, Place]:
    """Return what a kernel reads beside constants, copied where it is worth a better layout."""
    given, x = {read: places.of(read) for read in node.reads if read.data is None}, node.inputs[0]
    if x in given and isinstance(node.op, Convolution) and layouts.has_many_channels(x):
        given[x] = places.arranged(x, layouts.channels_last(x.ndim), node)
    if isinstance(node.op, Gemm) and places.steps.jobs.any_size:
        # A matrix's gaps are compiled in, and would change with the sizes.
        for read in (v for v in node.inputs if v in given):
            if not given[read].view.is_dense(given[read].view.order):
                given[read] = places.dense(read, node)
    return given


def _constants(
    steps: Steps, request: Request, problem: Problem, others: Collection[str]
) -> dict[str, Place]:
    """Return the places of a kernel's weights, and of its scales and zero points."""
    given = [a.array if isinstance(a, Constant) else a for a in request.arrays.values()]
    parts = quantized.taken_apart(quantized.arguments(problem), given)
    wanted = (tensor for tensor in problem.inputs if tensor.name not in others)
    return {t.name: steps.constant(memory.conformed(parts[t.name], t)) for t in wanted}  # type: ignore[arg-type]


def _pitch(view: View, tensor: Tensor, op: Kernel) -> int | None:
    """Return the stride of a kernel's pixels, 0 if it needs none, or None if it cannot cope."""
    if view.lies_like(View.of(tensor)):
        return 0
    if tensor.layout != "channels_last" or not isinstance(op, layouts.WINDOWS):
        return None
    steps = [view.strides[a] for a in range(view.ndim) if a != 1 and view.shape[a] != 1]
    pitch = min(steps, key=dims.generic, default=0) // view.itemsize
    is_wider = dims.are_fixed([pitch, view.shape[1]]) and pitch > view.shape[1]
    return pitch if is_wider and view.lies_like(View.of(tensor.with_pitch(pitch))) else None

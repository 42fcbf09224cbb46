"""Layer norm and group norm."""

from collections.abc import Mapping, Sequence
from typing import Any

from hlprims.engine import chains
from hlprims.engine.arrays import Array, typed
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops import strided
from hlprims.ops.arguments import flag
from hlprims.ops.norm.entry import GROUP_NORM, LAYER_NORM
from hlprims.problems.norm import Norm
from hlprims.problems.tensor import Tensor

Post = Sequence[chains.Step]


@primitive
def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    rms: bool = False,
    post: Post = (),
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`, over the axes from `axis` on.

    The variance is the biased one, and `rms` leaves the mean in. `weight` and `bias` have the shape
    of those axes. The post-ops follow in the same kernel.
    """
    arrays = _arrays(x, weight, bias, post)
    return Request(LAYER_NORM, _of_layer, arrays, (axis, eps, rms, post), out, isa, schedule)


@primitive
def group_norm(
    x: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    post: Post = (),
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Normalise `x` (N, C, *spatial) over each group's channels and the map, as `layer_norm` does.

    `weight` and `bias` have a number for each channel. One channel a group is instance norm.
    """
    arrays = _arrays(x, weight, bias, post)
    return Request(GROUP_NORM, _of_groups, arrays, (groups, eps, post), out, isa, schedule)


def _arrays(x: Any, weight: Any, bias: Any, post: Post) -> dict[str, Any]:
    affine = {name: a for name, a in (("weight", weight), ("bias", bias)) if a is not None}
    return {"x": x, **affine, **chains.operands(post)}


def _of_layer(arrays: Mapping[str, Array], axis: int, eps: float, rms: bool, post: Post) -> Norm:
    return _completed(Norm.of_layer(*_ends(arrays), axis, eps, flag("rms", rms)), arrays, post)


def _of_groups(arrays: Mapping[str, Array], groups: int, eps: float, post: Post) -> Norm:
    return _completed(Norm.of_groups(*_ends(arrays), groups, eps), arrays, post)


def _ends(arrays: Mapping[str, Array]) -> tuple[Tensor, Tensor]:
    x = strided.tensor_of("x", arrays)
    return x, strided.as_out_lies(strided.result_like(x), arrays)


def _completed(problem: Norm, arrays: Mapping[str, Array], post: Post) -> Norm:
    weight, bias = (
        typed(Tensor(name, arrays[name].shape), arrays[name]) if name in arrays else None
        for name in ("weight", "bias")
    )
    return problem.with_affine(weight, bias, strided.chain(post, arrays, problem.y)).labelled()

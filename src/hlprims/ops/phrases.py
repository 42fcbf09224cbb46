"""The words that follow a problem's shapes in its text, and the options that they stand for."""

from hlprims.engine.problem_text import PHRASES, Phrases
from hlprims.problems import grid_sample
from hlprims.problems.pool import DIVISORS
from hlprims.problems.reduce import KINDS
from hlprims.problems.resize import COORDINATES, ROUNDINGS
from hlprims.problems.scalar import STORED_DTYPES
from hlprims.problems.tensor import LAYOUTS, ORDER


def _any(key: str, *words: str) -> Phrases:
    return {f"({'|'.join(words)})": {key: r"\1"}}


_TYPE = {f"(?:Quantized )?({'|'.join(STORED_DTYPES)})": {"dtype": r"\1"}}
_MAPS = {**_TYPE, **_any("layout", *LAYOUTS), r"to (\w+)": {"to": r"\1"}}
_STRIDED = {**_MAPS, **_any("layout", f"(?!add){ORDER}")}
_PRODUCT = {
    r"quantized (\w+) by \w+ with a zero point": {"dtype": r"\1", "scales": "asymmetric"},
    r"quantized (\w+)": {"dtype": r"\1", "scales": "channel"},
}
_CONV = {**_MAPS, **_PRODUCT}
_POOL = {
    **_MAPS,
    **_any("divisor", *DIVISORS),
    "ceil": {"ceil_mode": "true"},
    r"(plane|window) indices": {"indices": r"\1"},
}
_ROI = {
    **_MAPS,
    **_any("method", "max", "bilinear"),
    "float edges": {"edges": "float"},
    r"scale (\S+)": {"spatial_scale": r"\1"},
    "aligned": {},
}
_NORM = {
    **_STRIDED,
    "weight bias": {"affine": "true"},
    "weight": {"affine": "true", ".bias": "None"},
    "bias": {"affine": "true", ".weight": "None"},
}

PHRASES.update(
    dict.fromkeys(("conv", "conv_backward_data", "conv_backward_weights"), _CONV),
    **dict.fromkeys(("max_pool", "max_pool_backward", "avg_pool", "avg_pool_backward"), _POOL),
    **dict.fromkeys(("roi_pool", "roi_pool_backward", "roi_align"), _ROI),
    gemm={
        **_TYPE,
        **_PRODUCT,
        r"(?:(a)\.T)?(?: ?(b)\.T)?(?: ?(y)\.T)?": {"transposed": r"\1\2\3"},
        "constant b": {"constant_b": "true"},
    },
    attention={
        r"bool mask (\S+)": {":": r"\1", "boolean": "true"},
        r"(\w+) mask (\S+)": {":": r"\2", ".mask.dtype": r"\1"},
        rf"([qkvy]) ({ORDER}|channels_last)": {r".\1.layout": r"\2"},
        **_TYPE,
    },
    elementwise={"(u?int8)": {"dtype": r"\1", "raw": "true"}, **_STRIDED},
    layer_norm={**_NORM, r"over ([0-9]+)[0-9,]*": {"axis": r"\1"}},
    group_norm={**_NORM, "over(?: [0-9,]+)?": {}, "groups of ([0-9]+)": {".group": r"\1"}},
    softmax={**_STRIDED, "over ([0-9]+)": {"axis": r"\1"}, "log": {"logarithm": "true"}},
    reduce={r"to \w+": {}, **_TYPE, **_any("layout", *LAYOUTS, ORDER), **_any("kind", *KINDS)}
    | {"over ([0-9,]+)": {"axis": r"\1"}},
    resize={
        **_MAPS,
        **_any("mode", "nearest", "linear"),
        **_any("coordinates", *COORDINATES),
        **_any("rounding", *ROUNDINGS),
        "by [0-9.x]+": {"by_scale": "true"},
    },
    take={r"(\w+) (int32|int64)": {"dtype": r"\1", ".index_type": r"\2"}, **_TYPE},
    grid_sample={
        **_MAPS,
        **_any("mode", *grid_sample.TAPS),
        **_any("padding", *grid_sample.PADDINGS),
        **_any("coordinates", *grid_sample.COORDINATES),
    },
    recurrence={**_any("cell", "lstm", "gru"), "reversed": {"reverse": "true"}},
    reorder=_MAPS,
    quantize={
        **_MAPS,
        "along axis ([0-9]+)": {"axis": r"\1"},
        "by its range": {"find_range": "true"},
    },
)

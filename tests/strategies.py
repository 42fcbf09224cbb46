"""Hypothesis strategies for problems of every primitive, and for their knobs."""

import dataclasses

from hypothesis import strategies as st
from support import LAYOUTS

from hlprims.registry import PRIMITIVES

channels = st.one_of(st.integers(1, 20), st.sampled_from([31, 32, 33, 48, 64, 65]))
pick = st.sampled_from


@st.composite
def window(draw, unit=False):
    """A window in benchdnn's notation. `unit` is one that Winograd can take."""
    rank = draw(st.integers(1, 2 if unit else 3))
    text = ""
    for name in "dhw"[-rank:]:
        kernel = draw(st.integers(2 if unit and name == "w" else 1, 5 if rank < 3 else 3))
        stride, gap = (1, 0) if unit else (draw(pick([1, 1, 2, 3])), draw(pick([0, 0, 0, 1])))
        before, after = draw(st.integers(0, kernel)), draw(st.integers(0, kernel))
        size = draw(st.integers(1, (40, 20, 6)[rank - 1]))
        extent = (kernel - 1) * (gap + 1) + 1
        size = max(size, extent - before - after)
        out = (before + size + after - extent) // stride + 1
        entries = zip("ioksdp", (size, out, kernel, stride, gap, before), strict=True)
        text += "".join(f"{key}{name}{value}" for key, value in entries)
    return text


@st.composite
def convolution(draw):
    kind = draw(pick(["dense", "winograd", "grouped", "depthwise"]))
    groups = {"grouped": draw(st.integers(2, 3)), "depthwise": draw(channels)}.get(kind, 1)
    each = (
        (1, draw(pick([1, 1, 2, 3]))) if kind == "depthwise" else (draw(channels), draw(channels))
    )
    text = f"g{groups}mb{draw(st.integers(1, 9))}ic{groups * each[0]}oc{groups * each[1]}"
    return text + draw(window(kind == "winograd")), "winograd" if kind == "winograd" else "direct"


@st.composite
def text_and_algorithm(draw, name):
    def sizes(count, most):
        return [draw(st.integers(1, most)) for _ in range(count)]

    maps = f"mb{draw(st.integers(1, 3))}ic{draw(channels)}"
    if name.startswith("conv"):
        return draw(convolution())
    if name.startswith("roi"):
        return maps + "ih{}iw{}oh{}ow{}rois{}".format(*sizes(2, 20), *sizes(3, 8)), "auto"
    if "pool" in name:
        return maps + draw(window()), "auto"
    if "gemm" in name:
        m, k, n = (32 * s for s in sizes(3, 3)) if name == "blocked_gemm" else sizes(3, 100)
        return f"{m}x{k}:{k}x{n}", "auto"
    return "x".join(map(str, sizes(draw(st.integers(3, 5)), 12))), "auto"


OPTIONS = {
    "layout": pick(LAYOUTS),
    "to": pick(LAYOUTS),
    "filters": pick(["plain", "channels_last"]),
    "post": st.lists(pick(["relu", "add", "sum", "clip(-9,9)", "abs"]), max_size=3),
    "dtype": pick(["float32", "float32", "bfloat16", "float64", "int16"]),
    "divisor": pick(["include_padding", "exclude_padding", "window"]),
    "indices": pick(["window", "plane"]),
    "method": pick(["max", "bilinear"]),
    "edges": pick(["exact", "float"]),
    "transposed": pick(["a", "b", "ab"]),
    "alpha": pick(["2", "-1"]),
    "beta": pick(["1", "3"]),
    "blocks": pick(["8", "16"]),
}


@st.composite
def problems(draw, name):
    """Return a problem and an algorithm that can do it. Options that it refuses are left out."""
    primitive, (text, algorithm) = PRIMITIVES[name], draw(text_and_algorithm(name))
    options = {}
    for key, option in primitive.options.items():
        if draw(st.integers(0, 3)):
            values = st.booleans() if isinstance(option.default, bool) else OPTIONS.get(key)
            wider = options | {key: draw(values)} if values is not None else options
            try:
                primitive.problem(text, **wider)
            except (TypeError, ValueError):
                continue
            options = wider
    problem = primitive.problem(text, **options)
    return problem.with_dynamic_sizes() if draw(st.integers(0, 3)) == 3 else problem, algorithm


@st.composite
def other_knobs(draw, job):
    """Change some of the job's knobs, to anything that passes their own check."""
    knobs = job.knobs
    for field in dataclasses.fields(knobs):
        if field.type in (int, bool) and draw(st.integers(0, 2)) == 2:
            value = draw(st.booleans() if field.type is bool else pick([1, 2, 3, 4, 5, 7, 16]))
            try:
                changed = dataclasses.replace(knobs, **{field.name: value})
                changed.check(job.problem.nominal(), job.target)
            except ValueError:
                continue
            knobs = changed
    return knobs

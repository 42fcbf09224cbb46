"""Plots of results. Each draws on `ax` or on a new figure, and returns the axes."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlprims.explore.results import Result
from hlprims.measure import peak
from hlprims.problems.checks import one_of
from hlprims.runtime.threads import get_num_threads

TITLES = {
    "microseconds": "time (µs)",
    "gflops": "speed (GFLOP/s)",
    "gigabytes_per_second": "data moved (GB/s)",
    "percent_of_peak": "speed (% of the FMA peak)",
    "percent_of_roof": "speed (% of the roofline)",
    "error": "error (share of the largest value)",
    "fmas": "FMAs in the inner loop",
    "loads": "loads in the inner loop",
    "spills": "spills in the inner loop",
    "registers": "vector registers in the inner loop",
    "compile_seconds": "compile time (s)",
}
NAMES = {"label": "schedule", "isa": "target", "op": "primitive"}
COPIES = {"256 KiB": 256 << 10, "8 MiB": 8 << 20, "256 MiB": 256 << 20}


def heatmap(
    results: Iterable[Result], x: str, y: str, value: str = "gflops", ax: Any = None
) -> Any:
    """Colour a grid of two knobs. A star marks an element whose inner loop spills."""
    cells = _cells(results, x, y, value)
    xs, ys = (sorted({key[i] for key in cells}) for i in range(2))
    grid = np.array([[cells[a, b][value] if (a, b) in cells else np.nan for a in xs] for b in ys])
    ax = ax or _axes(3 + 0.6 * len(xs), 1.8 + 0.45 * len(ys))
    image = ax.imshow(grid, origin="lower", aspect="auto", cmap="viridis")
    for (a, b), row in cells.items():
        text = _short(row[value]) + "*" * bool(row["spills"])
        colour = "black" if image.norm(row[value]) > 0.6 else "white"
        ax.text(xs.index(a), ys.index(b), text, ha="center", va="center", color=colour, size=9)
    ax.set_xticks(range(len(xs)), map(_plain, xs))
    ax.set_yticks(range(len(ys)), map(_plain, ys))
    ax.set(xlabel=NAMES.get(x, x), ylabel=NAMES.get(y, y))
    if any(row["spills"] for row in cells.values()):
        ax.set_title("* the inner loop spills registers", loc="right", size=9)
    ax.figure.colorbar(image, ax=ax, label=TITLES[value])
    return ax


def bars(
    results: Iterable[Result],
    by: str = "label",
    hue: str | None = None,
    value: str = "gflops",
    ax: Any = None,
) -> Any:
    """Draw a group of bars for each `by`, such as "isa" or "problem", and a bar for each `hue`."""
    cells = _cells(results, by, hue or by, value)
    groups, hues = (list(dict.fromkeys(key[i] for key in cells)) for i in range(2))
    series = [[shade] for shade in hues] if hue else [hues]
    ax = ax or _axes(8, 1.2 + len(groups) * (0.2 + 0.22 * len(series)))
    height = 0.8 / len(series)
    for i, shades in enumerate(series):
        keys = [key for key in cells if key[1] in shades]
        places = [groups.index(group) - 0.4 + (i + 0.5) * height for group, _ in keys]
        lengths = [cells[key][value] for key in keys]
        drawn = ax.barh(places, lengths, height, label=_plain(shades[0]))
        ax.bar_label(drawn, list(map(_short, lengths)), padding=3, size=9)
    ax.set_yticks(range(len(groups)), [textwrap.fill(_plain(group), 36) for group in groups])
    ax.set(xlabel=TITLES[value], ylabel=NAMES.get(by, by), ylim=(len(groups) - 0.5, -0.5))
    ax.margins(x=0.12)
    if hue:
        _legend(ax, title=NAMES.get(hue, hue))
    return ax


def roofline(
    results: Iterable[Result] | Mapping[str, Result], by: str = "label", ax: Any = None
) -> Any:
    """Place results under the FMA peak, and under the speed of copies of three sizes."""
    listed = _listed(results.values() if isinstance(results, Mapping) else results)
    one_of("by", by, listed[0].record())
    labels = list(results) if isinstance(results, Mapping) else [r.record()[by] for r in listed]
    if any(result.threads != get_num_threads() for result in listed):
        raise ValueError("the roofs are measured now, so set the threads to those of the results")
    ax = ax or _axes(9, max(4.5, 1.5 + 0.22 * len(listed)))
    top = max(listed, key=lambda result: result.peak_gflops)
    intensities = [result.intensity for result in listed]
    span = np.geomspace(min(*intensities, 0.5) / 2, max(*intensities, 16) * 2, 400)
    for (name, size), style in zip(COPIES.items(), (":", "-.", "--"), strict=True):
        speed = peak.bandwidth(top.isa, size) / 1e9
        roof = np.where(span * speed <= top.peak_gflops, span * speed, np.nan)
        ax.plot(span, roof, style, color="grey", label=f"copy of {name}: {speed:.0f} GB/s")
    ax.axhline(top.peak_gflops, color="black", label=f"FMA peak: {top.peak_gflops:.0f} GFLOP/s")
    for i, result in enumerate(listed):
        marker, label = "os^Dv<>"[i % 7], _plain(labels[i])
        ax.plot(result.intensity, result.gflops, marker, label=label, mfc="none", mew=1.6)
    ax.set(xscale="log", yscale="log", xlim=(span[0], span[-1]))
    ax.set(xlabel="intensity (operations per byte)", ylabel="speed (10⁹ operations per second)")
    _legend(ax)
    return ax


def _listed(results: Iterable[Result]) -> Sequence[Result]:
    if listed := [results] if isinstance(results, Result) else list(results):
        return listed
    raise ValueError("there are no results to plot")


def _cells(
    results: Iterable[Result], first: str, second: str, value: str
) -> dict[tuple[Any, Any], dict[str, Any]]:
    """Return the records by two of their columns. Of several that agree in both, the fastest."""
    one_of("value", value, TITLES)
    cells: dict[tuple[Any, Any], dict[str, Any]] = {}
    for row in (result.record() for result in _listed(results)):
        key = row[one_of("a column", first, row)], row[one_of("a column", second, row)]
        cells[key] = max(cells.get(key, row), row, key=lambda each: each["gflops"])
    return cells


def _axes(width: float, height: float) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("plots need matplotlib: pip install matplotlib") from None
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def _legend(ax: Any, **more: str) -> None:
    ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9, **more)


def _short(number: float) -> str:
    return f"{number:.0f}" if number >= 10 else f"{number:.2g}"


def _plain(value: object) -> str:
    """Keep matplotlib from reading a label as mathematics."""
    return str(value).replace("$", r"\$")

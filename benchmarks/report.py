"""Turns the results into the performance page's tables and the README's chart."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ceiling
import matplotlib as mpl
from matplotlib.figure import Figure
from suites import COLUMNS, TABLES, Suite

Results = Mapping[str, Any]

ISA_NAMES = {"avx512": "AVX-512", "avx2": "AVX2", "sse41": "SSE4.1"}
ISA_NAMES |= {"avx512_vnni": "VNNI", "avx512_bf16": "BF16"}
NETWORKS = {
    "resnet18": "ResNet-18",
    "resnet34": "ResNet-34",
    "resnet50": "ResNet-50",
    "vgg16": "VGG-16",
    "mobilenet_v2": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
    "unet": "U-Net",
    "yolo": "YOLOv8n",
    "vit": "ViT-S/16",
}
OTHER_CASES = {
    "alternating": "Mapped and unmapped layers in turn",
    "backend-resnet50": "ResNet-50 by `torch.compile`, without and with `freeze`",
    "backend-mobilenet_v2": "MobileNetV2, likewise",
    "training": "ResNet-18's training step, batch 16",
    "compile": "`optimize` on ResNet-50, empty cache",
}
TRAINED = {"vit": "ViT-B/16", "minilm": "MiniLM", "decoder": "SmolLM2-135M, a token"}
LOSS = 0.85
"""A layer below this is named on the page."""


def key(suite: Suite, isa: str, threads: int) -> str:
    return f"{suite.name} {isa} {threads}"


def write_page(tables: Mapping[str, Results], page: Path) -> None:
    """Replace what lies between each `<!-- name -->` and the next `<!-- end -->`."""
    results = _together(tables)
    parts = {name: _speed_tables(suites, results) for name, suites in TABLES.items()}
    parts["losses"] = _table(["Suite", "Run", "Layer", "Ratio"], _losses(results))
    costs = {**results.get("overhead", {}), **results.get("bundles", {})}
    parts["overhead"] = _table(["", "Cost"], costs.items())
    parts["sizes"] = _table(["", "Speed of the kernel for any size"], _changing_sizes(results))
    parts["networks"] = _table(
        ["", "Ratio", "On two threads", "Milliseconds on one"], _networks(results)
    )
    parts["files"] = _table(
        ["", "Ratio", "Milliseconds", "Error: ours, OpenVINO's"], _files(results)
    )
    parts["serving"] = _table(["", "Ratio", "Milliseconds"], _serving(results))
    parts["real_files"] = _table(["", "Ratio", "Milliseconds", "Error"], _real_files(results))
    parts["precisions"] = "\n\n".join(_precisions(results))
    parts["growth"] = _table(
        ["", "To the first answer, s", "A run, s", "Peak MB"], _growth(results)
    )
    parts["service"] = _service(results.get("service", []))
    cores = [f"{count} cores" for count in ceiling.CORES]
    parts["ceiling"] = _table(
        ["", *cores, f"What holds it down on {ceiling.EXPLAINED}: its gain, and share of the time"],
        _ceilings(results),
    )
    errors = results.get("accuracy", {}).items()
    parts["accuracy"] = _table(
        ["Case", "Direct", "Winograd"], ([k, *(f"{e:.1e}" for e in v.values())] for k, v in errors)
    )
    for name, table in tables.items():
        parts[name] += f"\n\nMeasured on: {table['cpu']}."
    text = re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{parts[found[2]]}\n{found[3]}",
        page.read_text(),
        flags=re.DOTALL,
    )
    page.write_text(text)


def draw_chart(tables: Mapping[str, Results], path: Path) -> None:
    results = _together(tables)
    column = next((c for c in COLUMNS if key(TABLES["dense"][0], *c) in results), COLUMNS[0])
    bars = {
        suite.charted: results[key(suite, *column)]["mean"]
        for suites in TABLES.values()
        for suite in suites
        if suite.charted and key(suite, *column) in results
    }
    for record in results.get("networks 1", []):
        if record["case"] in NETWORKS:
            peer = min(record["ms"].keys() - {"hlprims"}, key=record["ms"].get)
            bars[f"{NETWORKS[record['case']]} ({peer})"] = record["ratio"]
    figure = Figure(figsize=(7.5, 1.3 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), list(bars.values()), color="#3b75af")
    axes.bar_label(drawn, fmt="%.2fx", label_type="center", color="white")
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    kinds = {"dense": f"Layers, with {ISA_NAMES[column[0]]}", "networks": "Networks"}
    machines = "".join(
        f"\n{kind}: {tables[name]['cpu']}" for name, kind in kinds.items() if name in tables
    )
    axes.set_xlabel(f"Speed over the peer in brackets, float32, 1 thread{machines}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hlprims"}):
        figure.savefig(path, metadata={"Date": None})


def _together(tables: Mapping[str, Results]) -> Results:
    return {key: figures for table in tables.values() for key, figures in table.items()}


def _speed_tables(suites: Sequence[Suite], results: Results) -> str:
    """Suites share a table if they have the same columns, so that no cell is empty."""
    groups = {s.columns: [each for each in suites if each.columns == s.columns] for s in suites}
    return "\n\n".join(_speed_table(group, results) for group in groups.values())


def _speed_table(suites: Sequence[Suite], results: Results) -> str:
    columns = [c for c in suites[0].columns if key(suites[0], *c) in results]

    def cell(suite: Suite, column: tuple[str, int]) -> str:
        found = results.get(key(suite, *column), {})
        form = "{:.2f}" if "--peer" in suite.words else "{:.0%}"
        numbers = [form.format(found[name]) for name in ("mean", "least") if name in found]
        share = f", {found['bandwidth']:.0%}" if "bandwidth" in found else ""
        return " (".join(numbers) + ")" * (len(numbers) - 1) + share

    rows = (
        [s.title, *(cell(s, c) for c in columns), f"`{' '.join(s.arguments.split())}`"]
        for s in suites
    )
    return _table(["", *(_heading(*column) for column in columns), "`hlprims bench`"], rows)


def _networks(results: Results) -> Iterable[list[str]]:
    on_two = {record["case"]: _ratio_and_times(record) for record in results.get("networks 2", [])}
    for record in results.get("networks 1", []):
        case, (ratio, times) = record["case"], _ratio_and_times(record)
        yield [(NETWORKS | OTHER_CASES)[case], ratio, on_two.get(case, "-")[0], times]


def _files(results: Results) -> Iterable[list[str]]:
    for record in results.get("files", []):
        name, comma, kind = record["case"].partition(",")
        errors = [f"{error:.1e}" for error in record.get("errors", {}).values()][:2]
        yield [
            NETWORKS.get(name, name) + comma + kind,
            *_ratio_and_times(record),
            ", ".join(errors) or "-",
        ]


def _serving(results: Results) -> Iterable[list[str]]:
    for record in results.get("serving", []):
        name, colon, work = record["case"].partition(":")
        yield [NETWORKS.get(name, name) + colon + work, *_ratio_and_times(record)]


def _real_files(results: Results) -> Iterable[list[str]]:
    for record in results.get("real files", []):
        yield [record["case"], *_ratio_and_times(record), f"{record['error']:.1e}"]


def _precisions(results: Results) -> Iterable[str]:
    """Yield a table of int16's ratios, and one of each type's time and error."""
    native, capped = (results.get(name, []) for name in ("precisions", "precisions avx2"))
    names, on_avx2 = NETWORKS | TRAINED, {record["case"]: record["results"] for record in capped}

    def ours(found: Sequence[Results], dtype: str) -> Results:
        return next((r for r in found if (r["engine"], r["dtype"]) == ("hlprims", dtype)), {})

    def fastest_other(found: Sequence[Results], dtype: str) -> Results:
        others = (r for r in found if r["engine"] != "hlprims" and r["dtype"] == dtype)
        return min(others, key=lambda r: r["ms"], default={})

    def gain(found: Sequence[Results], dtype: str) -> str:
        peer = fastest_other(found, dtype)
        return f"{peer['ms'] / ours(found, 'int16')['ms']:.2f} ({peer['engine']})" if peer else "-"

    def of_int16(case: str, results: Sequence[Results]) -> list[str]:
        share = ours(results, "int16")["error"] / ours(results, "bfloat16")["error"]
        gains = (gain(results, dtype) for dtype in ("float32", "bfloat16"))
        return [names[case], *gains, gain(on_avx2.get(case, []), "float32"), f"{share:.2f}"]

    headers = ["Our int16", "Over the fastest other's float32", "Over its bfloat16"]
    headers += ["Over its float32, both on AVX2", "Error over our bfloat16's"]
    yield _table(headers, (of_int16(**record) for record in native))

    def cell(found: Results) -> str:
        return f"{found['ms']:.2f}, {found['error']:.1e}" if found else "-"

    dtypes = dict.fromkeys(r["dtype"] for record in native for r in record["results"])
    rows = (
        [f"{names[record['case']]}: {side}", *(cell(pick(record["results"], t)) for t in dtypes)]
        for record in native
        for side, pick in (("hlprims", ours), ("the fastest other", fastest_other))
    )
    yield _table(["Milliseconds, and error", *dtypes], rows)


def _growth(results: Results) -> Iterable[list[str]]:
    for record in results.get("growth", []):
        pairs = zip(*(each.values() for each in record["costs"]), strict=True)
        yield [record["case"], *("; ".join(f"{float(f'{n:.3g}'):g}" for n in p) for p in pairs)]


def _service(minutes: Sequence[Results]) -> str:
    forms = {"requests": ("Requests", "d"), "slowest": ("The slowest, s", ".2f")}
    forms |= {"MB": ("Memory, MB", ".0f"), "files": ("Open files", "d")}
    rows = ([title, *(f"{m[k]:{form}}" for m in minutes)] for k, (title, form) in forms.items())
    return _table(["Minute", *(str(i + 1) for i in range(len(minutes)))], rows)


def _ceilings(results: Results) -> Iterable[list[str]]:
    for record in results.get("ceiling", []):
        layer = "`{problem}`: {gain:.1f}, {share:.0%}".format_map(record["layers"][0])
        gains = (f"{gain:.1f}" for gain in record["gains"].values())
        yield [NETWORKS[record["case"]], *gains, layer]


def _ratio_and_times(record: Results) -> list[str]:
    times = ", ".join(f"{name} {ms:.{1 if ms >= 1 else 3}f}" for name, ms in record["ms"].items())
    return [f"{record['ratio']:.2f}" if "ratio" in record else "-", times]


def _changing_sizes(results: Results) -> Iterable[list[str]]:
    for name, shares in results.items():
        if name.startswith("sizes "):
            figures = f"{shares['geometric mean']:.2f} ({min(shares.values()):.2f})"
            yield [f"`{name.split()[1]}`", figures]


def _losses(results: Results) -> Iterable[list[str]]:
    """Yield the worst layer of each suite that has one below `LOSS`."""
    for table, suites in TABLES.items():
        for suite in (suite for suite in suites if "--peer" in suite.words):
            runs = [(results.get(key(suite, *column), {}), column) for column in suite.columns]
            found, column = min(runs, key=lambda run: run[0].get("least", 1))
            if found.get("least", 1) < LOSS:
                name = f"{table}: {suite.title.lower()}"
                yield [name, _heading(*column), f"`{found['worst']}`", f"{found['least']:.2f}"]


def _heading(isa: str, threads: int) -> str:
    return f"{ISA_NAMES[isa]}, {threads} thread{'s' * (threads > 1)}"


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)

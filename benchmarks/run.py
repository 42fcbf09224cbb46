"""Run the benchmarks, and rewrite the tables of the manual and the README's chart.

Each result is kept in benchmarks/results.json as it arrives, so a run can be cut short.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import report
from suites import TABLES, Suite

from hlprims.runtime import cpu

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks/results.json"
SCRIPTS = {
    "overhead": ["overhead", "benchmarks/overhead.py"],
    "bundles": ["overhead", "benchmarks/bundles.py"],
    "files": ["files", "benchmarks/onnx_files.py"],
    "real files": ["real_files", "benchmarks/real_files.py"],
    "precisions": ["precisions", "benchmarks/precisions.py"],
    "precisions avx2": ["precisions", "benchmarks/precisions.py", "--avx2", "--types", "int16"],
    "serving": ["serving", "benchmarks/serving.py"],
    **{job: [job, "benchmarks/endurance.py", job] for job in ("growth", "service")},
    "ceiling": ["ceiling", "benchmarks/ceiling.py"],
    "accuracy": ["accuracy", "benchmarks/accuracy.py", "--json"],
    **{
        f"sizes {op}": [
            "sizes",
            "benchmarks/changing_sizes.py",
            op,
            f"benchmarks/shapes/{shapes}.txt",
        ]
        for op, shapes in [("conv", "resnet50"), ("max_pool", "pool")]
    },
    **{
        f"networks {n}": ["networks", "benchmarks/networks.py", "--json", "--threads", n]
        for n in "12"
    },
}
"""Each has its table, and then its command."""


def output_of(arguments: list[str]) -> Any:
    # A forced core type would keep OpenBLAS from its best kernels.
    env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    env["HLPRIMS_TUNING_LOG"] = os.devnull  # the page is about the default rules
    env["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # our arrays get huge pages, so theirs do
    output = subprocess.check_output([sys.executable, *arguments], cwd=ROOT, env=env)
    return json.loads(output, parse_float=lambda text: float(f"{float(text):.4g}"))


def measure(suite: Suite, isa: str, threads: int) -> dict[str, Any]:
    """Return the mean, and the worst layer. A layer counts against its fastest peer."""
    blocked = "blocked16" if isa == "avx512" else "blocked8"
    name, *rest = (word.replace("BLOCKED", blocked) for word in suite.words)
    flags = ["--json", "--isa", isa, "--threads", str(threads), "--seconds", "0.1"]
    found = output_of(["-m", "hlprims", "bench", name, *flags, *rest])
    if "seconds" in found:
        ours = found["seconds"].pop("hlprims")
        return {"mean": round(min(found["seconds"].values()) / ours, 2)}
    figures = {
        layer["name"]: min(peer["speedup"] for peer in layer["peers"].values())
        if "--peer" in rest
        else layer["share_of_peak"]
        for layer in found["results"]
        if layer["peers"] or "--peer" not in rest
    }
    worst = min(figures, key=figures.__getitem__)
    mean = statistics.geometric_mean(figures.values())
    cell = {"mean": round(mean, 2), "least": round(figures[worst], 2), "worst": worst}
    if all(shares := [layer["share_of_bandwidth"] for layer in found["results"]]):
        cell["bandwidth"] = round(statistics.geometric_mean(shares), 2)
    return cell


def measurements(prefixes: tuple[str, ...]) -> Iterator[tuple[str, str, Any]]:
    """Yield the page's table, the key within it, and the figures."""
    for table, suite in ((name, each) for name in TABLES for each in TABLES[name]):
        for isa, threads in suite.columns:
            key = report.key(suite, isa, threads)
            if key.startswith(prefixes) and isa in cpu.usable_isas():
                yield table, key, measure(suite, isa, threads)
    for name, (table, *arguments) in SCRIPTS.items():
        if name.startswith(prefixes):
            yield table, name, output_of(arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the suites whose names start so")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for table, key, figures in measurements(tuple(parser.parse_args().only or [""])):
        print(key, figures, flush=True)
        if results.get(table, {}).get("cpu") != cpu.model():
            results[table] = {"cpu": cpu.model()}  # one table never mixes two machines
        results[table][key] = figures
        RESULTS.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    for page in ("performance", "layer-performance"):
        report.write_page(results, ROOT / f"docs/{page}.md")
    report.draw_chart(results, ROOT / "docs/speed.svg")


if __name__ == "__main__":
    main()

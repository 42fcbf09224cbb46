"""What is learnt of a schedule, and how that shows in a terminal and in a notebook."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from hlprims.engine.recipe import Recipe
from hlprims.generators.assembly import InnerLoop, spills
from hlprims.generators.job import Job
from hlprims.measure import peak
from hlprims.schedules.knobs import Knobs

PARTS = {
    "directives": "Directives",
    "loop_nest": "Loop nest",
    "inner_loop": "Inner loop",
    "statement": "Lowered statement",
    "assembly": "Whole assembly",
}
MAX_SHOWN = 30_000
"""Characters of one part in a notebook, which stores all that it shows."""


@dataclass(frozen=True, repr=False)
class Code:
    """What the compiler made of a schedule."""

    directives: str
    """The source of a function `schedule` that makes the same loops, and carries the knobs."""
    loop_nest: str
    statement: str
    assembly: str
    inner_loop: InnerLoop
    compile_seconds: float

    @property
    def spills(self) -> int:
        """In the whole kernel: also around the inner loop, and in its copies for a row's ends."""
        return spills(self.assembly)


@dataclass(frozen=True, repr=False)
class Result:
    """A schedule that gave the right result, and its time."""

    label: str
    _recipe: Recipe
    _job: Job
    threads: int
    seconds: float
    error: float
    """The largest difference from the reference, as a share of its largest value."""
    code: Code
    peak_gflops: float
    """Of all the threads: in float64 for such a problem, and otherwise in float32."""
    copy_gigabytes_per_second: float
    """Of a copy that touches as much memory as the problem."""

    @property
    def knobs(self) -> Knobs:
        return self._job.knobs

    @property
    def isa(self) -> str:
        return self._job.target.name

    @property
    def gflops(self) -> float:
        return operations(self._recipe) / self.seconds / 1e9

    @property
    def intensity(self) -> float:
        """Operations per byte, if each input and output moves once."""
        return operations(self._recipe) / footprint(self._recipe)

    @property
    def roof_gflops(self) -> float:
        return min(self.peak_gflops, self.intensity * self.copy_gigabytes_per_second)

    def record(self) -> dict[str, Any]:
        """Return the knobs and the figures as one flat row."""
        loop = self.code.inner_loop
        return {
            "label": self.label,
            "op": self._recipe.primitive,
            "problem": str(self._recipe.problem),
            "algorithm": self._job.algorithm,
            "isa": self.isa,
            "threads": self.threads,
            **asdict(self.knobs),
            "microseconds": self.seconds * 1e6,
            "gflops": self.gflops,
            "gigabytes_per_second": self.gflops / self.intensity,
            "percent_of_peak": 100 * self.gflops / self.peak_gflops,
            "percent_of_roof": 100 * self.gflops / self.roof_gflops,
            "error": self.error,
            **{name: getattr(loop, name) for name in ("fmas", "loads", "spills", "registers")},
            "kernel_spills": self.code.spills,
            "compile_seconds": self.code.compile_seconds,
        }

    def report(self, parts: Sequence[str] = ("loop_nest", "inner_loop")) -> str:
        """Return the figures, and these parts of the code, as text."""
        return _report(self._facts(), self.code, parts)

    def __repr__(self) -> str:
        return self.report(())

    def _repr_html_(self) -> str:
        shown = _html_table([], [[name, value] for name, value in self._facts().items()])
        for part in list(PARTS)[:-1]:
            text = str(getattr(self.code, part))
            if len(text) > MAX_SHOWN:
                text = f"{text[:MAX_SHOWN]}\n... the rest is in .code.{part}"
            shown += f"<details><summary>{PARTS[part]}</summary>"
            shown += f"<pre>{html.escape(text)}</pre></details>"
        return shown

    def _facts(self) -> dict[str, str]:
        job = self._job
        limit = "arithmetic" if self.roof_gflops == self.peak_gflops else "bandwidth"
        unit = "GFLOP/s" if self._recipe.problem.flops else "G elements/s"
        return {
            "problem": f"{self._recipe.primitive} {self._recipe.problem}",
            "algorithm": f"{job.algorithm}, for {self.isa} on {self.threads} thread(s)",
            "schedule": f"{job.schedule}, {job.origin}",
            "result": f"right within {self.error:.1e}" if self.error else "exact",
            "time": f"{self.seconds * 1e6:.1f} us: {self.gflops:.1f} {unit}, "
            f"{self.gflops / self.intensity:.1f} GB/s",
            "roofline": f"{self.gflops / self.roof_gflops:.0%} of the {limit} roof at "
            f"{self.intensity:.3g} operations a byte (peak {self.peak_gflops:.0f} GFLOP/s, "
            f"copy {self.copy_gigabytes_per_second:.0f} GB/s)",
            **_code_facts(job, self.code),
        }


def unrun_report(recipe: Recipe, job: Job, code: Code, parts: Sequence[str]) -> str:
    """Return what can be said of a kernel for a target that cannot run here."""
    facts = {
        "problem": f"{recipe.primitive} {recipe.problem}",
        "algorithm": f"{job.algorithm}, for {job.target.name}",
        "schedule": f"{job.schedule}, {job.origin}",
        "result": f"neither checked nor timed, since {recipe.isa} cannot run here",
    }
    return _report(facts | _code_facts(job, code), code, parts)


def _code_facts(job: Job, code: Code) -> dict[str, str]:
    loop = code.inner_loop
    products = f"{loop.fmas} FMAs" if job.target.fma else f"{len(loop.multiplies)} multiplies"
    return {
        "inner loop": f"{len(loop.instructions)} instructions: {products}, {loop.loads} loads; "
        f"{loop.registers} of {job.target.registers} vector registers",
        "spills": f"{code.spills} in the kernel, {loop.spills} of them in the inner loop",
        "compiled": f"in {code.compile_seconds:.2f} s",
    }


def _report(facts: Mapping[str, str], code: Code, parts: Sequence[str]) -> str:
    head = "\n".join(f"{name + ':':12}{value}" for name, value in facts.items())
    texts = (f"{PARTS[part]}:\n{getattr(code, part)}".rstrip() for part in parts)
    return "\n\n".join([head, *texts])


@dataclass(frozen=True, repr=False)
class Results(Sequence[Result]):
    """The schedules of a comparison that worked, and why the others did not."""

    _results: tuple[Result, ...]
    failures: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: Any) -> Any:
        return self._results[index]

    @property
    def best(self) -> Result:
        if not self._results:
            raise ValueError(f"no schedule worked: {self.failures}")
        return max(self._results, key=lambda result: result.gflops)

    def records(self) -> list[dict[str, Any]]:
        """Return a row for each result, as `pandas.DataFrame` and `csv.DictWriter` take them."""
        return [result.record() for result in self._results]

    def __repr__(self) -> str:
        rows = [list(_COLUMNS), *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines + self._failed())

    def _repr_html_(self) -> str:
        notes = (f"<p>{html.escape(line)}</p>" for line in self._failed())
        return _html_table(list(_COLUMNS), self._rows()) + "".join(notes)

    def _rows(self) -> list[list[str]]:
        return [[form.format(**row) for form in _COLUMNS.values()] for row in self.records()]

    def _failed(self) -> list[str]:
        return [f"{label} failed: {why}" for label, why in self.failures.items()]


_COLUMNS = {
    "schedule": "{label}",
    "problem": "{op} {problem}",
    "target": "{isa}",
    "us": "{microseconds:.1f}",
    "GFLOP/s": "{gflops:.1f}",
    "of roof": "{percent_of_roof:.0f}%",
    "FMAs": "{fmas}",
    "loads": "{loads}",
    "spills": "{spills}",
}


def roofs(recipe: Recipe, threads: int) -> tuple[float, float]:
    """Measure the GFLOP/s and the GB/s that bound a problem on this machine."""
    isa, wide = str(recipe.isa), recipe.problem.outputs[0].dtype == "float64"
    flops = threads * peak.peak_flops(isa, "float64" if wide else "float32")
    return flops / 1e9, peak.bandwidth(isa, footprint(recipe)) / 1e9


def footprint(recipe: Recipe) -> int:
    return sum(tensor.nbytes for tensor in recipe.problem.inputs + recipe.problem.outputs)


def operations(recipe: Recipe) -> int:
    """Count the textbook's arithmetic, or if there is none the elements of the largest array."""
    tensors = recipe.problem.inputs + recipe.problem.outputs
    return recipe.problem.flops or max(t.nbytes // t.numpy_dtype.itemsize for t in tensors)


def _html_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, texts: Sequence[str]) -> str:
        cells = (f'<{tag} style="text-align:left">{html.escape(text)}</{tag}>' for text in texts)
        return f"<tr>{''.join(cells)}</tr>" if texts else ""

    return f"<table>{row('th', headers)}{''.join(row('td', texts) for texts in rows)}</table>"

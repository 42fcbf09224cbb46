"""What a bundle is to hold, and how that is read from a TOML file."""

import contextlib
import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from hlprims.bundles import toolchain
from hlprims.engine import records, schedule_text
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.generators.job import Job
from hlprims.problems.checks import one_of
from hlprims.problems.sizes import symbolic
from hlprims.runtime import cpu
from hlprims.schedules.targets import TARGETS

MAX_KERNELS = 2000
MAX_NAME = 63
MAX_FILE_BYTES = 4 << 20

_KEYWORDS = frozenset(
    """auto break case char const continue default do double else enum extern float for goto if
    inline int long register restrict return short signed sizeof static struct switch typedef union
    unsigned void volatile while""".split()  # noqa: SIM905
)
_TAKEN = ("c", "m", "dl", "pthread", "gcc", "gcc_s", "stddef", "stdint", "halide", "hlp")
"""A bundle of such a name would hide a library, a header or a symbol that it needs."""


@dataclass(frozen=True)
class Kernel:
    name: str
    recipe: Recipe
    weights: tuple[str, ...]
    """The inputs that are expected to stay the same, and so can be packed beforehand."""
    jobs: Mapping[str, Job]
    """By target."""

    def __post_init__(self) -> None:
        problem = self.recipe.problem
        if symbolic(problem).problem.empty:
            raise ValueError(f"{problem} has nothing to compute, at any size")
        if symbolic(problem).guards.has_pins:
            raise ValueError(f"{problem} takes int() of a size, which a bundle learns when it runs")


@dataclass(frozen=True)
class Spec:
    name: str
    targets: tuple[str, ...]
    kernels: tuple[Kernel, ...]

    def __post_init__(self) -> None:
        check_name(self.name)
        check_count(len(self.kernels))
        names: set[str] = set()
        for kernel in self.kernels:
            if identifier("a kernel's name", kernel.name) in names:
                raise ValueError(f"two kernels are named {kernel.name!r}")
            names.add(kernel.name)

    def without_repeats(self) -> Self:
        """Leave out each target that has no kernel of its own, since another's serve its CPUs."""

        def served(target: str) -> list[str]:
            return [kernel.jobs[target].target.name for kernel in self.kernels]

        first = {tuple(served(target)): target for target in reversed(self.targets)}.values()
        targets = tuple(target for target in self.targets if target in first)
        kernels = (replace(k, jobs={t: k.jobs[t] for t in targets}) for k in self.kernels)
        return replace(self, targets=targets, kernels=tuple(kernels))


def identifier(what: str, name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(
            f"{what} must be a C identifier (ASCII letters, digits and _, not starting with a "
            f"digit), not {name!r}"
        )
    if name in _KEYWORDS:
        raise ValueError(f"{what} must be a C identifier, and {name!r} is a keyword")
    if len(name) > MAX_NAME:
        raise ValueError(f"{what} must have at most {MAX_NAME} characters, not {len(name)}")
    return name


def check_count(kernels: int) -> None:
    if not 1 <= kernels <= MAX_KERNELS:
        raise ValueError(f"a bundle holds from 1 to {MAX_KERNELS} kernels, not {kernels}")


def check_name(name: str) -> None:
    if identifier("the bundle's name", name) in _TAKEN:
        raise ValueError(f"the bundle's name {name!r} is taken by something that it needs")


def targets_from(given: Any) -> tuple[str, ...]:
    """Return the targets without repeats, the best last. None means those of the compiler."""
    if given is None:
        machine = one_of("the C compiler's architecture", toolchain.default_machine(), cpu.MACHINES)
        return tuple(isa for isa in cpu.isas_of(machine) if TARGETS[isa].cpu_features)
    if not isinstance(given, list | tuple) or not given:
        raise ValueError(f'targets must be a list such as ["avx2", "avx512"], not {given!r}')
    named = {one_of("a target", target, cpu.ISAS) for target in given}
    targets = tuple(isa for isa in cpu.ISAS if isa in named)
    if len(kinds := {cpu.machine_of(isa): isa for isa in targets}) > 1:
        mix = " and ".join(f"{isa} is for {machine}" for machine, isa in kinds.items())
        raise ValueError(f"a bundle is for one architecture, but {mix}; build one for each")
    return targets


def own_target(targets: Sequence[str]) -> str:
    """Return the one that knobs are for: the best that this CPU runs, or else the best."""
    features = {*cpu.ISAS[cpu.choose_isa(None)]}
    return ([target for target in targets if features >= {*cpu.ISAS[target]}] or targets)[-1]


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"{place}: {error}"
        ) from None


def read(path: Path) -> Spec:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    with blaming(str(path)):
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the {MAX_FILE_BYTES >> 20} MiB limit")
        try:
            return _from_table(tomllib.loads(data.decode("utf-8-sig")), path.parent)
        except UnicodeDecodeError:
            raise ValueError("TOML must be saved as UTF-8") from None
        except RecursionError:
            raise ValueError("its brackets are nested too deeply") from None


@dataclass(frozen=True)
class _File:
    name: str | None = None
    targets: tuple[str, ...] | None = None
    kernel: tuple[dict[str, Any], ...] = ()


def _from_table(table: Mapping[str, Any], folder: Path) -> Spec:
    for key in table:
        one_of("a key at the top", key, _File.__annotations__)
    file = records.checked(table, _File)
    if file.name is None:
        raise ValueError('the bundle needs a name, such as name = "mynet", before any [[kernel]]')
    if not file.kernel:
        raise ValueError("each kernel needs a [[kernel]] table, and there must be at least one")
    check_count(len(file.kernel))
    targets = targets_from(file.targets)
    kernels = []
    for number, entry in enumerate(file.kernel, 1):
        with blaming(f"kernel {entry.get('name', number)!r}"):
            kernels.append(_kernel(dict(entry), targets, folder))
    return Spec(file.name, targets, tuple(kernels)).without_repeats()


def _kernel(entry: dict[str, Any], targets: tuple[str, ...], folder: Path) -> Kernel:
    for key in ("name", "op"):
        if key not in entry:
            near = [k for k in entry if difflib.get_close_matches(k.lower(), [key], cutoff=0.7)]
            hint = f"; did you mean {key!r} for {near[0]!r}?" if near else ""
            raise ValueError(f"{key} is missing{hint}")
    name = identifier("name", entry.pop("name"))
    op, written = entry.pop("op"), entry.pop("schedule", "default")
    recipe = Recipe.described(op, entry, TARGETS[own_target(targets)])
    if recipe.pitches:
        raise ValueError("a bundle's arrays are dense, so its problem cannot have pitches")
    weights, jobs = PRIMITIVES[op].weights, {}
    for target, wanted in _schedules(written, recipe, targets, folder).items():
        with blaming(f"its schedule on {target}") if wanted else contextlib.nullcontext():
            scheduled = recipe.with_schedule(wanted, weights, TARGETS[target])
            jobs[target] = scheduled.job(weights, TARGETS[target])
    # Targets that run the same code share one kernel.
    first = {job.target.name: job for job in reversed(jobs.values())}
    return Kernel(name, recipe, weights, {t: first[job.target.name] for t, job in jobs.items()})


def _schedules(
    written: Any, recipe: Recipe, targets: Sequence[str], folder: Path
) -> dict[str, schedule_text.Wanted]:
    """Return a kernel's schedule for each target, from one for all or from a table by target."""
    served = {target: TARGETS[target].serving(recipe.problem).name for target in targets}
    if isinstance(written, dict) and not written.keys().isdisjoint(cpu.ISAS):
        given = {
            served[one_of("a schedule's target", target, targets)]: schedule_text.read(each, folder)
            for target, each in written.items()
        }
        return {target: given.get(served[target]) for target in targets}
    wanted, own = schedule_text.read(written, folder) or recipe.schedule, own_target(targets)
    others = schedule_text.elsewhere(wanted)
    return {target: wanted if served[target] == served[own] else others for target in targets}

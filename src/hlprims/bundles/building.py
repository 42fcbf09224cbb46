"""From a description, or from plans, to a bundle on disk."""

import importlib.metadata
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hlprims.bundles import folder as folders
from hlprims.bundles import interface, manifest, tables, toolchain
from hlprims.bundles import spec as specs
from hlprims.bundles.loading import BundledPlan
from hlprims.bundles.spec import Kernel, Spec
from hlprims.engine.plans import Plan
from hlprims.engine.registry import PRIMITIVES
from hlprims.generators.workers import Workers
from hlprims.schedules.custom import for_any_target
from hlprims.schedules.targets import TARGETS, Target


def build(
    plans: Mapping[str, Plan] | Sequence[Plan],
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    targets: Sequence[str] = specs.DEFAULT_TARGETS,
) -> Path:
    """Write a bundle with a kernel for each plan, and return its folder.

    The kernels are named by the keys of `plans`, or for a list conv0, conv1 and so on, and the
    bundle by `name` or else after its folder. A bundle holds no weights, so a kernel takes all of
    its plan's arrays, the constants too.
    """
    folder, targets = Path(folder), specs.targets_from(targets)
    if not isinstance(plans, Mapping | list | tuple):
        raise TypeError(f"plans must be a dict of plans by name, or a list, not {type(plans)}")
    specs.check_count(len(plans))
    kernels = []
    for key, plan in plans.items() if isinstance(plans, Mapping) else enumerate(plans):
        with specs.blaming(f"kernel {key!r}"):
            if not isinstance(plan, Plan) or isinstance(plan, BundledPlan):
                raise TypeError(f"it must be what hp.plan made of a primitive, not {type(plan)}")
            label = key if isinstance(plans, Mapping) else f"{plan._recipe.primitive}{key}"
            kernels.append(_kernel(str(label), plan, targets))
    if name is None:
        name = re.sub(r"^(?=[0-9])|[^A-Za-z0-9_]", "_", folder.resolve().name)
    for _ in steps(Spec(name, targets, tuple(kernels)).without_repeats(), folder):
        pass
    return folder


def count_steps(spec: Spec) -> int:
    return len(tables.symbols(spec)) + 1


def steps(spec: Spec, folder: Path) -> Iterator[None]:
    """Build the bundle, yielding after each compile and at the end. All checks come first."""
    folders.check(folder, spec.name)
    toolchain.compiler()
    loader = {f"hlp_{name}": f"{spec.name}_{name}" for name in manifest.LOADER_FUNCTIONS}
    common = interface.common_functions(spec.name)
    own = interface.kernel_functions(spec, [*loader.values(), *(f.name for f in common)])
    symbols = tables.symbols(spec)
    source = tables.source(spec, symbols) + "".join(f.definition() for f in common + own)

    with tempfile.TemporaryDirectory(prefix="hlprims-") as scratch:
        objects = [f"{symbol}.o" for symbol in symbols.values()]
        with Workers() as workers:
            codes = workers.map(workers.emit, symbols, symbols.values())
            for path, code in zip(objects, codes, strict=True):
                Path(scratch, path).write_bytes(code)
                yield
        exports = [function.name for function in common + own]
        shared, static = toolchain.link(spec.name, source, objects, exports, loader, Path(scratch))

    words = {
        "name": spec.name,
        "NAME": spec.name.upper(),
        "targets": ", ".join(spec.targets),
        "version": importlib.metadata.version("hlprims"),
        "kernels": "\n".join(function.declaration() for function in own).strip(),
    }
    paths = folders.paths(spec.name)
    files = {
        paths.manifest: manifest.write(spec, paths.shared, shared),
        paths.header: _filled("header.h", words),
        paths.cmake: _filled("config.cmake", words),
        paths.pkg_config: _filled("package.pc", words),
        paths.static: static,
        paths.shared: shared,
    }
    folders.publish(folder, spec.name, files)
    yield


def _kernel(name: str, plan: Plan, targets: Sequence[str]) -> Kernel:
    recipe, constants = plan._recipe, tuple(plan._given)
    elsewhere = replace(recipe, schedule=for_any_target(recipe.schedule))
    weights = constants or PRIMITIVES[recipe.primitive].weights

    def is_own(target: Target) -> bool:
        return target.serving(recipe.problem).name == plan._job.target.name

    jobs = {
        target.name: (recipe if is_own(target) else elsewhere).job(constants, target)
        for target in map(TARGETS.__getitem__, targets)
    }
    return Kernel(name, recipe, weights, jobs)


def _filled(template: str, words: Mapping[str, str]) -> bytes:
    text = (toolchain.TEMPLATES / template).read_text()
    return re.sub(r"@(\w+)@", lambda found: words[found[1]], text).encode()

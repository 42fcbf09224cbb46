"""From a description, from plans or from a model, to a bundle on disk."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hlprims.bundles import interface, manifest, tables, toolchain
from hlprims.bundles import spec as specs
from hlprims.bundles.contents import Contents
from hlprims.bundles.loading import BundledPlan
from hlprims.bundles.models import of_model
from hlprims.bundles.spec import Kernel, Spec
from hlprims.engine.plans import Plan
from hlprims.engine.registry import PRIMITIVES
from hlprims.graph.model import Buildable
from hlprims.schedules.custom import for_any_target
from hlprims.schedules.targets import TARGETS, Target


def build(
    plans: Mapping[str, Plan] | Sequence[Plan] | Buildable,
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    targets: Sequence[str] | None = None,
) -> Path:
    """Write a bundle of a whole model, or with a kernel for each plan, and return its folder.

    The bundle is named by `name`, or else after its folder. A model, from `hlprims.onnx.compile` or
    `hlprims.torch.optimize`, is built with its weights, for the sizes and the ranges that it was
    given. Any other size is the one that it last ran at.

    Kernels are named by the keys of `plans`, or for a list conv0, conv1 and so on. They come with
    no weights, so a kernel takes all of its plan's arrays, the constants too.

    `targets` are by default those of this machine's architecture, or of a cross compiler in CC.
    """
    folder, targets = Path(folder), specs.targets_from(targets)
    name = name_for(folder) if name is None else name
    if isinstance(plans, Buildable):
        contents = of_model(plans, name, targets)
    else:
        contents = of_kernels(Spec(name, targets, _kernels(plans, targets)).without_repeats())
    for _ in contents.write(folder):
        pass
    return folder


def name_for(folder: Path) -> str:
    return re.sub(r"^(?=[0-9])|[^A-Za-z0-9_]", "_", folder.resolve().name)


def _kernels(plans: Any, targets: Sequence[str]) -> tuple[Kernel, ...]:
    if not isinstance(plans, Mapping | list | tuple):
        raise TypeError(
            "plans must be a dict of plans by name, a list, or what hlprims.onnx.compile or "
            f"hlprims.torch.optimize gives, not {type(plans)}"
        )
    specs.check_count(len(plans))
    kernels = []
    for key, plan in plans.items() if isinstance(plans, Mapping) else enumerate(plans):
        with specs.blaming(f"kernel {key!r}"):
            if not isinstance(plan, Plan) or isinstance(plan, BundledPlan):
                raise TypeError(f"it must be what hp.plan made of a primitive, not {type(plan)}")
            label = key if isinstance(plans, Mapping) else f"{plan._recipe.primitive}{key}"
            kernels.append(_kernel(str(label), plan, targets))
    return tuple(kernels)


def of_kernels(spec: Spec) -> Contents:
    reserved = [*(f"{spec.name}_{name}" for name in manifest.LOADER_FUNCTIONS)]
    reserved += [function.name for function in interface.common_functions(spec.name)]
    functions, symbols = interface.kernel_functions(spec, reserved), tables.symbols(spec)
    return Contents(
        spec.name,
        spec.targets,
        symbols,
        "dispatch.h",
        tables.source(spec, symbols),
        toolchain.KERNEL_PARTS,
        functions,
        manifest.LOADER_FUNCTIONS,
        "kernels.h",
        manifest.of_kernels(spec.kernels),
    )


def _kernel(name: str, plan: Plan, targets: Sequence[str]) -> Kernel:
    recipe, constants = plan._recipe, tuple(plan._given)
    elsewhere = replace(recipe, schedule=for_any_target(recipe.schedule))
    weights = constants or PRIMITIVES[recipe.primitive].weights

    def is_own(target: Target) -> bool:
        return target.serving(recipe.problem).name == plan._job.target.name

    if elsewhere != recipe and not any(is_own(TARGETS[target]) for target in targets):
        own = plan._job.target.name
        warnings.warn(f"the knobs of {name!r} are for {own}, which is not built", stacklevel=4)
    jobs = {
        target.name: (recipe if is_own(target) else elsewhere).job(constants, target)
        for target in map(TARGETS.__getitem__, targets)
    }
    return Kernel(name, recipe, weights, jobs)

"""The targets. Each module here that defines a `TARGET` is one, and nothing else lists them."""

import importlib
import pkgutil

from hlprims.runtime import cpu
from hlprims.schedules.targets.target import Target

__all__ = ["TARGETS", "Target"]


def _discover() -> list[Target]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = [m.TARGET for m in map(importlib.import_module, names) if hasattr(m, "TARGET")]
    found.sort(key=lambda target: (len(target.cpu_features), target.name))
    for target in found:
        cpu.add_isa(target.name, target.cpu_features, target.wins_on, target.bases)
    return found


TARGETS = {target.name: target for target in _discover()}
"""The one that asks the most of a CPU comes last. It is the best, if it has its `wins_on`."""

"""The targets. Each module here that defines a `TARGET` is one, and nothing else lists them."""

import importlib
import pkgutil

from hlprims.runtime import cpu
from hlprims.schedules.targets.target import Target

__all__ = ["TARGETS", "Target"]


def _discover() -> list[Target]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = [m.TARGET for m in map(importlib.import_module, names) if hasattr(m, "TARGET")]
    found.sort(key=lambda t: (t.architecture.name, len(t.cpu_features), t.name))
    for t in found:
        cpu.add_isa(t.name, t.architecture.name, t.cpu_features, t.wins_on, t.bases)
    return found


TARGETS = {target.name: target for target in _discover()}
"""Of an architecture's, the one that asks the most comes last. It is the best, given `wins_on`."""

"""The targets. Each module here that defines a `TARGET` is one, and nothing else lists them."""

import importlib
import pkgutil

from hlprims.runtime import cpu
from hlprims.schedules.targets.target import Target

__all__ = ["TARGETS", "Target"]


def _discover() -> list[Target]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = [m.TARGET for m in map(importlib.import_module, names) if hasattr(m, "TARGET")]
    return sorted(found, key=lambda target: (len(target.cpu_features), target.name))


TARGETS = {target.name: target for target in _discover()}
"""The best comes last: that which asks the most of a CPU."""

cpu.ISAS.update({name: target.cpu_features for name, target in TARGETS.items()})

"""The primitives. Each folder holds public functions, a registry entry and a NumPy reference."""

import importlib
import pkgutil

from hlprims.ops import phrases as phrases

# Importing an entry registers it. Some have no public function, and serve only models.
for _found in pkgutil.iter_modules(__path__):
    if _found.ispkg:
        importlib.import_module(f"{__name__}.{_found.name}.entry")

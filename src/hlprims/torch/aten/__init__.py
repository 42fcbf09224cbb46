"""ATen's operations. Each is a function that builds its result with `graph.ops`."""

from hlprims.torch.aten import arithmetic, layers, shapes
from hlprims.torch.aten.table import LAYERS, OPERATORS, Call

__all__ = ["LAYERS", "OPERATORS", "Call", "arithmetic", "layers", "shapes"]

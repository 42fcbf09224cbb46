"""Every primitive and pass, registered once."""

from hlprims.registry import conv, reorder
from hlprims.registry.primitive import Primitive

PRIMITIVES: dict[str, Primitive] = {
    entry.name: entry
    for entry in (
        conv.CONV,
        conv.CONV_BACKWARD_DATA,
        conv.CONV_BACKWARD_WEIGHTS,
        reorder.REORDER,
    )
}

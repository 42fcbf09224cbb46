"""A program as a table: what runs where, and for how long."""

from collections.abc import Sequence

from torch import Tensor
from torch.fx import Node

from hlprims.torch.nodes import example, name_of
from hlprims.torch.program import Program, Step


def summary(program: Program) -> str:
    shown = [step for step in program.steps if _is_shown(step)]
    layers = [step for step in shown if step.mapped]
    mapped = sum(len(step.nodes) for step in layers)
    return (
        f"{mapped} operations in {len(layers)} kernels, {len(shown) - len(layers)} left to PyTorch"
    )


def table(program: Program, seconds: Sequence[float] = ()) -> str:
    rows = [["layer", "operations", "result", "runs on", "ms"]]
    between = 0.0
    for step, time in zip(program.steps, seconds or [0] * len(program.steps), strict=True):
        if not _is_shown(step):
            between += time
            continue
        operations = " + ".join(name_of(node) or node.name for node in step.nodes)
        shape = "x".join(str(example(size)) for size in step.nodes[-1].meta["val"].shape)
        place = "hlprims" if step.mapped else ": ".join(filter(None, ["PyTorch", step.note]))
        rows.append([_module_of(step.nodes[0]), operations, shape, place, f"{time * 1e3:.3f}"])
    if seconds:
        rows.append(["", "changes of layout, and the rest", "", "", f"{between * 1e3:.3f}"])
        rows.append(["", "total", "", "", f"{sum(seconds) * 1e3:.3f}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1]) * bool(seconds)])
        for row in rows
    )
    return "\n".join([*map(str.rstrip, lines), summary(program)])


def _is_shown(step: Step) -> bool:
    """Leave out conversions, and arithmetic on sizes."""
    if not step.nodes:
        return False
    value = step.nodes[-1].meta.get("val")
    return isinstance(value, Tensor)


def _module_of(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return "".join(paths[-1:]).removeprefix("model").removeprefix(".")

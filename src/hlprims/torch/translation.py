"""A capture's nodes as values of our graph, whose sizes may be expressions."""

import copy
import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate

from hlprims.graph.ir import Origin, UnsupportedError, Value, constant, name_nodes
from hlprims.problems import dims, guards
from hlprims.problems.checks import MAX_EXTENT, MAX_RANK
from hlprims.problems.scalar import DTYPES
from hlprims.torch import registered, tensors
from hlprims.torch.aten import LAYERS, OPERATORS, Call
from hlprims.torch.capture import Capture
from hlprims.torch.nodes import arguments, module_of, name_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ON_SIZES: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Min": dims.minimum,
    "Max": dims.maximum,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Pow": lambda base, exponent: math.prod([base] * exponent),
}
"""SymPy's functions that a `Dim` follows."""


class Sizes:
    """All that follows from the weights and from the sizes of the inputs, with no activation."""

    def __init__(self, capture: Capture, free: Sequence[int]) -> None:
        self.capture, self.free = capture, free
        """The value of each of the capture's symbols."""
        self._places = {size.node.expr: place for place, size in enumerate(capture.symbols)}
        self._values: dict[Node, Any] = {}
        self.known: set[Node] = set()
        self.varying: set[Node] = set()
        """Those of the known that follow a free size."""
        for node in capture.nodes:
            if isinstance(value := node.meta.get("val"), SYMBOLIC):
                symbols = value.node.expr.free_symbols
                is_known, varies = symbols <= self._places.keys(), bool(symbols)
            else:
                is_known = capture.is_pure(node) and self.known.issuperset(node.all_input_nodes)
                varies = not self.varying.isdisjoint(node.all_input_nodes)
            if is_known or (name_of(node) == "sym_size" and isinstance(value, int)):
                self.known.add(node)
                self.varying.update([node] * varies)

    def at(self, free: Sequence[int]) -> Self:
        """Return the same for other sizes, with only the constants that varying values read."""
        other = copy.copy(self)
        fixed = (node for node in self._values if node not in self.varying)
        kept = {n: self._values[n] for n in fixed if not self.varying.isdisjoint(n.users)}
        other.free, other._values = free, kept
        return other

    def is_constant(self, node: Node) -> bool:
        """A tensor that follows a symbol is worked out by PyTorch, whenever that size changes."""
        is_late = node in self.varying and isinstance(node.meta.get("val"), Tensor)
        return node in self.known and not (is_late and not dims.are_fixed(self.free))

    def value(self, node: Node) -> Any:
        """Return that of a known node."""
        if isinstance(traced := node.meta.get("val"), SYMBOLIC) or name_of(node) == "sym_size":
            return self.number(traced)
        if node not in self._values:
            if node.op == "get_attr":
                self._values[node] = self.capture.fold(node)
            else:
                args, kwargs = map_arg((node.args, node.kwargs), self.value)
                with self.capture.autocast(node):
                    self._values[node] = node.target(*args, **kwargs)
        return self._values[node]

    def number(self, size: Any) -> Any:
        if not isinstance(size, SYMBOLIC):
            return size
        found = self._evaluated(size.node.expr)
        return found if isinstance(found, dims.Dim) else size.node.pytype(found)

    def _evaluated(self, expr: Any) -> Any:
        if expr in self._places:
            return self.free[self._places[expr]]
        if expr.is_Integer:
            return int(expr)
        if type(expr).__name__ in _ON_SIZES and all(e.is_integer for e in (expr, *expr.args)):
            return functools.reduce(_ON_SIZES[type(expr).__name__], map(self._evaluated, expr.args))
        if not expr.free_symbols <= self._places.keys():
            raise UnsupportedError("a size depends on the values of a tensor")
        # `int` leaves a guard, so the plan holds only at this size.
        return expr.xreplace({each: int(self._evaluated(each)) for each in expr.free_symbols})

    def like(self, traced: Any) -> Value:
        """Return an input of our graph for a tensor that PyTorch traced."""
        if not isinstance(traced, Tensor):
            raise UnsupportedError("it involves a value that is not a tensor, and changes")
        dtype = str(traced.dtype).removeprefix("torch.")
        if dtype not in DTYPES or traced.device.type != "cpu":
            raise UnsupportedError(
                f"it is {dtype} on {traced.device.type}, for which there is no kernel"
            )
        shape = tuple(map(self.number, traced.shape))
        if traced.layout != torch.strided or not all(shape):
            raise UnsupportedError("a tensor is sparse or empty")
        if len(shape) > MAX_RANK:
            raise UnsupportedError(f"a tensor has more than {MAX_RANK} axes")
        return Value(shape, dtype)


class Translation:
    """What a node reads becomes an input, unless it is known, was added, or is in `inlined`."""

    def __init__(self, sizes: Sizes, inlined: Collection[Node] = ()) -> None:
        self.sizes, self.inlined = sizes, inlined
        self.inputs: dict[Node, Value] = {}
        self._values: dict[Node, Any] = {}

    def read(self, node: Node) -> Any:
        if node not in self._values:
            if self.sizes.is_constant(node):
                self._values[node] = map_aggregate(self.sizes.value(node), _constant)
            elif node in self.inlined:
                self.add(node)
            else:
                self._values[node] = self.inputs[node] = self.sizes.like(node.meta.get("val"))
        return self._values[node]

    def add(self, node: Node) -> None:
        if node.target is operator.getitem:
            self._values[node] = self.read(node.args[0])[node.args[1]]
            return
        traced, name = node.meta.get("val"), name_of(node)
        if node.target in registered.REGISTERED and (
            results := registered.translated(node, map_arg(arguments(node), self.read))
        ):
            wanted = list(
                map(self.sizes.like, traced if isinstance(traced, list | tuple) else [traced])
            )
            if not _are_alike(results, wanted):
                found, due = ([(v.shape, v.dtype) for v in each] for each in (results, wanted))
                raise UnsupportedError(f"its registered function gives {found}, and not {due}")
        else:
            results = self._built_in(node, name)
        name_nodes(results, Origin(module_of(node), name or node.target._opname))
        self._values[node] = results if isinstance(traced, list | tuple) else results[0]

    def _built_in(self, node: Node, name: str) -> list[Value]:
        if name not in OPERATORS:
            raise UnsupportedError("there is no kernel for it")
        traced = node.meta.get("val")
        is_list = isinstance(traced, list | tuple)
        wanted = list(
            map(
                self.sizes.like,
                traced[:1] if _gives_statistics(node) else traced if is_list else [traced],
            )
        )
        if name not in LAYERS and wanted[0].size > MAX_EXTENT:  # A layer checks its own limits.
            raise UnsupportedError(f"it has more than {MAX_EXTENT} elements")
        given = map_arg(arguments(node), self.read)
        made = OPERATORS[name](Call(name, given, [each.shape for each in wanted], wanted[0].dtype))
        results = [made] if isinstance(made, Value) else list(made)
        if not _are_alike(results, wanted):
            raise UnsupportedError("this form of it has no kernel")
        return results


def _are_alike(results: Sequence[Value], wanted: Sequence[Value]) -> bool:
    return len(results) == len(wanted) and all(
        a.dtype == b.dtype and guards.agree(a.shape, b.shape)
        for a, b in zip(results, wanted, strict=True)
    )


def _gives_statistics(node: Node) -> bool:
    """A decomposed norm or pooling has further results, which nothing may read."""
    if not name_of(node).endswith(("norm", "no_training", "with_indices")):
        return False
    is_list = isinstance(node.meta["val"], list | tuple)
    if is_list and any(user.args[1] and user.users for user in node.users):
        raise UnsupportedError("its statistics or its indices are used")
    return is_list


def _constant(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.layout != torch.strided or value.device.type != "cpu" or value.is_quantized:
        raise UnsupportedError("a weight is sparse or quantised, or is not on the CPU")
    return constant(tensors.array_of(value.resolve_conj()))

"""Einstein's sums as transposes, reductions and matrix products."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hlprims.graph import ops
from hlprims.graph.ir import Value
from hlprims.problems import guards


class _Term(NamedTuple):
    letters: str
    value: Value

    def sizes(self, letters: str) -> list[int]:
        return [self.value.shape[self.letters.index(letter)] for letter in letters]

    def arranged(self, letters: str) -> Value:
        return ops.transpose(self.value, list(map(self.letters.index, letters)))

    def diagonal(self) -> "_Term":
        """Return it with one axis for each letter."""
        letter = next((k for k in self.letters if self.letters.count(k) > 1), "")
        if not letter:
            return self
        order = sorted(range(len(self.letters)), key=lambda axis: self.letters[axis] == letter)
        turned = ops.transpose(self.value, order)
        *others, rows, size = turned.shape
        if not guards.agree([rows], [size]):
            raise ValueError(f"the axes {letter!r} have sizes {rows} and {size}")
        squares = ops.reshape(turned, (*others, size * size))
        letters = "".join(self.letters[axis] for axis in order[:-1])
        return _Term(letters, ops.take(squares, ops.arange(size, 0, size + 1), -1)).diagonal()

    def summed(self, kept: Collection[str]) -> "_Term":
        axes = [axis for axis, letter in enumerate(self.letters) if letter not in kept]
        return _Term(_among(self.letters, kept), ops.reduce(self.value, "sum", axes, False))


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    given, arrow, result = "".join(equation.split()).partition("->")
    terms = []
    for letters, value in zip(given.split(","), operands, strict=True):
        # The axes of an ellipsis are numbered from the last, since that is how they broadcast.
        letters = letters.replace("...", "9876543210"[10 - (value.ndim - len(letters) + 3) :])
        if len(letters) != value.ndim:
            raise ValueError(f"{equation!r} does not fit an operand of shape {value.shape}")
        terms.append(_Term(letters, value))
    every = "".join(term.letters for term in terms)
    if not arrow:
        result = "..." + "".join(sorted(k for k in every if k.isalpha() and every.count(k) == 1))
    result = result.replace("...", _among("9876543210", every))
    if not set(result) <= set(every):
        raise ValueError(f"the result of {equation!r} has an axis that no operand has")
    total, *terms = (term.diagonal() for term in terms)
    while terms:
        total = _product(total, terms.pop(0), result + "".join(term.letters for term in terms))
    return total.summed(result).arranged(result)


def _product(a: _Term, b: _Term, kept: str) -> _Term:
    # An axis of 1 broadcasts, so the other side may as well be summed alone.
    a, b = (t.summed(kept + "".join(k for k in t.letters if t.sizes(k) != [1])) for t in (a, b))
    a, b = a.summed(kept + b.letters), b.summed(kept + a.letters)
    shared = _among(a.letters, b.letters)
    batch = _among(shared, kept)
    inner, rows, columns = (
        _among(x, set(x) - set(y))
        for x, y in ((shared, batch), (a.letters, shared), (b.letters, shared))
    )

    def matrices(term: _Term, first: str, second: str) -> Value:
        shape = (*term.sizes(batch), *(math.prod(term.sizes(group)) for group in (first, second)))
        return ops.reshape(term.arranged(batch + first + second), shape)

    if not guards.agree(a.sizes(inner), b.sizes(inner)):
        raise ValueError(
            f"the summed axes {inner!r} have sizes {a.sizes(inner)} and {b.sizes(inner)}"
        )
    product = ops.matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    shape = (*product.shape[:-2], *a.sizes(rows), *b.sizes(columns))
    return _Term(batch + rows + columns, ops.reshape(product, shape))


def _among(letters: str, others: Collection[str]) -> str:
    return "".join(letter for letter in letters if letter in others)

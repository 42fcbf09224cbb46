"""Sizes as expressions of symbols, such as `(height + 1) // 2`.

A `Dim` stands wherever an int does. It is a polynomial in normal form, so `==` and `!=` compare the
expressions and cost nothing: code that lays out memory treats a symbol as unlike any other size.
Any other question, such as `<`, truth or `int()`, goes to `guards`.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from hlprims.problems.caching import cached_property

LARGEST = 2**63 - 1
_remembered = functools.lru_cache(4096, typed=True)
"""Planning works out the same few strides again and again."""


class Atom(NamedTuple):
    """A symbol, or else a floor quotient, a minimum or a maximum. Its text orders it."""

    text: str
    typical: int
    least: int
    most: int
    stage: int
    """0 if the inputs settle it. Otherwise it is known after the step of this number has run."""
    operator: str = ""
    operands: tuple[int, ...] = ()


Terms = Mapping[tuple[Atom, ...], int]
"""The coefficient of each product of atoms."""
OPERATIONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "//": operator.floordiv,
    "min": min,
    "max": max,
}


class Oracle(Protocol):
    replacements: dict[Atom, int]

    def is_at_least_zero(self, size: int) -> bool: ...
    def equal(self, a: int, b: int) -> bool: ...
    def pinned(self, size: int) -> int: ...


ORACLE = ContextVar[Oracle]("the guards that are being recorded")

if TYPE_CHECKING:
    _Int = int
else:
    _Int = object


class Dim(_Int):
    """Arithmetic gives a plain int wherever the symbols cancel."""

    terms: Terms
    _hash: int

    def __add__(self, other: int) -> int:
        return _sum(self, other)

    def __mul__(self, other: int) -> int:
        return _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(other, self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __ge__(self, other: int) -> bool:
        return _is_at_least_zero(self - other)

    def __le__(self, other: int) -> bool:
        return _is_at_least_zero(other - self)

    def __lt__(self, other: int) -> bool:
        return not self >= other

    def __gt__(self, other: int) -> bool:
        return not self <= other

    def __bool__(self) -> bool:
        return self.bounds[0] > 0 or not ORACLE.get().equal(self, 0)

    def __index__(self) -> int:
        return ORACLE.get().pinned(self)

    def __repr__(self) -> str:
        """It reads the same in Python and, with `/` for `//`, in C."""
        text = ""
        for atoms, count in sorted(self.terms.items(), key=lambda t: (t[1] < 0, not t[0], t[0])):
            factors = [str(abs(count))] * (abs(count) != 1 or not atoms) + [a.text for a in atoms]
            if len(factors) > 1 or (count < 0 and not text):
                factors = [f"({factor})" if "//" in factor else factor for factor in factors]
            text += f" {'-' if count < 0 else '+'} {' * '.join(factors)}"
        return text.removeprefix(" + ").strip()

    def __reduce__(self) -> tuple[Any, ...]:
        return of_terms, (self.terms,)  # The hash of text differs between processes.

    @cached_property
    def typical(self) -> int:
        return sum(n * math.prod(a.typical for a in atoms) for atoms, n in self.terms.items())

    @cached_property
    def generic(self) -> int:
        return int(evaluate(self, lambda atom: max(atom.typical, 2)))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = 0
        for atoms, count in self.terms.items():
            ends = [count]
            for atom in atoms:
                ends = [end * factor for end in ends for factor in (atom.least, atom.most)]
            low, high = low + min(ends), high + max(ends)
        return low, high


def symbol(name: str, typical: int, least: int = 0, most: int = LARGEST, stage: int = 0) -> int:
    return of_atom(Atom(name, typical, least, most, stage))


def of_atom(atom: Atom) -> int:
    return of_terms({(atom,): 1})


def atom_of(size: int) -> Atom:
    """Return the one atom that a symbol is."""
    ((atom,),) = terms_of(size)
    return atom


def of_terms(terms: Terms) -> int:
    terms = {atoms: count for atoms, count in terms.items() if count}
    if not any(terms):
        return terms.get((), 0)
    made = Dim()
    made.terms, made._hash = terms, hash(frozenset(terms.items()))
    return made


def terms_of(size: int) -> Terms:
    return size.terms if isinstance(size, Dim) else {(): operator.index(size)}


def typical(size: int) -> int:
    return size.typical if isinstance(size, Dim) else size


def generic(size: int) -> int:
    """Return a typical value at which no symbol is 0 or 1, so that strides keep their order."""
    return size.generic if isinstance(size, Dim) else size


def bounds(size: int) -> tuple[int, int]:
    return size.bounds if isinstance(size, Dim) else (size, size)


def stage(size: int) -> int:
    return max((atom.stage for atoms in terms_of(size) for atom in atoms), default=0)


def are_fixed(sizes: Iterable[Any]) -> bool:
    return not any(isinstance(size, Dim) for size in sizes)


def symbols(size: int) -> Iterator[Atom]:
    for atom in (atom for atoms in terms_of(size) for atom in atoms):
        yield from (s for each in atom.operands for s in symbols(each)) if atom.operator else [atom]


def evaluate(
    size: int, value: Callable[[Atom], Any], operations: Mapping[str, Any] = OPERATIONS
) -> Any:
    """The values of the symbols may be ints, arrays or Halide's, given their `operations`."""

    def of(atom: Atom) -> Any:
        given = (evaluate(each, value, operations) for each in atom.operands)
        return operations[atom.operator](*given) if atom.operator else value(atom)

    if not isinstance(size, Dim):
        return size
    return sum(math.prod(map(of, atoms), start=count) for atoms, count in size.terms.items())


def at(size: int, values: Mapping[str, int]) -> int:
    """Symbols that are not named keep their typical values."""
    return int(evaluate(size, lambda atom: values.get(atom.text, atom.typical)))


class Affine(NamedTuple):
    """`(factor * size + offset) // divisor`, for the symbol of this label."""

    label: str
    offset: int = 0
    divisor: int = 1
    factor: int = 1


def affine(size: int) -> Affine | None:
    dividend, divisor = size, 1
    for atom in (atom for atoms in terms_of(size) for atom in atoms):
        if atom.operator == "//" and are_fixed(atom.operands[1:]):
            divisor = atom.operands[1]
            dividend = atom.operands[0] + (size - of_atom(atom)) * divisor
    terms = dict(terms_of(dividend))
    offset = terms.pop((), 0)
    match [*terms.items()]:
        case [((Atom(operator="") as atom,), factor)]:
            return Affine(atom.text, offset, divisor, factor)
    return None


def substituted(size: int, replacements: Mapping[Atom, int]) -> int:
    def of(atom: Atom) -> int:
        if atom in replacements or not atom.operator:
            return replacements.get(atom, of_atom(atom))
        return _BUILDERS[atom.operator](
            *(substituted(each, replacements) for each in atom.operands)
        )

    if not (isinstance(size, Dim) and replacements):
        return size
    return sum(math.prod(map(of, atoms), start=count) for atoms, count in size.terms.items())


def minimum(a: int, b: int) -> int:
    return _extreme("min", a, b)


def maximum(a: int, b: int) -> int:
    return _extreme("max", a, b)


@_remembered
def _sum(a: Dim, b: int) -> int:
    terms = dict(a.terms)
    for atoms, count in terms_of(b).items():
        terms[atoms] = terms.get(atoms, 0) + count
    return of_terms(terms)


@_remembered
def _product(a: Dim, b: int) -> int:
    terms: dict[tuple[Atom, ...], int] = {}
    for theirs, factor in terms_of(b).items():
        for ours, count in a.terms.items():
            atoms = tuple(sorted(ours + theirs))
            terms[atoms] = terms.get(atoms, 0) + count * factor
    return of_terms(terms)


def _is_at_least_zero(size: int) -> bool:
    low, high = bounds(size)
    return low >= 0 or (high >= 0 and ORACLE.get().is_at_least_zero(size))


def _extreme(name: str, a: int, b: int) -> int:
    low, high = bounds(a - b)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (name == "max") else b
    a, b = sorted((a, b), key=repr)
    return _operation(f"{name}({a}, {b})", name, a, b, map(OPERATIONS[name], bounds(a), bounds(b)))


def _quotient(a: int, b: int) -> int:
    if isinstance(b, Dim):
        if (exact := _exact_quotient(a, b)) is not None:
            return exact
        if b <= 0:
            return a // b.__index__()
        ends = (end // max(divisor, 1) for end in bounds(a) for divisor in b.bounds)
        return _operation(f"{_grouped(a)} // {_grouped(b)}", "//", a, b, ends)
    if b < 0:
        return -a // -b
    whole = of_terms({k: n // b for k, n in terms_of(a).items() if not (k and n % b)})
    rest = a - whole * b
    if not isinstance(rest, Dim):
        return whole
    common = math.gcd(b, *(count for atoms, count in rest.terms.items() if atoms))
    terms, b = {atoms: count // common for atoms, count in rest.terms.items()}, b // common
    rest, offset = of_terms(terms), terms.pop((), 0)
    ((inner, *others), count), *more = terms.items()
    if (
        inner.operator == "//"
        and count == 1
        and not (others or more)
        and are_fixed(inner.operands[1:])
    ):
        dividend, divisor = inner.operands
        return whole + (dividend + offset * divisor) // (divisor * b)
    return whole + _operation(
        f"{_grouped(rest)} // {b}", "//", rest, b, (end // b for end in bounds(rest))
    )


def _exact_quotient(a: int, b: Dim) -> int | None:
    """Divide polynomials as by hand, the term of the highest degree first."""

    def leading(size: int) -> tuple[tuple[Atom, ...], int]:
        return max(terms_of(size).items(), key=lambda term: (len(term[0]), term[0]))

    (factors, divisor), quotient = leading(b), 0
    while a != 0:
        atoms, count = leading(a)
        left = list(atoms)
        for factor in factors:
            if factor not in left or count % divisor:
                return None
            left.remove(factor)
        term = of_terms({tuple(left): count // divisor})
        quotient, a = quotient + term, a - term * b
    return quotient


def _operation(text: str, name: str, a: int, b: int, ends: Iterable[int]) -> int:
    low, *_, high = sorted(ends)
    value = OPERATIONS[name](typical(a), typical(b))
    atom = Atom(text, value, low, high, max(stage(a), stage(b)), name, (a, b))
    oracle = ORACLE.get(None)
    if low == high:
        return low
    return oracle.replacements[atom] if oracle and atom in oracle.replacements else of_atom(atom)


def _grouped(size: int) -> str:
    return f"({size})" if " " in str(size) else str(size)


_BUILDERS: Mapping[str, Callable[..., int]] = {
    "//": operator.floordiv,
    "min": minimum,
    "max": maximum,
}

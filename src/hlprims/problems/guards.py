"""Questions about sizes that are expressions.

Code that must branch asks, gets the answer for the typical sizes, and leaves a guard. What it
builds then holds for all the sizes that keep those guards. Two sizes that are found equal become
one expression from there on, so that shapes can be compared as they are written.
"""

import contextlib
import copy
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from hlprims.problems import dims
from hlprims.problems.dims import Atom, Dim

Result = TypeVar("Result")


class Guards:
    def __init__(self, is_guess: bool = False, observed: Mapping[str, int] | None = None) -> None:
        self.observed = observed or {}
        """The values that a run gave to symbols that steps bind, which makes those typical."""
        self.guesses: dict[str, int] = {}
        """For others of those, in place of a typical value at which planning has failed."""
        self.stages = 0
        self.is_guess = is_guess
        """Whether the typical sizes were made up, and so yield to any equation that must hold."""
        self.conditions: dict[int, None] = {}
        """Each is at least 0."""
        self.replacements: dict[Atom, int] = {}
        self.has_pins = False
        """Whether some code could work only with a number, and so took a size's typical value."""
        self.latest: int = 0
        """The size that was last asked about, which is to blame if an error follows."""
        self._simplified: dict[int, int] = {}
        self.answers: dict[Hashable, Any] = {}
        """Of work whose questions have been recorded."""

    @contextlib.contextmanager
    def recording(self) -> Iterator["Guards"]:
        token = dims.ORACLE.set(self)
        try:
            yield self
        finally:
            dims.ORACLE.reset(token)

    def bound(self, *ranges: tuple[int, int, int]) -> list[int]:
        """Return the symbols that one step binds, for the typical, least and most value of each."""
        self.stages += 1
        made = []
        for i, (typical, least, most) in enumerate(ranges):
            name = f"size{self.stages}_{i}"
            typical = max(min(self.guesses.get(name, typical), most), least)
            made.append(
                dims.symbol(name, self.observed.get(name, typical), least, most, self.stages)
            )
        return made

    def unseen(self, size: int) -> list[Atom]:
        """Return the symbols that depend on data, and whose typical values no run has shown."""
        return [a for a in dims.symbols(size) if a.stage and a.text not in self.observed]

    def hold_at(self, values: Mapping[str, int]) -> bool:
        return all(dims.at(condition, values) >= 0 for condition in self.conditions)

    def saved(self) -> dict[str, object]:
        """Return what `vars(guards).update` takes to forget all later questions."""
        return {name: copy.copy(value) for name, value in vars(self).items()}

    def simplified(self, size: int) -> int:
        if size not in self._simplified:
            self._simplified[size] = dims.substituted(size, self.replacements)
        return self._simplified[size]

    def is_at_least_zero(self, size: int) -> bool:
        self.latest = size = self.simplified(size)
        answer = dims.typical(size) >= 0
        self.record(size if answer else -size - 1)
        return answer

    def equal(self, a: int, b: int, is_required: bool = False) -> bool:
        difference = self.simplified(a - b)
        if not isinstance(difference, Dim):
            return difference == 0
        self.latest, (low, high) = difference, difference.bounds
        solution = _solved(difference) if low <= 0 <= high else None
        is_made_up = self.is_guess or self.unseen(difference)
        if difference.typical and not (is_required and solution and is_made_up):
            self.record(dims.maximum(difference, -difference) - 1)
            return False
        if not solution and (multiple := self._as_multiple(difference)):
            self._replace(dims.of_atom(multiple[0]) - multiple[1], dict([multiple]))
            return self.equal(a, b)
        if not solution:
            # Not by `pinned`, since what stands for a symbol may hold it, as `2 * (a // 2)` does.
            atom, self.has_pins = max(dims.symbols(difference), key=lambda atom: atom.stage), True
            self._replace(dims.of_atom(atom) - atom.typical, {atom: atom.typical})
            return self.equal(a, b)
        self._replace(difference, solution)
        return True

    def _as_multiple(self, difference: Dim) -> tuple[Atom, int] | None:
        """Quotients that round in different ways agree on a multiple of their largest divisor."""
        quotients = filter(
            None, (dims.affine(dims.of_atom(a)) for t in difference.terms for a in t)
        )
        divisors = {each.label: each.divisor for each in sorted(quotients, key=lambda q: q.divisor)}
        for atom in dims.symbols(difference):
            divisor = divisors.get(atom.text, 1)
            if divisor > 1 and not atom.typical % divisor and atom not in self.replacements:
                return atom, dims.of_atom(atom) // divisor * divisor
        return None

    def _replace(self, difference: int, solution: dict[Atom, int]) -> None:
        self.record(difference)
        self.record(-difference)
        self.replacements = {
            atom: dims.substituted(old, solution) for atom, old in self.replacements.items()
        } | solution
        self._simplified, self.answers = {}, {}

    def pinned(self, size: int) -> int:
        size = self.simplified(size)
        self.has_pins |= isinstance(size, Dim)
        self.equal(size, dims.typical(size))
        # No error follows from being a number, but one may from being a guess.
        self.latest = size if self.unseen(size) else 0
        return dims.typical(size)

    def record(self, condition: int) -> None:
        if dims.bounds(condition)[0] < 0:
            self.conditions[condition] = None


@contextlib.contextmanager
def spelling_out(observed: Mapping[str, int]) -> Iterator[None]:
    """Have an error tell the numbers that a run has bound, and not their symbols."""
    try:
        yield
    except ValueError as error:
        error.args = (re.sub(r"size\d+_\d+", lambda m: str(observed.get(m[0], m[0])), str(error)),)
        raise


def current() -> Guards:
    found = dims.ORACLE.get()
    assert isinstance(found, Guards)
    return found


def simplified(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a shape with all that has been found equal since it was worked out."""
    found = dims.ORACLE.get(None)
    if not (isinstance(found, Guards) and found.replacements):
        return shape
    return tuple(map(found.simplified, shape))


def once(key: Hashable, work: Callable[[], Result]) -> Result:
    """A model repeats its layers, and the same questions would get the same answers."""
    asked = dims.ORACLE.get(None)
    answers = asked.answers if isinstance(asked, Guards) else {}
    return answers[key] if key in answers else answers.setdefault(key, work())  # type: ignore[no-any-return]


def settled(work: Callable[[], Result]) -> Result:
    """Do some work again if it has found sizes equal, since it began with them written unlike."""
    asked = dims.ORACLE.get(None)
    while True:
        before = asked and asked.replacements
        try:
            result = work()
        except (TypeError, ValueError):
            if not asked or asked.replacements is before:
                raise
        else:
            if not asked or asked.replacements is before:
                return result


def is_given(condition: int) -> bool:
    """Tell whether a size is already known to be at least 0. It leaves no guard."""
    return dims.bounds(condition)[0] >= 0 or condition in current().conditions


def equal(a: int, b: int) -> bool:
    return a == b or (not dims.are_fixed((a, b)) and current().equal(a, b))


def agree(a: Sequence[int], b: Sequence[int]) -> bool:
    """Tell whether two shapes are equal, for a caller to whom anything else is an error."""
    return len(a) == len(b) and all(
        x == y or (not dims.are_fixed((x, y)) and current().equal(x, y, is_required=True))
        for x, y in zip(a, b, strict=True)
    )


def agree_in_count(a: Sequence[int], b: Sequence[int]) -> bool:
    """Like `agree` for two shapes' counts of elements, which need not come to be written alike."""
    (difference,) = simplified((math.prod(a) - math.prod(b),))
    if isinstance(difference, Dim) and dims.stage(difference) and not _solved(difference):
        (asked := current()).record(difference)
        asked.record(-difference)
        return not difference.typical or bool(asked.unseen(difference))
    return agree([difference], [0])


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Return what NumPy's `broadcast_shapes` does."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if known == 1 or size in (1, known):
                result[axis] = size if known == 1 else known
            elif not (dims.typical(size) != 1 != dims.typical(known) and agree([size], [known])):
                if not (equal(size, known) or equal(size, 1) or equal(known, 1)):
                    equal(size, known)  # These two are to blame.
                    listed = " and ".join(str(tuple(each)) for each in shapes)
                    raise ValueError(f"the shapes {listed} do not broadcast")
                result[axis] = size if dims.typical(known) == 1 else known
    return simplified(tuple(result))


def _solved(difference: Dim) -> dict[Atom, int] | None:
    """Return the atom to give up for a difference of 0, and what then stands for it."""
    common, last = math.gcd(*difference.terms.values()), dims.stage(difference)
    terms = {atoms: count // common for atoms, count in difference.terms.items()}
    # What a later step binds can be written in terms of the earlier, and never the other way.
    solutions = [
        (atoms[0], dims.of_atom(atoms[0]) - dims.of_terms(terms) * count)
        for atoms, count in terms.items()
        if len(atoms) == abs(count) == 1 and atoms[0].stage == last
        if sum(atoms[0] in other for other in terms) == 1
    ]

    def merit(solution: tuple[Atom, int]) -> tuple[object, ...]:
        atom, size = solution
        return atom.operator in ("min", "max"), dims.bounds(size)[0] >= 0, bool(atom.operator), atom

    return dict([max(solutions, key=merit)]) if solutions else None

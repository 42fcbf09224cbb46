"""What every primitive's problem offers to the layers above."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from hlprims.problems.caching import cached_property
from hlprims.problems.sizes import symbolic
from hlprims.problems.tensor import Tensor, TooLargeError

LONG_SUM = 1 << 15
"""The terms past which a sum of products is long. No common layer has that many."""
MAX_RUN = 256
"""The parts of a long sum are added up in runs of at most so many, where float32 is accurate."""


@dataclass(frozen=True)
class Problem(ABC):
    """Shapes, types, layouts and options: all that is known of a call except the values."""

    batch: int = field(default=1, kw_only=True)
    dynamic: tuple[str, ...] = field(default=("mb",), kw_only=True)
    """The labels of the axes whose sizes a kernel learns only when it runs."""

    long_sums: bool | None = field(default=None, kw_only=True)
    """In a nominal problem, what `has_long_sums` said before the sizes were replaced."""

    checks_values: ClassVar[bool] = False
    """Whether `check_values` must see the arrays before every call."""

    @abstractmethod
    def _inputs(self) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def _outputs(self) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def __str__(self) -> str:
        """Return the problem in benchdnn's notation, followed by what that cannot say."""

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The arrays that a call takes, in order. A quantised one is followed by its parameters."""
        given = _tensors("_inputs", self._inputs())
        return tuple(part for tensor in given for part in (tensor, *tensor.parameters))

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return _tensors("_outputs", self._outputs())

    @property
    def flops(self) -> int:
        """The arithmetic of the textbook method, or 0 where moving data is the cost."""
        return 0

    @property
    def factors(self) -> tuple[Tensor, ...]:
        """For a sum of products, the data and the weights. Their type may decide the target."""
        return ()

    @property
    def rounded_to(self) -> str:
        """The integer type in which float32 factors are multiplied, if any."""
        return ""

    @property
    def row_axis(self) -> int | None:
        """An axis of the result and of the first input, in canonical form, such as -2.

        A band of the result along it reads only a band of the input, so fusion may cut it there.
        """
        return None

    @property
    def row_halo(self) -> int:
        """How many rows of the first input such a band shares with the next, or is offset by."""
        return 0

    @property
    def has_long_sums(self) -> bool:
        """Whether a result may have so many terms that one float32 accumulator loses digits."""
        return self._sums_are_long() if self.long_sums is None else self.long_sums

    def _sums_are_long(self) -> bool:
        return False

    @property
    def empty(self) -> bool:
        """Whether there is nothing to compute, so that any outputs are zeros."""
        return any(0 in tensor.shape for tensor in self.inputs + self.outputs)

    def resized(self, sizes: Mapping[str, int]) -> Self:
        """Return the problem with new sizes for those of its dynamic axes that are named.

        The sizes may be `Dim`s, so this is also the formula of any that follows from others.
        """
        return replace(self, batch=sizes.get("mb", self.batch))

    def typical_sizes(self) -> dict[str, int]:
        """Return the sizes of the dynamic axes that the rules should plan for."""
        return {label: self._typical(label) for label in self.dynamic}

    def canonical(self) -> Self:
        """Return the form that kernels are written for. Its tensors are the same bytes."""
        return self

    def nominal(self) -> Self:
        """Return the one canonical problem that stands for all sizes of the dynamic axes."""
        problem = self.canonical()
        problem = replace(problem, long_sums=problem.has_long_sums)
        sizes = problem.typical_sizes()
        while True:
            try:
                return problem.resized(sizes)
            except TooLargeError:
                # A typical volume of many channels is past the limit, where a real one is small.
                least = symbolic(problem).least_sizes()
                smaller = {label: (n + least.get(label, 1)) // 2 for label, n in sizes.items()}
                if smaller == sizes:
                    message = f"{problem} is too large to leave its sizes to run time"
                    raise TooLargeError(message) from None
                sizes = smaller

    def planned(self) -> Self:
        """Return the canonical problem by which an algorithm and its knobs are chosen."""
        return self.nominal()

    def with_dynamic_sizes(self) -> Self:
        """Return the problem with its image sizes left to run time, like its batch."""
        return self

    def with_rows(self) -> Self:
        """Return the problem with its rows kept apart in canonical form, for fusion to cut."""
        return self

    def _typical(self, label: str) -> int:
        return 1

    def check_values(self, arrays: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuse inputs whose values make no sense."""

    def check_sizes(self) -> None:
        for tensor in self.inputs + self.outputs:
            tensor.check_size()


def _tensors(method: str, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not isinstance(tensors, tuple) or any(isinstance(t.labels, str) for t in tensors):
        raise TypeError(f'{method} must return a tuple of Tensors, with labels such as ("mb",)')
    return tensors

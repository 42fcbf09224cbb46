"""What the knobs of every schedule have in common."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from hlprims.problems.checks import whole
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor, ceil_div
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.definition import AnyDefinition

TASKS = 16
"""How many tasks a rule aims at, where their bounds are fixed or set the order of a sum. It never
asks how many threads there are. The loop nests do, at run time, and cut those tasks further."""
TASK_STEPS = 4096
"""The vector multiply-adds that make a task worth handing out: about a microsecond."""
TASK_ELEMENTS = 8192
"""Likewise the elements, for a kernel that does little with each."""
SHORT_AXIS = 4
"""An axis of up to so many elements is unrolled, and vectors lie along the next."""
CACHE_LINE = 64
FLOAT_BYTES = 4
LINE = CACHE_LINE // FLOAT_BYTES
"""float32 numbers in a cache line."""
PAGE = 4096
MAX_UNROLL = 16
"""Longer code takes longer to compile, and saves next to none of a loop's overhead."""
MAX_STREAM_VECTORS = 8
"""Vectors side by side in a kernel that streams: two operations a cycle, of four cycles each."""
MAX_ELEMENTS = 1 << 24
"""In a task. Products of such a knob with a few vectors then stay within 32 bits."""

Packings: TypeAlias = "dict[str, tuple[Problem, Knobs]]"


@dataclass(frozen=True)
class Knobs(ABC):
    """A plain record of positive ints and bools. Each method gets a canonical problem."""

    algorithm: ClassVar[str] = "direct"
    """What `algorithm=` calls it."""
    is_general: ClassVar[bool] = True
    """Whether it is good for every problem that it supports. If not, `is_preferred` says when."""
    reads_bands: ClassVar[bool] = True
    """Whether Halide can tell from the algorithm which rows a band of the result reads."""

    def __post_init__(self) -> None:
        for knob in fields(self):
            value = getattr(self, knob.name)
            if knob.type is int:
                object.__setattr__(self, knob.name, whole(knob.name, value, 1))
            elif knob.type is bool and not isinstance(value, bool):
                raise TypeError(f"{knob.name} must be True or False, not {value!r}")

    @classmethod
    @abstractmethod
    def default(cls, problem: Any, target: Target) -> Self:
        """Choose from the problem, the registers and the caches."""

    @classmethod
    def source(cls, problem: Any, target: Target) -> Self:
        """Return the blocking of the kernel that this primitive re-expresses."""
        raise ValueError(f'{cls.__name__} has no source kernel; leave out schedule="source"')

    @classmethod
    @abstractmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        """Return the algorithm and the loop nest. Only this may import Halide."""

    @classmethod
    def unsupported_reason(cls, problem: Any) -> str | None:
        return None

    @classmethod
    def is_preferred(cls, problem: Any, target: Target, constants: Collection[str]) -> bool:
        """Tell whether it beats the schedules that come after it, given the constant inputs."""
        return True

    def for_auto(self, problem: Any) -> Self:
        """Return the knobs with whatever `algorithm="auto"` promises beyond their own algorithm."""
        return self

    def check(self, problem: Any, target: Target) -> None:  # noqa: B027
        """Refuse knobs that cannot work, naming the limit that they break."""

    def estimate(self, problem: Any, target: Target) -> float | None:
        """Return a call's time in the unit of `cost`, if there is a model. The tuner goes by it."""
        return None

    def band_unit(self, problem: Any) -> int:
        """Return the rows that are best computed together, or 0 if the nest needs them all."""
        return 1

    def packings(self, problem: Any, target: Target) -> Packings:
        """Return the kernels that prepare some of the inputs. A constant is prepared only once."""
        return {}


def deferred(name: str) -> Any:
    """Return a `Knobs.definition` that imports "module:NAME" of this package when it is called."""
    return classmethod(lambda _cls, _problem: pkgutil.resolve_name(f"hlprims.schedules.{name}"))


def check_registers(tile: str, needed: int, target: Target) -> None:
    if needed > target.registers:
        raise ValueError(
            f"a tile of {tile} needs {needed} vector registers, but {target.name} has "
            f"{target.registers}"
        )


def check_at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{name} must be at most {limit}, not {value}")


def vector_axis(tensor: Tensor, dynamic: Collection[str]) -> int:
    """Return the axis along which to load a tensor's vectors: the innermost, unless it is short."""
    axes = [
        digit.axis
        for digit, extent in zip(tensor.digits[::-1], tensor.extents[::-1], strict=True)
        if extent > 1 or tensor.label(digit.axis) in dynamic
    ] or [tensor.digits[-1].axis]
    first = axes[0]
    is_short = tensor.shape[first] <= SHORT_AXIS and tensor.label(first) not in dynamic
    is_whole = not tensor.digits[-1].size
    return axes[1] if is_short and is_whole and len(axes) > 1 else first


def even_part(total: int, most: int) -> int:
    """Return the size of the fewest parts, none above `most`, that share `total` about evenly."""
    return ceil_div(total, ceil_div(total, max(most, 1)))


def power_of_two(most: int) -> int:
    """Threads share so many tasks evenly, and LLVM loads so many lanes without widening them."""
    return 1 << max(most.bit_length() - 1, 0)


def largest_divisor(number: int, most: int) -> int:
    return next(d for d in range(max(min(number, most), 1), 0, -1) if number % d == 0)

"""A chain of post-ops on its own, in one pass."""

from dataclasses import dataclass
from typing import ClassVar

from hlprims.problems import post as posts
from hlprims.problems.strided import Strided


@dataclass(frozen=True)
class Elementwise(Strided):
    """With no post-ops, and a result of the same type, it is a copy of any type at all."""

    reduces: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = (1,) * (len(self.y.shape) - len(self.x.shape)) + self.x.shape
        if not posts.broadcasts(shape, self.y.shape):
            raise ValueError(
                f"x has shape {self.x.shape}, which does not broadcast to {self.y.shape}"
            )

    @property
    def is_copy(self) -> bool:
        return not self.post and self.x.dtype == self.y.dtype

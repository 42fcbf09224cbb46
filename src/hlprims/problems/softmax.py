"""Softmax, and its logarithm."""

from dataclasses import dataclass

from hlprims.problems.strided import Strided


@dataclass(frozen=True)
class Softmax(Strided):
    log: bool = False

    def _words(self) -> list[str]:
        return ["log"] * self.log

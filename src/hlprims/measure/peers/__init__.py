"""Other libraries to time beside ours. None is a dependency.

Each module here may hold `PEERS`, a mapping from (primitive, peer) to a function that gives that
peer's contenders for a trial: one for each layout or method that it offers.
"""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from hlprims.measure.trial import Trial
from hlprims.problems.problem import Problem


class PeerUnavailableError(Exception):
    """The peer is not installed, or cannot be loaded."""


@dataclass(frozen=True)
class Contender:
    """All set-up is done: `run` is only the call."""

    implementation: str
    run: Callable[[], object]
    results: Callable[[], Mapping[str, Any]]
    """Gives the last run's outputs by name, as plain arrays, so that the peer is checked too."""
    seconds: Callable[[], float] | None = None
    """Gives the last run's time, for a peer that is timed by its own counters."""

    def reshaped(self, problem: Problem) -> Self:
        """Return one whose results have the problem's shapes, where the peer has other axes."""
        shapes = {tensor.name: tensor.shape for tensor in problem.outputs}
        return replace(
            self, results=lambda: {k: v.reshape(shapes[k]) for k, v in self.results().items()}
        )


Peer = Callable[[Trial, int], list[Contender]]
"""Takes a trial and the number of threads."""


def peers_of(primitive: str) -> dict[str, Peer]:
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    pairs = (pair for module in modules for pair in getattr(module, "PEERS", {}).items())
    return {name: peer for (served, name), peer in pairs if served == primitive}


def import_peer(module: str) -> Any:
    if module == "openvino":  # Its model converter sends telemetry when it is imported.
        unwanted: Any = dict.fromkeys(["openvino.tools.ovc", "openvino_telemetry"])
        sys.modules.update(unwanted)
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PeerUnavailableError(f"{module} cannot be imported: {error}") from None

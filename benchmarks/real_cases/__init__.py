"""The cases of real_files.py. Each module here has `CASES`, a dict of functions by a short name.

A function takes a folder, in which it keeps the files that it makes, and returns a `Case`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = Sequence[NDArray[Any]]
Run = Callable[[Mapping[str, NDArray[Any]]], Arrays]


def onnx_runtime(model: str | Path | bytes) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return partial(onnxruntime.InferenceSession(model, options).run, None)


def largest_error(ours: Arrays, theirs: Arrays) -> float:
    """Return the norm of the difference over that of ONNX Runtime's answer, in the worst output."""
    pairs = [
        (np.asarray(a, float), np.asarray(b, float)) for a, b in zip(ours, theirs, strict=True)
    ]
    if any(a.shape != b.shape for a, b in pairs):
        return np.inf
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]))


@dataclass
class Case:
    title: str
    files: Sequence[str | Path]
    work: Callable[..., Arrays]
    """What is timed. It gets an engine's `Run` for each of the files, and returns its answer."""
    tolerance: float = 1e-4
    error: Callable[[Arrays, Arrays], float] = largest_error


def one_call(title: str, file: str | Path, inputs: Mapping[str, Any], **checks: Any) -> Case:
    return Case(title, [file], lambda run: run(inputs), **checks)


def made(path: Path, write: Callable[[str], object]) -> Path:
    """Return the path of a file, which is written only if an earlier run has not left it."""
    if not path.exists():
        write(str(path))
    return path

"""Runs a user's sample inputs through a model, to calibrate it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlprims.graph.calibration import Calibration, Observer
from hlprims.graph.ir import UnsupportedError
from hlprims.graph.model import Model
from hlprims.graph.planner import Source
from hlprims.graph.simplify import Precision


def calibrated(
    kind: type[Model], source: Source, shapes: Any, dtype: str, samples: Any
) -> Precision:
    """Return what a model of this kind takes as its type."""
    if samples is None:
        return dtype
    model = kind(source, shapes, observer := observer_for(dtype), "direct", is_eager=False)
    names = [each.name for each in model.inputs]

    def run(sample: Any) -> None:
        if not isinstance(sample, Mapping):
            sample = dict(zip(names, positional(sample, len(names)), strict=True))
        key, arrays = model._call(sample)
        for each, array in zip(source.inputs, arrays, strict=False):
            check_finite(repr(each.name), array)
        observer.record(model._run(key, arrays)[1])

    return observe(observer, samples, run)


def observer_for(dtype: str) -> Observer:
    if dtype != "int8":
        raise ValueError(f"calibration is only for the dtype int8, and not for {dtype}")
    return Observer()


def observe(observer: Observer, samples: Any, run: Callable[[Any], object]) -> Calibration:
    """Read the samples once, and hold one at a time. An error names its sample."""
    index = None
    for index, sample in enumerate(_iterable(samples)):
        try:
            run(sample)
        except UnsupportedError:
            raise
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"calibration sample {index}: {error}") from error
    if index is None:
        raise ValueError("calibration is empty: it needs at least one sample")
    return observer.calibration()


def positional(sample: Any, count: int) -> Sequence[Any]:
    """Return a sample's inputs. A data loader's labels, which follow those, are left out."""
    items = sample if isinstance(sample, list | tuple) else [sample]
    if len(items) < count:
        raise ValueError(f"the model takes {count} inputs, but it has {len(items)}")
    return items[:count]


def check_finite(name: str, array: Any) -> None:
    if array.shape[:1] == (0,):
        raise ValueError(f"{name} is empty")
    if "float" in array.dtype.name and not np.isfinite(array).all():
        raise ValueError(f"{name} is not finite: it has a NaN or an infinity")


def _iterable(samples: Any) -> Iterable[Any]:
    if hasattr(samples, "get_next"):  # ONNX Runtime's CalibrationDataReader has only this.
        return iter(samples.get_next, None)
    is_iterable = isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
    if not is_iterable or isinstance(samples, Mapping | str | bytes | os.PathLike):
        raise TypeError(
            "calibration must be an iterable of samples, such as [inputs], "
            f"not {type(samples).__name__}"
        )
    return samples  # type: ignore[no-any-return]

"""Reads samples of a model's inputs from a file that `np.savez` wrote."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.graph.named import Named, checked_inputs

Array = NDArray[Any]


def read(path: Path, inputs: Sequence[Named]) -> list[dict[str, Array]]:
    """It has an array for each input, by its name or in order."""
    arrays, names = _arrays(path), [each.name for each in inputs]
    if list(arrays) == [f"arr_{i}" for i in range(len(names))]:
        arrays = dict(zip(names, arrays.values(), strict=True))
    if arrays.keys() != set(names):
        raise ValueError(f"{path} has the arrays {list(arrays)}, but the model takes {names}")
    parts = {each.name: _parts(arrays[each.name], each) for each in inputs}
    counts = {name: len(each) for name, each in parts.items()}
    if not any(counts.values()):
        raise ValueError(f"{path} is empty: it needs at least one sample")
    if len(set(counts.values())) > 1:
        raise ValueError(f"{path} has other numbers of samples for each input: {counts}")
    samples = [dict(zip(names, row, strict=True)) for row in zip(*parts.values(), strict=True)]
    for index, sample in enumerate(samples):
        try:
            checked_inputs(inputs, sample)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}, sample {index}: {error}") from None
    return samples


def _arrays(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return {name: np.asarray(array) for name, array in archive.items()}
        except Exception as error:  # The archive, its compression and each header have their own.
            raise ValueError(f"{path} is damaged, or is no .npz file of numbers: {error}") from None


def _parts(array: Array, named: Named) -> list[Array]:
    """Samples are stacked along a new first axis, or joined along the input's own."""
    assert named.shape is not None
    if not array.size:
        return []
    if array.ndim == len(named.shape) + 1:
        return [array[i, ...] for i in range(len(array))]
    if array.ndim != len(named.shape) or not array.ndim:
        return [array]
    batch = max(named.shape[0][-1] if isinstance(named.shape[0], range) else named.shape[0], 1)
    return [array[start : start + batch] for start in range(0, len(array), batch)]

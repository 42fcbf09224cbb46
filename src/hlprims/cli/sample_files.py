"""Reads samples of a model's inputs from a file that `np.savez` or `np.save` wrote."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.graph.named import Named, checked_inputs

Array = NDArray[Any]


def read(path: Path, inputs: Sequence[Named]) -> list[dict[str, Array]]:
    """It has an array for each input by its name, or unnamed ones for each input in turn."""
    arrays, names = _arrays(path), [each.name for each in inputs]
    is_unnamed = list(arrays) == [f"arr_{i}" for i in range(len(arrays))]
    if arrays.keys() == set(names):
        columns = [[arrays[name]] for name in names]
    elif is_unnamed and names and len(arrays) % len(names) == 0:
        columns = [[*arrays.values()][i :: len(names)] for i in range(len(names))]
    else:
        raise ValueError(f"{path} has the arrays {list(arrays)}, but the model takes {names}")
    parts = {
        each.name: [part for array in column for part in _parts(array, each, path)]
        for each, column in zip(inputs, columns, strict=True)
    }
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
            loaded = np.load(file, allow_pickle=False)
            named = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else loaded
            return {name: np.asarray(array) for name, array in named.items()}
        except Exception as error:  # The archive, its compression and each header have their own.
            cause = str(error)
            if "pickle" in cause:  # NumPy takes any file that it does not know for a pickle.
                cause = "it holds something else, such as text, a dict or arrays of unequal shapes"
            raise ValueError(f"{path} is damaged, or is no .npz file of numbers: {cause}") from None


def _parts(array: Array, named: Named, path: Path) -> list[Array]:
    """Samples are stacked along a new first axis, or joined along the input's own."""
    assert named.shape is not None
    if not array.size:
        return []
    if array.ndim == len(named.shape) + 1:
        return [array[i, ...] for i in range(len(array))]
    if array.ndim != len(named.shape) or not array.ndim:
        return [array]
    batches = named.shape[0] if isinstance(named.shape[0], range) else [named.shape[0]]
    batch = max(batches[-1], 1)
    if len(array) > batch and (left := len(array) % batch) and left not in batches:
        raise ValueError(
            f"{path} has {len(array)} of {named.name!r}, which leaves {left} over after batches of "
            f"{batch}; give a multiple of {batch}"
        )
    return [array[start : start + batch] for start in range(0, len(array), batch)]

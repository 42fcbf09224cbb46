"""Sampling at any points, as a weight for every element of a padded axis."""

import numpy as np

from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.grid_sample import GridSample


def grid_sample(problem: GridSample, arrays: Arrays) -> tuple[Array]:
    points = np.moveaxis(arrays["grid"].astype(np.float64), -1, 0)
    points = points if problem.coordinates == "indices" else points[::-1]
    weights = [_weights(problem, *axis) for axis in zip(points, problem.size, strict=True)]
    axes = "dhw"[-len(weights) :]
    formula = f"ngc{axes},{','.join(f'ngp{axis}' for axis in axes)}->ngcp"
    y = np.einsum(formula, arrays["x"], *weights, optimize=True)
    return (y * arrays["mask"][:, :, None] if problem.has_mask else y,)


def _weights(problem: GridSample, points: Array, size: int) -> Array:
    if problem.coordinates != "indices":
        spare = 0.5 * (problem.coordinates == "edges")
        points = (points + 1) / 2 * (size - 1 + 2 * spare) - spare
    margin = int(abs(points).max(initial=0)) + 3
    reflection = "symmetric" if problem.coordinates == "edges" else "reflect"
    mode = {"zeros": "constant", "border": "edge"}.get(problem.padding, reflection)
    elements = np.pad(np.eye(size), [(margin, margin), (0, 0)], mode)  # type: ignore[call-overload]
    centres = np.rint(points) if problem.mode == "nearest" else points
    d = abs(centres[..., None] - np.arange(-margin, size + margin))
    near, far = np.polyval([1.25, -2.25, 0, 1], d), np.polyval([-0.75, 3.75, -6, 3], d)
    kernel = np.select([d < 1, d < 2], [near, far]) if problem.mode == "cubic" else (1 - d).clip(0)
    return np.asarray(kernel @ elements)

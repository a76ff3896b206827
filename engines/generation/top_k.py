"""Finding the largest values of a vocabulary-sized array without sorting it."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

_COLUMNS = 1024
_CHEAP_TO_SORT = 1024


def top_k_indices(values: Floats, count: int) -> Ids:
    """The indices, in order, of the `count` largest values and of any that tie with the last of them."""
    rows = len(values) // _COLUMNS
    if count > _COLUMNS // 4 or rows < 2:
        return np.flatnonzero(values >= _kth_largest(values, count))
    # `count` columns hold a value this large, so it is a floor; folding the rows is one quick vector pass.
    floor = _kth_largest(values[: rows * _COLUMNS].reshape(rows, _COLUMNS).max(axis=0), count)
    ids = np.flatnonzero(values >= floor)
    near = values[ids]
    return ids[near >= _kth_largest(near, count)]


def _kth_largest(values: Floats, count: int) -> np.float32:
    place = max(len(values) - count, 0)
    return np.float32(np.partition(values, place)[place])


def top_p_threshold(weights: Floats, mass: float) -> np.float32:
    """The smallest weight that is needed to reach `mass`, taking the largest first."""
    while len(weights) > _CHEAP_TO_SORT:
        pivot = weights.mean()
        is_upper = weights > pivot
        upper = weights[is_upper]
        if not 0 < len(upper) < len(weights):
            break
        upper_mass = float(upper.sum())
        if upper_mass >= mass:
            weights = upper
        else:
            weights, mass = weights[~is_upper], mass - upper_mass
    ranked = np.sort(weights)[::-1]
    return np.float32(ranked[min(int(ranked.cumsum(dtype=np.float64).searchsorted(mass)), len(ranked) - 1)])

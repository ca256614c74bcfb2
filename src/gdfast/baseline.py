"""Textbook descent in plain array code, which the demo and the benchmarks time gdfast against."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gdfast.arrays import Array


def squared_error_gradient(w: Any, X: Any, y: Any) -> Any:
    return (X @ w - y) @ X / len(y)


def shuffled_batches(
    X: Any,
    y: Any,
    size: int,
    epochs: int,
    take: Callable[[Any, Array], Any] = lambda array, rows: array.take(rows, axis=0),
) -> Iterator[tuple[Any, Any]]:
    """Batches in a new order each epoch. NumPy's `take` is faster than its indexing."""
    rng = np.random.default_rng(0)
    for _ in range(epochs):
        order = rng.permutation(len(y))
        for start in range(0, len(y), size):
            rows = order[start : start + size]
            yield take(X, rows), take(y, rows)


def descend(
    w: Any,
    batches: Iterable[tuple[Any, ...]],
    rate: float,
    optimizer: str = "gd",
    gradient: Callable[..., Any] = squared_error_gradient,
) -> Any:
    """Move `w`, an array or a tensor, by one "gd" or "adam" step for each `gradient(w, *batch)`."""
    mean, square = 0 * w, 0 * w
    for step, batch in enumerate(batches, 1):
        slope = gradient(w, *batch)
        if optimizer == "adam":
            mean += 0.1 * (slope - mean)
            square += 0.001 * (slope * slope - square)
            root = (1 - 0.999**step) ** 0.5
            w -= (rate * root / (1 - 0.9**step)) * mean / (square**0.5 + 1e-8 * root)
        else:
            w -= rate * slope
    return w


def per_sample_sgd(X: Array, y: Array, rate: float, epochs: int) -> Array:
    """`descend` by single rows, without the cost of making each one a batch."""
    rng, w = np.random.default_rng(0), np.zeros(X.shape[1], X.dtype)
    for _ in range(epochs):
        for i in rng.permutation(len(y)).tolist():
            row = X[i]
            w -= (rate * (row.dot(w) - y[i])) * row
    return w

"""`python -m gdfast`: fit a large synthetic regression, beside NumPy doing the same work."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

import gdfast
from gdfast import baseline
from gdfast.arrays import Array

T = TypeVar("T")

_NOISE = 0.1
_BATCH_SIZE = 256
_ROUNDS = 3
_PATIENCE_SECONDS = 1.0
#: NumPy takes microseconds for each per-sample step, so it is timed on this many rows only.
_PER_SAMPLE_ROWS = 100_000


class Method(NamedTuple):
    """A way to fit: in words, as `fit`'s keywords, and in NumPy."""

    description: str
    options: dict[str, Any]
    in_numpy: Callable[[Array, Array], Array]
    numpy_description: str = "the same steps"
    numpy_rows: int = sys.maxsize


def exact(n_rows: int, n_columns: int) -> Method:
    def normal_equations(X: Array, y: Array) -> Array:
        return np.linalg.solve(X.T @ X, X.T @ y)

    return Method("the automatic solver", {}, normal_equations, "the normal equations")


def batch_descent(n_rows: int, n_columns: int) -> Method:
    sharpest_curvature = (1 + (n_columns / n_rows) ** 0.5) ** 2  # Of Gaussian columns.
    rate, epochs = 0.5 / sharpest_curvature, 20
    return Method(
        f"{epochs} steps of batch descent",
        _steps(rate, epochs),
        lambda X, y: baseline.descend(np.zeros_like(X[0]), [(X, y)] * epochs, rate),
    )


def per_sample(n_rows: int, n_columns: int) -> Method:
    rate, epochs = min(5 / n_rows, 0.25 / n_columns), 3
    return Method(
        f"{epochs} epochs of shuffled per-sample SGD",
        _steps(rate, epochs, batch_size=1),
        lambda X, y: baseline.per_sample_sgd(X, y, rate, epochs),
        numpy_rows=_PER_SAMPLE_ROWS,
    )


def mini_batch(n_rows: int, n_columns: int, optimizer: str = "gd") -> Method:
    rate, epochs = min(5 * _BATCH_SIZE / n_rows, 0.25, 32 / n_columns), 3
    if optimizer == "adam":  # Its rate is a distance, and the coefficients are this small.
        rate /= n_columns**0.5

    def in_numpy(X: Array, y: Array) -> Array:
        batches = baseline.shuffled_batches(X, y, _BATCH_SIZE, epochs)
        return baseline.descend(np.zeros_like(X[0]), batches, rate, optimizer)

    return Method(
        f"{epochs} epochs of {optimizer} on shuffled batches of {_BATCH_SIZE}",
        _steps(rate, epochs, batch_size=_BATCH_SIZE, optimizer=optimizer),
        in_numpy,
    )


def _steps(rate: float, epochs: int, **options: Any) -> dict[str, Any]:
    return {"learning_rate": rate, "max_iter": epochs, "tol": None, **options}


METHODS: dict[str, Callable[[int, int], Method]] = {
    "auto": exact,
    "gd": batch_descent,
    "sgd": per_sample,
    "minibatch": mini_batch,
    "adam": lambda n_rows, n_columns: mini_batch(n_rows, n_columns, "adam"),
}


def regression(n_rows: int, n_columns: int, dtype: str, seed: int) -> tuple[Array, Array, Array]:
    """Gaussian X, noisy y, and the true coefficients."""
    rng, precision = np.random.default_rng(seed), np.dtype(dtype)
    X = rng.standard_normal((n_rows, n_columns), precision)
    truth = rng.standard_normal(n_columns, precision) / n_columns**0.5
    return X, X @ truth + _NOISE * rng.standard_normal(n_rows, precision), truth


def fastest(call: Callable[[], T], rounds: int = _ROUNDS) -> tuple[T, float]:
    """The result of `call`, and its least time in a few rounds; a slow call gets one."""
    seconds: list[float] = []
    while len(seconds) < rounds and sum(seconds) < _PATIENCE_SECONDS:
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def demonstrate(rows: int, columns: int, dtype: str, method: str, seed: int, device: str) -> None:
    chosen = METHODS[method](rows, columns)
    X, y, truth = regression(rows, columns, dtype, seed)

    def fit() -> gdfast.FitResult:
        return gdfast.fit(
            X, y, fit_intercept=False, random_state=seed, device=device, **chosen.options
        )

    def error(coef: Array) -> str:
        return f"error {np.linalg.norm(coef - truth) / np.linalg.norm(truth):.1e}"

    _show("data", f"{rows:,} x {columns:,} {dtype} ({X.nbytes / 1e6:,.1f} MB), seed {seed}")
    _show("method", f"{chosen.description}, on {device}")
    _, first_seconds = fastest(fit, rounds=1)
    result, seconds = fastest(fit)
    compiling = max(first_seconds - seconds, 0.0)
    _show("compile", f"{_duration(compiling)}  first call only; cached on disk for later runs")
    passes = f"{result.n_passes} pass{'es' * (result.n_passes != 1)} over X"
    _show("gdfast", f"{_duration(seconds)}  {error(result.coef)}  {passes}")

    timed_rows = min(rows, chosen.numpy_rows)
    coef, numpy_seconds = fastest(lambda: chosen.in_numpy(X[:timed_rows], y[:timed_rows]))
    numpy_seconds *= rows / timed_rows
    outcome = error(coef) if timed_rows == rows else f"scaled up from {timed_rows:,} rows"
    _show("NumPy", f"{_duration(numpy_seconds)}  {outcome}  {chosen.numpy_description}")
    _show("speed", f"{numpy_seconds / seconds:,.2f}x NumPy's")
    print("Errors are distances from the true coefficients, relative to their length.")


def _show(label: str, text: str) -> None:
    print(f"{label:<8} {text}", flush=True)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:9,.1f} ms"


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m gdfast",
        description="Fit a synthetic regression, beside NumPy doing the same work.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--rows", type=int, default=2_000_000, help="rows of X")
    parser.add_argument("--columns", type=int, default=50, help="columns of X")
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64", help="of X")
    parser.add_argument("--method", choices=METHODS, default="auto", help="how to fit")
    parser.add_argument("--seed", type=int, default=0, help="for the data and the shuffling")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where to fit")
    options = parser.parse_args(arguments)
    if not 1 <= options.columns <= options.rows:
        parser.exit(2, "error: --columns must be at least 1, and --rows at least as many\n")
    if options.seed < 0:
        parser.exit(2, "error: --seed must not be negative\n")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    try:
        demonstrate(**vars(options))
    except (ArithmeticError, ImportError, MemoryError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {' '.join(str(error).split()) or type(error).__name__}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

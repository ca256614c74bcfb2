"""Dask arrays and dataframes: pairing their chunks, and checking them where they lie."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from gdfast.arrays import Array
from gdfast.backends.base import Weights
from gdfast.backends.chunks import Chunks, naming_chunk
from gdfast.backends.dask import DaskRows
from gdfast.backends.host import HostRows
from gdfast.backends.matrix import HostMatrix
from gdfast.backends.threads import thread_count
from gdfast.loading import host, inputs
from gdfast.loading.dataset import Dataset
from gdfast.losses import BaseLoss, BinaryLoss, Multinomial, SquaredError

_JOINED_BYTES = 256 << 20  # The most that joining a chunk's columns may put in one place.
# How the tasks are named that feed a dataframe's shuffle, on disk and between workers.
_SHUFFLE_TASKS = re.compile("zpartd-|shuffle-transfer-|hash-join-transfer-")
_frame_matrix = functools.partial(inputs.as_numbers, "X")


class Chunk(NamedTuple):
    """Some rows as the user's graph made them, unchecked."""

    X: Any = None
    y: Any = None
    sample_weight: Any = None


class Survey(NamedTuple):
    """What a chunk reports before the first pass."""

    n_rows: int
    weights: Weights
    n_targets: int
    labels: Array | None
    n_stored: int | None  # If X is sparse.


def load(X: Any, y: Any, sample_weight: Any, loss: BaseLoss, n_jobs: int | None) -> Dataset:
    X, n_threads = _as_matrix(X), thread_count(n_jobs)
    get = _scheduler(X, None if n_jobs is None else n_threads)
    if _share_partitions(X, y, sample_weight):
        chunks = surveyed = _partitions(X, y, sample_weight, get)
        n_reads = 1
    else:
        n_reads = _is_frame(X) or math.isnan(X.size)
        X = _with_sizes(_as_array(X, _frame_matrix))
        chunks, without_X = _blocks(X, y, sample_weight, get)
        is_dense = isinstance(X._meta, np.ndarray)
        surveyed, n_reads = without_X if is_dense else chunks, n_reads + (not is_dense)

    reports = surveyed.gather(surveyed.each(functools.partial(_survey, loss=loss)))
    surveys = {index: survey for index, survey in reports.items() if survey is not None}
    n_rows, n_columns = sum(survey.n_rows for survey in surveys.values()), X.shape[1]
    inputs.check_shape((n_rows, n_columns))
    n_outputs = n_targets = next(iter(surveys.values())).n_targets
    classes = _classes(surveys, loss)
    if isinstance(loss, Multinomial):
        assert classes is not None
        n_outputs = len(classes)
    stored = [survey.n_stored for survey in surveys.values() if survey.n_stored is not None]

    coded = classes if isinstance(loss, Multinomial) else None
    read = functools.partial(_host_rows, chunks.read, n_columns, n_targets, coded)
    rows = DaskRows(
        replace(chunks.only(surveys), read=read),
        {index: survey.weights for index, survey in surveys.items()},
        n_columns,
        n_targets,
        _precision(X),
        sum(stored) / n_rows if stored else None,
        n_threads,
    )
    rows.n_passes = int(n_reads)
    return Dataset(rows, n_outputs, classes)


def scores(X: Any, theta: Array, dtype: Any) -> Any:
    X = _as_array(_as_matrix(X), _frame_matrix)
    inputs.check_columns(X.shape[1], theta)
    return X.map_blocks(
        functools.partial(_scores, theta, dtype),
        chunks=(X.chunks[0], (len(theta),)),
        meta=np.empty((0, 0), dtype),
        token="scores",
    )


def paired_scores(X: Any, theta: Array, y: Any, sample_weight: Any) -> list[Any]:
    """The scores, y and the weights in memory, paired as they are for a fit."""
    X = _as_matrix(X)
    inputs.check_columns(X.shape[1], theta)
    get = _scheduler(X, None)
    if _share_partitions(X, y, sample_weight):
        chunks = _partitions(X, y, sample_weight, get)
    else:
        chunks, _ = _blocks(_with_sizes(_as_array(X, _frame_matrix)), y, sample_weight, get)
    parts = chunks.gather(chunks.each(functools.partial(_scored, theta))).values()
    filled = [part for part in parts if part is not None]
    if not filled:
        raise ValueError("X has no rows")
    return [None if each[0] is None else np.concatenate(each) for each in zip(*filled, strict=True)]


def map_rows(function: Callable[[Array], Array], values: Any) -> Any:
    """Lazily apply `function`, which must accept no rows. Series and dataframes stay such."""
    if _is_frame(values):
        task = functools.partial(_map_partition, function)
        return values.map_partitions(task, meta=task(values._meta))
    values = _whole_rows(values)
    meta = function(np.empty((0, *values.shape[1:]), values.dtype))
    return values.map_blocks(
        function,
        chunks=(values.chunks[0], *((length,) for length in meta.shape[1:])),
        drop_axis=list(range(meta.ndim, values.ndim)),
        new_axis=list(range(values.ndim, meta.ndim)) or None,
        meta=meta,
    )


def weighted(factors: Any, sample_weight: Any) -> Any:
    """The product, row by row. Dask's own would pair two series by their indices."""
    if np.isscalar(sample_weight) or _share_partitions(factors, sample_weight, None):
        return factors * sample_weight
    factors = _with_sizes(_as_array(factors, np.asarray))
    return factors * _cut_like(factors, "sample_weight", sample_weight)


def unique(y: Any) -> Array:
    """The sorted distinct labels. There may be just one, but not more than the class limit."""
    y = _as_array(y, np.asarray)
    chunks = _array_chunks({"y": _whole_rows(y)}, _scheduler(y, None))
    found = chunks.gather(chunks.each(_chunk_labels)).values()
    return _merged_labels([labels for labels in found if labels is not None])


# Pairing the chunks, on the client


def _is_frame(data: Any) -> bool:
    return dask.is_dask_collection(data) and hasattr(data, "map_partitions")


def _scheduler(collection: Any, n_threads: int | None) -> Callable[..., Any]:
    """The one that `compute` would use. `n_threads` is for a local one: a cluster has its own."""
    get = dask.base.get_scheduler(collections=[collection])
    if n_threads is None or hasattr(get, "__self__"):
        return get
    return functools.partial(get, num_workers=n_threads)


def _as_matrix(X: Any) -> Any:
    """A dataframe, or a 2-d array whose chunks hold whole rows."""
    if _is_frame(X):
        return X.to_frame() if X.ndim == 1 else X
    if not isinstance(X, da.Array):
        raise TypeError(f"X must be a Dask array or dataframe, not a {type(X).__name__}")
    X = X[:, None] if X.ndim == 1 else X
    inputs.check_shape(X.shape)
    return _whole_rows(X)


def _precision(X: Any) -> np.dtype:
    """The type that the kernels will read X in."""
    empty = np.empty(0, X.dtype) if isinstance(X, da.Array) else X._meta
    return inputs.as_numbers("X", empty).dtype


def _as_array(data: Any, convert: Callable[[Any], Array]) -> Any:
    if not _is_frame(data):
        return data
    array = data.map_partitions(convert, meta=convert(data._meta), enforce_metadata=False)
    columns = [(len(data.columns),)] if data.ndim == 2 else []
    return da.Array(array.dask, array.name, (array.chunks[0], *columns), meta=array._meta)


def _with_sizes(array: Any) -> Any:
    """Unknown sizes cost a reading of the array. The user's own is left as it was."""
    return array.copy().compute_chunk_sizes() if math.isnan(array.size) else array


def _whole_rows(array: Any) -> Any:
    if array.ndim != 2:
        return array
    if math.isnan(array.shape[1]):
        array = _with_sizes(array)
    if array.numblocks[1] == 1:
        return array
    longest = max(_JOINED_BYTES // (array.shape[1] * array.itemsize), 1)
    if isinstance(array._meta, np.ndarray) and max(array.chunks[0]) > longest:
        return array.rechunk((longest, -1), method="tasks")
    return array.rechunk({1: -1}, method="tasks")


def _share_partitions(X: Any, y: Any, sample_weight: Any) -> bool:
    """Whether all are columns of one dataframe."""
    given = [X, y] if sample_weight is None or np.isscalar(sample_weight) else [X, y, sample_weight]
    if not all(map(_is_frame, given)):
        return False
    from dask.dataframe.dask_expr._expr import are_co_aligned

    return bool(are_co_aligned(*(frame.expr for frame in given)))


def _partitions(X: Any, y: Any, sample_weight: Any, get: Callable[..., Any]) -> Chunks:
    """Optimised apart, X and y could be partitioned differently, or shuffled differently."""
    together = X.map_partitions(
        Chunk, y, sample_weight, meta=np.empty(0, object), enforce_metadata=False
    )
    keys = {index: (key,) for index, key in enumerate(together.__dask_keys__())}
    return Chunks(dict(together.dask), keys, Chunk._make, get, [X, y, sample_weight])


def _blocks(X: Any, y: Any, sample_weight: Any, get: Callable[..., Any]) -> tuple[Chunks, Chunks]:
    """The chunks with X, and without it. The others are cut where X is, which stays in place."""
    others = {"y": y} if sample_weight is None else {"y": y, "sample_weight": sample_weight}
    others = {name: _cut_like(X, name, values) for name, values in others.items()}
    return _array_chunks({"X": X, **others}, get), _array_chunks(others, get)


def _shuffles(array: Any) -> set[str]:
    """The names of the shuffles that computing `array` would run."""
    names = {key[0] if isinstance(key, tuple) else key for key in getattr(array, "dask", ())}
    return {name for name in names if _SHUFFLE_TASKS.search(str(name))}


def _cut_like(X: Any, name: str, values: Any) -> Any:
    lazy = _is_frame(values) or isinstance(values, da.Array)
    values = _with_sizes(_as_array(values, np.asarray)) if lazy else np.asanyarray(values)
    if values.ndim == 0 and name == "sample_weight":
        return da.broadcast_to(values, X.shape[:1], chunks=X.chunks[:1])
    if values.ndim == 0:
        raise ValueError(f"{name} must have a value for each row, not shape ()")
    inputs.check_length(name, len(values), len(X))
    if _shuffles(X) != _shuffles(values):
        raise ValueError(
            f"X and {name} cannot be paired by position after a shuffle or a merge, whose order "
            "of rows does not repeat; pass columns of one dataframe, or persist it first"
        )
    chunks = (X.chunks[0], *values.shape[1:])
    if lazy:
        return values.rechunk(chunks, method="tasks")
    # Otherwise a cluster would be sent these values again for every pass.
    return da.from_array(values, chunks, name=False).persist()


def _array_chunks(arrays: Mapping[str, Any], get: Callable[..., Any]) -> Chunks:
    """One graph for all, so that what they share is computed once."""
    keys = [list(dask.core.flatten(array.__dask_keys__())) for array in arrays.values()]
    merged = HighLevelGraph.merge(*(array.dask for array in arrays.values()))
    graph = dict(da.Array.__dask_optimize__(merged, keys))
    read = functools.partial(_named_chunk, tuple(arrays))
    bulk = next(iter(arrays.values()))
    largest_bytes = np.nan_to_num(math.prod(bulk.chunksize)) * bulk.itemsize
    by_chunk = dict(enumerate(zip(*keys, strict=True)))
    return Chunks(graph, by_chunk, read, get, arrays.values(), largest_bytes)


def _classes(surveys: Mapping[int, Survey], loss: BaseLoss) -> Array | None:
    found = {index: s.labels for index, s in surveys.items() if s.labels is not None}
    if not found:
        return None
    labels = _merged_labels(list(found.values()))
    if isinstance(loss, Multinomial):
        inputs.check_class_count(len(labels))
        return labels
    if -1 in labels and 0 in labels:
        minus, zero = (next(i for i in found if label in found[i]) for label in (-1, 0))
        raise ValueError(
            f"y must be {loss.domain} for {type(loss).__name__}, but chunk {minus} holds -1 and "
            f"chunk {zero} holds 0"
        )
    return inputs.binary_classes(labels, labels)


def _merged_labels(found: list[Array]) -> Array:
    if not found:
        raise ValueError("y has no rows")
    return _labels(np.concatenate(found))


# On the workers, where each task takes one thread


def _named_chunk(names: tuple[str, ...], *values: Any) -> Chunk:
    return Chunk(**dict(zip(names, values, strict=True)))


def _map_partition(function: Callable[[Array], Array], partition: Any) -> Any:
    import pandas as pd

    result = function(np.asarray(partition))
    return (pd.Series if result.ndim == 1 else pd.DataFrame)(result, index=partition.index)


def _from_block(X: Any) -> Any:
    """Dask's own sparse chunks come from the `sparse` package."""
    return X.to_scipy_sparse() if hasattr(X, "to_scipy_sparse") else X


def _labels(y: Any) -> Array:
    labels = inputs.find_classes(y, len(y))[0]
    if len(labels) > inputs.MAX_CLASSES:
        inputs.check_class_count(len(labels))
    return labels


def _chunk_labels(chunk: Chunk) -> Array | None:
    return _labels(chunk.y) if len(chunk.y) else None


def _survey(chunk: Chunk, loss: BaseLoss) -> Survey | None:
    """Check y and the weights, once. None for an empty chunk."""
    n_rows = len(chunk.y)
    if n_rows == 0:
        return None
    weights = Weights.of(inputs.as_weights(chunk.sample_weight, n_rows), n_rows)
    X = _from_block(chunk.X)
    n_stored = X.nnz if inputs.is_sparse(X) else None
    if isinstance(loss, Multinomial):
        return Survey(n_rows, weights, 1, _labels(chunk.y), n_stored)
    targets = inputs.as_targets(chunk.y, n_rows, loss, np.dtype(np.float32), weighted=True)
    labels = None
    if isinstance(loss, BinaryLoss):
        labels = np.array(
            [targets.min(), targets.max()], inputs.binary_classes(chunk.y, targets).dtype
        )
    return Survey(n_rows, weights, targets.shape[1], labels, n_stored)


def _host_rows(
    read: Callable[..., Chunk], n_columns: int, n_targets: int, classes: Array | None, *values: Any
) -> HostRows:
    X, y, sample_weight = read(*values)
    X = inputs.as_matrix(_from_block(X))
    if classes is not None:
        y = np.searchsorted(classes[:-1], np.asarray(y)).astype(
            X.dtype
        )  # Never past the last class.
    # The survey has checked y against the loss, which leaves its shape.
    y = inputs.as_targets(y, X.shape[0], SquaredError(), X.dtype, weighted=False)
    if (X.shape[1], y.shape[1]) != (n_columns, n_targets):
        raise ValueError(
            f"X and y have {X.shape[1]} and {y.shape[1]} columns, not {n_columns} and {n_targets}"
        )
    return HostRows(HostMatrix(X, 1), y, inputs.as_weights(sample_weight, len(y)))


def _scored(theta: Array, chunk: Chunk) -> Chunk | None:
    """With the scores in place of X. None for an empty chunk."""
    if (n_rows := len(chunk.y)) == 0:
        return None
    scores = host.scores(_from_block(chunk.X), theta, np.float64, n_jobs=1)
    return Chunk(scores, np.asarray(chunk.y), inputs.as_weights(chunk.sample_weight, n_rows))


def _scores(theta: Array, dtype: Any, X: Any, block_id: tuple[int, ...] = (0,)) -> Array:
    if X.shape[0] == 0:
        return np.empty((0, len(theta)), dtype)
    with naming_chunk(block_id[0]):
        return host.scores(_from_block(X), theta, dtype, n_jobs=1)

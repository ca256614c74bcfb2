"""Cutting X, y, the weights and the offset into chunks of the same rows, on the client."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from gdfast.backends.chunks import Chunks
from gdfast.loading import frames, inputs
from gdfast.loading.dask import row_order, tasks
from gdfast.loading.dask.row_order import is_frame
from gdfast.loading.dataset import RowInputs

_JOINED_BYTES = 256 << 20  # The most that joining a chunk's columns may put in one place.


def scheduler(collection: Any, n_threads: int | None) -> Callable[..., Any]:
    """The one that `compute` would use. `n_threads` is for a local one: a cluster has its own."""
    get = dask.base.get_scheduler(collections=[collection])
    if n_threads is None or hasattr(get, "__self__"):
        return get
    return functools.partial(get, num_workers=n_threads)


def as_matrix(X: Any) -> Any:
    """A dataframe, or a 2-d array whose chunks hold whole rows."""
    if is_frame(X):
        return X.to_frame() if X.ndim == 1 else X
    if not isinstance(X, da.Array):
        raise TypeError(f"X must be a Dask array or dataframe, not a {type(X).__name__}")
    X = X[:, None] if X.ndim == 1 else X
    inputs.check_shape(X.shape)
    return whole_rows(X)


def precision(X: Any) -> np.dtype:
    """The type that the kernels will read X in."""
    empty = np.empty(0, X.dtype) if isinstance(X, da.Array) else X._meta
    return inputs.as_numbers("X", empty).dtype


def as_blocks(X: Any) -> Any:
    """What `as_matrix` returned, as an array. A dataframe's sparse columns stay sparse."""
    return as_array(X, frames.as_matrix)


def as_array(data: Any, convert: Callable[[Any], Any] = np.asarray) -> Any:
    return from_partitions(convert, convert(data._meta), data) if is_frame(data) else data


def from_partitions(function: Callable[..., Any], meta: Any, first: Any, *others: Any) -> Any:
    """The array of what `function` makes of co-aligned partitions. `meta` is that without rows."""
    dense = np.empty(meta.shape, meta.dtype)  # A dataframe cannot be told of sparse results.
    array = first.map_partitions(function, *others, meta=dense, enforce_metadata=False)
    chunks = (array.chunks[0], *((length,) for length in meta.shape[1:]))
    return da.Array(array.dask, array.name, chunks, meta=meta)


def with_sizes(array: Any) -> Any:
    """Unknown sizes cost a reading of the array. The user's own is left as it was."""
    return array.copy().compute_chunk_sizes() if math.isnan(array.size) else array


def whole_rows(array: Any) -> Any:
    if array.ndim != 2:
        return array
    if math.isnan(array.shape[1]):
        array = with_sizes(array)
    if array.numblocks[1] == 1:
        return array
    longest = max(_JOINED_BYTES // (array.shape[1] * array.itemsize), 1)
    if isinstance(array._meta, np.ndarray) and max(array.chunks[0]) > longest:
        return array.rechunk((longest, -1), method="tasks")
    return array.rechunk({1: -1}, method="tasks")


def paired(given: RowInputs, get: Callable[..., Any]) -> tuple[Any, Chunks, Chunks, int]:
    """X as it was cut, the chunks, those to survey, and how often all that reads X."""
    if share_partitions(*given):
        chunks = _partitions(given, get)
        return given.X, chunks, chunks, 1
    n_reads = int(is_frame(given.X) or math.isnan(given.X.size))
    X = with_sizes(as_blocks(given.X))
    # The others are cut where X is, which stays in place. An error should name one from elsewhere.
    named = sorted(given.beside_X().items(), key=lambda item: share_partitions(given.X, item[1]))
    others = {name: cut_like(X, name, values) for name, values in named}
    chunks = array_chunks({"X": X, **others}, get)
    if isinstance(X._meta, np.ndarray):  # Only a sparse X has entries to count.
        return X, chunks, array_chunks(others, get), n_reads
    return X, chunks, chunks, n_reads + 1


def share_partitions(X: Any, y: Any, *optional: Any) -> bool:
    """Whether all are columns of one dataframe."""
    given = [X, y, *(each for each in optional if each is not None and not np.isscalar(each))]
    if not all(map(is_frame, given)):
        return False
    from dask.dataframe.dask_expr._expr import are_co_aligned

    return bool(are_co_aligned(*(frame.expr for frame in given)))


def _partitions(given: RowInputs, get: Callable[..., Any]) -> Chunks:
    """Optimised apart, X and y could be partitioned differently, or shuffled differently."""
    together = given.X.map_partitions(
        RowInputs, *given[1:], meta=np.empty(0, object), enforce_metadata=False
    )
    keys = {index: (key,) for index, key in enumerate(together.__dask_keys__())}
    return Chunks(dict(together.dask), keys, RowInputs._make, get, given)


def cut_like(X: Any, name: str, values: Any) -> Any:
    lazy = is_frame(values) or isinstance(values, da.Array)
    values = with_sizes(as_array(values)) if lazy else np.asarray(inputs.unmasked(name, values))
    if values.ndim == 0 and name != "y":
        return da.broadcast_to(values, X.shape[:1], chunks=X.chunks[:1])
    if values.ndim == 0:
        raise ValueError(f"{name} must have a value for each row, not shape ()")
    inputs.check_length(name, len(values), len(X))
    row_order.check_same_shuffles(X, name, values)
    chunks = (X.chunks[0], *values.shape[1:])
    if lazy:
        return values.rechunk(chunks, method="tasks")
    # Otherwise a cluster would be sent these values again for every pass.
    return da.from_array(values, chunks, name=False).persist()


def array_chunks(arrays: Mapping[str, Any], get: Callable[..., Any]) -> Chunks:
    """One graph for all, so that what they share is computed once."""
    keys = [list(dask.core.flatten(array.__dask_keys__())) for array in arrays.values()]
    merged = HighLevelGraph.merge(*(array.dask for array in arrays.values()))
    graph = dict(da.Array.__dask_optimize__(merged, keys))
    read = functools.partial(tasks.named_chunk, tuple(arrays))
    bulk = next(iter(arrays.values()))
    largest_bytes = np.nan_to_num(math.prod(bulk.chunksize)) * bulk.itemsize
    by_chunk = dict(enumerate(zip(*keys, strict=True)))
    return Chunks(graph, by_chunk, read, get, arrays.values(), largest_bytes)

"""Dask arrays and dataframes, checked and scored where their chunks lie."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import dask
import numpy as np

from gdfast.arrays import Array
from gdfast.backends.dask import DaskRows
from gdfast.backends.threads import thread_count
from gdfast.loading import frames, inputs, labels
from gdfast.loading.dask import pairing, row_order, tasks
from gdfast.loading.dask.row_order import is_frame
from gdfast.loading.dask.tasks import Survey
from gdfast.loading.dataset import Loaded, Names, RowInputs
from gdfast.losses import BaseLoss, Multinomial


def load(given: RowInputs, loss: BaseLoss, n_jobs: int | None, columns: Names) -> Loaded:
    X, n_threads = pairing.as_matrix(given.X), thread_count(n_jobs)
    get = pairing.scheduler(X, None if n_jobs is None else n_threads)
    X, chunks, surveyed, n_reads = pairing.paired(given._replace(X=X), get)

    reports = surveyed.gather(surveyed.each(functools.partial(tasks.survey, loss=loss)))
    surveys = {index: survey for index, survey in reports.items() if survey is not None}
    n_rows, n_columns = sum(survey.n_rows for survey in surveys.values()), X.shape[1]
    inputs.check_shape((n_rows, n_columns))
    n_targets, classes = next(iter(surveys.values())).n_targets, _classes(surveys, loss)
    n_outputs = inputs.count_outputs(loss, n_targets, classes, n_columns)
    for survey in surveys.values():
        inputs.check_offset_shape((n_rows, survey.offset_width), n_outputs)
    stored = [survey.n_stored for survey in surveys.values() if survey.n_stored is not None]

    coded = classes if isinstance(loss, Multinomial) else None
    read = functools.partial(tasks.host_rows, chunks.read, n_columns, n_targets, coded, columns)
    rows = DaskRows(
        replace(chunks.only(surveys), read=read),
        {index: survey.weights for index, survey in surveys.items()},
        n_columns,
        n_targets,
        pairing.precision(X),
        sum(stored) / n_rows if stored else None,
        n_threads,
        n_reads,
    )
    return rows, classes


def scores(X: Any, theta: Array, dtype: Any, columns: Names, *offset: Any) -> Any:
    """An `offset` must be 2-d, and cut like X."""
    X = pairing.as_blocks(pairing.as_matrix(X))
    inputs.check_columns(X.shape[1], theta)
    return X.map_blocks(
        functools.partial(tasks.scores, theta, dtype, columns),
        *offset,
        chunks=(X.chunks[0], (len(theta),)),
        meta=np.empty((0, 0), dtype),
        token="scores",
    )


def offset_scores(X: Any, offset: Any, theta: Array, dtype: Any, columns: Names) -> Any:
    """The scores plus an offset, which is paired with X as it is for a fit."""
    X = pairing.as_matrix(X)
    inputs.check_columns(X.shape[1], theta)
    if pairing.share_partitions(X, offset):
        inputs.check_offset_shape((np.nan, *offset._meta.shape[1:]), len(theta))  # type: ignore[arg-type]
        score = functools.partial(tasks.scores, theta, dtype, columns)
        task, meta = (
            functools.partial(tasks.partition_scores, score),
            np.empty((0, len(theta)), dtype),
        )
        return pairing.from_partitions(task, meta, X, offset)
    X = pairing.with_sizes(pairing.as_blocks(X))
    offset = pairing.cut_like(X, "offset", offset)
    inputs.check_offset_shape(offset.shape, len(theta))
    return scores(X, theta, dtype, columns, offset[:, None] if offset.ndim == 1 else offset)


def check_pairing(given: RowInputs) -> None:
    for name, values in given.beside_X().items():
        if values is None or np.isscalar(values):
            continue
        if not dask.is_dask_collection(given.X):  # A lazy X is checked when its chunks are paired.
            row_order.check_same_shuffles(given.X, name, values)
        row_order.check_persisted(given.X, name, values)


def paired_scores(
    X: Any, theta: Array, y: Any, sample_weight: Any, read_y: Callable[[Any], Array]
) -> list[Any]:
    """The scores, y and the weights in memory, paired as they are for a fit."""
    X, columns = pairing.as_matrix(X), frames.column_names(X)
    inputs.check_columns(X.shape[1], theta)
    _, chunks, *_ = pairing.paired(RowInputs(X, y, sample_weight), pairing.scheduler(X, None))
    score = functools.partial(tasks.scored, theta, columns, read_y)
    parts = chunks.gather(chunks.each(score)).values()
    filled = [part for part in parts if part is not None]
    if not filled:
        raise ValueError("X has no rows")
    return [None if each[0] is None else np.concatenate(each) for each in zip(*filled, strict=True)]


def map_rows(function: Callable[[Array], Array], values: Any) -> Any:
    """Lazily apply `function`, which must accept no rows. Series and dataframes stay such."""
    if is_frame(values):
        task = functools.partial(tasks.map_partition, function)
        return values.map_partitions(task, meta=task(values._meta))
    values = pairing.whole_rows(values)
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
    if np.isscalar(sample_weight) or pairing.share_partitions(factors, sample_weight):
        return factors * sample_weight
    factors = pairing.with_sizes(pairing.as_array(factors))
    return factors * pairing.cut_like(factors, "sample_weight", sample_weight)


def unique(y: Any) -> Array:
    """The sorted distinct labels. There may be just one, but not more than the class limit."""
    y = pairing.as_array(y)
    chunks = pairing.array_chunks({"y": pairing.whole_rows(y)}, pairing.scheduler(y, None))
    found = chunks.gather(chunks.each(tasks.chunk_labels)).values()
    return _merged_labels([each for each in found if each is not None])


def _classes(surveys: Mapping[int, Survey], loss: BaseLoss) -> Array | None:
    found = {index: s.labels for index, s in surveys.items() if s.labels is not None}
    if not found:
        return None
    classes = _merged_labels(list(found.values()))
    if isinstance(loss, Multinomial):
        labels.check_count("y", len(classes))
        return classes
    if -1 in classes and 0 in classes:
        minus, zero = (next(i for i in found if label in found[i]) for label in (-1, 0))
        raise ValueError(
            f"y must be {loss.domain} for {type(loss).__name__}, but chunk {minus} holds -1 and "
            f"chunk {zero} holds 0"
        )
    return labels.binary_classes(classes, classes)


def _merged_labels(found: list[Array]) -> Array:
    if not found:
        raise ValueError("y has no rows")
    return tasks.distinct_labels(np.concatenate(found))

"""Refusing to pair rows by position where their order is a matter of chance.

A shuffle, which merges and sorts use too, delivers a partition's rows in another order each time
that it runs. So X and y belong together only if both came out of the same run.
"""

import re
from typing import Any

import dask
import numpy as np

# How the tasks are named that feed a dataframe's shuffle, on disk and between workers.
_SHUFFLE_TASKS = re.compile("zpartd-|shuffle-transfer-|hash-join-transfer-")
# And those that read a source, such as read_parquet, alone or fused with the steps after them.
_SOURCE_TASKS = re.compile("read|from")


def is_frame(data: Any) -> bool:
    """Whether `data` is a Dask dataframe or series."""
    return dask.is_dask_collection(data) and hasattr(data, "map_partitions")


def check_same_shuffles(X: Any, name: str, values: Any) -> None:
    """For the shuffles that computing them together would run."""
    if _shuffles(X) != _shuffles(values):
        raise ValueError(
            f"X and {name} cannot be paired by position after a shuffle or a merge, whose order "
            "of rows does not repeat; pass columns of one dataframe, or persist it first"
        )


def check_persisted(X: Any, name: str, values: Any) -> None:
    """For the shuffles that may have run already. A persisted dataframe keeps no record of them."""
    for one, other in [(X, values), (values, X)]:
        if not all(_follows(other, held) or _has_fixed_order(held) for held in _persisted(one)):
            raise ValueError(
                f"X and {name} cannot be paired by position: they were persisted or computed "
                "apart, and after a shuffle or a merge their rows would be in different orders. "
                "Persist one dataframe and pass its columns or, if the orders are known to agree, "
                "pass the Dask arrays that `.values` gives"
            )


def _shuffles(data: Any) -> set[str]:
    keys = data.dask if dask.is_dask_collection(data) else ()
    names = {key[0] if isinstance(key, tuple) else key for key in keys}
    return {name for name in names if _SHUFFLE_TASKS.search(str(name))}


def _persisted(data: Any) -> list[Any]:
    """The persisted dataframes and series that `data` is made from."""
    if not is_frame(data):
        return []
    from dask.dataframe.dask_expr import new_collection
    from dask.dataframe.dask_expr.io import FromGraph

    return [new_collection(source) for source in data.expr.find_operations(FromGraph)]


def _first_key(held: Any) -> tuple[str, int]:
    key: tuple[str, int] = held.expr.operand("keys")[0]
    return key


def _has_fixed_order(held: Any) -> bool:
    """Whether its rows are as they were read, or else sorted by an index without ties."""
    if _SOURCE_TASKS.match(_first_key(held)[0]):
        return True
    return held.known_divisions and all(_each_partition(_strictly_sorted, held))


def _follows(data: Any, held: Any) -> bool:
    """Whether `data` can be shown to have come from the same run as the persisted `held`."""
    if is_frame(data):
        sources = _persisted(data)
        return _first_key(held) in map(_first_key, sources) or any(
            any(_each_partition(_share_index, held, source))
            for source in sources
            if source.npartitions == held.npartitions
        )
    if dask.is_dask_collection(data):
        return _first_key(held) in data.dask
    if held.ndim == 1 or not hasattr(data, "iloc"):
        return False
    table = data.to_frame() if np.ndim(data) == 1 else data
    labels = list(table.columns)
    return set(labels) <= set(held.columns) and held[labels].compute().equals(table)


def _each_partition(test: Any, *frames: Any) -> tuple[bool, ...]:
    partitions = (frame.to_delayed() for frame in frames)
    return tuple(dask.compute(*map(dask.delayed(test), *partitions)))


def _strictly_sorted(partition: Any) -> bool:
    return bool(partition.index.is_monotonic_increasing and partition.index.is_unique)


def _share_index(partition: Any, other: Any) -> bool:
    """Columns taken from one partition view its index, until they move to another worker."""
    return len(partition) > 0 and partition.index.is_(other.index)

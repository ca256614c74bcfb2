"""Visiting the chunks of a Dask graph where they lie, and bringing small results home."""

import contextlib
import functools
import math
import operator
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

T = TypeVar("T")

WIDEST_MERGE = 64  # The most results that one task, or the client, combines.
# A task holds all its chunks at once, even spilled ones. This much of its memory may go to them.
_GROUP_SHARE = 0.25


@dataclass(frozen=True)
class Chunks:
    """A task graph, the keys in it that make up each chunk, and the scheduler that runs it."""

    graph: Mapping[Any, Any]
    #: By the chunk's index. The first key is that of its bulk.
    keys: Mapping[int, tuple[Any, ...]]
    #: Makes a chunk from the values of its keys, inside the task that visits it.
    read: Callable[..., Any]
    get: Callable[..., Any]
    #: A cluster forgets persisted data once nothing here refers to it, which the graph may not.
    collections: Iterable[Any]
    #: Of one chunk's bulk, or zero if that is not known.
    largest_bytes: float = 0.0

    @functools.cached_property
    def are_computed(self) -> bool:
        """Whether their bulk is held as data, as after `persist`."""
        return not any(isinstance(self.graph.get(keys[0]), Task) for keys in self.keys.values())

    def only(self, indices: Iterable[int]) -> "Chunks":
        return replace(self, keys={index: self.keys[index] for index in indices})

    def each(self, visit: Callable[[Any], T]) -> dict[int, Callable[[Any], T]]:
        """The same visit for every chunk."""
        return dict.fromkeys(self.keys, visit)

    def reduce(
        self, visits: Mapping[int, Callable[[Any], T]], combine: Callable[[T, T], T], fan_in: int
    ) -> T:
        """Run `visits[index](chunk)`, and combine the results in a tree."""
        token, graph = uuid.uuid4().hex, dict(self.graph)

        def add(kind: str, *call: Any) -> tuple[str, int]:
            key = (f"gdfast_{kind}-{token}", len(graph))
            graph[key] = Task(key, *call)
            return key

        keys = []
        for group in self.groups(visits):
            own_visits = {index: visits[index] for index in group}
            values = (List(*map(TaskRef, self.keys[index])) for index in group)
            keys.append(add("visit", _visit, self.read, combine, own_visits, *values))
        while len(keys) > fan_in:
            groups = [keys[start : start + fan_in] for start in range(0, len(keys), fan_in)]
            keys = [add("merge", _merge, combine, *map(TaskRef, group)) for group in groups]
        # A cluster's client would hash a plain dictionary, with all the data in it.
        layered = HighLevelGraph.from_collections(token, graph, dependencies=())
        result = _merge(combine, *self.get(layered, keys))
        if isinstance(result, _BadChunk):
            raise ValueError(result.message)
        return result

    def gather(self, visits: Mapping[int, Callable[[Any], T]]) -> dict[int, T]:
        """The result of each visit, which had better be small."""
        keyed = {index: functools.partial(_keyed, index, visit) for index, visit in visits.items()}
        results: dict[int, T] = self.reduce(keyed, operator.or_, WIDEST_MERGE)
        return {index: results[index] for index in visits}

    def groups(self, indices: Iterable[int]) -> list[list[int]]:
        """The chunks that each task visits: several, where one worker already holds them.

        A cluster spends about as long on handling a task as the kernels do on 100 MB.
        """
        client = getattr(self.get, "__self__", None)
        if not (hasattr(client, "who_has") and self.are_computed and self.largest_bytes):
            return [[index] for index in indices]
        assert client is not None
        bulk = {index: self.keys[index][0] for index in indices}
        holders = client.sync(client.scheduler.who_has, keys=list(bulk.values()))
        held = defaultdict(list)
        for index, key in bulk.items():
            held[min(holders.get(key, ()), default=None)].append(index)
        workers = client.scheduler_info(n_workers=-1)["workers"]
        groups = []
        for address, own in held.items():
            # Chunks that are lost, or still being made, go wherever the scheduler likes.
            count = self._n_groups(len(own), workers[address]) if address in workers else len(own)
            groups += [own[first::count] for first in range(count)]
        return sorted(groups)

    def _n_groups(self, n_chunks: int, worker: Mapping[str, Any]) -> int:
        """The same number for each of the worker's threads, and as few as its memory allows."""
        room = _GROUP_SHARE * (worker["memory_limit"] or math.inf)
        for_each_thread = math.ceil(n_chunks * self.largest_bytes / room) or 1
        return min(for_each_thread * worker["nthreads"], n_chunks)


@contextlib.contextmanager
def naming_chunk(index: int) -> Iterator[None]:
    """Say which chunk a bad value is in, since a worker counts rows from its chunk's start."""
    try:
        with np.errstate(all="ignore"):
            yield
    except ValueError as error:
        raise ValueError(f"in chunk {index}: {error}") from None


class _BadChunk(NamedTuple):
    """Bad input is a result, so that the first bad chunk is named and not the quickest."""

    position: int
    message: str


def _visit(
    read: Callable[..., Any],
    combine: Callable[[T, T], T],
    own_visits: Mapping[int, Callable[[Any], T]],
    *values: list[Any],
) -> T | _BadChunk:
    results: list[T] = []
    for (index, visit), parts in zip(own_visits.items(), values, strict=True):
        try:
            with naming_chunk(index):
                results = [functools.reduce(combine, [*results, visit(read(*parts))])]
        except ValueError as error:
            return _BadChunk(index, str(error))
    return results[0]


def _merge(combine: Callable[[T, T], T], *results: Any) -> T | _BadChunk:
    bad = [result for result in results if isinstance(result, _BadChunk)]
    return min(bad) if bad else functools.reduce(combine, results)


def _keyed(index: int, visit: Callable[[Any], T], chunk: Any) -> dict[int, T]:
    return {index: visit(chunk)}

"""The memory limit: the fastest way we know to read arrays once, on gdfast's own threads."""

import functools
import operator
import timeit

import numba
import numpy as np

from gdfast.backends.threads import fold, thread_count


def fastest_reader(*arrays):
    """A function that reads the arrays and returns their `checksum`.

    Some processors prefetch best with several streams in flight, so a trial picks how many.
    """
    readers = [functools.partial(_read, arrays, n_streams) for n_streams in (1, 2, 4, 8)]
    return min(readers, key=lambda read: min(timeit.repeat(read, number=1, repeat=4)))


def checksum(*arrays):
    """The exclusive or of all the 32-bit words."""
    return functools.reduce(operator.xor, (np.bitwise_xor.reduce(_words(a)) for a in arrays))


def _words(array):
    return array.ravel(order="K").view(np.uint32)


def _read(arrays, n_streams):
    kernel, n_threads = _kernel(n_streams), thread_count(None)

    def read_share(thread, _):
        total = 0
        for words in map(_words, arrays):
            start, stop = (len(words) * t // n_threads for t in (thread, thread + 1))
            total ^= kernel(words[start:stop])
        return total

    return fold(read_share, n_threads, n_threads, n_threads, operator.xor)


@functools.cache
def _kernel(n_streams):
    @numba.njit(nogil=True)
    def exclusive_or(words):
        length = len(words) // n_streams
        streams = words[: n_streams * length].reshape(n_streams, length)
        total = np.uint32(0)
        for i in range(length):
            for stream in range(n_streams):
                total = np.uint32(total ^ streams[stream, i])
        for word in words[n_streams * length :]:
            total = np.uint32(total ^ word)
        return total

    return exclusive_or

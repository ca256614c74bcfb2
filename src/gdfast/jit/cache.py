"""Numba's disk cache, made to survive damaged files and folders that cannot be written."""

import contextlib
import pickle
import zlib
from types import FunctionType
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.serialize import dumps


class _Checksummed(CompileResultCacheImpl):
    """A file with a block of zeros in its machine code still unpickles, and then crashes."""

    def reduce(self, compiled: Any) -> tuple[int, bytes]:
        payload = dumps(super().reduce(compiled))
        return zlib.crc32(payload), payload

    def rebuild(self, target_context: Any, stored: tuple[int, bytes]) -> Any:
        checksum, payload = stored
        if zlib.crc32(payload) != checksum:
            raise pickle.UnpicklingError("the checksum does not match")
        return super().rebuild(target_context, pickle.loads(payload))


class _RepairingCache(FunctionCache):
    _impl_class = _Checksummed

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # Unpickling damaged bytes can raise anything.
            try:
                self.flush()  # Saving reads the index again, and it may be the damaged file.
            except OSError:
                self.disable()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # The disk is full, say.
            super().save_overload(signature, compiled)


def enable_caching(compiler: Any, function: FunctionType) -> None:
    """Stands in for the method of that name on a Numba dispatcher or `CFunc`."""
    with contextlib.suppress(RuntimeError):  # No cache folder can be written.
        compiler._cache = _RepairingCache(function)

"""Pickles of results and estimators: arrays and Python values, under a format version."""

import dataclasses
import sys
from typing import Any, SupportsIndex

from gdfast import losses, optimizers, schedules

#: Raise it when a stored attribute changes, and teach `Storable._migrate` the older ones. Format 2
#: added `LogisticRegression.solver_`, the SGD classes' summary, which may be absent, and the
#: fields of a stream that `Stream.restored` fills in.
FORMAT_VERSION = 2
_VERSION_KEY, _FORMULA_KEY = "format_version", "gdfast_formula"
_FORMULA_MODULES = {module.__name__: module for module in (losses, optimizers, schedules)}
_PACKAGE = sys.modules["gdfast"]  # It imports this module, so importing it would close a cycle.


def empty_model(path: str) -> Any:
    """Make a model without attributes, for `pickle` to fill. Stored models call it as they load.

    A pickle that named the class itself would name the private module that defines it.

    Parameters
    ----------
    path : str
        The public name of an estimator or a result, such as "gdfast.Ridge".

    Returns
    -------
    estimator or result
        An instance whose constructor has not run.

    Examples
    --------
    >>> import pickle
    >>> import gdfast
    >>> stored = pickle.dumps(gdfast.Ridge(alpha=2.0))
    >>> b"empty_model" in stored, b"gdfast.Ridge" in stored, pickle.loads(stored)
    (True, True, Ridge(alpha=2.0))
    """
    cls = getattr(_PACKAGE, path.removeprefix("gdfast."), None)
    if not (isinstance(cls, type) and issubclass(cls, Storable)):
        raise ValueError(f"{path!r} is no model that this gdfast knows; upgrade gdfast")
    return cls.__new__(cls)


# The same on the classes would hide their source from `inspect`. A function's is still found.
empty_model.__module__ = "gdfast"


class Storable:
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        name = type(self).__name__
        if getattr(_PACKAGE, name, None) is not type(self):  # A user's subclass names itself.
            return super().__reduce_ex__(protocol)
        return empty_model, (f"gdfast.{name}",), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: _plain(value) for name, value in vars(self).items()}
        return {_VERSION_KEY: FORMAT_VERSION, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop(_VERSION_KEY, None)) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"this {type(self).__name__} was stored in format {version}, and this gdfast reads "
                f"formats up to {FORMAT_VERSION}; upgrade gdfast"
            )
        vars(self).update({name: _restored(value) for name, value in state.items()})
        if version < FORMAT_VERSION:
            self._migrate(version)

    def _migrate(self, version: int) -> None:
        """Add the attributes that an older format lacks."""


def _plain(value: Any) -> Any:
    """A built-in loss, rule or schedule as its name and constants. A user's own pickles itself."""
    cls = type(value)
    if cls.__module__ not in _FORMULA_MODULES:
        return value
    constants = {f.name: getattr(value, f.name) for f in dataclasses.fields(cls) if f.init}
    return {_FORMULA_KEY: (cls.__module__, cls.__name__, constants)}


def _restored(value: Any) -> Any:
    if not (isinstance(value, dict) and _FORMULA_KEY in value):
        return value
    module, name, constants = value[_FORMULA_KEY]
    return getattr(_FORMULA_MODULES[module], name)(**constants)

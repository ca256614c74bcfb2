"""Pickles of results and estimators: arrays and Python values, under a format version."""

import dataclasses
from typing import Any

from gdfast import losses, optimizers, schedules

#: Raise it when a stored attribute changes, and teach `Storable.__setstate__` the older ones.
FORMAT_VERSION = 1
_VERSION_KEY, _FORMULA_KEY = "format_version", "gdfast_formula"
_FORMULA_MODULES = {module.__name__: module for module in (losses, optimizers, schedules)}


class Storable:
    def __getstate__(self) -> dict[str, Any]:
        state = {name: _plain(value) for name, value in vars(self).items()}
        return {_VERSION_KEY: FORMAT_VERSION, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop(_VERSION_KEY, None)) != FORMAT_VERSION:
            raise ValueError(
                f"this {type(self).__name__} was stored in format {version}, and this gdfast reads "
                f"format {FORMAT_VERSION}; upgrade gdfast"
            )
        vars(self).update({name: _restored(value) for name, value in state.items()})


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

"""Class labels and class weights, as the targets and row weights that the solvers take."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import column_or_1d

from gdfast import loading
from gdfast.arrays import Array, first_row
from gdfast.estimators import tables
from gdfast.loading import inputs, labels


class Labels(NamedTuple):
    classes: Array
    #: Each row's position among the classes. Lazy if y is.
    codes: Any

    @classmethod
    def of(cls, y: Any, classes: Array | None = None) -> "Labels":
        """Encode y by the given sorted classes, or else by those that it holds."""
        tables.require_targets(y)
        if loading.is_lazy(y):
            from gdfast.loading import dask

            classes = sorted_classes("y", dask.unique(y)) if classes is None else classes
            return cls(classes, loading.map_rows(partial(_positions, classes), y))
        y = labels.as_array("y", y)
        if y.ndim != 1 or y.dtype.kind == "c":
            y = column_or_1d(y, warn=True)
        y = labels.as_labels("y", y)
        if classes is not None:
            return cls(classes, _positions(classes, y))
        classes, codes = labels.encode(y)
        labels.check_count("y", len(classes))
        return cls(classes, codes)

    def lookup(self, table: Array) -> Any:
        """For each row, its class's entry in `table`."""
        return loading.map_rows(partial(np.take, table, axis=0), self.codes)

    def weighted(self, class_weights: Array | None, sample_weight: Any) -> Any:
        """Each row's weight, times its class's."""
        if class_weights is None:
            return sample_weight
        weights = self.lookup(class_weights)
        if sample_weight is None:
            return weights
        if loading.is_lazy(weights):
            from gdfast.loading import dask

            return dask.weighted(weights, sample_weight)
        return weights * inputs.as_weights(sample_weight, len(weights))

    def class_weights(self, class_weight: Any, sample_weight: Any) -> Array | None:
        """The weight of each class, for scikit-learn's `class_weight`."""
        if not class_weight:
            return None
        if class_weight == "balanced":
            totals = self._totals(sample_weight)
            return totals.mean() / np.where(totals > 0, totals, np.inf)
        known = self.classes.tolist()
        # Weights for absent classes are normal in cross-validation, unless they look like typos.
        if (missing := set(known) - set(class_weight)) and set(class_weight) - set(known):
            raise ValueError(f"The classes, {sorted(missing)}, are not in class_weight")
        return np.array([class_weight.get(label, 1.0) for label in known], np.float64)

    def _totals(self, sample_weight: Any) -> Array:
        """The weight of each class's rows."""
        if not loading.is_lazy(self.codes):
            weights = inputs.as_weights(sample_weight, len(self.codes))
            return np.bincount(self.codes, weights, len(self.classes))
        import dask

        sums = [self.weighted(own, sample_weight).sum() for own in np.eye(len(self.classes))]
        return np.array(dask.compute(*sums))


def sorted_classes(name: str, values: Any) -> Array:
    classes, _ = labels.encode(labels.as_labels(name, values))
    labels.check_count(name, len(classes))
    return classes


def _positions(classes: Array, y: Array) -> Array:
    y = y.ravel()
    try:
        codes = classes.searchsorted(y)
    except TypeError:
        raise ValueError(f"y holds labels of another type than the classes {classes}") from None
    if (unknown := classes.take(codes, mode="clip") != y).any():
        row = first_row(unknown)
        raise ValueError(f"row {row} of y holds {y[row]}, which is not among the classes {classes}")
    return codes

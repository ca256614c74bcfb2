"""The SGD estimators' named steps: scikit-learn's schedules and its per-sample algorithm."""

from typing import Any, NamedTuple

import numpy as np

from gdfast import fitting, optimizers, schedules
from gdfast.arrays import Array
from gdfast.backends import Rows
from gdfast.backends.descent import Descent, ScikitLearnVariant
from gdfast.errors import check_choice
from gdfast.estimators.fits import Fit
from gdfast.kernels.per_sample import BY_RATE, PA1, PA2
from gdfast.losses import BaseLoss, EpsilonInsensitive, Hinge
from gdfast.penalty import Penalty
from gdfast.schedules import Constant, InverseScaling, Schedule
from gdfast.solvers import explicit
from gdfast.solvers.patience import PatientMonitor

_LENGTH_RULES = {
    **dict.fromkeys(("constant", "optimal", "invscaling", "adaptive"), BY_RATE),
    "pa1": PA1,
    "pa2": PA2,
}
_DEFAULT_ETA0 = 0.01
_SPARSE_INTERCEPT_RATE = 0.01
_OVERRUN_ENTRIES = 150_000  # About the work that one more call of the kernel costs.
_ADAPTIVE_DIVISOR, _LEAST_ADAPTIVE_RATE = 5, 1e-6

#: What one run needs to go on later: plain values, so that they can be stored.
Progress = dict[str, Any]


def names_a_step(model: Any) -> bool:
    return model.eta0 is not None or model.learning_rate != "auto"


def names_a_method(model: Any) -> bool:
    return model.optimizer != "auto" or model.batch_size is not None


class Steps(NamedTuple):
    """The method that an SGD estimator's parameters name."""

    model: Any
    loss: BaseLoss
    penalty: Penalty
    schedule: Schedule
    #: None if `optimizer` or `batch_size` asks for one of `gdfast.fit`'s textbook methods.
    variant: ScikitLearnVariant | None

    @classmethod
    def of(cls, model: Any, loss: BaseLoss, penalty: Penalty, usual_schedule: str) -> "Steps":
        textbook, name = names_a_method(model), model.learning_rate
        if name == "auto":
            name = "constant" if textbook else usual_schedule
        rule = BY_RATE
        if isinstance(name, str):
            rule = check_choice("learning_rate", name, _LENGTH_RULES)
        passive_aggressive_loss = Hinge if hasattr(model, "class_weight") else EpsilonInsensitive
        if rule != BY_RATE and type(loss) is not passive_aggressive_loss:
            raise ValueError(
                f"learning_rate={name!r} only works with a classifier's loss 'hinge' or a "
                "regressor's loss 'epsilon_insensitive'"
            )
        variant = None if textbook else ScikitLearnVariant(1.0, rule, int(model.average))
        return cls(model, loss, penalty, _schedule(name, model), variant)

    def run(self, rows: Rows, start: Array, monitor: PatientMonitor) -> tuple[Fit, Progress]:
        """Run epochs from `start` until the monitor's patience, or `max_iter`, runs out."""
        descent = self._descent(rows, {"theta": start})
        if self.model.learning_rate == "adaptive":
            monitor.reprieve = lambda: _reduce_rate(descent)
        elif self.variant and not self.model.average:  # Only theta is needed, and it can go back.
            monitor.overrun = _OVERRUN_ENTRIES // (rows.weights.n_rows * (rows.n_columns + 20))
        with np.errstate(all="ignore"):
            solution = explicit.solve(explicit.RowsRun(rows, descent), None, monitor)
        descent.theta = solution.theta
        descent.steps_done = descent.steps_done // descent.epochs_done * monitor.n_iter
        descent.epochs_done = monitor.n_iter
        complaint = None
        if solution.stop_reason == "max_iter" and monitor.tol is not None:
            complaint = f"max_iter={monitor.max_iter} ran out before the run settled; raise it"
        return Fit(_model(descent), monitor.history, complaint), _progress(descent)

    def resume(self, rows: Rows, progress: Progress) -> tuple[Fit, Progress]:
        """One more epoch. `progress` needs only `theta`, and stays as it is."""
        descent = self._descent(rows, progress)
        with np.errstate(all="ignore"):
            objectives = rows.epochs(descent, 1).objectives
            if not np.isfinite(objectives[0] + descent.theta.sum()):
                descent.theta = np.array(progress["theta"])
                raise explicit.RowsRun(rows, descent).diverged(descent.epochs_done)
        return Fit(_model(descent), objectives), _progress(descent)

    def _descent(self, rows: Rows, progress: Progress) -> Descent:
        model, variant, steps_done = self.model, self.variant, progress.get("steps_done", 0)
        if variant and rows.sparse_entries is not None:
            variant = variant._replace(intercept_rate=_SPARSE_INTERCEPT_RATE)
        if variant and variant.average_from:  # It may have been switched on in mid-stream.
            first = progress.get("average_from") or max(variant.average_from, steps_done + 1)
            variant = variant._replace(average_from=first)
        rng = None
        if model.shuffle and rows.weights.n_rows > 1 and (variant or model.batch_size):
            seed = fitting.generator(model.random_state).integers(2**63)
            rng = np.random.default_rng([seed, steps_done])
        descent = Descent(
            self.loss,
            self.penalty,
            bool(model.fit_intercept),
            optimizers.resolve(model.optimizer),
            self.schedule,
            np.array(progress["theta"]),
            1 if variant else model.batch_size,
            rng,
            variant=variant,
            steps_done=steps_done,
            epochs_done=progress.get("epochs_done", 0),
        )
        for name in ("state", "iterate_sum"):
            if np.shape(progress.get(name, 0)) == getattr(descent, name).shape:
                getattr(descent, name)[:] = progress[name]
        return descent


def _schedule(name: str | float | Schedule, model: Any) -> Schedule:
    if not isinstance(name, str):
        return schedules.resolve(name)
    if name == "optimal":
        if model.alpha == 0:
            raise ValueError("learning_rate='optimal' is derived from alpha, which must be above 0")
        return InverseScaling(1.0 / model.alpha, power=1.0, offset=model.alpha**-0.75)
    eta0 = model.eta0 or _DEFAULT_ETA0
    return InverseScaling(eta0, model.power_t) if name == "invscaling" else Constant(eta0)


def _reduce_rate(descent: Descent) -> bool:
    rate = descent.schedule.initial
    descent.schedule = Constant(rate / _ADAPTIVE_DIVISOR)
    return rate > _LEAST_ADAPTIVE_RATE


def _model(descent: Descent) -> Array:
    """The average of the iterates once there is one, and otherwise the last."""
    first = descent.variant.average_from if descent.variant else 0
    if 0 < first <= descent.steps_done:
        return descent.iterate_sum / (descent.steps_done - first + 1)
    return descent.theta


def _progress(descent: Descent) -> Progress:
    progress = {name: getattr(descent, name) for name in ("theta", "steps_done", "epochs_done")}
    if descent.variant is None:
        progress["state"] = descent.state
    elif descent.variant.average_from:
        progress.update(iterate_sum=descent.iterate_sum, average_from=descent.variant.average_from)
    return progress

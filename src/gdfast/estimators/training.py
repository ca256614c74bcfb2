"""How the SGD estimators train: to the optimum, by a named step, or on a stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gdfast import fitting, loading, losses
from gdfast.arrays import Array
from gdfast.backends import HostRows, Rows, online
from gdfast.errors import check_finite
from gdfast.estimators import fits, parameters, tables
from gdfast.estimators.base import Sparsifiable
from gdfast.estimators.fits import Fit
from gdfast.estimators.steps import Progress, Steps, names_a_method, names_a_step
from gdfast.estimators.tables import Table
from gdfast.loading import Dataset, inputs
from gdfast.losses import BaseLoss, BinaryLoss, Multinomial, SquaredError
from gdfast.penalty import Penalty
from gdfast.solvers import automatic
from gdfast.solvers.automatic.problem import Problem
from gdfast.solvers.patience import PatientMonitor

_LOSSES_WITH_EPSILON: dict[str, Callable[[float], BaseLoss]] = {
    "huber": losses.Huber,
    "epsilon_insensitive": losses.EpsilonInsensitive,
    "squared_epsilon_insensitive": losses.SquaredEpsilonInsensitive,
}


class Task(NamedTuple):
    """One run's data: a target, or one class against the rest, or all of them at once."""

    y: Any
    weights: Any
    #: The rows of theta that it trains.
    outputs: slice

    def take(self, rows: Array) -> "Task":
        weights = inputs.as_weights(self.weights, len(self.y))
        return Task(self.y[rows], None if weights is None else weights[rows], self.outputs)


class SGDModel(Sparsifiable, ABC):
    #: The schedule that `eta0` alone selects.
    _usual_schedule: ClassVar[str]

    @abstractmethod
    def _validation_score(self, scores: Array, held_out: Task) -> float:
        """How good scores[row, output] are, for early stopping. Higher is better."""

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if names_a_method(self) and (self.average or self.learning_rate in ("pa1", "pa2")):
            raise ValueError("average, 'pa1' and 'pa2' need optimizer and batch_size left unset")

    def _loss(self) -> BaseLoss:
        if isinstance(self.loss, str) and self.loss in _LOSSES_WITH_EPSILON:
            return _LOSSES_WITH_EPSILON[self.loss](self.epsilon)
        return losses.resolve(self.loss)

    def _penalty(self) -> Penalty:
        alpha = 0.0 if self.penalty is None else self.alpha
        return Penalty.elastic_net(alpha, parameters.l1_share(self.penalty, self.l1_ratio))

    def _steps(self, loss: BaseLoss) -> Steps | None:
        if not names_a_step(self):
            return None
        return Steps.of(self, loss, self._penalty(), self._usual_schedule)

    # fit

    def _start(
        self, table: Table, n_outputs: int, coef_init: Any, intercept_init: Any
    ) -> Array | None:
        """Given parameters come before those of a warm start."""
        inputs.check_parameter_count(n_outputs, table.n_columns)
        shape, warm = (n_outputs, table.n_columns), self._warm_start(table, n_outputs)
        if warm is not None:
            coef_init = warm[:, :-1] if coef_init is None else coef_init
            intercept_init = warm[:, -1] if intercept_init is None else intercept_init
        return fitting.starting_point(shape, coef_init, intercept_init, self.fit_intercept)

    def _split(self, table: Table, y: Any, splitter: str) -> tuple[Array, Array] | None:
        """With early stopping, the rows to train on and those to judge by."""
        if not self.early_stopping:
            return None
        if not (table.is_local and isinstance(y, np.ndarray)):
            raise ValueError("early_stopping needs X and y in this process's memory")
        from sklearn import model_selection

        inputs.check_length("y", len(y), table.X.shape[0])
        # After the split, a bad value would be named by its row in one of the parts.
        loading.scores(table.X, np.zeros((1, table.n_columns + 1)), columns=table.names)
        check_finite("y", y)
        seed = self.random_state
        if seed is None or isinstance(seed, np.random.Generator):
            seed = int(fitting.generator(seed).integers(2**31))
        splits = getattr(model_selection, splitter)(
            test_size=self.validation_fraction, random_state=seed
        )
        training, held_out = next(splits.split(y, y))
        return np.sort(training), np.sort(held_out)

    def _train(
        self,
        table: Table,
        tasks: Iterable[Task],
        loss: BaseLoss,
        start: Array | None,
        split: tuple[Array, Array] | None,
    ) -> None:
        steps, penalty, summary = self._steps(loss), self._penalty(), None
        training = self._placed(table if split is None else table._replace(X=table.X[split[0]]))
        results, runs = [], []
        for task in tasks:
            score = None
            if split is not None:
                score = self._validator(table.X[split[1]], task.take(split[1]))
                task = task.take(split[0])
            together = self._load(training, task.y, task.weights, loss)
            for dataset, outputs in self._apart(together, loss):
                own_start = None if start is None else start[task.outputs][outputs]
                fit, progress = self._run(dataset, loss, steps, own_start, score)
                results.append(fit)
                runs.append(progress)
                if steps is None and isinstance(rows := dataset.rows, HostRows):
                    with np.errstate(all="ignore"):  # Elsewhere a sample is dear.
                        summary = online.summarize(rows, fit.theta, loss, penalty, summary)
        fit = Fit.joined(results)
        del results  # Each copy of a wide model's parameters counts.
        self._set_fitted(table, fit, stacklevel=4)
        del fit
        self._save_state(runs, None, tuple(summary or ()))

    def _apart(self, dataset: Dataset, loss: BaseLoss) -> Iterator[tuple[Dataset, slice]]:
        """Classes that would gain nothing by sharing their passes are solved one by one."""
        rows, whole = dataset.rows, [(dataset, slice(None))]
        if not (isinstance(loss, BinaryLoss) and isinstance(rows, HostRows) and rows.n_targets > 1):
            return iter(whole)
        with np.errstate(all="ignore"):
            problem = Problem.compact(
                rows, loss, self._penalty(), bool(self.fit_intercept), rows.n_targets
            )
            if automatic.shares_sweeps(problem):
                return iter(whole)
        return (
            (dataset._replace(rows=rows.select_target(c), n_outputs=1), slice(c, c + 1))
            for c in range(rows.n_targets)
        )

    def _validator(self, X: Any, held_out: Task) -> Callable[[Array], float]:
        if held_out.weights is not None and not held_out.weights.any():
            raise ValueError("sample_weight is zero for every validation row; change random_state")
        return lambda theta: self._validation_score(loading.scores(X, theta), held_out)

    def _run(
        self,
        dataset: Dataset,
        loss: BaseLoss,
        steps: Steps | None,
        start: Array | None,
        score: Callable[[Array], float] | None,
    ) -> tuple[Fit, Progress]:
        rows, limit = dataset.rows, self.max_iter or 1000
        method = fitting.Method.of(
            None, self.optimizer, self.batch_size, self.shuffle, self.random_state, self.tol
        )
        if not (steps or method.optimizer or method.batch_size or type(loss) is losses.Perceptron):
            method, limit = method._replace(tol=fits.tolerance(self.tol)), fits.epoch_limit(limit)
        with fits.watching(limit, self.verbose) as watcher:
            monitor = PatientMonitor(
                limit,
                observer=watcher.observer,
                tol=self.tol if steps or score else None,
                patience=self.n_iter_no_change,
                score=score,
            )
            if steps:
                zeros = np.zeros((dataset.n_outputs, rows.n_columns + 1))
                return steps.run(rows, zeros if start is None else start, monitor)
            if score:  # With an observer, solvers report parameters in the user's units.
                monitor.observer = monitor.observer or (lambda *_: False)
            solution = fitting.solve(
                dataset, loss, self._penalty(), bool(self.fit_intercept), method, start, monitor
            )
        return Fit.of(solution, monitor), {"steps_done": rows.weights.n_rows}

    def _save_state(self, runs: list[Progress], stream: Progress | None, summary: tuple) -> None:
        """Keep what `partial_fit` goes on from."""
        self.n_iter_ = len(self.history_)
        self.t_ = 1.0 + max(run["steps_done"] for run in ([stream] if stream else runs))
        shown = self._theta()  # It reveals a later assignment to coef_.
        self._resumption = {"shown": shown, "runs": runs, "stream": stream, "summary": summary}

    # partial_fit

    def _read_chunk(self, X: Any, y: Any, sample_weight: Any) -> Table:
        self._check_parameters()
        if self.early_stopping:
            raise ValueError("early_stopping should be False with partial_fit")
        loading.check_pairing(X, y, sample_weight)
        return tables.read_like_training(self, X) if hasattr(self, "coef_") else tables.read(X)

    def _partial_fit(
        self, table: Table, tasks: Iterable[Task], loss: BaseLoss, n_outputs: int
    ) -> None:
        """Take one step for each row. Without a named step, all outputs come as one task.

        A task whose rows all have zero weight keeps its parameters.
        """
        inputs.check_parameter_count(n_outputs, table.n_columns)
        fitted = hasattr(self, "coef_")
        theta = self._theta() if fitted else np.zeros((n_outputs, table.n_columns + 1))
        if theta.shape != (n_outputs, table.n_columns + 1):
            raise ValueError(
                f"the data has {n_outputs} outputs and {table.n_columns} features, but coef_ has "
                f"shape {np.shape(self.coef_)}"
            )
        saved = getattr(self, "_resumption", None)
        if saved is None or not np.array_equal(saved["shown"], theta):  # The user has set coef_.
            saved = {"runs": [], "stream": None}
        steps_done = int(getattr(self, "t_", 1)) - 1
        # Labels are encoded already, and a loader would take this chunk's classes for all.
        reader = SquaredError() if isinstance(loss, BinaryLoss | Multinomial) else loss

        steps = self._steps(loss)
        if steps is None and loading.uses_gpu(table.X, self.device):
            raise ValueError(
                "partial_fit's per-sample rule has no GPU path: give eta0 and a large batch_size, "
                'or use device="cpu"'
            )
        placed, results, runs, stream = self._placed(table), [], [], None
        for k, task in enumerate(tasks):
            start = {**_saved_run(saved["runs"], k, theta[task.outputs]), "steps_done": steps_done}
            try:
                rows = self._load(placed, task.y, task.weights, reader).rows
            except loading.NoWeightError:
                result, progress = Fit(theta[task.outputs], np.empty(0)), start
            else:
                if steps is None:
                    result, stream = self._learn(rows, loss, saved, theta, steps_done)
                else:
                    result, progress = steps.resume(rows, start)
            results.append(result)
            if stream is None:
                runs.append(progress)
        if any(result.n_iter for result in results):
            fit = Fit.joined(results)
        elif fitted:
            return
        else:
            fit = Fit(theta, np.empty(0))
        if fitted:
            self._set_theta(fit.theta, table.dtype)
            self.history_ = fit.history
        else:
            self._set_fitted(table, fit)
        self._save_state(runs and _synchronized(runs), stream, ())

    def _learn(
        self, rows: Rows, loss: BaseLoss, saved: Progress, theta: Array, steps_done: int
    ) -> tuple[Fit, Progress]:
        stream = (
            online.Stream.restored(saved["stream"])
            if saved["stream"]
            else online.Stream.starting_at(theta, steps_done, saved.get("summary", ()), rows, loss)
        )
        penalty = self._penalty()
        with np.errstate(all="ignore"):
            stream, theta = online.learn(stream, rows, loss, penalty, bool(self.fit_intercept))
        return Fit(theta, np.array([stream.mean_loss() + penalty.value(theta)])), stream.stored()


def _saved_run(runs: list[Progress], k: int, theta: Array) -> Progress:
    """Task k's run, or a new one from `theta` if the tasks have changed."""
    same = k < len(runs) and len(runs[k].get("theta", ())) == len(theta)
    return runs[k] if same else {"theta": theta}


def _synchronized(runs: list[Progress]) -> list[Progress]:
    """Runs share one count of steps, so one that sat a chunk out must not average over it."""
    latest = max(run["steps_done"] for run in runs)
    return [
        run | {"average_from": run["average_from"] + latest - run["steps_done"]}
        if "average_from" in run
        else run
        for run in runs
    ]

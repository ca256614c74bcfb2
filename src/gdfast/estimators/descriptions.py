"""The descriptions that several estimators share, and the code that puts them in docstrings.

In the docstring of an estimator or of its methods, a line such as `{X, sample_weight}` stands for
those entries below. A parameter's default is added from the signature. What follows a slash tells
apart entries of one name, and is not shown.

X : array, sparse matrix or frame of shape (rows, columns)
    NumPy, SciPy, pandas, Polars, Arrow, Dask or a GPU array; docs/api.md has the rules. The
    columns need no scaling, and are never modified.
X/new : array, sparse matrix or frame of shape (rows, columns)
    Rows with the columns that the model was fitted on. For a Dask collection, predictions are
    lazy.
y/targets : array of shape (rows,) or (rows, targets)
    The numbers to predict.
y/labels : array of shape (rows,)
    Class labels, all of one type.
sample_weight : array of shape (rows,) or None
    A non-negative weight for each row. None weighs them equally.
coef_init : array shaped like `coef_`, or None
    Coefficients to start from, which are not modified. They overrule `warm_start`.
intercept_init : array shaped like `intercept_`, or None
    The same for the intercept.
self : estimator
    The same object, so that calls can be chained.

alpha : float
    The strength of the penalty, zero or more.
l1_ratio : float
    The L1 term's share of the penalty, from 0 to 1.
fit_intercept : bool
    Whether to fit b, which is never penalised. Otherwise b is zero.
positive : bool
    Whether to keep every coefficient at zero or above.
class_weight : dict, "balanced" or None
    A factor on the weights of each class's rows, by label; 1 for a class that is left out.
    "balanced" gives all classes the same total.
max_iter : int or None
    The most iterations, if it is below the default. Otherwise the solver gets at least 10,000,
    so that a limit meant for another algorithm does not cost the optimum.
tol : float
    The relative distance to the optimum at which to stop. Values above 1e-9 count as 1e-9.
warm_start : bool
    Whether `fit` starts from `coef_` and `intercept_`, if they exist, rather than afresh.
verbose : int
    If not zero, show the progress on standard error.
n_jobs : int or None
    The number of threads, which never changes the result. None is every usable core.
device : {"cpu", "cuda"} or None
    Where to compute. None is where the data lies.
copy_X : bool
    No effect, since X is never modified.
random_state/unused : int, NumPy generator or None
    No effect, since the solver is deterministic.
solver : str
    Any of the names that scikit-learn's class takes. No effect: gdfast chooses the algorithm.
precompute : bool or array of shape (columns, columns)
    No effect. A Gram matrix is neither read nor checked.
selection : {"cyclic", "random"}
    No effect.

penalty/sgd : {"l2", "l1", "elasticnet"} or None
    |w|_2^2 / 2, |w|_1, their mixture by `l1_ratio`, or no penalty.
l1_ratio/sgd : float or None
    The L1 term's share of the "elasticnet" penalty, from 0 to 1.
max_iter/sgd : int
    The most epochs of `fit`. Without a step or a method, a value of 1000 or more allows at least
    10,000 iterations.
tol/sgd : float or None
    With a step or `early_stopping`, the gain over the best epoch so far that counts as progress,
    and None runs all `max_iter` epochs. Otherwise the relative distance to the optimum, for
    which the automatic solver takes None and values above 1e-9 as 1e-9.
shuffle : bool
    Whether epochs of per-sample or mini-batch steps each take the rows in a new order.
epsilon : float
    The delta of the loss "huber", and the epsilon of the two epsilon-insensitive losses.
random_state : int, NumPy generator or None
    The seed for shuffling and for the validation rows. None is a fixed seed.
learning_rate : str, float or Schedule
    Anything but "auto" names a step. After t updates "constant" is eta0, "invscaling" is
    eta0 / (t + 1)^power_t, and "optimal" is 1 / (alpha (t + alpha^-0.75)). "adaptive" is eta0,
    divided by 5 whenever progress stops. "pa1" and "pa2" are passive-aggressive steps, for a
    classifier's "hinge" or a regressor's "epsilon_insensitive". A number is a constant rate, and
    `gdfast.schedules` has more.
eta0 : float or None
    The rate that a named schedule starts from, for which None is 0.01. Given alone, it names a
    step: "invscaling" for a regressor, "optimal" (which does not read it) for a classifier, and
    "constant" with `optimizer` or `batch_size`.
power_t : float
    The exponent of "invscaling".
early_stopping : bool
    Whether `fit` holds rows out, and stops when their `score` makes no more progress. X and y
    must be in this process's memory.
validation_fraction : float
    The share of the rows that `early_stopping` holds out, strictly between 0 and 1.
n_iter_no_change : int
    With a step or `early_stopping`, how many epochs in a row without progress end the run.
average : bool or int
    With a step, whether the model is the mean of the iterates. A count starts the mean at that
    update. It is refused beside `optimizer` or `batch_size`.
optimizer : str or Optimizer
    An update rule from `gdfast.optimizers`. Anything but "auto" names a method of `gdfast.fit`.
batch_size : int or None
    The rows for each update. A number names a method of `gdfast.fit`.

coef_/targets : ndarray of shape (columns,) or (targets, columns)
    The coefficients w: float32 if X is, and otherwise float64.
coef_/labels : ndarray of shape (1, columns) for two classes, or else (classes, columns)
    The coefficients w: float32 if X is, and otherwise float64.
intercept_/targets : float, or ndarray of shape (targets,)
    b. It is a number if y is a vector, or if none was fitted.
intercept_ : ndarray of shape (outputs,)
    b, with one entry for each target or each row of `coef_`.
classes_ : ndarray of shape (classes,)
    The labels, sorted.
n_features_in_ : int
    The number of X's columns.
feature_names_in_ : ndarray of shape (columns,)
    Their names, if X was a frame whose names are all text.
history_ : ndarray of shape (iterations,)
    The objective for each iteration, on `gdfast.fit`'s scale and summed over separate runs.
solver_ : str
    Always "gdfast".
n_iter_/each : int, or list of int
    The solver's iterations, for each target if there are several.
dual_gap_ : float, or ndarray of shape (targets,)
    A bound on how far the objective lies above its optimum, which is mostly rounding error.
n_iter_/sgd : int
    The epochs or iterations of the last call.
t_ : float
    One more than the count of steps so far, from which `partial_fit` goes on. A `fit` without a
    step counts one for each row.
"""

import inspect
import re
from typing import Any

_ENTRY = re.compile(r"^((\w+)(?:/\w+)?) : (.+)((?:\n    .+)+)", re.MULTILINE)
_PLACEHOLDER = re.compile(r"^\{(.+)\}$", re.MULTILINE)
_ENTRIES = {key: entry for key, *entry in _ENTRY.findall(__doc__ or "")}


def fill_in(described: Any) -> None:
    """Replace the placeholders in the docstring of a class or a function."""

    def entry(key: str) -> str:
        name, kind, text = _ENTRIES[key]
        if name in parameters and parameters[name].default is not inspect.Parameter.empty:
            kind += f", default={parameters[name].default!r}".replace("'", '"')
        return f"{name} : {kind}{text}"

    if _PLACEHOLDER.search(doc := inspect.cleandoc(described.__doc__ or "")):
        parameters = inspect.signature(described).parameters
        described.__doc__ = _PLACEHOLDER.sub(lambda m: "\n".join(map(entry, m[1].split(", "))), doc)

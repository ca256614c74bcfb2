"""Each estimator has its namesake's interface, and solves its namesake's problem."""

import inspect
import warnings

import numpy as np
import pytest
import sklearn.exceptions
from scipy import sparse
from sklearn import linear_model, svm
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import gdfast
from gdfast.estimators.diagnostics import duality_gap
from gdfast.penalty import Penalty
from tests.estimators.models import EACH_ESTIMATOR, assert_same_model, base_data, make

TIGHT = {"tol": 1e-12, "max_iter": 100_000}
WEIGHTS = np.random.default_rng(1).uniform(0, 5, 200)


@EACH_ESTIMATOR
@pytest.mark.filterwarnings("ignore::gdfast.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks(name):
    check_estimator(getattr(gdfast, name)())
    check_dataframe_column_names_consistency(name, getattr(gdfast, name)())


@EACH_ESTIMATOR
def test_parameters_attributes_and_methods(name):
    ours, theirs = make(name), make(name, linear_model)
    different = {"learning_rate", "eta0"} | (
        {"penalty", "l1_ratio", "C", "dual", "intercept_scaling", "solver"}
        if "Logis" in name
        else set()
    )
    assert theirs.get_params().keys() <= ours.get_params().keys()
    for key in theirs.get_params().keys() - different:
        assert getattr(ours, key) == getattr(theirs, key)
    named = [name for name in inspect.signature(theirs.fit).parameters if name != "params"]
    assert list(inspect.signature(ours.fit).parameters) == named
    for model in (ours, theirs):
        model.fit(*base_data(model))
    public = {key for key in dir(theirs) if key[0] != "_" and hasattr(theirs, key)}
    assert {key for key in public if not hasattr(ours, key)} <= {"loss_functions", "set_callbacks"}
    assert ours.history_.ndim == 1


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["even", "weighted"])
@pytest.mark.parametrize("targets", [(), (1,), (2,)], ids=str)
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"positive": True}], ids=str)
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "Lasso", "ElasticNet"])
def test_least_squares(name, options, targets, weights):
    X, y = base_data()
    y = np.column_stack([y, 3 - y])[:, : targets[0]] if targets else y
    options = options | ({} if name == "LinearRegression" else {"alpha": 0.7})
    ours = make(name, **options).fit(X, y, weights)
    tight = {} if name == "LinearRegression" else TIGHT
    theirs = make(name, linear_model, **options, **tight).fit(X, y, weights)
    assert_same_model(ours, theirs, 1e-5)
    assert ours.predict(X).shape == theirs.predict(X).shape


def test_ridge_takes_an_alpha_for_each_target():
    X, y = base_data()
    y = np.column_stack([y, y])
    assert_same_model(gdfast.Ridge([1, 300]).fit(X, y), linear_model.Ridge([1, 300]).fit(X, y))
    with pytest.raises(ValueError, match="3 values but y has 2 targets"):
        gdfast.Ridge([1, 2, 3]).fit(X, y)


@pytest.mark.parametrize("shape", [(60, 8), (8, 60), (200, 60)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_rank_deficient_data_gets_the_least_norm(shape, fit_intercept):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(shape[0], 4)) @ rng.normal(size=(4, shape[1])) + 3
    data = X, rng.normal(size=len(X)), WEIGHTS[: len(X)]
    ours, theirs = (
        make("LinearRegression", library, fit_intercept=fit_intercept).fit(*data)
        for library in (gdfast, linear_model)
    )
    assert_same_model(ours, theirs)
    assert ours.rank_ == theirs.rank_ == 5 - fit_intercept
    np.testing.assert_allclose(ours.singular_, theirs.singular_, atol=1e-7 * theirs.singular_[0])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_duality_gap_bounds_the_distance_to_the_optimum(form):
    X, y = base_data()
    X = form(X)
    best = gdfast.ElasticNet(0.5).fit(X, y)
    assert best.dual_gap_ < 1e-8

    rows = gdfast.loading.load(X, y, None, gdfast.losses.SquaredError(), None, None).rows
    gap = duality_gap(rows, Penalty(0.25, 0.25), np.array([[0, 0, 0, y.mean()]]))
    assert 0 < y.var() / 2 - best.history_[-1] <= gap < y.var() / 2


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Inconsistent values")
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"C": 0.05},
        {"C": np.inf},
        {"fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {"low": 4}},
        {"l1_ratio": 1, "C": 0.01, "solver": "saga"},
        {"l1_ratio": 0.5, "C": 0.01, "solver": "saga"},
    ],
    ids=str,
)
def test_logistic_regression(options, n_classes):
    ours = gdfast.LogisticRegression(**options)
    theirs = linear_model.LogisticRegression(**{"solver": "newton-cg"} | options, **TIGHT)
    X, y = base_data(ours)
    y = np.where(y == "tall", "medium", y) if n_classes == 2 else y
    ours.fit(X, y, WEIGHTS), theirs.fit(X, y, WEIGHTS)
    assert_same_model(ours, theirs, 1e-4)
    np.testing.assert_allclose(ours.predict_log_proba(X), theirs.predict_log_proba(X), atol=1e-3)
    assert (ours.predict(X) == theirs.predict(X)).all()


def test_l1_ratio_alone_selects_logistic_regressions_penalty():
    X, y = base_data(gdfast.LogisticRegression())
    named = gdfast.LogisticRegression("l1", C=0.05).fit(X, y)
    assert_same_model(gdfast.LogisticRegression(l1_ratio=1, C=0.05).fit(X, y), named)
    assert (named.coef_ == 0).any()


@pytest.mark.parametrize(
    ("spelling", "usual"),
    [
        ({"alpha": 20}, {"C": 0.05}),
        ({"alpha": 0}, {"C": np.inf}),
        ({"penalty": None}, {"C": np.inf}),
        ({"penalty": "elasticnet", "l1_ratio": 0.5}, {"l1_ratio": 0.5}),
    ],
)
def test_each_releases_names_for_logistic_regressions_penalty(spelling, usual):
    X, y = base_data(gdfast.LogisticRegression())
    assert_same_model(
        *(gdfast.LogisticRegression(**names).fit(X, y) for names in (spelling, usual))
    )


def test_sgd_regressor_reaches_the_elastic_net():
    X, y = base_data()
    ours = gdfast.SGDRegressor(penalty="elasticnet", alpha=0.5).fit(X, y, sample_weight=WEIGHTS)
    theirs = linear_model.ElasticNet(0.5, l1_ratio=0.15, **TIGHT).fit(X, y, WEIGHTS)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-6)


def test_sgd_classifier_reaches_each_support_vector_machine():
    model = gdfast.SGDClassifier(alpha=0.01, class_weight={"tall": 3})
    X, y = base_data(model)

    def objective(coef, scores):
        losses = np.maximum(1 - np.where(y == label, scores, -scores), 0)
        return np.average(losses, weights=weights) + 0.005 * coef @ coef

    scores = model.fit(X, y).decision_function(X)
    for k, label in enumerate(model.classes_):
        weights = np.where((y == label) & (label == "tall"), 3.0, 1.0)
        machine = svm.SVC(kernel="linear", C=1 / (0.01 * weights.sum()), tol=1e-4)
        machine.fit(X, y == label, weights)
        best = objective(machine.coef_[0], machine.decision_function(X))
        assert objective(model.coef_[k], scores[:, k]) == pytest.approx(best, rel=5e-4)


@pytest.mark.parametrize("loss", ["log_loss", "modified_huber"])
@pytest.mark.parametrize("classes", [2, 3])
def test_sgd_probabilities(loss, classes):
    ours = gdfast.SGDClassifier(loss)
    X, y = base_data(ours)
    y = y == "low" if classes == 2 else y
    theirs = linear_model.SGDClassifier(loss).fit(X, y)
    ours.fit(X, y)
    theirs.coef_, theirs.intercept_ = ours.coef_, ours.intercept_
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-12)
    assert not hasattr(gdfast.SGDClassifier(), "predict_proba")


def test_gdfasts_other_losses():
    X, y = base_data()
    counts = np.exp(y / 4)
    expected = gdfast.fit(X, counts, loss="poisson", alpha=1e-4).predict(X)
    np.testing.assert_allclose(gdfast.SGDRegressor("poisson").fit(X, counts).predict(X), expected)
    model = gdfast.SGDClassifier("multinomial", alpha=1 / 200)
    X, y = base_data(model)
    assert_same_model(model.fit(X, y), gdfast.LogisticRegression().fit(X, y))


def test_an_optimizer_without_a_step_nears_the_optimum():
    X, y = base_data()
    assert gdfast.SGDRegressor(optimizer="momentum").fit(X * 1000, y).score(X * 1000, y) > 0.999


def test_early_stopping_ends_the_automatic_solver_early():
    model = gdfast.SGDClassifier(early_stopping=True, n_iter_no_change=1, validation_fraction=0.3)
    X, y = base_data(model)
    assert model.fit(X, y).n_iter_ < gdfast.SGDClassifier().fit(X, y).n_iter_
    assert model.score(X, y) > 0.7


def test_warm_start_begins_at_the_last_fit():
    model = gdfast.LogisticRegression(warm_start=True)
    X, y = base_data(model)
    assert model.fit(X, y).n_iter_[0] > 2 >= model.fit(X, y).n_iter_[0]
    with pytest.raises(ValueError, match="warm_start needs"):
        model.fit(X[:, :2], y)


@pytest.mark.parametrize("name", ["SGDRegressor", "SGDClassifier", "LogisticRegression"])
def test_sparsify(name):
    X, y = base_data(model := make(name))
    expected = model.fit(X, y).predict(X)
    assert sparse.issparse(model.sparsify().coef_)
    assert (model.predict(X) == expected).all()
    assert isinstance(model.densify().coef_, np.ndarray)


@EACH_ESTIMATOR
def test_float32_stays_float32(name):
    X, y = base_data(model := make(name))
    model.fit(X.astype(np.float32), y)
    scores = getattr(model, "decision_function", model.predict)(X.astype(np.float32))
    assert model.coef_.dtype == scores.dtype == np.float32
    assert_same_model(model, clone(model).fit(X, y), 1e-3)


@pytest.mark.parametrize("kind", [gdfast.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning])
@pytest.mark.parametrize(
    "model", [gdfast.LogisticRegression(max_iter=1), gdfast.SGDClassifier(eta0=1, max_iter=1)]
)
def test_either_librarys_filter_catches_the_warning(model, kind):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", kind)
        model.fit(*base_data(model))
    assert [(w.filename, "max_iter=1" in str(w.message)) for w in caught] == [(__file__, True)]


@pytest.mark.parametrize("name", ["Lasso", "LogisticRegression", "SGDRegressor", "SGDClassifier"])
def test_a_warm_start_from_assigned_coefficients_alone(name):
    X, y = base_data(cold := make(name))
    warm = make(name, warm_start=True)
    warm.coef_ = cold.fit(X, y).coef_ + 1
    assert warm.fit(X, y).history_[-1] == pytest.approx(cold.history_[-1], rel=1e-3)


def test_no_iterations_leave_the_start():
    X, y = base_data(model := gdfast.LogisticRegression(max_iter=0))
    with pytest.warns(gdfast.ConvergenceWarning, match="max_iter=0"):
        model.fit(X, y)
    assert model.n_iter_.tolist() == [0]
    np.testing.assert_allclose(model.predict_proba(X), 1 / 3)
    model.coef_ = np.eye(3)
    with pytest.warns(gdfast.ConvergenceWarning, match="max_iter=0"):
        np.testing.assert_array_equal(model.set_params(warm_start=True).fit(X, y).coef_, np.eye(3))
    with pytest.raises(ValueError, match="NaN at row 0"):
        model.fit(X * np.nan, y)

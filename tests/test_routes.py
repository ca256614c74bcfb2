"""Each algorithm and each curvature, forced, so that no retuned cost can leave one untested."""

import numpy as np
import pytest
from scipy import sparse

from gdfast import loading, losses
from gdfast.penalty import Penalty
from gdfast.solvers.automatic import routes
from gdfast.solvers.automatic.newton import Newton
from gdfast.solvers.automatic.outcome import Algorithm
from gdfast.solvers.automatic.plans import Plan, Shape
from gdfast.solvers.automatic.problem import Problem
from gdfast.solvers.monitor import Monitor
from tests import reference
from tests.differential import judge, problems

TOL = 1e-9


def table(kind, rng):
    if kind == "levels":
        one_hot = sparse.eye_array(300, format="csr")[rng.integers(0, 300, 3000)]
        return sparse.hstack([one_hot, sparse.csr_array(rng.normal(size=(3000, 2)))], "csr")
    if kind == "text":
        return sparse.random_array((400, 600), density=0.02, rng=rng, format="csr")
    shape = {"small": (200, 5), "medium": (3000, 40), "tall": (40_000, 8), "wide": (60, 500)}[kind]
    return rng.normal(size=shape)


def posed(kind, loss, alpha, l1_ratio):
    """The problem as the solver takes it, and as the judge does."""
    rng = np.random.default_rng(0)
    X = table(kind, rng)
    y = reference.targets(loss, X[:, :5] @ rng.normal(size=5), rng)
    formula = losses.resolve(loss)
    rows, n_outputs, *_ = loading.load(X, y, None, formula, 1, None)
    problem = Problem.of(rows, formula, Penalty.elastic_net(alpha, l1_ratio), True, n_outputs)
    constant = {"quantile": 0.5, "huber": 1.0, "squared_epsilon_insensitive": 0.1}.get(loss)
    return problem, problems.Problem(X, y, loss, constant, alpha, l1_ratio)


def assert_optimal(problem, outcome, judged):
    assert outcome.reason == "tol"
    answer = judge.Answer(problem.uncentered(outcome.point.phi).T)
    assert judge.judge(judged, answer).verdict is judge.Verdict.RIGHT


@pytest.fixture(autouse=True)
def as_in_fit():
    with np.errstate(all="ignore"):
        yield


USUAL = [
    (Algorithm.COMPILED_NEWTON, "small", "log_loss", 0.01, 0.5),
    (Algorithm.NEWTON, "tall", "poisson", 0.0, 0.0),
    (Algorithm.WORKING_SET, "wide", "squared_error", 0.3, 1.0),
    (Algorithm.SMOOTHING, "small", "hinge", 0.1, 0.0),
    (Algorithm.PIECEWISE, "small", "quantile", 0.0, 0.0),
    (Algorithm.DUAL_ASCENT, "text", "hinge", 0.01, 0.0),
    (Algorithm.DUAL_ASCENT, "wide", "squared_error", 1e-4, 0.15),
]
UNUSUAL = [
    (Algorithm.NEWTON, "small", "log_loss", 0.01, 0.5),
    (Algorithm.NEWTON, "wide", "squared_error", 0.3, 1.0),
    (Algorithm.SMOOTHING, "text", "hinge", 0.01, 0.0),
    (Algorithm.PIECEWISE, "small", "hinge", 0.1, 1.0),
    (Algorithm.PIECEWISE, "small", "huber", 0.01, 0.5),
    (Algorithm.DUAL_ASCENT, "medium", "hinge", 0.1, 0.0),
    *[
        (Algorithm.DUAL_ASCENT, "text", loss, 0.01, l1_ratio)
        for loss in (
            "multinomial",
            "log_loss",
            "modified_huber",
            "squared_epsilon_insensitive",
            "hinge",
        )
        for l1_ratio in (0.0, 0.2)
    ],
]


@pytest.mark.parametrize(("algorithm", "case"), [(first, rest) for first, *rest in USUAL])
def test_each_algorithm_is_chosen_for_its_kind_of_problem(algorithm, case):
    assert routes.choose(posed(*case)[0]) is algorithm


@pytest.mark.parametrize(("algorithm", "case"), [(first, rest) for first, *rest in USUAL + UNUSUAL])
def test_each_algorithm_reaches_the_optimum(algorithm, case):
    problem, judged = posed(*case)
    outcome = routes.descend(problem, None, TOL, Monitor(1000), algorithm)
    assert outcome.algorithm is algorithm
    assert_optimal(problem, outcome, judged)


@pytest.mark.parametrize(
    ("plan", "kind", "loss", "l1_ratio"),
    [
        *[
            (plan, kind, loss, l1_ratio)
            for l1_ratio in (0.0, 0.5)
            for plan, kind, loss in [
                (Plan(Shape.DIAGONAL), "text", "log_loss"),
                (Plan(Shape.DIAGONAL), "medium", "squared_error"),
                (Plan(Shape.BLOCKS), "medium", "poisson"),
                (Plan(Shape.BLOCKS, 2000), "tall", "log_loss"),
                (Plan(Shape.COUPLED), "small", "multinomial"),
                (Plan(Shape.COUPLED, 2000), "tall", "multinomial"),
                (Plan(Shape.ELIMINATED), "levels", "poisson"),
                (Plan(Shape.ELIMINATED), "levels", "multinomial"),
            ]
        ],
        (Plan(Shape.BLOCKS), "medium", "multinomial", 0.0),
        (Plan(Shape.SHARED), "medium", "multinomial", 0.0),
        (Plan(Shape.BY_CLASS), "medium", "multinomial", 0.0),
        (Plan(Shape.ROW_SPACE), "wide", "log_loss", 0.0),
    ],
)
def test_each_curvature_reaches_the_optimum(plan, kind, loss, l1_ratio):
    problem, judged = posed(kind, loss, 1e-3, l1_ratio)
    newton = Newton(problem, TOL, Monitor(1000))
    newton.planner.after = newton.planner.renewal = lambda same: (
        same
    )  # It may be renewed, but not replaced.
    outcome = newton.run(None, plan)
    assert outcome.curvature.plan == plan
    assert_optimal(problem, outcome, judged)

"""One suite over every loss, a user's own included."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import optimize, special

import gdfast
from gdfast import losses
from tests import reference

every_loss = pytest.mark.parametrize("name", reference.LOSSES)


def case(name, m=101):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, 5))
    y = reference.targets(name, X[:, 0], rng)
    theta = rng.normal(size=(3 if name == "multinomial" else 1, 6))
    theta[:, -1] = 0
    return X, y, theta


def test_the_reference_covers_every_loss():
    assert set(reference.LOSSES) == set(losses.BY_NAME)


@every_loss
def test_gradient(name):
    X, y, theta = case(name)
    weights = np.arange(len(y)) % 3
    expected = reference.mean_loss_and_gradient(name, X, y, theta, weights)[1][:, :-1].squeeze()
    found = gdfast.gradient(X, y, theta[:, :-1].squeeze(), loss=name, sample_weight=weights)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@every_loss
@pytest.mark.parametrize("batch_size", [1, 10, None])
def test_named_steps(name, batch_size):
    X, y, theta = case(name, 20)
    theta *= 0.1
    result = gdfast.fit(
        X,
        y,
        loss=name,
        learning_rate=0.01,
        batch_size=batch_size,
        shuffle=False,
        max_iter=1,
        coef_init=theta[:, :-1],
    )
    for batch in np.split(np.arange(20), 20 // (batch_size or 20)):
        theta -= 0.01 * reference.mean_loss_and_gradient(name, X[batch], y[batch], theta)[1]
    np.testing.assert_allclose(reference.parameters(result), theta, atol=1e-14)
    assert result.objective == pytest.approx(reference.objective(name, X, y, theta), rel=1e-12)


@pytest.mark.parametrize("name", [name for name in reference.SMOOTH if name != "multinomial"])
def test_curvature_is_the_derivative_of_the_slope(name):
    loss, (X, y, _) = losses.resolve(name), case(name)
    for z, target in zip(2 * X[:, 1], y, strict=True):
        change = (loss.derivative(z + 1e-6, target) - loss.derivative(z - 1e-6, target)) / 2e-6
        assert loss.curvature(z, target) == pytest.approx(change, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("quantile", [0.02, 0.9])
def test_a_quantile_leaves_its_share_of_rows_below(quantile):
    X, y, _ = case("quantile", 5000)
    result = gdfast.fit(X, y, loss=losses.Quantile(quantile))
    assert np.mean(y < result.predict(X)) == pytest.approx(quantile, abs=0.005)


@pytest.mark.parametrize("name", ["poisson", "gamma", "tweedie"])
def test_log_link_predicts_the_mean(name):
    groups = np.repeat([0.0, 1.0], 3)
    result = gdfast.fit(groups, [1, 2, 3, 10, 20, 60], loss=name)
    assert result.predict([0, 1]) == pytest.approx([2, 30], rel=1e-6)


@pytest.mark.parametrize("name", reference.BINARY[:-1])
@pytest.mark.parametrize("labels", [(False, True), (-1, 1), (-1.0, 1.0)])
def test_label_codings_give_one_model(name, labels):
    X, y, _ = case(name)
    plain, coded = (gdfast.fit(X, t, loss=name) for t in (y, np.take(labels, y.astype(int))))
    np.testing.assert_array_equal(coded.coef, plain.coef)
    np.testing.assert_array_equal(coded.predict(X), np.take(labels, plain.predict(X).astype(int)))


def test_probabilities_and_text_labels():
    X, y, _ = case("multinomial")
    result = gdfast.fit(X, np.take(["ash", "birch", "cedar"], y), loss="multinomial")
    expected = special.softmax(X @ result.coef.T + result.intercept, axis=1)
    np.testing.assert_allclose(result.predict_proba(X), expected)
    np.testing.assert_array_equal(result.predict(X), result.classes[expected.argmax(axis=1)])
    binary = gdfast.fit(X, y == 0, loss="log_loss")
    np.testing.assert_allclose(
        binary.predict_proba(X)[:, 1], special.expit(binary.decision_function(X))
    )


@pytest.mark.parametrize(
    ("name", "y", "row"),
    [
        ("poisson", [1, 0, -1], 2),
        ("tweedie", [1, -2, 1], 1),
        ("gamma", [1, 0, 1], 1),
        ("log_loss", [0, 1, 2], 2),
        ("hinge", [1, 0, -1], 1),
        ("log_loss", [0, 0.5, 1], 1),
        ("multinomial", [0, 1, 2.5], 2),
    ],
)
def test_targets_outside_the_domain_are_refused(name, y, row):
    with pytest.raises(ValueError, match=f"y must .* row {row}"):
        gdfast.fit([1, 2, 3], y, loss=name)


def test_the_perceptron_separates_raw_columns():
    X = np.random.default_rng(0).normal(size=(300, 2))
    X = X[abs(X.sum(axis=1)) > 0.2]
    y, X = X.sum(axis=1) > 0, X * [1e3, 1e-3] + [1e5, 0]
    result = gdfast.fit(X, y, loss="perceptron")
    assert result.converged
    np.testing.assert_array_equal(result.predict(X), y)


def test_the_perceptron_on_overlapping_classes():
    X, y, _ = case("perceptron", 3000)
    with pytest.warns(gdfast.ConvergenceWarning, match="did not separate"):
        result = gdfast.fit(X, y, loss="perceptron")
    assert np.mean(result.predict(X) == y) > np.mean((X[:, 0] > 0) == y) - 0.03


@dataclass(frozen=True)
class PseudoHuber(losses.Loss):
    scale: float = 1.0

    def sign(self, z, y):  # A helper may share its name with one of gdfast's.
        return (z - y) / self.scale

    def value(self, z, y):
        return np.sqrt(1 + self.sign(z, y) ** 2) - 1

    def derivative(self, z, y):
        return self.sign(z, y) / self.scale / (1 + self.value(z, y))


@pytest.mark.parametrize("settings", [{}, {"learning_rate": 1.0}])
def test_a_loss_of_ones_own(settings):
    X, y, _ = case("huber")
    loss = PseudoHuber(2.0)
    best = optimize.minimize(
        lambda x: loss.value(X @ x[1:] + x[0], y).mean(), np.zeros(6), tol=1e-9
    )
    assert gdfast.fit(X, y, loss=loss, **settings).objective == pytest.approx(best.fun, rel=1e-7)


@dataclass(frozen=True)
class Expectile(losses.SquaredError):
    def value(self, z, y):
        return self.derivative(z, y) * (z - y) / 2

    def derivative(self, z, y):
        return (0.2 if z > y else 1.8) * (z - y)


def test_a_subclass_does_not_inherit_what_its_formula_changes():
    y = np.array([0.0, 10.0])
    assert gdfast.fit(np.ones(2), y, loss=Expectile()).predict([1]) == pytest.approx(9)


@dataclass(frozen=True)
class Counts(losses.Loss):
    def value(self, z, y):
        return losses.exp(z) - y * z

    def derivative(self, z, y):
        return losses.exp(z) - y


def test_a_log_link_of_ones_own():
    result = gdfast.fit([0, 0, 1, 1], [900, 1100, 3000, 5000], loss=Counts())
    assert np.exp(result.predict([0, 1])) == pytest.approx([1000, 4000], rel=1e-6)

"""scikit-learn's linear models, by its names and conventions, on gdfast's solvers."""

from gdfast.estimators.least_squares import ElasticNet, Lasso, LinearRegression, Ridge
from gdfast.estimators.logistic import LogisticRegression
from gdfast.estimators.sgd import SGDClassifier, SGDRegressor

__all__ = [
    "ElasticNet",
    "Lasso",
    "LinearRegression",
    "LogisticRegression",
    "Ridge",
    "SGDClassifier",
    "SGDRegressor",
]

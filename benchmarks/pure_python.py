"""Least squares on lists of floats, with no library."""

import random
from operator import mul


def gradient(X, y, w):
    total = [0.0] * len(w)
    for row, target in zip(X, y, strict=True):
        residual = sum(map(mul, row, w)) - target
        for j, x in enumerate(row):
            total[j] += residual * x
    return [part / len(y) for part in total]


def descend(X, y, rate, batch_size, epochs):
    rng, order, w = random.Random(0), list(range(len(y))), [0.0] * len(X[0])
    for _ in range(epochs):
        rng.shuffle(order)
        for start in range(0, len(y), batch_size):
            batch = order[start : start + batch_size]
            for j, slope in enumerate(gradient([X[i] for i in batch], [y[i] for i in batch], w)):
                w[j] -= rate * slope
    return w

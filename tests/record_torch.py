"""Record `torch.optim`'s trajectories for test_update_rules.py: python -m tests.record_torch"""

import json
from pathlib import Path

import numpy as np

RECORDING = Path(__file__).parent / "data" / "torch_trajectories.json"
RATE, ALPHA, EPOCHS = 0.02, 0.1, 6
BATCH_SIZES = (1, 4, 11)

#: Our name -> the class in torch.optim, and its arguments beyond the defaults.
RULES = {
    "gd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "adagrad": ("Adagrad", {}),
    "rmsprop": ("RMSprop", {}),
    "adam": ("Adam", {}),
}


def data():
    X = np.sin(np.arange(33.0) ** 2).reshape(11, 3) * [1, 2, 0.5]
    return X, X @ [1, -2, 3] + np.cos(np.arange(11.0))


def trajectory(rule, batch_size):
    """The coefficients and then the intercept, after each epoch."""
    import torch

    X, y = map(torch.from_numpy, data())
    w, b = (torch.zeros(n, dtype=torch.float64, requires_grad=True) for n in (3, 1))
    name, constants = RULES[rule]
    groups = [{"params": [w], "weight_decay": ALPHA}, {"params": [b]}]
    optimizer = getattr(torch.optim, name)(groups, lr=RATE, **constants)
    for _ in range(EPOCHS):
        for rows, targets in zip(X.split(batch_size), y.split(batch_size), strict=True):
            optimizer.zero_grad()
            ((rows @ w + b - targets) ** 2 / 2).mean().backward()
            optimizer.step()
        yield [*w.tolist(), b.item()]


if __name__ == "__main__":
    runs = {
        f"{rule} {size}": list(trajectory(rule, size)) for rule in RULES for size in BATCH_SIZES
    }
    RECORDING.write_text(json.dumps(runs) + "\n")

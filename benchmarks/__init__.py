"""gdfast beside its rivals: `pytest --benchmark-only`, then `python -m benchmarks.report`."""

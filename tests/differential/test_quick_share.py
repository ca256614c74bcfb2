"""A fixed share of the seeds. `python -m tests.differential` runs thousands of fresh ones."""

import pytest

from tests.differential.problems import problem
from tests.differential.trial import trial


# The last two need dual ascent to go past its proof, and a pass for a cancelling objective.
@pytest.mark.parametrize("seed", [*range(200), 52880, 40692])
def test_fit_is_right(seed):
    ruling, _ = trial(problem(seed))
    assert not ruling.verdict.is_bad, f"{problem(seed)}: {ruling}"

"""A fixed share of the seeds. `python -m tests.differential` runs thousands of fresh ones."""

import pytest

from tests.differential.problems import plain_problem, problem
from tests.differential.trial import trial

RARE = {
    52880: "dual ascent must go past its proof",
    40692: "a cancelling objective needs a pass",
    52700: "a faint ridge couples null directions with weak ones, beside timestamps",
    61015: "the same, beside sentinels",
    203599: "the shortest of many exact fits must be refined again",
    42439: "whitening must keep a direction that only many columns make look faint",
    70843: "a loss that has vanished but for its scores' rounding has no finite optimum",
    200318: "a zero that stays out of reach must not put off the proof",
    13564766: "a separated class must not cost the others their digits",
    13566270: "the objective is that of the returned intercept",
    13568079: "the shortest of many fits must not cancel timestamps",
    40616: "the same, with classes",
}
RARE_WITH_EXTRAS = {
    323121: "raising all classes of a bounded column is no direction of recession",
    13568419: "counts can be separated beside bounds",
    881259843: "beside a separated class, ridged columns still centre on their mean",
    881259617: "the interior point method must not cycle",
    881261661: "beside a sentinel, a flat direction's smallest shares count",
    194673128: "a multinomial loss below 1e-16 must not be rounded to zero",
    194673439: "a bound must not push a constant column's coefficient far out",
    61674841: "the same, for a constant of 1e30",
    61674821: "the start's slopes must not make a faint ridge's pull pass for rounding",
    855063579: "the same, beside L1",
    855065213: "rounding in other classes must not hide a separating pair of timestamps",
    855066147: "a hinge that has vanished beside a bound's penalty is proved",
    61674840: "the shortest exact fit must stay exact",
    611074510: "counts must be fitted until their loss is small beside a bound's penalty",
    611074588: "the same, for separated classes",
    341124: "rounding must not send two equal, unpenalised columns far apart",
}


@pytest.mark.parametrize("seed", [*range(200), *RARE, *RARE_WITH_EXTRAS])
def test_fit_is_right(seed):
    posed = plain_problem(seed) if seed in RARE else problem(seed)
    ruling, _ = trial(posed)
    assert not ruling.verdict.is_bad, f"{posed}: {ruling}"

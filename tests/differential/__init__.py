"""Seeded random problems on awkward tables, fitted by gdfast and judged by independent solvers.

`python -m tests.differential --help` runs them in bulk. To look into one seed:

    from tests.differential.judge import judge
    from tests.differential.problems import problem
    from tests.differential.trial import fit

    judge(problem(seed), fit(problem(seed)))
"""

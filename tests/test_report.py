"""The benchmark report, on runs whose ratios are known."""

import json
from dataclasses import asdict

import pytest

from benchmarks.harness import MEMORY_LIMIT, Suite
from benchmarks.report.__main__ import main


def entry(suite, problem, entrant, seconds, **facts):
    role = {"gdfast": "subject", MEMORY_LIMIT: "limit"}.get(entrant, "rival")
    names = {"suite": asdict(suite), "problem": problem, "entrant": entrant, "role": role}
    return {"stats": {"median": seconds, "rounds": 3}, "extra_info": {**names, **facts}}


def race(suite, problem, **seconds):
    return [entry(suite, problem, entrant, time) for entrant, time in seconds.items()]


@pytest.fixture
def report(tmp_path):
    """Writes the report on some entries, and returns the text of one of its files."""

    def write(entries, file="summary.md", flags=()):
        machine = {
            "cpu": {"brand_raw": "Abacus 9"},
            "machine": "x86_64",
            "system": "Linux",
            "python_version": "3.11.0",
            "threads": 2,
            "flags": flags,
            "versions": {"numba": "0.99"},
        }
        run = {"machine_info": machine, "commit_info": {}, "datetime": "2000-01-02T03"}
        (tmp_path / "run.json").write_text(json.dumps({**run, "benchmarks": entries}))
        main([str(tmp_path / "run.json"), str(tmp_path / "out")])
        return (tmp_path / "out" / file).read_text(encoding="utf-8")

    return write


@pytest.mark.parametrize(
    ("targets", "ending"),
    [
        ({"mean": 3.9, "worst": 2}, "mean 3.9x, worst 2x | yes |"),
        ({"mean": 4.1, "worst": 2}, "mean 4.1x, worst 2x | no |"),
        ({"worst": 2.1}, "worst 2.1x | no |"),
    ],
)
def test_targets_are_judged_against_the_fastest_rival_on_each_problem(report, targets, ending):
    suite = Suite("work", **targets)
    entries = race(suite, "p", gdfast=1, a=2, b=50) + race(suite, "q", gdfast=2, a=90, b=16)
    assert f"| work | the fastest rival | 2 | 4x | 2x | {ending}" in report(entries)


def test_a_target_may_name_its_rival(report):
    suite = Suite("work", against=("slow",), mean=2)
    assert "| slow | 1 | 9x | 9x |" in report(race(suite, "p", gdfast=1, fast=2, slow=9))


def test_a_rival_that_missed_the_optimum_is_listed_but_not_raced(report):
    suite = Suite("work", mean=2)
    sloppy = entry(suite, "p", "sloppy", 0.1, gap=3e-2, counts=False)
    text = report([*race(suite, "p", gdfast=1, exact=5), sloppy], "report.md")
    assert "| 1 | 5x | 5x | mean 2x | yes |" in text
    assert "| p | sloppy | 100 ms | 3 | did not arrive | 3e-02 |" in text


def test_a_problem_that_gdfast_missed_spoils_the_target(report):
    suite = Suite("work", mean=2)
    missed = [entry(suite, "q", "gdfast", 1, counts=False), entry(suite, "q", "a", 9)]
    assert "| no: 1 unsolved |" in report(race(suite, "p", gdfast=1, a=5) + missed)


def test_a_target_without_a_rival_is_not_met(report):
    assert "| no rival |" in report(race(Suite("work", mean=2), "p", gdfast=1))


@pytest.mark.parametrize(("limit", "met"), [(1.3, "no"), (1.5, "yes")])
def test_the_memory_limit_is_no_rival(report, limit, met):
    suite = Suite("work", mean=2, limit=limit)
    text = report([*race(suite, "p", gdfast=1.4, a=7), entry(suite, "p", MEMORY_LIMIT, 1)])
    assert "| work | a | 1 | 5x | 5x |" in text
    assert f"| 1.4x its time | at most {limit}x | {met} |" in text


def test_it_gives_memory_hardware_and_versions(report):
    subject = entry(Suite("work"), "p", "gdfast", 1, peak_bytes=2e6, data_bytes=50e6)
    text = report([subject], "report.md", flags=["--smoke"])
    for fact in ("2 MB (4%)", "Abacus 9, 2 threads", "| numba | 0.99 |", "times mean nothing"):
        assert fact in text


def test_names_stay_text(report, tmp_path):
    name = "../a|b <i>\n$\\nope$ [c](d)"
    suite = Suite(name, mean=2, headline=True)
    text = report(race(suite, name, gdfast=1, **{name: 2}), "report.md")
    escaped = r"../a\|b \<i\> \$\\nope\$ \[c\](d)"
    assert f"## {escaped}\n" in text
    assert "<i>" not in text
    charts = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.png"))
    assert charts == ["out/01-a-b-i-nope-c-d.png", "out/headline.png"]


@pytest.mark.parametrize("content", [None, "", "[]", "{}", '{"benchmarks": []}'])
def test_another_kind_of_file_gets_one_line(tmp_path, content):
    path = tmp_path / "run.json"
    if content is not None:
        path.write_text(content)
    with pytest.raises(SystemExit, match=r"^error: .* is not a run of gdfast's benchmarks: .*$"):
        main([str(path), str(tmp_path / "out")])

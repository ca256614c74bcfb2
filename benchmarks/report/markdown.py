"""The report's text. Names come from the run, so all of them are escaped."""

import re
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.report.results import Entry, Run, Spread, Standings
from benchmarks.report.wording import caveat, duration, hardware, megabytes, times


def escape(text: str) -> str:
    """One line that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>|#&~$!]", r"\\\g<0>", " ".join(text.split()))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns with nothing in them are left out."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = zip(*([name, "---", *map(escape, cells)] for name, *cells in columns), strict=True)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(run: Run) -> str:
    """One table of the suites that have targets, and where it was measured."""
    header = ["work", "against", "problems", "geometric mean", "worst", "target", "met"]
    rows = [row for standings in run.standings for row in _summary_rows(standings)]
    note = (
        f"{caveat(run.machine)}Speed-ups are the rival's median time over gdfast's, against the "
        f"fastest named rival on each problem. {escape(hardware(run.machine))}; "
        f"`{_command(run)}`."
    )
    return _paragraphs(table(header, rows), note)


def _summary_rows(standings: Standings) -> Iterator[list[str]]:
    suite, failures = standings.suite, len(standings.failures)
    targets = {"mean": suite.mean, "worst": suite.worst}
    targets = {name: least for name, least in targets.items() if least is not None}
    if targets:
        spread = Spread.of(standings.against_best())
        count = len(spread.speed_ups)
        met = count and all(getattr(spread, name) >= least for name, least in targets.items())
        verdict = "yes" if met else "no" if count else "no rival"
        yield [
            suite.name,
            standings.rival_label,
            str(count),
            *((times(spread.mean), times(spread.worst)) if count else ("", "")),
            ", ".join(f"{name} {times(least)}" for name, least in targets.items()),
            f"no: {failures} unsolved" if failures else verdict,
        ]
    if suite.limit is not None and (ratios := standings.ratios("limit")):
        spread = Spread.of(ratios)
        yield [
            suite.name,
            ratios[0].other.entrant,
            str(len(ratios)),
            *(f"{times(1 / speed_up)} its time" for speed_up in (spread.mean, spread.worst)),
            f"at most {times(suite.limit)}",
            "yes" if 1 / spread.worst <= suite.limit else "no",
        ]


def report(run: Run, overview: Sequence[str], charts: dict[str, str]) -> str:
    """`overview` lists the files of the opening charts, and `charts` has each suite's."""
    return _paragraphs(
        "# Benchmarks",
        summary(run),
        *(f"![Chart of the figures in the tables]({file})" for file in overview),
        *(_section(standings, charts.get(standings.suite.name)) for standings in run.standings),
        "## Hardware and versions",
        table(["part", "detail"], _set_up(run)),
    )


def _section(standings: Standings, chart: str | None) -> str:
    by_rival = [
        [rival, str(len(spread.speed_ups)), times(spread.mean), times(spread.worst)]
        for rival, spread in standings.against_each().items()
    ]
    speed_ups = {r.other: r.speed_up for r in reversed(standings.ratios("rival"))}
    floors = {r.subject: 1 / r.speed_up for r in standings.ratios("limit")}
    problems = list(dict.fromkeys(entry.problem for entry in standings.entries))
    entries = sorted(standings.entries, key=lambda e: (problems.index(e.problem), e.seconds))
    header = [
        *("problem", "entrant", "time", "rounds", "gdfast's speed-up", "time over the limit's"),
        *("gap", "setting", "memory beyond the data"),
    ]
    return _paragraphs(
        f"## {escape(standings.suite.name)}",
        f"![Speed-ups against each rival]({chart})" if chart else "",
        table(["rival", "problems", "geometric mean", "worst"], by_rival),
        table(header, [_entry_row(e, speed_ups.get(e), floors.get(e)) for e in entries]),
    )


def _entry_row(entry: Entry, speed_up: float | None, over_limit: float | None) -> list[str]:
    memory = "" if entry.peak_bytes is None else megabytes(entry.peak_bytes)
    if memory and entry.data_bytes:
        memory += f" ({entry.peak_bytes / entry.data_bytes:.0%})"
    return [
        entry.problem,
        entry.entrant,
        duration(entry.seconds),
        str(entry.rounds),
        "did not arrive" if not entry.counts else times(speed_up) if speed_up else "",
        times(over_limit) if over_limit else "",
        "" if entry.gap is None else f"{entry.gap:.0e}",
        entry.setting,
        memory,
    ]


def _set_up(run: Run) -> list[Sequence[str]]:
    machine, commit = run.machine, run.commit
    return [
        ("processor", hardware(machine)),
        ("system", f"{machine['system']} {machine['machine']}"),
        ("date", run.date[:10]),
        ("commit", str(commit.get("id"))[:10] + (", with changes" if commit.get("dirty") else "")),
        ("Python", machine["python_version"]),
        *machine["versions"].items(),
    ]


def _command(run: Run) -> str:
    flags = [flag for flag in ("--full", "--smoke") if flag in run.machine["flags"]]
    return " ".join(["pytest --benchmark-only", *flags])


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part.strip() for part in parts if part) + "\n"

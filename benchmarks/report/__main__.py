"""Write the report's files."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.report import charts, markdown, results
from benchmarks.report.results import Run, Spread
from benchmarks.report.wording import caveat, hardware


def write(run: Run, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    footnote = caveat(run.machine) + hardware(run.machine)
    overview, by_suite, headline = [], {}, {}
    for number, standings in enumerate(run.standings, 1):
        suite = standings.suite
        stem = "-".join([f"{number:02}", *re.findall("[a-z0-9]+", suite.name.lower()[:60])])
        if rivals := standings.against_each():
            by_suite[suite.name] = file = f"{stem}.png"
            charts.speed_ups(folder / file, f"{suite.name}, against each rival", rivals, footnote)
        if floors := standings.ratios("limit"):
            overview.append(file := f"{stem}-limit.png")
            title = f"{suite.name}, against the memory limit"
            charts.memory_limit(folder / file, title, floors, suite.limit, footnote)
        if suite.headline and (best := standings.against_best()):
            headline[f"{suite.name} vs {standings.rival_label}"] = Spread.of(best)
    if headline:
        overview.insert(0, file := "headline.png")
        charts.speed_ups(folder / file, "gdfast beside its rivals", headline, footnote)
    (folder / "summary.md").write_text(markdown.summary(run), encoding="utf-8")
    (folder / "report.md").write_text(markdown.report(run, overview, by_suite), encoding="utf-8")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.report",
        description="Write report.md, summary.md, headline.png and a chart for each suite.",
    )
    parser.add_argument("run", type=Path, help="from pytest --benchmark-only --benchmark-json=RUN")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/report"))
    options = parser.parse_args(arguments)
    try:
        run = results.load(options.run)
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: {options.run} is not a run of gdfast's benchmarks: {error}")
    try:
        write(run, options.folder)
    except OSError as error:
        sys.exit(f"error: {error}")
    print(options.folder / "report.md")


if __name__ == "__main__":
    main()

"""What a run measured, and the ratios that follow from it."""

import json
from collections import defaultdict
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.harness import Suite


@dataclass(frozen=True)
class Entry:
    """One entrant on one problem. `Race.note` explains the optional fields."""

    problem: str
    entrant: str
    role: str
    seconds: float
    rounds: int
    gap: float | None = None
    counts: bool = True
    setting: str = ""
    peak_bytes: int | None = None
    data_bytes: int | None = None


class Ratio(NamedTuple):
    """gdfast beside another entrant on the same problem."""

    subject: Entry
    other: Entry

    @property
    def speed_up(self) -> float:
        return self.other.seconds / self.subject.seconds


class Spread(NamedTuple):
    """The speed-ups over several problems."""

    speed_ups: list[float]

    @classmethod
    def of(cls, ratios: list[Ratio]) -> "Spread":
        return cls([ratio.speed_up for ratio in ratios])

    @property
    def mean(self) -> float:
        return geometric_mean(self.speed_ups)

    @property
    def worst(self) -> float:
        return min(self.speed_ups)


@dataclass
class Standings:
    """A suite's entries. Those that missed the accuracy asked of them are in no ratio."""

    suite: Suite
    entries: list[Entry]

    @property
    def subjects(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.role == "subject"]

    @property
    def failures(self) -> list[Entry]:
        return [subject for subject in self.subjects if not subject.counts]

    def ratios(self, role: str) -> list[Ratio]:
        return [
            Ratio(subject, other)
            for subject in self.subjects
            for other in self.entries
            if (other.role, other.problem) == (role, subject.problem)
            and subject.counts
            and other.counts
        ]

    def against_best(self) -> list[Ratio]:
        """On each problem, against the fastest of the rivals that the targets name."""
        named = defaultdict(list)
        for ratio in self.ratios("rival"):
            if ratio.other.entrant.startswith(tuple(self.suite.against) or ""):
                named[ratio.subject].append(ratio)
        return [min(ratios, key=lambda ratio: ratio.speed_up) for ratios in named.values()]

    def against_each(self) -> dict[str, Spread]:
        by_rival = defaultdict(list)
        for ratio in self.ratios("rival"):
            by_rival[ratio.other.entrant].append(ratio)
        return {rival: Spread.of(ratios) for rival, ratios in by_rival.items()}

    @property
    def rival_label(self) -> str:
        rivals = {entry.entrant for entry in self.entries if entry.role == "rival"}
        if self.suite.against or len(rivals) <= 1:
            return " or ".join(self.suite.against or rivals)
        return "the fastest rival"


class Run(NamedTuple):
    standings: list[Standings]
    machine: dict
    commit: dict
    date: str


def load(path: Path) -> Run:
    """Read the file that `--benchmark-json` wrote. Times are medians over the rounds."""
    document = json.loads(path.read_text(encoding="utf-8"))
    suites: dict[str, Standings] = {}
    for benchmark in document["benchmarks"]:
        facts, stats = benchmark["extra_info"], benchmark["stats"]
        if "suite" not in facts:  # It did not go through the harness.
            continue
        suite = Suite(**facts["suite"])
        known = {field.name: facts[field.name] for field in fields(Entry) if field.name in facts}
        entry = Entry(**{**known, "seconds": stats["median"], "rounds": stats["rounds"]})
        suites.setdefault(suite.name, Standings(suite, [])).entries.append(entry)
    if not suites:
        raise ValueError("it holds no races")
    standings = sorted(suites.values(), key=lambda each: _prominence(each.suite))
    return Run(standings, document["machine_info"], document["commit_info"], document["datetime"])


def _prominence(suite: Suite) -> tuple[bool, ...]:
    """Headlines come first, and among them default fits and other work on real data."""
    return not suite.headline, "default fit" not in suite.name, "real data" not in suite.name

"""Fit seeded random problems, and report every answer that independent solvers fault."""

import argparse
import collections
import itertools
import multiprocessing
import os
import secrets
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.differential.judge import Ruling, Verdict
from tests.differential.losses import LOSSES
from tests.differential.problems import outline, problem
from tests.differential.trial import trial_in_worker

_own = threading.local()


def main():
    options = _parse()
    seeds = options.only or _seeds(options)
    # The workers inherit these. Seeds run side by side, each on one thread.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    started, counts, times = time.perf_counter(), collections.Counter(), {}
    with ThreadPoolExecutor(options.jobs) as threads:
        for seed, (ruling, seconds) in zip(seeds, threads.map(_in_worker, seeds), strict=True):
            counts[ruling.verdict] += 1
            times[seed] = seconds
            if options.only or ruling.verdict is not Verdict.RIGHT:
                verdict = ruling.verdict + (f" ({ruling.reason})" if ruling.reason else "")
                cells = seed, problem(seed), verdict, f"gap {ruling.gap:.1e}", f"{seconds:.2f} s"
                print(*cells, sep=" | ", flush=True)

    elapsed = time.perf_counter() - started
    print(f"\n{len(seeds)} seeds in {elapsed:.0f} s; their fits took {sum(times.values()):.0f} s")
    for verdict in Verdict:
        print(f"{counts[verdict]:6} {verdict}")
    print("\nSlowest fits, with any compiling:")
    for seed in sorted(times, key=times.get, reverse=True)[:5]:
        print(f"{times[seed]:6.1f} s | {seed} | {problem(seed)}")
    return int(any(verdict.is_bad for verdict in counts))


def _parse():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--seeds", type=int, default=5000, help="how many (default: 5000)")
    parser.add_argument("--first", type=int, help="the first seed (default: a fresh one)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="default: every core")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="just these seeds")
    parser.add_argument("--loss", choices=LOSSES, help="skip the seeds of other losses")
    return parser.parse_args()


def _seeds(options):
    first = secrets.randbelow(10**9) if options.first is None else options.first
    print(f"From seed {first}", flush=True)
    wanted = (seed for seed in itertools.count(first) if options.loss in (None, outline(seed)[2]))
    return list(itertools.islice(wanted, options.seeds))


def _in_worker(seed):
    """Each thread has its own process, so one that dies is pinned on the right seed."""
    if not hasattr(_own, "worker"):
        _own.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    started = time.perf_counter()
    try:
        return _own.worker.submit(trial_in_worker, seed).result()
    except BrokenProcessPool:
        del _own.worker
        return Ruling(Verdict.CRASH, reason="the process died"), time.perf_counter() - started


if __name__ == "__main__":
    sys.exit(main())

"""Runs many generated programs: `python tests/fuzz.py --programs 5000 --start 0`."""

import argparse
import collections
import concurrent.futures
import itertools
import multiprocessing
import pathlib
import sys
import time
import traceback

sys.path.insert(1, str(pathlib.Path(__file__).parents[1]))  # this checkout's mpjax

import conftest  # noqa: F401 (sets XLA's flags)
from support.generated.programs import PASSES, Program

BATCH = 250  # JAX's caches only grow, so each batch gets a new process
ENOUGH = 100  # programs for every pass to fire


def run(seeds, options):
    """Returns the number of failures, the largest share of the error allowed, and what fired."""
    failures, worst, counts = 0, 0.0, collections.Counter()
    for seed in seeds:
        program, reference = Program.valid(seed)
        lower, compile = seed % options.lower_every == 0, seed % options.compile_every == 0
        optimise = seed % options.optimise_every == 0
        try:
            share, fired = program.check(reference, lower=lower, compile=compile, optimise=optimise)
            program.check_sizes()
        except Exception as error:
            failures += 1
            whole = len(seeds) == 1
            cause = traceback.format_exc() if whole else f"{type(error).__name__}: {error!s:.300}"
            print(f"FAILED {program}\n  {cause}", flush=True)
        else:
            worst = max(worst, share)
            counts.update(fired)
    return failures, worst, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000, help="1 also prints a traceback")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes at a time")
    parser.add_argument("--lower-every", type=int, default=10, help="check the lowered dtypes")
    parser.add_argument("--compile-every", type=int, default=47, help="also run through XLA")
    parser.add_argument("--optimise-every", type=int, default=23, help="and with its default flags")
    options = parser.parse_args()

    seeds = range(options.start, options.start + options.programs)
    batches = [seeds[n : n + BATCH] for n in range(0, len(seeds), BATCH)]
    done, failures, worst, fired, began = 0, 0, 0.0, collections.Counter(), time.monotonic()
    with concurrent.futures.ProcessPoolExecutor(
        options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        results = pool.map(run, batches, itertools.repeat(options))
        for batch, (failed, share, counts) in zip(batches, results, strict=True):
            done, failures, worst = done + len(batch), failures + failed, max(worst, share)
            fired += counts
            print(
                f"{done} programs, {failures} failed, {time.monotonic() - began:.0f} s; "
                f"the others used at most {worst:.0%} of the error allowed",
                flush=True,
            )
    print("Programs in which each pass fired:", ", ".join(f"{n} {fired[n]}" for n in PASSES))
    idle = [name for name in PASSES if not fired[name]] if len(seeds) >= ENOUGH else []
    if idle:
        print("FAILED: these never fired:", ", ".join(idle))
    return 1 if failures or idle else 0


if __name__ == "__main__":
    sys.exit(main())

"""Timing functions against each other."""

import statistics
import time

import jax


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def interleaved(calls, rounds):
    """For each name: seconds of the first call, and the median of later ones."""
    times = {name: [] for name in calls}
    for _ in range(rounds + 2):
        for name, call in calls.items():
            times[name].append(seconds(call))
    return {name: (first, statistics.median(rest)) for name, (first, _, *rest) in times.items()}

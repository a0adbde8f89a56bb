"""Timing rivals fairly on a noisy machine."""

import os
import random
import statistics
import time


def on_cores(count=1):
    """Keep this process, and the threads that it starts from now on, to this many cores."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-count:])


def _seconds_per_call(call, count):
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def time_in_turn(calls, rounds=21, batch_seconds=0.01):
    """Median seconds a call for each named callable, timed in alternating short batches."""
    counts = {}
    for name, call in calls.items():
        call()
        counts[name] = max(1, round(batch_seconds / _seconds_per_call(call, 3)))
    samples = {name: [] for name in calls}
    for round_number in range(rounds):
        # A rival inherits the caches, heap and sleeping threads of the one before it.
        for name in random.Random(round_number).sample(list(calls), len(calls)):
            samples[name].append(_seconds_per_call(calls[name], counts[name]))
    return {name: statistics.median(times) for name, times in samples.items()}

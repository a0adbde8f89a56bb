"""python -m conformance onnx tflite --sample 400"""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from conformance import harnesses, support_table
from conformance.consumers import CONSUMERS
from conformance.verdicts import (
    BUILDS,
    TARGETS,
    Judge,
    Verdict,
    judge_apart,
    judge_harness,
    judge_hostile,
    judge_program,
)
from outjax.system.progress import progress


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m conformance",
        description="Compare targets with JAX. The status is 1 if any case is wrong or fails.",
    )
    add = parser.add_argument
    add("targets", nargs="+", choices=(*TARGETS, *BUILDS, *CONSUMERS))
    add(
        "--dtypes",
        choices=harnesses.DTYPE_CLASSES,
        default="core",
        help="core: bool, integers to 32 bits and float32; other: float16, bfloat16 and complex",
    )
    add("--sample", type=int, metavar="N", help="N harnesses, evenly across groups (default: all)")
    add("--group", nargs="+", default=(), help="only these groups of harnesses")
    add("--containing", default="", metavar="TEXT", help="only harnesses with TEXT in their name")
    add("--programs", type=int, metavar="N", help="N random programs instead of harnesses")
    add("--hostile", type=int, metavar="N", help="N programs, run on inputs unlike their example")
    add("--seed", type=int, default=0, help="of the sample, or of the first program")
    add("--jobs", type=int, default=1, help="cases to run at once")
    add("--timeout", type=int, default=120, metavar="SECONDS", help="for one case")
    add("--publish", action="store_true", help="write the results into docs/support.md")
    return parser


def _run(
    target: str, judge: Judge, keys: Sequence[Any], options: argparse.Namespace
) -> list[Verdict]:
    verdicts = []
    with ThreadPoolExecutor(options.jobs) as pool, progress(target, len(keys)) as advance:
        judged = pool.map(lambda key: judge_apart(judge, target, key, options.timeout), keys)
        for key, verdict in zip(keys, judged):
            if verdict.outcome != "passed":
                print(f"{target} {verdict.outcome} {key}: {verdict.detail}", flush=True)
            verdicts.append(verdict)
            advance(1)
    return verdicts


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.publish and (options.group or options.containing):
        parser.error("--publish needs every group")
    judge: Judge
    keys: Sequence[Any]
    if options.programs is not None:
        judge, keys = judge_program, range(options.seed, options.seed + options.programs)
        title, groups = "random programs", ["programs"] * len(keys)
    elif options.hostile is not None:
        judge, keys = judge_hostile, range(options.seed, options.seed + options.hostile)
        title, groups = "hostile sweep", ["programs"] * len(keys)
    else:
        filters = {"groups": options.group, "containing": options.containing}
        try:
            keys = harnesses.select(
                options.dtypes, sample=options.sample, seed=options.seed, **filters
            )
        except ValueError as error:
            parser.error(str(error))
        judge, groups = judge_harness, [harnesses.group_of(name) for name in keys]
        title = f"{options.dtypes}, {'all' if options.sample is None else 'sample'}"
    results = {target: _run(target, judge, keys, options) for target in options.targets}
    rows = [support_table.summarise(t, title, [*zip(groups, vs)]) for t, vs in results.items()]
    if options.publish:
        support_table.publish(rows)
    else:
        print(support_table.render(rows))
    return int(any(verdict.is_fault for verdicts in results.values() for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())

"""Times the default `fedjax-core compare` beside an earlier commit's, in turns.

    python benchmarks/compare_speed.py 33efbc1 [--turns 1] [--warm] [more flags of the command]

Both sides get the same kind of compilation cache: an empty one, or with --warm one that an earlier
call has filled. A ratio is this checkout's time over the earlier one's, so below 1 is faster now.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

from regression import checkouts


def measure(source, flags, is_warm):
    """The seconds that pass, and those of the processors."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {
            "PYTHONPATH": str(source),
            "JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
        }
        for call in range(1 + is_warm):
            command = [sys.executable, "-m", "fedjax_core.learning", "compare", *flags]
            command += ["--out", f"{scratch}/{call}"]
            started, used = time.perf_counter(), processor_seconds()
            subprocess.run(command, env=environment, cwd=scratch, capture_output=True, check=True)
        return time.perf_counter() - started, processor_seconds() - used


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("commit")
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--warm", action="store_true")
    args, flags = parser.parse_known_args()
    turns = []
    with checkouts(args.commit) as sources:
        for turn in range(args.turns):  # Each side goes first in every other turn.
            order = sources[::-1] if turn % 2 else sources
            times = {source: measure(source, flags, args.warm) for source in order}
            turns.append([times[source] for source in sources])
    for i, name in enumerate(["elapsed", "processor"]):
        before, now = (statistics.median(turn[side][i] for turn in turns) for side in (0, 1))
        ratios = [new[i] / old[i] for old, new in turns]
        print(
            f"{name}: {before:.1f} s before, {now:.1f} s now, ratio "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()

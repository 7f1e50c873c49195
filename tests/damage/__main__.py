"""Tries damaged files, and exits 1 unless each gives a result or a `TwinferError`."""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from damage.campaign import FAILED, outcomes
from damage.mutations import damaged


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--keep", type=Path, help="a folder for the files that fail")
    arguments = parser.parse_args()
    counts = Counter()
    for number, outcome in outcomes(range(arguments.first, arguments.first + arguments.count)):
        counts[outcome.partition(":")[0]] += 1
        if outcome.startswith(FAILED):
            print(f"file {number} {outcome}", flush=True)
            if arguments.keep:
                form, content = damaged(number)
                (arguments.keep / f"{number}.{form}").write_bytes(content)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return bool(counts[FAILED])


if __name__ == "__main__":
    sys.exit(main())

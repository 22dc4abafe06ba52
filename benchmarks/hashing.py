"""Hashing large captured values, against the `Hasher` of `datasets`.

python benchmarks/hashing.py [SCALE]
"""

import sys
import time

import numpy as np
from common import Peak
from datasets.fingerprint import Hasher

from dscache.keys import describe


class Word:
    def __init__(self, number):
        self.text, self.number, self.weight = f"word {number}", number, number / 7


def captures(scale):
    many = int(100_000 * scale)
    yield f"{many:,} small instances", [Word(number) for number in range(many)]
    yield f"one string of 300 KB, listed {int(3000 * scale):,} times", ["x" * 300_000] * int(3000 * scale)
    yield f"a set of {3 * many:,} tuples", {(f"a{number}", number) for number in range(3 * many)}
    yield f"a dict of {10 * many:,} words", {f"word {number}": number for number in range(10 * many)}
    yield f"an array of {int(400 * scale):,} MB", np.ones(int(50_000_000 * scale))


def measured(function, *arguments):
    with Peak() as peak:
        started = time.process_time()
        function(*arguments)
        return time.process_time() - started, peak.bytes


def main(scale):
    describe(main, {}, new_fingerprint="warm")
    print(f"{'Captured value':42} {'dscache':>9} {'memory':>9} {'stock':>9} {'memory':>9} {'speed':>7}")
    for name, value in captures(scale):
        ours, our_bytes = measured(describe, len, {"fn_kwargs": {"value": value}})
        stock, stock_bytes = measured(Hasher.hash, value)
        print(
            f"{name:42} {ours:7.2f} s {our_bytes >> 20:5} MiB {stock:7.2f} s {stock_bytes >> 20:5} MiB"
            f" {stock / ours:6.1f}x"
        )


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 1.0)

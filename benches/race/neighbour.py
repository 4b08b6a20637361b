"""Another program that needs memory: it takes some at a steady rate, and holds it.

It prints a line once it has all of it, and ends when its standard input does.
"""

import argparse
import sys
import time

STEP_MIB = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mib", type=int)
    parser.add_argument("mib_per_second", type=float)
    arguments = parser.parse_args()
    blocks, start = [], time.monotonic()
    for taken in range(0, arguments.mib, STEP_MIB):
        time.sleep(max(start + taken / arguments.mib_per_second - time.monotonic(), 0))
        blocks.append(b"\1" * (STEP_MIB << 20))  # Zeros would not be given pages.
    print("holding", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()

"""Runs many seeds of the simulation, or replays one with its log."""

import argparse
import gc
import multiprocessing
import sys
import time

from tests.simulation.world import World


def failure_of(seed):
    try:
        World(seed).run()
    except Exception as error:
        return f"seed {seed}: {error!r}"
    finally:
        gc.collect()
    return None


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--seeds", type=int, default=100_000, help="how many")
    flags.add_argument("--first", type=int, default=0)
    flags.add_argument("--processes", type=int, help="one for each core, unless given")
    flags.add_argument("--replay", type=int, metavar="SEED", help="run this seed alone, and print what happens in it")
    arguments = flags.parse_args()
    if arguments.replay is not None:
        world = World(arguments.replay, traces=True)
        print(world.job._replace(faults=...))
        try:
            world.run()
        finally:
            print(*world.log, sep="\n")
        return

    gc.freeze()
    gc.disable()  # A world is garbage only once it has ended, so each is collected then.
    started, failures = time.monotonic(), 0
    # Workers inherit this module and the collector's settings only by a fork, which is not Python 3.14's default.
    with multiprocessing.get_context("fork").Pool(arguments.processes) as pool:
        seeds = range(arguments.first, arguments.first + arguments.seeds)
        for done, failure in enumerate(pool.imap(failure_of, seeds, chunksize=20), start=1):
            if failure:
                failures += 1
                print(failure, flush=True)
            if done % 5000 == 0 or done == len(seeds):
                print(f"{done} seeds, {failures} failed, {time.monotonic() - started:.0f} s", flush=True)
    sys.exit("To see one: make simulate ARGS='--replay SEED'" if failures else 0)


if __name__ == "__main__":
    main()

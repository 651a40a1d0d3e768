"""Faults in a job of three replicas. Tests judge their outcome, and benchmarks their cost.

Each takes a `Run` and the three processes that train in it, and returns the survivors once they train again.
"""

import signal


def _lose(run, a, b, c, point, action):
    b.set_trap(point, action)
    b.await_trap()
    run.together(a, c)
    return a, c


def kill_in_forward(run, a, b, c):
    return _lose(run, a, b, c, "forward", "kill")


def kill_in_backward(run, a, b, c):
    return _lose(run, a, b, c, "backward", "kill")


def kill_before_commit(run, a, b, c):
    """The others are already waiting in the last all-reduce."""
    return _lose(run, a, b, c, "commit", "kill")


def kill_in_optimizer(run, a, b, c):
    return _lose(run, a, b, c, "optimizer", "kill")


def kill_first_member(run, a, b, c):
    """It serves the store in which the group met."""
    return _lose(run, b, a, c, "backward", "kill")


def sigterm(run, a, b, c):
    b.send(signal.SIGTERM)
    run.together(a, c)
    return a, c


def clean_exit(run, a, b, c):
    return _lose(run, a, b, c, "forward", "break")


def freeze_in_collective(run, a, b, c):
    return _lose(run, a, b, c, "backward", "freeze")


def join(run, a, b, c):
    run.together(a, b, c, run.start("d"))
    return a, b, c


KILLS = (kill_in_forward, kill_in_backward, kill_before_commit, kill_in_optimizer, kill_first_member)

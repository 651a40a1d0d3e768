"""Tells what a pass only sets from what it builds on earlier passes, by running one batch six times.

A count, a moving average, a queue or something kept from the first batch is not that of one process, so it is refused.
"""

import copy
from collections import deque
from collections.abc import Callable, Collection, Generator, Mapping
from typing import Any

import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._shared.script.places import ABSENT, Places, name_of
from lighthouse_client.integrations._shared.script.values.kinds import SCALARS
from lighthouse_client.integrations._shared.script.values.marks import OpaqueMark
from lighthouse_client.integrations._shared.script.values.withheld import Withheld
from lighthouse_client.integrations._shared.script.watch import Change, Watch
from lighthouse_client.training.state.tree import Path, tensors_by_path

ACCEPTING = "To accept the difference, as under DDP, pass per_replica_state=True, or with --auto --per-replica-state"

Outputs = dict[Path, bool]
"""The places that every pass assigns, and whether each depends on the batch, so that nothing may read an older one."""
Run = Callable[[Outputs], Generator[None, None, tuple[list[Change], float]]]
"""It yields for the caller to run the batch, and sees every assignment to those places. It returns the pass's changes
and its loss."""
_ROUNDING = 1e-5  # Of a loss.


def trial(
    places: Places, watch: Watch, suspects: list[Change], run: Run, weight: str | None, even: Collection[Path]
) -> Generator[None, None, Outputs]:
    """`suspects` are the first changes that passes have made to some places. `weight` is one that they have set.

    `even` are the places that all processes have set to the same value in each step.
    """

    def marks(values: Mapping[Path, Any]) -> dict[Path, list[Any]]:
        found = places.marks_of({path: [each] for path, each in values.items()}, by_value=True, opaque=True)
        return {
            path: [each.outline if type(each) is OpaqueMark else each for each in one] for path, one in found.items()
        }

    def now(changes: Collection[Change]) -> dict[Path, Any]:
        return {each.path: places.get(each.path) if each.box is not None else each.before for each in changes}

    own = now(suspects)
    at_first = marks(own)
    first, _ = yield from run({})
    seen = {each.path: each for each in (*first, *suspects)}
    once = marks(values := now(seen.values()))
    assignable = (path for path, each in seen.items() if each.box is not None and places.is_the_scripts(path))
    second, loss = yield from run(dict.fromkeys(assignable, False))
    once |= marks({each.path: each.before for each in second if each.box is not None})
    seen = {each.path: each for each in second} | seen
    twice = marks(later := now(seen.values()))
    # A clock's reading, or a sum that a GPU rounds at random, differs between two runs from the same start too.
    watch.undo(second)
    third, same_loss = yield from run({})
    unsteady = {path for path, mark in marks(now(seen.values())).items() if mark != twice[path]}
    for path, each in seen.items():
        grows = each.box is None or path[-1] is None or values.get(path, ABSENT) is ABSENT
        if once.get(path, twice[path]) != twice[path] and (grows or path not in unsteady):
            raise refusal(places, f"each training pass changes {name_of(path)} further")
        is_written = each.box is None and not each.is_opaque
        if is_written and at_first.get(path, twice[path]) != twice[path]:
            raise refusal(places, f"each training pass writes into {name_of(path)}")
    outputs = {
        each.path: at_first.get(each.path) != twice[each.path]
        and _is_hidden(later[each.path], each.path in unsteady, is_beside_a_tensor(each, first))
        for each in second
        if each.box is not None and each.path[-1] is not None and places.is_the_scripts(each.path)
    }
    # The rest was set once, or now and then. A cache comes out the same for any batch, or has another size.
    refilled = {(*path[:-1], None) for path in outputs}
    settled = [each for each in suspects if not (outputs.get(each.path) or each.path in unsteady | refilled)]
    if weight and any(each.path not in outputs and _is_flag(own[each.path]) for each in settled):
        raise refusal(places, f"the first training pass sets {weight}")

    def undo(changes: list[Change]) -> list[Change]:
        """Not in a library's module, where a number may belong with a cache that is not watched."""
        return watch.undo(each for each in changes if places.owners[each.path[0]].is_the_scripts)

    undo([*first, *third])
    anew = []
    for _ in range(2):  # Twice, since the time of the first pass would differ too.
        reset = undo([each._replace(before=_fresh(each.before)) for each in settled])
        made, _ = yield from run({path: is_hidden and path not in even for path, is_hidden in outputs.items()})
        anew.append((again := now(settled), marks(again)))
        undo([*reset, *made])
    doubtful = {}
    for each in (each for each in settled if each.box is not None and is_read(places, each)):
        path, (again, fourth), (_, fifth) = each.path, *anew
        is_alike = _is_comparable(own[path], again[path], is_beside_a_tensor(each, suspects))
        is_new = path in outputs and at_first[path] != twice[path]
        if is_alike and not is_new and at_first[path] != fourth[path] == fifth[path]:
            if places.is_built_on(path) and not is_set_once(places, each):
                raise refusal(
                    places, f"a training pass sets {name_of(path)} from its batch, and later ones build on that"
                )
            if path not in even:
                doubtful[path] = True
    # These depend on a batch, which does no harm unless a later pass uses them.
    for path in (path for path in doubtful if not places.is_the_scripts(path)):
        raise refusal(places, f"a training pass sets {name_of(path)} from its batch")
    # Nor does a flag or the like that only some batches set, unless it changes what a later batch gives.
    passed_over = {*even, *doubtful, *outputs, *(each.path for each in made)}
    rare = [each for each in settled if each.path not in passed_over and each.box is not None]
    reset = undo([each._replace(before=_fresh(each.before)) for each in rare])
    made, former_loss = yield from run(doubtful)
    undo([*reset, *made])
    if reset and stands_out(former_loss, loss, same_loss):
        names = " or ".join(sorted({name_of(each.path) for each in reset}))
        raise refusal(places, f"a training pass sets {names}, which changes the loss of later ones")
    return outputs


def stands_out(loss: float, usual: float, again: float) -> bool:
    """From those of two passes that were alike."""
    return abs(loss - usual) > 10 * abs(again - usual) + _ROUNDING * abs(usual)


def is_set_once(places: Places, change: Change) -> bool:
    is_new = change.before is None or change.before is ABSENT
    return is_new and places.is_built_on(change.path) and not places.is_entry(change.path)


def may_be_state(places: Places, change: Change, others: Collection[Change]) -> bool:
    """Of a further change to a place that not every pass assigns. Otherwise it is a cache's, or nothing reads it."""
    is_alike = _is_comparable(change.before, change.now, is_beside_a_tensor(change, others))
    return change.box is not None and is_alike and is_read(places, change)


def is_read(places: Places, change: Change) -> bool:
    """By the script's passes. They name a table also to write an entry."""
    is_named = places.is_built_on if places.is_entry(change.path) else places.bears_on_passes
    return places.owners[change.path[0]].is_the_scripts and is_named(change.path)


def is_beside_a_tensor(change: Change, others: Collection[Change]) -> bool:
    """Then a number may be the length of a cache."""
    return any(each.path[0] == change.path[0] and may_be_a_cache(each) for each in others)


def refusal(places: Places, what: str) -> ConfigurationError:
    instead = "loop.step and loop.loss" if places.has_own_loop else "the framework's step count and metrics"
    return ConfigurationError(
        f"{what}, and each process runs only some of the passes, so the result would not be that of one process. "
        f"Change it {places.advice}, or use {instead}. {ACCEPTING}"
    )


def may_be_a_cache(change: Change) -> bool:
    now = change.now
    return (
        change.box is not None
        and not isinstance(now, Withheld)
        and type(now) not in SCALARS
        and now is not None
        and getattr(now, "ndim", 1) > 0
    )


def _is_flag(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, int) and value in (0, 1)


def _fresh(value: Any) -> Any:
    """A pass may fill it."""
    return copy.copy(value) if isinstance(value, list | dict | set | deque) else value


def _is_hidden(value: Any, is_unsteady: bool, is_beside_a_tensor: bool) -> bool:
    """A pass may well read the last one's time, a flag, or the length of its cache."""
    if type(value) in SCALARS:
        return not is_unsteady and (type(value) is float or (type(value) is int and not is_beside_a_tensor))
    return value is not None and value is not ABSENT and (not is_unsteady or isinstance(value, torch.Tensor))


def _is_comparable(one: Any, other: Any, is_beside_a_tensor: bool) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.shape == other.shape and one.dtype == other.dtype and (one.is_floating_point() or not one.ndim)
    if isinstance(one, int) and isinstance(other, int):
        return not (is_beside_a_tensor or isinstance(one, bool))
    first, second = ([each.shape for _, each in tensors_by_path(value)] for value in (one, other))
    if len(first) == len(second) and first != second:
        return False
    return any(isinstance(one, kind) and isinstance(other, kind) for kind in (list | set | deque, float | int))

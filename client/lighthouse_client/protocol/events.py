"""What the machine is told: by the script, or as the outcome of the action that it waits for.

All ranks of a replica get the same events, so an action that failed on one rank has failed on all.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, dataclass_transform

from lighthouse_client.messages import Quorum
from lighthouse_client.protocol.ballot import Ballot, Stop
from lighthouse_client.protocol.position import Position
from lighthouse_client.protocol.roll_call import Reading
from lighthouse_client.protocol.verdict import Findings, Trial


class Claim(NamedTuple):
    """A checkpoint, which a replica offers to the lighthouse as if it held that state."""

    state_id: tuple[int, int]
    handle: tuple[Any, ...] = ()
    """What the driver needs to find it again."""
    step: int = 0
    """Of a snapshot, the script's step. Before DiLoCo's first sync, nothing else tells it from a new state."""
    saved_step: int | None = None
    """Of a snapshot, the step of the newest save on disk, or 0."""


@dataclass_transform(frozen_default=True)
class Record:
    """Every subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Event(Record):
    pass


class Next(Event):
    """The script has applied its last step, if that was committed, and wants another."""

    total: int | None = None
    data_ended: bool = False
    finish: bool = False


class Passed(Event):
    """The script has run all its batches, and its loader waits to hear whether there are more."""


class Commit(Event):
    ok: bool = True
    finish: bool = False


class Exit(Event):
    """The script has left the replica's `with` block."""

    orderly: bool = True
    whole: bool = True
    """False after an exception that may have come in the middle of an update."""
    finish: bool = False
    """Between steps, the ranks have agreed on this."""
    data_ended: bool = False
    raised: bool = False
    """It goes down with an exception, and so may all other members."""


class Interrupted(Event):
    """An action raised an error that goes to the script. `spoiled`: it may have changed part of the state."""

    spoiled: bool = False


class Done(Event):
    """The action went well."""


class Failed(Event):
    """A peer, the network or the disk failed. `spoiled`: part of the state was overwritten, or the step discarded."""

    why: str = ""
    spoiled: bool = False
    disputed: bool = False
    """A roll call had shown two states with as many members each, and not yet that they differ only by rounding."""


class Listed(Event):
    newest: Claim | None


class Granted(Event):
    quorum: Quorum


class StateLacking(Event):
    """The lighthouse waits for a better state than the callers offer. `void`: a reset has voided theirs."""

    newest: Claim | None
    void: bool = False


class TooFew(Event):
    """The lighthouse waits for more replicas, so this one may be the only holder of its state for long."""


class Stopped(Event):
    """The replica was told to stop while it waited for a quorum."""

    why: Stop


class JobOver(Event):
    """The job finished before this replica came."""


class Loaded(Event):
    position: Position
    data_ended: bool = False


class Compared(Event):
    """The roll call's outcome: see the functions of the same names in `roll_call`."""

    reading: Reading
    trainers: tuple[int, ...]
    salvageable: int = 0
    resumable: bool = False
    data_ended: bool | None = None
    """As the members' notes on the data have left it, if they exchanged any."""
    repeaters: tuple[int, ...] = ()
    """The members whose local steps had samples that another's had too, while the two were apart."""


class Audited(Event):
    trials: tuple[Trial, ...]
    """By rank in the quorum."""


class Tallied(Event):
    """`stop` is the reason that this replica's own ballot gave, and `reading` that of a periodic roll call."""

    sums: Ballot
    stop: Stop = Stop.NONE
    reading: Reading = Reading()
    findings: Findings = Findings()
    called: int = 0
    """Under DiLoCo, the number of the last commit for which this replica has heard a `Call`."""


class Met(Event):
    step: int
    """The furthest member's."""
    scheduled: bool
    """Some member has sent the sync that the schedule names."""


class Moved(Event):
    """A merge or a skipped step has moved the position in the data."""

    data_ended: bool = False


class Saved(Event):
    ok: bool

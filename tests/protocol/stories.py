"""The machine alone: a test tells it what has happened, and says what it must then do."""

from lighthouse_client.messages import Quorum
from lighthouse_client.protocol.actions import (
    Answer,
    Apply,
    Ask,
    Check,
    Compare,
    Confer,
    Connect,
    Exchange,
    Open,
    Poke,
    ReportSeat,
    Sit,
    Step,
)
from lighthouse_client.protocol.averaging import AVERAGING
from lighthouse_client.protocol.ballot import Ballot, Stop
from lighthouse_client.protocol.events import Claim, Commit, Compared, Done, Granted, Listed, Next, Tallied
from lighthouse_client.protocol.local_steps import LOCAL_STEPS
from lighthouse_client.protocol.machine import advance
from lighthouse_client.protocol.position import Position
from lighthouse_client.protocol.roll_call import Reading
from lighthouse_client.protocol.trainer import Config, Trainer
from lighthouse_client.protocol.verdict import Findings

START = Position()
AT_4 = Position(quorum_id=1, commits=4, step=4)
SAVE_AT_3 = Claim((1, 3))


def granted(quorum_id, *, rank=0, size=2, at=AT_4, holders=None, heal=False, stage=False, closing=False):
    holders = size - heal if holders is None else holders
    return Granted(Quorum(quorum_id, rank, size, at.commits, at.quorum_id, None, holders, heal, stage, closing, []))


def compared(*trainers, salvageable=0, **reading):
    """`trainers` are the ranks of the members that hold the state."""
    return Compared(Reading(**reading), trainers or (0, 1), salvageable)


def tallied(*, stop=Stop.NONE, odd=False, found=None, **sums):
    return Tallied(Ballot(**{"present": 2, **sums}), stop, Reading(mismatch=odd, odd=odd), Findings(**found or {}))


class Story:
    def __init__(self, position=START, warm_ups=0, local_steps=False, **config):
        self.local_steps = local_steps
        self.trainer = Trainer(
            Config(LOCAL_STEPS if local_steps else AVERAGING, **config), position=position, warm_ups=warm_ups
        )
        self.actions = []

    def on(self, event, *expected):
        """Each of `expected` is an action, or the class of one. Returns the last action."""
        self.hears(event)
        told = [each for each in self.actions if not isinstance(each, Poke | Sit | ReportSeat)]
        same = [one in (each, type(each)) for each, one in zip(told, expected, strict=False)]
        assert len(told) == len(expected) and all(same), f"on {event}, it does {told}"
        return told[-1]

    def hears(self, *events):
        for event in events:
            self.trainer, self.actions = advance(self.trainer, event)
        return self.trainer.awaiting

    def joins(self, total=None):
        """Returns the first request."""
        self.hears(Next(total))
        return self.hears(Listed(None)) if self.trainer.config.save_every else self.trainer.awaiting

    def is_seated(self, quorum_id, *, rank=0, size=2):
        """All members hold this replica's state already. Returns what it does first."""
        assert isinstance(self.trainer.awaiting, Ask)
        self.on(granted(quorum_id, rank=rank, size=size, at=self.trainer.position), Connect)
        self.on(Done(), Compare)
        return self.hears(compared(*range(size)))

    def commits(self, **sums):
        self.on(Commit(), Confer if self.local_steps else Exchange)
        self.on(tallied(**sums), Apply, Answer(True))

    def checks(self, event, *expected):
        """The members compare their states first, and find them alike."""
        self.on(event, Check)
        return self.on(compared(), *expected)

    def trains(self, steps, total=None):
        for _ in range(steps):
            self.commits()
            self.on(Next(total), Open, Step)


def member(*, rank=0, size=2, total=None, **config):
    """One of quorum 2, whose script is doing step 4."""
    story = Story(AT_4, **config)
    story.joins(total)
    assert isinstance(story.is_seated(2, rank=rank, size=size), Step)
    return story

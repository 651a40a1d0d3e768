"""A stream's position as it is healed and saved, in a form from which either kind of stream can go on.

Format 1 has what is left of the shards. Format 2 is for a fixed global batch, where the samples of one sequence are
numbered. It adds the number of the first sample that is left of the shards, and the ledger of those numbers.
"""

from typing import Any

from lighthouse_client.training.data.ledger import Ledger, Lengths, runs_of
from lighthouse_client.training.data.source import check_kind
from lighthouse_client.training.data.stream import deal
from lighthouse_client.training.data.stream.deal import Position
from lighthouse_client.training.data.stream.shards import Shards
from lighthouse_client.training.errors import StateError


def to_stored(shards: Shards, position: Position, numbers: dict[str, Any] | None = None) -> dict[str, Any]:
    stored = {"stream_format": 1, "data": shards.description(), "position": deal.to_state(position)}
    return stored if numbers is None else {**stored, "stream_format": 2, "numbers": numbers}


def from_stored(shards: Shards, state: dict[str, Any]) -> tuple[Position, int, Ledger]:
    """What is left of the shards, the number of its first sample, and the ledger."""
    check_kind(state, "ElasticStream")
    if state["stream_format"] not in (1, 2):
        raise StateError(f"the stream's position has format {state['stream_format']}: use a newer client")
    if state["data"] != (own := shards.description()):
        raise StateError(f"the job streams {state['data']}, and this script {own}. {shards.advice(state['data'])}")
    position = deal.from_state(state["position"])
    if "numbers" in state:
        return position, state["numbers"]["first"], Ledger.from_state(state["numbers"])
    # Any first number will do, as long as an epoch that has had samples does not seem empty.
    first = int(position.has_samples)
    trained = runs_of(position.epoch, (first + each for each in state["position"].get("trained", ())))
    return position, first, Ledger(position.epoch, first).without(trained, Lengths())

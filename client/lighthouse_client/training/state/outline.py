"""Cuts a state into an outline and pieces, for a heal that goes on while the state is being trained.

The outline is everything but the large tensors. A piece is one parameter with its optimizer state, or one other large
tensor. Optimizers update each parameter from its own state, so a piece that has arrived stays level from then on.
Other tensors, such as an EMA, are computed from the parameters, so they come last.

Under DiLoCo only the global weights and the outer optimizer's state stay level. A healer starts from those weights, and
takes all that is a member's own, such as the inner optimizer's state, as it was when its piece was sent.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.optimizers import trained_by
from lighthouse_client.training.state.tensors import CPU, checksum_all, local
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.state.tree import (
    Path,
    memory_identity,
    rebuild_state,
    split_state,
    tensor_leaves,
    tensor_specs,
    tensors_by_path,
)
from lighthouse_client.training.state.weight_copies import custom_optimizers

LARGE_BYTES = 16 << 10  # Above a random generator's state, which cannot be written in place.


class Piece(NamedTuple):
    """Its tensors share the state's memory."""

    tensors: list[torch.Tensor]
    frozen: bool = False
    steady: bool = True
    """Only an update changes it. The script may write other tensors at any time."""
    own: tuple[torch.Tensor, ...] = ()
    """Further tensors, which each member changes in its own way."""
    unsent: tuple[torch.Tensor, ...] = ()
    """Tensors that the healer derives from the others."""

    @property
    def sent(self) -> list[torch.Tensor]:
        return [*self.tensors, *self.own]

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.sent)


def pieces_of(state: TrainingState, tree: dict[str, Any]) -> list[Piece]:
    """`tree` is the state's capture. Equal states give the same pieces in the same order."""
    parameters = state.present()
    owners = {
        memory_identity(local(tensor)): index
        for index, parameter in enumerate(parameters)
        for tensor in (parameter, *_optimizer_tensors(state, parameter))
    }
    by_parameter = [Piece([], frozen=not each.requires_grad) for each in parameters]
    others, seen = [], set()
    for path, tensor in sorted(_large_tensors(tree), key=lambda entry: repr(entry[0])):
        if (identity := memory_identity(tensor)) in seen:
            continue
        seen.add(identity)
        if identity in owners:
            by_parameter[owners[identity]].tensors.append(tensor)
        elif path[0] not in ("model", "parts"):  # The model's buffers are spread with every commit.
            others.append(Piece([tensor], steady=False))
    if state.bare_shards():
        return _under_diloco(state, tree, by_parameter, others)
    return [piece for piece in by_parameter if piece.tensors] + others


def _under_diloco(
    state: TrainingState, tree: dict[str, Any], by_parameter: list[Piece], others: list[Piece]
) -> list[Piece]:
    cut_like, large, pieces = state.bare_shards(), _large_tensors(tree), []
    shared: dict[int, list[torch.Tensor]] = {id(parameter): [] for parameter in cut_like.values()}
    for path, tensor in sorted(large, key=lambda entry: repr(entry[0])):
        if prefix := next((path[:size] for size in range(len(path) + 1) if path[:size] in cut_like), None):
            shared[id(cut_like[prefix])].append(tensor)
    # A copy of a weight in an optimizer's state means something only beside that weight as it was at the same moment.
    may_have_copies = {key for optimizer in custom_optimizers(state) for key in map(id, trained_by(optimizer))}
    for parameter, piece in zip(state.parameters, by_parameter, strict=True):
        if id(parameter) in shared:
            weight = memory_identity(local(parameter))
            own = tuple(each for each in piece.tensors if memory_identity(each) != weight)
            unsent = tuple(each for each in piece.tensors if memory_identity(each) == weight)
            if own and id(parameter) in may_have_copies:
                own, unsent = (*own, local(parameter).detach()), ()
            piece = Piece(shared[id(parameter)], own=own, unsent=unsent)
        pieces.append(piece)
    return [piece for piece in pieces if piece.sent] + [Piece([], own=tuple(each.tensors)) for each in others]


def sizes_of(state: TrainingState) -> tuple[int, int]:
    """The bytes in the state's pieces, and in all of its tensors."""
    tree = state.capture()
    in_pieces = sum(each.nbytes for piece in pieces_of(state, tree) for each in (*piece.sent, *piece.unsent))
    return in_pieces, sum(each.nbytes for each in split_state(tree)[1])


def digest_of(pieces: Sequence[Piece]) -> int:
    """Of tensors that rightly differ, only the number counts."""
    return checksum_all(each for piece in pieces for each in piece.tensors) + sum(len(piece.own) for piece in pieces)


def outline_of(tree: dict[str, Any], pieces: Iterable[Piece]) -> dict[str, Any]:
    skeleton, tensors = split_state(tree)
    left_out = {memory_identity(tensor) for piece in pieces for tensor in (*piece.sent, *piece.unsent)}
    small = {index: tensor for index, tensor in enumerate(tensors) if memory_identity(tensor) not in left_out}
    return {"skeleton": json.dumps(skeleton), "tensors": small}


def filled_in(outline: dict[str, Any], own: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """A whole tree, with the tensors of `own` in the outline's gaps, or zeros where it has none that fits."""
    skeleton, tensors = json.loads(outline["skeleton"]), dict(outline["tensors"])
    specs, own_tensors = tensor_specs(skeleton), dict(tensors_by_path(own))
    for path, leaf in tensor_leaves(skeleton).items():
        spec, tensor = specs[leaf.index], own_tensors.get(path)
        fits = tensor is not None and (local(tensor).dtype, local(tensor).shape) == (spec.dtype, spec.shape)
        if path[0] == "model" and not fits:
            raise StateError(f"{path[1]} differs from the source's. All replicas of a job must build the same model.")
        if tensor is not None and fits:
            tensors.setdefault(leaf.index, local(tensor).detach())
    for index, spec in enumerate(specs):
        if index not in tensors:
            tensors[index] = spec.allocate(CPU if spec.on_cpu else device).zero_()
    tree: dict[str, Any] = rebuild_state(skeleton, [tensors[index] for index in range(len(specs))], like=own)
    return tree


def bundle(pieces: Iterable[Piece], *, copy_unsteady: bool) -> dict[str, Any]:
    """Some pieces as a state that a transport can carry, and from which it leaves out frozen tensors that both hold."""
    model, frozen = {}, []
    for number, piece in enumerate(pieces):
        for index, tensor in enumerate(piece.sent):
            steady = piece.steady and index < len(piece.tensors)
            model[name := f"{number}.{index}"] = tensor.clone() if copy_unsteady and not steady else tensor
            frozen += [name] * piece.frozen
    return {"model": model, "frozen": frozen}


def _large_tensors(tree: dict[str, Any]) -> list[tuple[Path, torch.Tensor]]:
    shards = ((path, local(tensor).detach()) for path, tensor in tensors_by_path(tree))
    return [(path, shard) for path, shard in shards if shard.nbytes > LARGE_BYTES]


def _optimizer_tensors(state: TrainingState, parameter: torch.Tensor) -> list[torch.Tensor]:
    entries = [getattr(optimizer, "state", {}).get(parameter) for optimizer in state.optimizers().values()]
    return [tensor for _, tensor in tensors_by_path(entries)]

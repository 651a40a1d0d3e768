"""A sum over a group's members with 8 or 4 bits a value on the wire.

Each member owns one part of the values. It gets that part from all others, adds them up in 32 bits, and sends the
rounded sum back. So a member sends less than twice the packed size however many there are, and all decode the same
bytes. What rounding drops is handed to the caller, who adds it to its next sum.
"""

from collections.abc import Sequence

import torch

from lighthouse_client.training.collectives.group import Group

BLOCK = 64
"""So many values share one 16-bit scale."""
_SCALE_BYTES = 2
_TAG = 2**29  # Far from the tags of a heal.


def packed_size(count: int, bits: int) -> int:
    """In bytes, for a whole number of blocks."""
    return count // BLOCK * _SCALE_BYTES + count * bits // 8


def pack(values: torch.Tensor, bits: int) -> torch.Tensor:
    """The scales and then the levels, as bytes. A block with a value that is not finite unpacks as not finite."""
    top, blocks = 2 ** (bits - 1) - 1, values.view(-1, BLOCK)
    scales = blocks.abs().amax(1, keepdim=True).div_(top).to(torch.bfloat16)
    levels = (blocks / scales).nan_to_num_(0).round_().clamp_(-top, top).add_(top).to(torch.uint8).view(-1)
    if bits == 4:
        levels = levels[0::2] << 4 | levels[1::2]
    return torch.cat([scales.view(-1).view(torch.uint8), levels])


def unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Each value is a small whole number times a 16-bit scale, which is exact in 32 bits on any hardware."""
    top, split = 2 ** (bits - 1) - 1, packed.numel() // packed_size(BLOCK, bits) * _SCALE_BYTES
    scales, levels = packed[:split].view(torch.bfloat16), packed[split:]
    if bits == 4:
        levels = torch.stack([levels >> 4, levels & 15], dim=1)
    return levels.view(-1, BLOCK).float().sub_(top).mul_(scales[:, None]).view(-1)


def sum_compressed(group: Group, values: torch.Tensor, bits: int) -> torch.Tensor:
    """Replace the flat `values` with about their sum, and return this member's part of the error. Raises PeerError.

    The result and all members' errors add up to the true sum. Trust it only once a later all-reduce has succeeded.
    """
    part_size = -(-values.numel() // (group.size * BLOCK)) * BLOCK
    errors = torch.zeros(group.size, part_size, dtype=torch.float32, device=values.device)
    errors.view(-1)[: values.numel()] = values
    if not part_size:
        return errors.view(-1)

    own = errors[group.rank]
    outgoing = [None if rank == group.rank else _take_packed(part, bits) for rank, part in enumerate(errors)]
    for packed in _swap(group, outgoing):
        if packed is not None:
            own += unpack(packed.to(own.device), bits)

    total = _take_packed(own, bits)
    totals = _swap(group, [total.to(group.device)] * group.size)
    for target, packed in zip(values.split(part_size), totals, strict=False):
        target.copy_(unpack(total if packed is None else packed.to(own.device), bits)[: target.numel()])
    return errors.view(-1)[: values.numel()]


def _take_packed(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack the values, and leave in them only what the packed form lacks."""
    packed = pack(values, bits)
    values -= unpack(packed, bits)
    return packed


def _swap(group: Group, outgoing: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Send each other member its entry, and return theirs for this member, by rank.

    NCCL runs a member's messages one after another, and a send ends only with its receive. So in each round the
    members pair off, and of a pair the lower rank sends first.
    """
    incoming: list[torch.Tensor | None] = [None] * group.size
    pending = []
    for turn in range(group.size):
        peer = (turn - group.rank) % group.size
        if peer == group.rank or (message := outgoing[peer]) is None:
            continue
        message = message.to(group.device)
        incoming[peer] = landing = torch.empty_like(message)
        moves = [(group.send, message), (group.recv, landing)]
        pending += [move(tensor, peer, _TAG) for move, tensor in (moves if group.rank < peer else moves[::-1])]
    for each in pending:
        each.wait()
    return incoming

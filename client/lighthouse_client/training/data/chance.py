"""The global random generators of torch, Python and NumPy, which datasets, samplers and models draw from."""

import base64
import contextlib
import functools
import hashlib
import random
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_IS_SET_ASIDE = ContextVar("the generators are set aside", default=False)


def seed_for(*words: object) -> int:
    """A 63-bit seed that follows from these numbers and strings alone."""
    return int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=8).digest()) >> 1


def seed_all(seed: int, *, with_gpu: bool = False) -> None:
    """`torch.manual_seed` takes ten times as long, and in a worker would touch a GPU."""
    random.seed(seed)
    np.random.seed(seed >> 32)  # torch takes the low half, and would else draw the same bits.
    torch.default_generator.manual_seed(seed)
    if with_gpu and torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def draw_seeds(count: int, generator: torch.Generator | None = None) -> list[int]:
    """As a DataLoader draws one for its workers, and a RandomSampler for its order."""
    return [int(torch.empty((), dtype=torch.int64).random_(generator=generator)) for _ in range(count)]


class Generators(NamedTuple):
    """The state of all three."""

    of_torch: torch.Tensor
    of_python: Any
    of_numpy: Any

    @classmethod
    def now(cls) -> Self:
        return cls(torch.get_rng_state(), random.getstate(), np.random.get_state())

    def restore(self) -> None:
        torch.set_rng_state(self.of_torch)
        random.setstate(self.of_python)
        np.random.set_state(self.of_numpy)

    def to_json(self) -> list[Any]:
        (version, words, gauss), (name, keys, *rest) = self.of_python, self.of_numpy
        arrays = (self.of_torch.numpy(), np.array(words, "<u4"), keys.astype("<u4"))
        return [*(base64.b64encode(each.tobytes()).decode() for each in arrays), version, gauss, name, *rest]

    @classmethod
    def from_json(cls, values: list[Any]) -> Self:
        of_torch, words, keys = (bytearray(base64.b64decode(each)) for each in values[:3])
        version, gauss, name, *rest = values[3:]
        return cls(
            torch.frombuffer(of_torch, dtype=torch.uint8),
            (version, tuple(np.frombuffer(words, "<u4").tolist()), gauss),
            (name, np.frombuffer(keys, "<u4"), *rest),
        )


class RandomState:
    """The generators as they stand before a run or an audit, a GPU's too."""

    def __init__(self, device: torch.device) -> None:
        self._seed, self._generators = torch.initial_seed(), Generators.now()
        self._device, self._of_gpu = device, torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore(self) -> None:
        self._generators.restore()
        if self._of_gpu is not None:
            torch.cuda.set_rng_state(self._of_gpu, self._device)

    def restore_if_seeded(self, *, surely: bool) -> None:
        """The run's last seed differs by member, and a replica that only loaded the result has had none. What the
        script draws next, such as another model's weights, must be the same on all.
        """
        if surely or torch.initial_seed() != self._seed:
            self.restore()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The block draws from this seed, and what follows it draws as if the block had not run."""
    with contextlib.nullcontext() if _IS_SET_ASIDE.get() else set_aside(for_many=False):
        seed_all(seed)
        yield


@contextlib.contextmanager
def set_aside(*, for_many: bool) -> Iterator[None]:
    """It puts the generators back. `for_many`: once for all the `seeded` blocks in it, between which nothing draws."""
    of_torch, of_python, of_numpy = torch.get_rng_state(), random.getstate(), get_bit_generator()
    set_bit_generator(_spare_bits())  # Copying NumPy's state out and in takes longer than all the rest.
    token = _IS_SET_ASIDE.set(for_many)
    try:
        yield
    finally:
        _IS_SET_ASIDE.reset(token)
        torch.set_rng_state(of_torch)
        random.setstate(of_python)
        set_bit_generator(of_numpy)


@functools.cache
def _spare_bits() -> np.random.MT19937:
    return np.random.MT19937()


class Stream:
    """Random numbers for work that is done a little at a time, whatever is drawn in between."""

    def __init__(self, start: Generators) -> None:
        self.state = start

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Leaves the global generators as the block did."""
        self.state.restore()
        try:
            yield
        finally:
            self.state = Generators.now()

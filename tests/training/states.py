"""A state with one of everything, and a strict comparison."""

import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import nn


def training_state(seed: int, *, steps: int) -> dict[str, Any]:
    """With no steps, the optimizer has no moments yet."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 4), nn.Linear(4, 4))
    model[4].weight = model[3].weight
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    for _ in range(steps):
        # Not by a backward pass, whose result depends on the number of threads.
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        model[1].running_mean.normal_()
        optimizer.step()
        scheduler.step()
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "plateau": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).state_dict(),
        "scaler": torch.amp.GradScaler("cpu").state_dict(),
    }


def oddities(seed: int) -> dict[Any, Any]:
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(6, 7, generator=generator)
    dtypes = (torch.bool, torch.int8, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.cdouble)
    return {
        "scalars": [None, True, seed, -(2**200), 0.1, -0.0, math.inf, math.nan, 1j, "é\ud800", b"\0\xff", bytearray(2)],
        "containers": [(), {1, "a"}, frozenset({(1, 2)}), deque([1, [2]], 5), Counter("aab"), OrderedDict(b=1, a=2)],
        "defaults": defaultdict(list, {1: [2]}),
        (1, ("x", None)): {1.5: 1, False: 2, b"k": 3, None: 4, "1": 5, 1: 6, torch.float32: 7},
        "torch": [torch.bfloat16, torch.device("cuda", 3), torch.Size([2, 3])],
        "numpy": [np.arange(6.0).reshape(2, 3).T * seed, np.array(3), np.zeros((0, 2)), np.array(["a", "bc"])],
        "numpy scalars": [np.float64(0.1), np.float32(2), np.bool_(True), np.datetime64("2020-01-02"), np.str_("")],
        "generators": [np.random.RandomState(seed).get_state(), np.random.default_rng(seed).bit_generator.state],
        "dtypes": [values.abs().to(dtype)[:3, :5].clone() for dtype in dtypes],
        "shapes": [
            values.sum(),
            torch.empty(0, 3),
            values.clone().T,
            values.clone()[::2, 1::3],
            values[0].expand(3, 7),
        ],
        "lazy": [torch.complex(values, values + 1).conj(), torch.complex(values, values + 1).conj().imag],
    }


def assert_same(actual: Any, expected: Any) -> None:
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert raw_bytes(actual) == raw_bytes(expected)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
        for attribute in ("_metadata", "default_factory"):
            assert getattr(actual, attribute, None) == getattr(expected, attribute, None)
    elif isinstance(expected, list | tuple | deque):
        assert getattr(actual, "maxlen", None) == getattr(expected, "maxlen", None)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected)
    else:
        assert actual == expected


def raw_bytes(tensor: torch.Tensor) -> bytes:
    plain = torch.empty(tensor.numel(), dtype=tensor.dtype)
    plain.view(tensor.shape).copy_(tensor)
    return plain.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""

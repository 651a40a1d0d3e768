"""The digests by which members compare their whole state."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lighthouse_client.training import DiLoCo
from lighthouse_client.training.state import digests, fingerprints
from lighthouse_client.training.state.fingerprints import Folder
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.state.tree import tensors_by_path
from lighthouse_client.training.sync.outer_loop import OuterLoop
from tests.training.members import needs_gpu
from tests.training.states import oddities

ROW, BLOCK = 8 * 1021, 8 * 1021 * 127
SIZES = [0, 1, 9, ROW, 2 * ROW, 3 * ROW - 1, 3 * ROW, 4 * ROW + 5, BLOCK, 5 * BLOCK + 6 * ROW + 3, 33 * BLOCK + 1]


def noise(size):
    return torch.from_numpy(np.random.default_rng(size).integers(256, size=size, dtype=np.uint8))


def digest(value):
    return digests.of_entries({"": value})[""]


def trained(wrap=lambda model: model):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    first, second = torch.optim.AdamW(model[0].parameters()), torch.optim.SGD(model[1].parameters(), momentum=0.9)
    model(torch.randn(4, 2)).square().sum().backward()
    first.step(), second.step()
    extra = {"ema": copy.deepcopy(model), "more": {"second": second, "count": 1}, "_own": torch.zeros(1)}
    return TrainingState(wrap(model), first, extra)


def test_a_flipped_bit_anywhere_in_the_state_is_named():
    state, names = trained(), {}
    before = digests.of_entries(digests.entries_of(state))
    assert before == digests.of_entries(digests.entries_of(trained(torch.compile)))
    assert all(0 <= each < 2**63 for each in before.values())

    def differing():
        return [name for name, each in digests.of_entries(digests.entries_of(state)).items() if each != before[name]]

    for path, tensor in tensors_by_path(state.capture()):
        tensor.view(-1).view(torch.uint8)[0] ^= 1
        names[path] = differing()
        tensor.view(-1).view(torch.uint8)[0] ^= 1
    assert names.pop(("state", "_own")) == []
    assert all(len(each) == 1 for each in names.values())
    assert {each for (each,) in names.values()} >= {
        "the parameter 0.weight",
        "the buffer 1.running_mean",
        "exp_avg of 0.weight",
        "step of 0.bias",
        "momentum_buffer of 1.bias in state['more']['second']",
        "state['ema']",
    }
    state.optimizer.param_groups[0]["lr"] = np.nextafter(1e-3, 1).item()
    state.extra["more"]["count"] = 1.0
    assert differing() == ["state['more']", "the learning rate of parameter group 0"]


def test_diloco_names_what_its_members_share():
    loop = OuterLoop(trained(), 1, DiLoCo(2))
    loop.shared_weights()[0].grad = torch.ones(2, 2)
    loop._outer.step()
    names = digests.of_entries(loop.shared_entries()).keys()
    assert {"the global weight 1.bias", "momentum_buffer of 0.weight in the outer optimizer"} <= names


@pytest.mark.parametrize("size", SIZES[1:])
def test_every_part_of_a_tensor_counts(size):
    data = noise(size)
    intact = digest(data)
    edges = {at for edge in SIZES for at in (edge - 1, edge, size - edge) if 0 <= at < size}
    for at in edges:
        data[at] ^= 1 << at % 8
        assert digest(data) != intact, at
        data[at] ^= 1 << at % 8


def test_values_that_a_plain_sum_would_confuse_differ():
    doubles, matrix, two_signs = (
        torch.randn(4 * 1021, dtype=torch.float64),
        torch.randn(600, 1024),
        torch.ones(4).double(),
    )
    values = [
        doubles,
        -doubles,
        matrix,
        matrix.roll(1, 0),
        matrix.T,
        two_signs,
        two_signs * torch.tensor([1, 1, -1, -1]),
    ]
    values += [torch.zeros(shape, dtype=dtype) for shape in (4, (2, 2), 0) for dtype in (torch.float16, torch.bfloat16)]
    values += [torch.tensor(0), torch.tensor(-1), np.zeros(2, "f4"), np.zeros(2, "i4"), 0.0, -0.0, 0, False, "0"]
    values += [[doubles, matrix], [matrix, doubles], oddities(1), oddities(2)]
    assert len(set(map(digest, values))) == len(values)


def layouts():
    matrix = noise(1500 * 1000 * 4).view(torch.float32).view(1500, 1000)
    halves = noise(2 * BLOCK).view(torch.bfloat16)
    return [matrix.T, matrix[:, ::3], halves[1:], halves[:5].expand(3, 5), torch.randn(5, dtype=torch.cfloat).conj()]


def test_strides_order_and_threads_do_not_count(monkeypatch):
    tensors = layouts()
    expected = digest({n: each.resolve_conj().contiguous().clone() for n, each in enumerate(tensors)})
    monkeypatch.setattr(fingerprints, "_BYTES_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert digest(dict(reversed(list(enumerate(tensors))))) == expected
    assert digest(oddities(1)) == digest(oddities(1))


def test_a_devices_kernels_give_the_same_as_the_hosts():
    tensors = [*map(noise, SIZES), *layouts()]
    assert list(Folder(torch.device("cpu"), dict(enumerate(tensors))).fetch().values()) == fingerprints.fingerprints(
        tensors
    )


def test_a_device_is_read_from_once_and_for_few_bytes():
    fetched = []

    class Device(TorchDispatchMode):
        """A meta tensor has no values, so any other way of waiting for one raises."""

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function is torch.ops.aten._to_copy.default and keywords.get("device") == torch.device("cpu"):
                fetched.append(arguments[0].nbytes)
                return torch.zeros(arguments[0].shape, dtype=arguments[0].dtype)
            return function(*arguments, **(keywords or {}))

    tensors = {str(size): torch.empty(size, device="meta") for size in (1, 5000, 1 << 28)}
    with Device():
        digests.of_entries(tensors)
    assert len(fetched) == 1 and fetched[0] < 10_000


@pytest.mark.gpu
@needs_gpu
def test_a_gpu_gives_the_same_as_the_host():
    tensors = [*map(noise, SIZES), *layouts()]
    assert digest([each.cuda() for each in tensors]) == digest(tensors)

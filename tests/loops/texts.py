"""A tiny language model, and padded texts of very different lengths, some of them empty."""

import torch
from torch import nn

TEXTS, WIDTH, WORDS = 61, 24, 16
# MKL picks its kernels at a function's first call, and gives coarse results if threads race for that (PyTorch #188792).
torch.ones(1).tanh().exp().log().sqrt()
_random = torch.Generator().manual_seed(0)
TOKENS = torch.randint(WORDS, (TEXTS, WIDTH), generator=_random)
LENGTHS = torch.randint(-12, WIDTH, (TEXTS,), generator=_random).clamp(min=0)
LENGTHS[:8] = torch.tensor([5, 0, 0, 23, 23, 23, 23, 3])


def make_model():
    model = nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, WORDS))
    random = torch.Generator().manual_seed(1)  # Threads share torch's own generator.
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3, generator=random)
    return model


def tokens_in(texts):
    return LENGTHS[torch.as_tensor(texts)].sum()


def mean_loss(model, texts):
    """Over the texts' tokens. With none, the loss and its gradient are NaN."""
    texts = torch.as_tensor(texts)
    logits, mask = model(TOKENS[texts, :-1]).float(), torch.arange(WIDTH - 1) < LENGTHS[texts, None]
    losses = nn.functional.cross_entropy(logits.transpose(1, 2), TOKENS[texts, 1:], reduction="none")
    return (losses * mask).sum() / mask.sum()


def whole(tensors):
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]


def gradients(model):
    return [each if each is None else each.clone() for each in whole(each.grad for each in model.parameters())]


def plain_gradients(*batches):
    """What one process computes from the first weights, for the mean of these batches' losses."""
    model = make_model()
    (sum(mean_loss(model, batch) for batch in batches) / len(batches)).backward()
    return gradients(model)


def assert_near(actual, expected, atol=1e-6):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0, check_dtype=False)

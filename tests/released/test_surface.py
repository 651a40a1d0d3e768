"""A program that was written against the release keeps working, and nothing becomes public by accident."""

import pytest

from tests.released.surface import ADDED, RELEASED, breaks, facts, read


@pytest.fixture(scope="module")
def current():
    return facts()


def test_nothing_released_is_gone_or_changed(current):
    assert breaks(read(RELEASED), current) == []


def test_every_addition_is_listed(current):
    advice = "if this is meant, run `python -m tests.released.surface`, and commit added.txt"
    assert current - read(RELEASED) == read(ADDED), advice


@pytest.mark.parametrize(
    ("changed", "harmless"),
    [
        (["f takes a at 0 (required)", "f takes b, by default 1", "f takes c, by default 2"], True),
        (["f takes a at 0, by default 0", "f takes b, by default 1"], True),
        (["f takes a at 0 (required)", "f takes b, by default 1", "g", "g takes a at 0 (required)"], True),
        (["f takes a at 0 (required)"], False),
        (["f takes a at 1 (required)", "f takes b, by default 1"], False),
        (["f takes a at 0 (required)", "f takes b, by default 2"], False),
        (["f takes a at 0 (required)", "f takes b, by default 1", "f takes c (required)"], False),
    ],
)
def test_which_changes_break_a_program(changed, harmless):
    released = {"f", "f takes a at 0 (required)", "f takes b, by default 1"}
    assert (breaks(released, {"f", *changed}) == []) == harmless

"""The ledger against a plain set of numbers."""

import random

from lighthouse_client.training.data.ledger import Ledger, Lengths, Run, numbers_in


def test_it_holds_just_the_numbers_that_were_not_taken_out():
    for seed in range(300):
        chance = random.Random(seed)
        width = chance.randint(1, 4)
        lengths, ledger = Lengths(width), Ledger()
        lengths.known = {(epoch, n): chance.randint(n == 0, 6) for epoch in range(9) for n in range(width)}
        left = sorted((epoch, item * width + n) for (epoch, n), size in lengths.known.items() for item in range(size))
        while left[0][0] < 3:
            count, epoch = chance.randint(1, 7), left[0][0]
            assert numbers_in(ledger.take(count, lengths)) == [n for each, n in left[:count] if each == epoch]
            done = [each for each in left[:8] if chance.random() < 0.6 and each[0] < 8]
            ledger = ledger.without([Run(epoch, n, n + 1) for epoch, n in done * 2], lengths)
            left = [each for each in left if each not in done]
            assert Ledger.from_state(ledger.to_state()) == ledger and ledger.front[0] == left[0][0]

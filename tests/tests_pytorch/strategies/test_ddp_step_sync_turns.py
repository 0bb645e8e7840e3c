"""Which process goes next, decided without starting any."""

import sys
from contextlib import suppress

import pytest
from pytorch_lightning.strategies._step_sync.position import is_before, position_below
from pytorch_lightning.strategies._step_sync.turns import Intent, Request, choose_turn

EARLY, LATE, UNKNOWN = (1, 10), (1, 20), (1,)


def _positions(program):
    anchor, positions = sys._getframe(), []
    program(lambda: positions.append(position_below(anchor)))
    return positions


def test_calls_are_ordered_across_helpers_and_around_loops():
    def helper(mark):
        mark()
        mark()

    def program(mark):
        with suppress(KeyError):
            mark()
        helper(mark)
        for _ in range(1):
            mark()
        mark()

    positions = _positions(program)
    order = [[is_before(first, second) for second in positions] for first in positions]
    assert order == [[first < second for second in range(5)] for first in range(5)]


def test_calls_within_one_loop_have_no_order():
    def program(mark):
        passes = 0
        while passes < 2:
            passes += 1
            mark()
            for _ in range(2):
                mark()

    positions = _positions(program)
    assert len(positions) == 6
    assert not any(is_before(first, second) for first in positions for second in positions)


def test_a_position_stays_the_same_when_the_code_gets_hot():
    def program(mark):
        sum(mark() or 0 for _ in range(1))

    assert len({_positions(program)[0] for _ in range(200)}) == 1


@pytest.mark.parametrize(
    ("requests", "ranks"),
    [
        ([(Intent.READ, LATE), (Intent.STEP, EARLY), (Intent.COLLECTIVE, EARLY)], [0]),
        ([(Intent.READ, LATE), (Intent.MANUAL_BACKWARD, EARLY), (Intent.READ, LATE)], [1]),
        ([(Intent.READ, EARLY), (Intent.MANUAL_BACKWARD, LATE), (Intent.READ, LATE)], [0]),
        ([(Intent.READ, UNKNOWN), (Intent.MANUAL_BACKWARD, EARLY), (Intent.OVERWRITE, EARLY)], [0]),
        ([(Intent.MANUAL_BACKWARD, EARLY), (Intent.MANUAL_BACKWARD, LATE), (Intent.STEP, LATE)], [0, 1]),
        ([(Intent.STEP, EARLY), (Intent.STEP, LATE), (Intent.STEP, UNKNOWN)], [0, 1, 2]),
    ],
)
def test_whose_turn_it_is(requests, ranks):
    assert choose_turn([Request(*request) for request in requests]).ranks == ranks

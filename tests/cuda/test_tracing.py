"""A replay gives what the traced function would, or nothing."""

import math

import pytest

from unified_attn.backends.cuda.tracing import Trace, search
from unified_attn.integers import ceil_div, power_of_two_from


@search
def fewest_idle(sizes, count):
    return min(sizes, key=lambda size: (-count % size, -size))


FUNCTIONS = {
    "arithmetic": lambda a, b: (a + b, 7 - a, -a * b, ceil_div(a, b), 100 // b, a % b, 1 << a, a / b, 0.5 * a, -3 * a),
    "neutral": lambda a, b: (0 + a * 1, 0 - a, 1 // b, a * 0),
    "nested": lambda a, b: (a, ((b, 1.5), ()), math.inf),
    "branches": lambda a, b: (min(a, b), max(a, 3), a if a % 2 else b, 4 < a <= b, a == b, b != 5),
    "library": lambda a, b: (math.prod((a, b, 2)), power_of_two_from(a), math.gcd(b, 4)),
    "as an index": lambda a, b: ("xyz"[a % 3], sum(range(b // 8)), b),
    "as a key": lambda a, b: ({1: "one"}.get(a % 3), a + b),
    "as text": lambda a, b: (f"{a // 8} and {b % 2}", a),
    "division behind its guard": lambda a, b: (b // (a - 4) if a != 4 else 0,),
    "search": lambda a, b: (fewest_idle((2, 3, 5), a), b),
}


def replay_at(function, *values):
    trace = Trace(values)
    return trace.replay_of(function(*trace.inputs))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_agrees_with_its_function_wherever_it_answers(name):
    function, points = FUNCTIONS[name], [(a, b) for a in range(1, 14) for b in range(1, 14)]
    replays = []
    for point in points:
        answers = [answer for replay in replays if (answer := replay(*point)) is not None]
        if not answers:
            replays.append(replay_at(function, *point))
            answers = [replays[-1](*point)]
        assert answers == [function(*point)]
    assert len(replays) < len(points) / 4


def test_a_search_takes_one_recording_for_each_answer():
    replay = replay_at(FUNCTIONS["search"], 10, 1)
    assert [a for a in range(1, 31) if replay(a, 1)] == [a for a in range(1, 31) if fewest_idle((2, 3, 5), a) == 5]


def test_text_stays_out_of_the_source():
    text = "{}\n'\")"
    assert replay_at(lambda a: (a, text), 1)(2) == (2, text)

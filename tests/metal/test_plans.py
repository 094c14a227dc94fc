"""A launch plan is plain data, which a pure function chooses."""

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.inputs import FLOAT16, OPTIONS, Shape, option_values
from unified_attn.backends import metal
from unified_attn.backends.metal.gpu import Gpu
from unified_attn.backends.metal.plan import Array
from unified_attn.plans import prepared

LONG, DECODING = Shape(2, 4, 2, 40, 70), Shape(2, 4, 2, 1, 300)


def choose(problem):
    return metal.choose(problem, Gpu())


def problem_of(shape, backward=False, options=()):
    q, k, v, dout = shape.arrays(FLOAT16)
    values = option_values(options, shape, FLOAT16)
    if not backward:
        values.pop("dlse", None)
        return prepared(ua.attention, q, k, v, **values, backend="cpu").problem
    lse = np.zeros(q.shape[:3], np.float32)
    values |= {"bias_grad": True} if "bias" in values else {}
    return prepared(ua.attention_backward, dout, q, k, v, dout, lse, **values, backend="cpu").problem


@pytest.mark.parametrize(
    ("shape", "backward", "options", "functions"),
    [
        (LONG, False, [], ["attention_forward"]),
        (DECODING, False, OPTIONS, ["attention_forward", "merge_forward"]),
        (LONG, True, [], ["attention_delta", "attention_dq", "attention_dkv"]),
    ],
    ids=["forward", "decoding", "backward"],
)
def test_the_launches_of_attention(shape, backward, options, functions):
    assert [step.shader.function for step in choose(problem_of(shape, backward, options)).steps] == functions


@pytest.mark.parametrize(("shape", "backward"), [(LONG, False), (DECODING, False), (LONG, True)])
def test_a_plan_is_a_value_whose_steps_read_only_what_is_there(shape, backward):
    problem = problem_of(shape, backward, OPTIONS)
    plan = choose(problem)
    assert len({plan, choose(problem)}) == 1
    known = {name for name, spec in problem.operands._asdict().items() if spec is not None}
    for step in plan.steps:
        assert {x.name for x in step.inputs if isinstance(x, Array)} <= known
        assert not known & {x.name for x in step.outputs}
        known |= {x.name for x in step.outputs}
    assert {x.name for x in plan.results if x} <= known


def test_the_workspace_is_what_is_written_and_not_returned():
    rows, splits = 2 * 4, 3
    assert choose(problem_of(DECODING)).workspace_bytes == 4 * rows * (splits * (DECODING.head_dim + 2) + 1)

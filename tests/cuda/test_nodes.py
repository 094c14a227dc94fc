"""From a plan to the nodes of MLX's graph. Nothing here compiles or runs a kernel."""

import pytest

import unified_attn as ua
from tests.cuda.offline import DEVICES, problem_of, shaped
from unified_attn.backends.cuda import nodes, wrappers
from unified_attn.backends.cuda.structs import scalar
from unified_attn.cli.sample_calls import samples
from unified_attn.problems import MaskBuildingProblem


def graph_of(problem, arch=90, touches=lambda source: True):
    def compile_all(sources):
        return [wrappers.Compiled(x.kernel, b"", frozenset(range(999 * touches(x))), 0) for x in sources]

    return nodes.graph_for(problem, DEVICES[arch], lambda tensor_map: bytes(wrappers.MAP_BYTES), compile_all)


def attention():
    x = shaped(2, 4, 2048, 64)
    return problem_of(ua.attention, x, x, x, causal=True)


@pytest.mark.parametrize("arch", [75, 86, 90])
def test_every_kernel_can_be_wrapped_and_attention_reads_any_strides(arch):
    sources = {}
    for sample in samples():
        if not isinstance(sample.problem, MaskBuildingProblem):
            graph = graph_of(sample.problem, arch)
            sources |= {(x.module.source, x.kernel): x for x in (step.node.wrapper.source for step in graph.steps)}
            if "attention" in sample.op and sample.op != "merge_attention" and "x 30" not in sample.case:
                assert graph.rows[:3] == (0, 1, 2), sample[:3]
    for source in sources.values():
        assert f"{source.kernel}_wrapper(" in wrappers.text(source, arch)


def test_operands_are_made_dense_for_a_planner_that_computes_with_their_strides(monkeypatch):
    def plan_for(problem, device, original=nodes.plan_for):
        plan, derived = original(problem, device), scalar("i64", 64 * problem.operands.k.strides[2])
        *others, last = plan.steps
        return plan._replace(steps=(*others, last._replace(arguments=(*last.arguments, derived))))

    monkeypatch.setattr(nodes, "plan_for", plan_for)
    graph = graph_of(attention())
    assert (graph.rows, graph.dense) == ((), (0, 1, 2))


@pytest.mark.parametrize("writers", [["sum_partials"], ["sum_squares", "sum_partials"]])
def test_a_result_is_an_output_of_the_last_node_that_touches_it(writers):
    x = shaped(2**20)
    graph = graph_of(problem_of(ua.mse_loss, x, x), touches=lambda source: source.kernel in writers)
    assert [graph.results[0] in step.outputs for step in graph.steps] == [False] * (1 + len(writers)) + [True]

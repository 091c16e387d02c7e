"""What is compiled, the choice of `auto`, and the account of it."""

import copy
import os
import random

import pytest
import torch
from torch import nn

from tests.support import toy
from tests.support.jobs import flags, read_json
from tests.support.models import token_rows, write_rows
from tests.support.ranks import keep_the_chief_eager, run_ranks, try_ranks
from tests.support.reference import assert_same_weights
from tests.support.toy import LAYOUTS, ToyTrial, final_weights, fit
from truestep import Layout
from truestep.cli.main import main
from truestep.compile import halves
from truestep.compile.blocks import BlockForward
from truestep.compile.compiler import Compiler
from truestep.compile.tuner import CompileTuner
from truestep.errors import TruestepError


def make_compiler(name, notices=None):
    return Compiler(Layout(compile=name), torch.device("cpu"), ([] if notices is None else notices).append)


def tuner(eager, compiled, steps=1000, stop_after=None, noise=lambda: 1):
    compiler = make_compiler("auto")
    judge, modes = CompileTuner(compiler, "cpu"), []
    while not judge.decided:
        judge.by_halves = False
        modes.append(compiler.active)
        compiles = compiler.active and not compiler.seconds
        compiler.seconds += compiles
        seconds = (compiled if compiler.active else eager) * noise() + 50 * compiles
        judge.record(seconds, 100, steps - len(modes), failed=False)
        if len(modes) == stop_after:
            state, compiler = copy.deepcopy(judge.state()), make_compiler("auto")
            judge = CompileTuner(compiler, "cpu")
            judge.restore(state)
    return compiler, modes


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("stop_after", [None, 2, 7, 18])
@pytest.mark.parametrize(("compiled", "kept"), [(1.6, True), (2.1, False)])
def test_auto_keeps_the_faster_also_across_a_resume(compiled, kept, stop_after):
    assert tuner(2.0, compiled, stop_after=stop_after)[0].active == kept


@pytest.mark.parametrize(("compiled", "kept"), [(1.9, True), (2.1, False)])
def test_auto_takes_longer_on_a_busy_machine_and_still_finds_five_percent(compiled, kept):
    draws = random.Random(0)
    trials = [tuner(2.0, compiled, noise=lambda: draws.lognormvariate(0, 0.06)) for _ in range(200)]
    assert sum(compiler.active == kept for compiler, _ in trials) > 195
    assert len(tuner(2.0, compiled)[1]) == 18 < max(len(modes) for _, modes in trials) <= 68


class Clock:
    now = 0.0

    def perf_counter(self):
        return self.now


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("backward_cost", [1.8, 2.2])
@pytest.mark.parametrize("seed", range(3))
def test_auto_compares_on_one_batch_whatever_batches_and_blocks_cost(monkeypatch, seed, backward_cost, recompute):
    """The clock is made up. Only the backward pass differs, and batches cost up to 50 times as much as others."""
    monkeypatch.setattr(halves, "time", clock := Clock())
    draws, compiler, inside = random.Random(seed), make_compiler("auto"), []

    class Costly(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, cost):
            ctx.cost = cost * (backward_cost if inside else 2)
            clock.now += cost
            return hidden + 1

        @staticmethod
        def backward(ctx, gradient):
            clock.now += ctx.cost
            return gradient, None

    class Block(torch.nn.Module):
        def forward(self, hidden, cost):
            return Costly.apply(hidden, cost)

    def call(function, *args):
        inside.extend([True] * compiler.active)
        result = function(*args)
        inside.clear()
        return result

    compiler.call, judge, steps = call, CompileTuner(compiler, "cpu"), 0
    blocks = [BlockForward(Block(), compiler, recompute=recompute) for _ in range(5)]
    while not judge.decided:
        started, hidden, batch = clock.now, torch.zeros(1, requires_grad=True), draws.uniform(1, 50)
        for block, size in zip(blocks, [3, 1, 2, 1, 1], strict=True):
            hidden = block(hidden, batch * size)
        hidden.backward()
        judge.record(clock.now - started, 100, 1000, judge.eager_share(), failed=False)
        steps += 1
    assert (steps, compiler.active, compiler.halves) == (10, backward_cost < 2, None)
    assert float(compiler.reasons[0].split("ran at ")[1][:4]) == pytest.approx(3 / (1 + backward_cost), abs=0.01)


def fit_with_auto(*args, **options):
    from torch._inductor import compile_fx

    from truestep.compile import tuner

    tuner.COMPILE_SECONDS, compile_fx.compile_fx = 0, lambda graph, *args, **kwargs: graph.forward
    return fit(*args, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["zero3", "fsdp"])
def test_steps_with_half_of_the_blocks_compiled_are_exact(tmp_path, engine):
    layout = LAYOUTS[engine][1] | {"compile": "auto", "gradient_checkpointing": True}
    run_ranks(2, fit_with_auto, tmp_path, layout, steps=8, recipe={"shuffle": False})
    assert any("the speed of eager ones" in reason for reason in read_json(tmp_path / "compile.json")["reasons"])
    assert_same_weights(final_weights(tmp_path), toy.reference(steps=8)[0])


def inputs_of_the_blocks_graph(argv):
    from torch._inductor import compile_fx

    names = []

    def note(graph, *args, **kwargs):
        names.extend(node.name for node in graph.graph.find_nodes(op="placeholder"))
        return graph.forward

    compile_fx.compile_fx = note
    assert main(["train", *argv]) == 0
    return names


def test_under_fsdp_a_heads_width_stays_a_constant(tmp_path, tiny_model):
    job = {"model_name_or_path": tiny_model("llama"), "train_file": write_rows(tmp_path / "rows.jsonl", token_rows(4))}
    argv = flags(**job, engine="fsdp", compile="inductor", max_steps=1, report_to="none", output_dir=tmp_path / "run")
    (names,) = run_ranks(1, inputs_of_the_blocks_graph, argv)
    assert any("q_proj" in name for name in names) and not any("head_dim" in name for name in names)


def test_auto_does_not_try_in_a_short_run():
    compiler, modes = tuner(2.0, 1.0, steps=50)
    assert not any(modes)
    assert "too short to repay" in compiler.reasons[0]


def fit_with_a_failing_backend(*args, **options):
    """`auto` is made to try at once, and Inductor to fail on one rank."""
    from torch._inductor import compile_fx

    from truestep.compile import tuner

    def fail(*args, **kwargs):
        raise RuntimeError("no luck")

    tuner.COMPILE_SECONDS = 0
    if torch.distributed.is_initialized() and torch.distributed.get_rank() == 0:
        compile_fx.compile_fx = fail
    else:
        compile_fx.compile_fx = lambda graph, *args, **kwargs: graph.forward
    return fit(*args, **options)


class Scaled(toy.Block):
    def forward(self, hidden, scale):
        return hidden + self.down(self.up(hidden).tanh() * scale)


class Sharing(toy.Net):
    """Its blocks share a weight, and are handed another."""

    def __init__(self, dropout):
        super().__init__()
        self.blocks, self.scale = nn.ModuleList(Scaled(dropout) for _ in range(3)), nn.Parameter(torch.ones(5))
        self.blocks[2].down.weight = self.blocks[0].down.weight

    def forward(self, ids):
        hidden = self.embedding(ids)
        for block in self.blocks:
            hidden = block(hidden, self.scale)
        return self.head(self.mix(hidden))


def fit_compiled_on_one_rank(net, *args, **options):
    toy.Net = net
    keep_the_chief_eager()
    return fit(*args, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("stage", "net"), [(2, toy.Net), (3, toy.Net), (2, Sharing)])
def test_zero_pairs_an_eager_ranks_gradients_with_a_compiled_ranks(tmp_path, monkeypatch, stage, net):
    layout = {"zero_stage": stage, "compile": "aot_eager"}
    run_ranks(2, fit_compiled_on_one_rank, net, tmp_path, layout, recipe={"shuffle": False})
    monkeypatch.setattr(toy, "Net", net)
    assert_same_weights(final_weights(tmp_path), toy.reference()[0])


def fit_without_a_compiler_on_one_rank(*args, **options):
    if torch.distributed.get_rank() == 1:
        os.environ["CXX"] = os.environ["CC"] = "no-such-compiler"
    return fit(*args, **options)


def test_auto_runs_eagerly_everywhere_if_one_host_has_no_compiler(tmp_path):
    layout = {"zero_stage": 2, "compile": "auto"}
    run_ranks(2, fit_without_a_compiler_on_one_rank, tmp_path, layout, recipe={"shuffle": False})
    assert read_json(tmp_path / "compile.json")["backend"] is None
    assert_same_weights(final_weights(tmp_path), toy.reference()[0])


def test_when_compiling_fails_auto_goes_on_and_a_named_backend_does_not(tmp_path):
    layout = LAYOUTS["zero3"][1] | {"compile": "auto"}
    run_ranks(2, fit_with_a_failing_backend, tmp_path / "auto", layout, recipe={"shuffle": False})
    report = read_json(tmp_path / "auto/compile.json")
    assert not report["used"]
    assert "no luck" in report["reasons"][0]
    assert_same_weights(final_weights(tmp_path / "auto"), toy.reference()[0])
    outcomes = try_ranks(2, fit_with_a_failing_backend, tmp_path / "named", {"compile": "inductor"})
    assert isinstance(outcomes[0].error, TruestepError)
    assert "compile='inductor' failed" in str(outcomes[0].error)


class Breaking(toy.Block):
    def forward(self, hidden):
        hidden = self.up(hidden)
        torch._dynamo.graph_break()
        return self.down(hidden)


class WithBreak(ToyTrial):
    def __init__(self, context):
        self.examples, self.noisy, model = toy.make_examples(9), False, toy.make_net()
        model.blocks[1] = Breaking(0.0)
        context.wrap(model, toy.plain_sgd)


def test_breaks_and_recompiles_are_reported_with_their_place(tmp_path):
    (outcome,) = try_ranks(1, fit, tmp_path, {"compile": "eager"}, steps=2, trial=WithBreak)
    report = read_json(tmp_path / "compile.json")
    assert report["graph_breaks"] > 0
    assert report["recompiles"] > 0  # for the last step's batch of one
    line = Breaking.forward.__code__.co_firstlineno + 2
    for kind in (f"graph break at {__file__}:{line}: ", f"recompile at {toy.__file__}:"):
        assert any(reason.startswith(kind) and reason in outcome.output for reason in report["reasons"]), report
    with pytest.raises(TruestepError, match="failed"):
        run_ranks(1, fit, tmp_path / "full", {"compile": "eager", "compile_fullgraph": True}, trial=WithBreak)


def test_nvfuser_gives_way_to_inductor_with_a_notice():
    notices = []
    assert make_compiler("nvfuser", notices).backend == "inductor"
    assert "successor" in notices[0]


def outputs_of_a_hooked_block_and_a_copy():
    compiler, blocks, ones = make_compiler("eager"), [toy.Block(0.0), toy.Block(0.0)], torch.ones(2, toy.WIDTH)
    blocks[1].down.register_forward_hook(lambda _, __, output: output * 0)
    for block in blocks:
        block.forward = BlockForward(block, compiler, recompute=False)
    clone = copy.deepcopy(blocks[0])
    clone.down.requires_grad_(False).weight.zero_(), clone.down.bias.zero_()
    return [torch.equal(block(ones), ones) for block in (*blocks, clone)]


def test_a_shared_graph_respects_each_blocks_hooks_and_a_copys_weights():
    assert run_ranks(1, outputs_of_a_hooked_block_and_a_copy) == [[False, True, True]]


class Chain(nn.Module):
    def forward(self, values):
        for _ in range(20):
            values = values.sin()
        return values


def saved_bytes_and_gradient(name):
    block, values, saved = Chain(), torch.linspace(-1, 1, 4096, requires_grad=True), {}
    block.forward = BlockForward(block, make_compiler(name), recompute=False)

    def note(tensor):
        saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    block(values)  # compiles
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = block(values)
    return sum(saved.values()), torch.autograd.grad(output.sum(), values)[0]


def test_a_chain_of_20_pointwise_operations_is_fused():
    (eager_bytes, expected), (fused_bytes, found) = (
        run_ranks(1, saved_bytes_and_gradient, name)[0] for name in ("off", "inductor")
    )
    assert fused_bytes * 10 <= eager_bytes
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({"compile_mode": "reduce-overhead"}, {}),
        ({"compile_mode": "max-autotune"}, {}),
        ({"compile": "cudagraphs"}, {}),
        ({}, {"options": {"triton.cudagraphs": True}}),
    ],
)
def test_no_cuda_graph_is_recorded_around_a_block(monkeypatch, layout, options):
    asked, notices = {}, []
    monkeypatch.setattr(torch, "compile", lambda function, **given: asked.update(given) or function)
    compiler = Compiler(Layout(**{"compile": "inductor"} | layout), torch.device("cuda"), notices.append, **options)
    compiler.active = True
    compiler.call(torch.neg, torch.ones(1))
    compiler.close()
    settings = torch._inductor.list_mode_options(asked.get("mode", "default")) | asked.get("options", {})
    assert asked["backend"] != "cudagraphs" and not settings.get("triton.cudagraphs")
    assert settings.get("max_autotune", False) == (layout.get("compile_mode") == "max-autotune")
    assert "without CUDA graphs" in notices[0]

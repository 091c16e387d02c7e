"""What matters only on a GPU: its memory, and that the host does not keep it waiting. Counted, not timed."""

import gc
import threading
import weakref

import pytest
import torch
from safetensors.torch import load_file

from tests.support import toy
from tests.support.jobs import always_sharded, read_steps
from tests.support.ranks import ON_CUDA, run_ranks
from tests.support.reference import assert_same_weights
from tests.support.toy import ToyTrial, figures, final_weights, fit
from truestep import Batch
from truestep.engines.device_traits import TRAITS
from truestep.engines.memory import free_host_memory
from truestep.engines.zero import config
from truestep.loop.context import state_of
from truestep.loop.steps.planned import PlannedSteps, StepOptions, step_source

pytestmark = pytest.mark.gpu


def count_waits(folder):
    import deepspeed

    waits = []
    deepspeed.utils.timer.ThroughputTimer._synchronize = waits.append
    fit(folder, {"zero_stage": 2, "per_device_train_batch_size": 2}, steps=5)
    return len(waits)


def test_deepspeeds_timer_does_not_wait_for_the_device(tmp_path):
    assert run_ranks(1, count_waits, tmp_path) == [0]


class LooksAtGradients(ToyTrial):
    def __init__(self, context):
        super().__init__(context)
        self.result = []

    def loss(self, model, batch):
        held = self.engine.deepspeed.optimizer.averaged_gradients.values()
        self.result += [sum(tensor.numel() for group in held for tensor in group or ())] * model.training
        return super().loss(model, batch)


def test_zero_2_with_offload_holds_no_gradient_on_the_device(tmp_path):
    layout = {"zero_stage": 2, "offload_optimizer_device": "cpu", "mixed_precision": "bf16"}
    held = run_ranks(2, fit, tmp_path, layout | {"per_device_train_batch_size": 1}, steps=1, trial=LooksAtGradients)
    assert held == [[0] * 4] * 2


def shifted_net():
    model = toy.Net()
    model.shift = torch.linspace(0, 1, toy.WIDTH)
    model.blocks[0].register_buffer("same_shift", model.shift, persistent=False)
    return model


class Shifted(ToyTrial):
    def __init__(self, context):
        self.examples, self.noisy = toy.make_examples(8), False
        model = context.wrap(shifted_net, toy.two_groups).model
        self.result = {buffer.device for buffer in model.buffers()} == {context.device}


def test_zero_3_puts_every_buffer_on_the_device(tmp_path):
    from truestep.engines.zero.engine import move_buffers

    assert run_ranks(1, fit, tmp_path, {"deepspeed": always_sharded(3)}, steps=1, trial=Shifted) == [True]
    move_buffers(model := shifted_net(), torch.device("meta"))
    assert model.shift.is_meta and model.shift is model.blocks[0].same_shift
    assert "blocks.0.same_shift" not in model.state_dict()


class WatchesWeights(ToyTrial):
    """Its result is how many of the blocks' gathered weights are still in memory when the backward pass begins."""

    def __init__(self, context):
        self.examples, self.noisy, self.gathered = toy.make_examples(8), False, []
        for block in context.wrap(toy.Net, toy.two_groups).model.blocks:
            block.register_forward_pre_hook(self.note)

    def note(self, block, args):
        self.gathered.append(weakref.ref(block.down.weight.untyped_storage()))

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        gc.collect()
        if model.training:
            self.result = sum(storage() is not None for storage in self.gathered)
        return loss


@pytest.mark.parametrize("backend", ["off", "inductor"])
def test_zero_3_frees_a_blocks_weights_after_its_forward(tmp_path, backend):
    layout = {"deepspeed": always_sharded(3), "compile": backend}
    assert run_ranks(2, fit, tmp_path, layout, steps=1, trial=WatchesWeights) == [0, 0]


class InTurn(ToyTrial):
    def __init__(self, context):
        super().__init__(context, examples=16, noisy=True)
        self.result = []
        self.engine.optimizer.register_step_pre_hook(lambda *_: self.result.append("step"))

    def eval_data(self):
        return None

    def collate(self, examples):
        self.result.append("load")
        return super().collate(examples)


class Ahead(InTurn):
    def __init__(self, context):
        super().__init__(context)
        TRAITS["cpu"] = TRAITS["cpu"]._replace(loads_ahead=True)


class BreaksAhead(Ahead):
    def collate(self, examples):
        assert not self.result, "a broken row"
        return super().collate(examples)


step_source.register(
    Ahead, lambda trial, context: PlannedSteps(trial, state_of(context), StepOptions(loads_ahead=True))
)


def test_the_next_window_is_built_before_the_optimizer_is_waited_for_and_nothing_changes(tmp_path):
    assert run_ranks(1, fit, tmp_path / "plain", steps=5, trial=InTurn) == [["load", "step"] * 5]
    # An epoch has two steps. Nothing is loaded ahead past its end, where a callback may change the data, or the run's.
    for steps, order in ((3, "load load step step load step"), (5, "load step load step")):
        assert run_ranks(1, fit, tmp_path / "ahead", steps=steps, trial=Ahead) == [order.split()]
    assert_same_weights(final_weights(tmp_path / "ahead"), final_weights(tmp_path / "plain"), tolerance=0)
    assert figures(tmp_path / "ahead") == figures(tmp_path / "plain")


def test_an_error_in_the_next_window_does_not_cost_this_step(tmp_path):
    with pytest.raises(AssertionError, match="a broken row"):
        run_ranks(1, fit, tmp_path, steps=2, trial=BreaksAhead)
    assert [line["step"] for line in read_steps(tmp_path)] == [1]


class WatchesGathers(ToyTrial):
    """Its result is whether all of the second block was on its way when the first began, in the last step."""

    def __init__(self, context):
        TRAITS["cpu"], config.PREFETCHED, config.LIVE = TRAITS["cuda"], 1, 1  # DeepSpeed's defaults are below a block
        self.examples, self.noisy = toy.make_examples(8), False
        self.blocks = context.wrap(toy.Net, toy.two_groups).model.blocks
        self.blocks[0].register_forward_pre_hook(self.note)

    def eval_data(self):
        return None

    def note(self, *_):
        self.result = all(each.ds_status.name != "NOT_AVAILABLE" for each in self.blocks[1].parameters())


@pytest.mark.parametrize("stated", [{}, {"stage3_prefetch_bucket_size": 1}])
def test_zero_3_gathers_the_whole_next_block_ahead_unless_told_otherwise(tmp_path, stated):
    layout = {"deepspeed": always_sharded(3, stage3_max_reuse_distance=0, **stated)}
    assert run_ranks(2, fit, tmp_path, layout, steps=4, trial=WatchesGathers) == [not stated] * 2


def fit_with_a_slow_disk(folder):
    """No file is written before the next step is done, so that step must not wait for the disk."""
    from truestep.checkpoint import host_copy, writer

    if not ON_CUDA:  # the host's own tensors stand in for a GPU's
        copied = lambda pieces: [host_copy.replace(piece, tensor=piece.tensor.clone()) for piece in pieces]  # noqa: E731
        host_copy.HostCopier.prepare = lambda *_: copied
    moved_on, save_file, pinned = threading.Event(), writer.save_file, []

    def slowly(tensors, file):
        assert moved_on.wait(60)
        pinned.extend(tensor.is_pinned() for tensor in tensors.values())
        save_file(tensors, file)

    class MovesOn(toy.SignalAt):
        def on_step(self, context, metrics):
            if context.step == self.step:
                moved_on.set()

    writer.save_file = slowly
    fit(folder, steps=4, callbacks=[MovesOn(3)], checkpoint_period=Batch(2), checkpoint_policy="none")
    return set(pinned)


def test_a_step_goes_on_while_a_copy_on_the_host_is_written(tmp_path):
    assert run_ranks(1, fit_with_a_slow_disk, tmp_path / "slow") == [{ON_CUDA}]
    run_ranks(1, fit, tmp_path / "plain", steps=2)
    found, expected = (
        load_file(tmp_path / n / "checkpoint-2/engines/model/rank0-0.safetensors") for n in ("slow", "plain")
    )
    assert_same_weights(found, expected, tolerance=0)


V2 = {"memory.max": "{limit}", "memory.current": "700", "memory.stat": "anon 500\ninactive_file 200"}
V1 = {"memory.limit_in_bytes": "{limit}", "memory.usage_in_bytes": "700", "memory.stat": "total_inactive_file 200"}


@pytest.mark.parametrize(
    ("line", "limits", "files"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7": 1000, "slurm/job_7/step_0": "max"}, V2),
        ("0::/", {"": 1000}, V2),
        ("0::/kubepods/pod1", {"": 1000}, V2),  # a container sees its own group as the root
        ("5:cpu,cpuacct:/a\n4:memory:/slurm/job_7", {"memory/slurm/job_7": 1000, "memory": 2**63}, V1),
    ],
)
def test_free_memory_is_what_the_jobs_cgroup_leaves(tmp_path, line, limits, files):
    assert free_host_memory(tmp_path) > 2**20
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(line + "\n")
    for group, limit in limits.items():
        (folder := tmp_path / "sys/fs/cgroup" / group).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text.format(limit=limit) + "\n")
    assert free_host_memory(tmp_path) == 500

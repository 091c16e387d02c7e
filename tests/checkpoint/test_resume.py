"""Stop anywhere, resume on any layout."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import truestep
from tests.support import joining_compiler, toy
from tests.support.jobs import always_sharded, read_steps
from tests.support.ranks import run_ranks, try_ranks
from tests.support.reference import assert_same_weights
from tests.support.toy import LAYOUTS, SignalAt, ToyTrial, figures, final_weights, fit
from truestep import Batch
from truestep.errors import Interrupted

pytestmark = pytest.mark.gpu

IN_ORDER = {"shuffle": False}


def stop(ranks, folder, layout, step, number=signal.SIGTERM, **options):
    outcomes = try_ranks(ranks, fit, folder, layout, callbacks=[SignalAt(step, number)], **options)
    assert all(isinstance(outcome.error, Interrupted) for outcome in outcomes), outcomes
    assert outcomes[0].error.exit_code == 128 + number
    assert (folder / f"checkpoint-{step}/manifest.json").exists()


@pytest.fixture(scope="module")
def stopped_runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("stopped")
    for name, (ranks, layout) in LAYOUTS.items():
        stop(ranks, root / name, layout | {"per_device_train_batch_size": 1}, 5, recipe=IN_ORDER)
    return root


def resume_each(root, folder, layout):
    for source in LAYOUTS:
        fit(folder / source, layout, recipe=IN_ORDER, latest_checkpoint=root / source / "checkpoint-5")


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("target", LAYOUTS)
def test_every_layout_resumes_every_other(tmp_path, stopped_runs, target):
    ranks, layout = LAYOUTS[target]
    run_ranks(ranks, resume_each, stopped_runs, tmp_path, layout)
    weights, lines = toy.reference(12)
    for source in LAYOUTS:
        assert_same_weights(final_weights(tmp_path / source), weights)
        assert [line["step"] for line in read_steps(tmp_path / source)] == list(range(6, 13))
        assert figures(tmp_path / source, lines[0])[:-1] == [pytest.approx(line, rel=1e-5) for line in lines[5:]]


class KillAt(SignalAt):
    def on_step(self, context, metrics):
        if context.step == self.step:
            context.distributed.barrier()
            signal.raise_signal(signal.SIGKILL)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in LAYOUTS),
        ("zero1", {"mixed_precision": "bf16"}),
        ("zero3", {"mixed_precision": "bf16"}),
        ("ddp", {"compile": "aot_eager", "gradient_checkpointing": True, "dataloader_num_workers": 1}),
    ],
)
def test_a_resume_is_bit_identical_with_dropout_and_noise(tmp_path, name, changes):
    ranks, layout = LAYOUTS[name]
    layout = layout | changes | {"per_device_train_batch_size": 2}
    options = {"trial_options": {"noisy": True}, "validation_period": Batch(3), "checkpoint_period": Batch(4)}
    options |= {"checkpoint_policy": "none"}
    run_ranks(ranks, fit, tmp_path / "unbroken", layout, **options)
    broken = tmp_path / "broken"
    stop(ranks, broken, layout, 3, **options)  # mid-epoch, with an evaluation due
    stop(ranks, broken, layout, 5, signal.SIGUSR1, **options)  # at an epoch's end
    killed = try_ranks(ranks, fit, broken, layout | {"dataloader_num_workers": 0}, callbacks=[KillAt(10)], **options)
    assert [outcome.exit_code for outcome in killed] == [-signal.SIGKILL] * ranks
    run_ranks(ranks, fit, broken, layout, **options)
    assert_same_weights(final_weights(broken), final_weights(tmp_path / "unbroken"), tolerance=0)
    assert figures(broken) == figures(tmp_path / "unbroken")
    assert [line["step"] for line in read_steps(broken)] == list(range(1, 13))


class Numbered(list):
    loaded = 0

    def __getitem__(self, index):
        self.loaded += 1
        return super().__getitem__(index)


class Recording(ToyTrial):
    def __init__(self, context):
        super().__init__(context)
        self.examples = Numbered(self.examples)
        self.result = {"windows": {}, "draws": [], "data": self.examples}

    def train_step(self, window):
        own = [number for part in window.micro_batches if part.examples for number in part.batch["number"].tolist()]
        self.result["windows"][window.step] = sorted(sum(self.context.distributed.allgather(own), []))  # noqa: RUF017
        super().train_step(window)

    def loss(self, model, batch):
        self.result["draws"] += [torch.rand(()).item()] if model.training else []
        return super().loss(model, batch)


def test_the_order_survives_another_split_and_no_data_is_replayed(tmp_path):
    options = {"steps": truestep.Epoch(3), "trial": Recording, "recipe": {"global_batch_size": None}}
    whole = run_ranks(2, fit, tmp_path / "whole", {"per_device_train_batch_size": 2}, **options)
    assert len({*whole[0]["draws"], *whole[1]["draws"]}) == 60  # each rank and step draws its own numbers
    stop(1, tmp_path / "run", {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}, 13, **options)
    resumed = run_ranks(3, fit, tmp_path / "run", {"per_device_train_batch_size": 4}, **options)
    assert resumed[0]["windows"] == {step: rows for step, rows in whole[0]["windows"].items() if step > 13}
    assert sum(rank["data"].loaded for rank in resumed) == 17 * 4
    assert_same_weights(final_weights(tmp_path / "run"), final_weights(tmp_path / "whole"))


class SignalInside(ToyTrial):
    def __init__(self, context, place):
        super().__init__(context, noisy=True)
        self.place = place

    def loss(self, model, batch):
        if (self.context.step, model.training) == self.place and self.context.distributed.rank == 1:
            signal.raise_signal(signal.SIGTERM)
        return super().loss(model, batch)

    def eval_data(self):
        return toy.make_examples(300, seed=1)


@pytest.mark.parametrize(("place", "saved"), [((4, True), 5), ((3, False), 3), ((0, True), 1), ((6, False), 6)])
def test_a_signal_in_a_window_an_evaluation_or_the_first_compile_loses_nothing(tmp_path, place, saved):
    layout = LAYOUTS["zero3"][1] | {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 64}
    layout |= {"compile": "eager" if place == (0, True) else "off"}
    options = {"steps": 6, "trial": SignalInside, "validation_period": Batch(3), "checkpoint_policy": "none"}
    run_ranks(2, fit, tmp_path / "whole", layout, trial_options={"place": None}, **options)
    outcomes = try_ranks(2, fit, tmp_path / "run", layout, trial_options={"place": place}, **options)
    assert all(f"at step {saved}" in str(outcome.error) for outcome in outcomes), outcomes
    run_ranks(2, fit, tmp_path / "run", layout, trial_options={"place": None}, **options)
    assert_same_weights(final_weights(tmp_path / "run"), final_weights(tmp_path / "whole"), tolerance=0)
    assert figures(tmp_path / "run") == figures(tmp_path / "whole")


def test_precision_may_change_with_a_notice(tmp_path):
    stop(2, tmp_path, {"zero_stage": 2, "mixed_precision": "bf16"}, 2)
    (outcome,) = try_ranks(1, fit, tmp_path, steps=4)
    assert outcome.error is None
    assert "Mixed precision changes from bf16 to no" in outcome.output


@pytest.mark.parametrize("name", ["torch", "zero3"])
def test_the_format_1_fixture_resumes(tmp_path, name):
    """Written by ZeRO-2 on three ranks, at step 5 of 12. It must never be made again."""
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    ranks, layout = LAYOUTS[name]
    run_ranks(ranks, fit, tmp_path / "run", layout, recipe=IN_ORDER)
    assert [line["step"] for line in read_steps(tmp_path / "run")] == list(range(1, 13))
    assert_same_weights(final_weights(tmp_path / "run"), toy.reference(12)[0])


def test_the_shuffled_order_is_part_of_the_format():
    from truestep.data.batching.order import Order

    assert Order(examples=10, batch_size=10, seed=42, shuffle=True).window(2) == (1, [1, 2, 8, 5, 3, 9, 6, 0, 4, 7])


@pytest.mark.skipif(not Path("/usr/include/libaio.h").exists(), reason="NVMe offload needs libaio's headers")
@pytest.mark.slow
def test_nvme_offload_is_exact_and_resumes_both_ways(tmp_path, monkeypatch):
    """The first use builds DeepSpeed's I/O op, which would take minutes with one compiler call for each source."""
    monkeypatch.setenv("CXX", joining_compiler.__file__)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(Path(os.environ["TRUESTEP_CACHE"], "extensions")))
    sizes = {"offload_param": {"buffer_size": 2**19, "max_in_cpu": 0, "buffer_count": 8}}
    config = always_sharded(3, **sizes) | {"aio": {"block_size": 4096, "intra_op_parallelism": 1}}
    nvme = {"deepspeed": config, "offload_optimizer_device": "nvme", "offload_param_device": "nvme"}
    nvme |= {"nvme_path": tmp_path / "nvme", "per_device_train_batch_size": 2}
    for steps, layout in ((2, nvme), (3, {}), (5, nvme)):
        run_ranks(2, fit, tmp_path / "run", layout, steps=steps, trial=Wide, timeout=1200)
    run_ranks(1, fit, tmp_path / "plain", steps=5, trial=Wide)
    assert_same_weights(final_weights(tmp_path / "run"), final_weights(tmp_path / "plain"))
    assert {path.name for path in (tmp_path / "nvme").glob("*/*")} == {"optimizer", "float32params"}


class Wide(ToyTrial):
    """Large enough for DeepSpeed to put it on the disk."""

    def __init__(self, context):
        self.examples, self.noisy = toy.make_examples(40), False
        context.wrap(self.make_model, toy.two_groups)

    @staticmethod
    def make_model():
        frozen = torch.nn.Linear(800, 800).requires_grad_(False)
        return torch.nn.Sequential(
            torch.nn.Embedding(11, 800), frozen, torch.nn.Linear(800, 800), torch.nn.Linear(800, 11)
        )

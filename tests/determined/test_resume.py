"""A resumed run is the unbroken one, on the same layout and on others."""

import os
import random
import signal
from pathlib import Path

import deepspeed
import numpy as np
import pytest
import torch
from deepspeed.moe.layer import MoE
from torch import nn

import truestep
from tests.determined.trials import (
    Regression,
    adam,
    assert_refused,
    decay,
    examples,
    fit,
    fit_all,
    initialize,
    logged,
    network,
    reference,
    saved_steps,
    weights,
)
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights
from truestep import Batch
from truestep.engines.internals import cpu_has
from truestep.errors import Interrupted, UsageError


class Augmented(torch.utils.data.Subset):
    __getitems__ = None

    def __getitem__(self, index):
        number, inputs, target = self.dataset[index]
        return number, inputs + 0.1 * (torch.rand(()) + random.random() + np.random.rand()), target


class Drift(nn.Module):
    """A running statistic, which differs from rank to rank and bears on the result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(7))

    def forward(self, inputs):
        if self.training:
            self.mean.lerp_(inputs.detach().mean(0).to(self.mean.dtype), 0.1)
        return inputs - self.mean.to(inputs.dtype)


class Noisy(Regression):
    """Dropout, running statistics, augmentation, an epoch that ends within a batch, and an extra draw now and then."""

    def model(self):
        return network(Drift(), nn.Dropout(0.3))

    def build_training_data_loader(self):
        return self.loader(Augmented(examples(), range(38)), shuffle=True, **self.loader_options)

    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        if batch_idx == 1:
            next(dataloader_iter)
        return super().train_batch(dataloader_iter, epoch_idx, batch_idx)


def assert_same_run(found, expected):
    assert_same_weights(weights(found), weights(expected), tolerance=0)
    assert logged(found, "loss") == logged(expected, "loss")
    assert logged(found, "eval_loss").popitem() == logged(expected, "eval_loss").popitem()


FP16 = {"fp16": {"enabled": True, "initial_scale_power": 19, "loss_scale_window": 2, "hysteresis": 1}}
NEEDS_FP16 = pytest.mark.skipif(not cpu_has("fp16") and not torch.cuda.is_available(), reason="the CPU has no fp16")
WARMUP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 8}}


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(
    "engine",
    [
        pytest.param(
            {"stage": 0, "loader": {"num_workers": 1, "multiprocessing_context": "fork"}}, id="stage0-workers"
        ),
        pytest.param({"stage": 2}, id="stage2"),
        pytest.param({"stage": 3}, id="stage3"),
        pytest.param({"stage": 0, "bf16": {"enabled": True}}, id="stage0-bf16"),
        pytest.param({"stage": 1, "bf16": {"enabled": True}}, id="stage1-bf16"),
        pytest.param({"stage": 0} | FP16, id="stage0-fp16", marks=NEEDS_FP16),
        pytest.param({"stage": 2} | FP16, id="stage2-fp16", marks=NEEDS_FP16),
    ],
)
def test_a_resumed_run_is_bit_identical(tmp_path, engine):
    """Determined skips one micro-batch for each batch done, and so repeats data when it accumulates."""
    run = {"trial": Noisy, "optimizer": adam, "scheduler": decay} | engine
    runs = [(tmp_path / "whole", 9, run), (tmp_path / "parts", 5, run), (tmp_path / "parts", 9, run)]
    for whole, first, second in run_ranks(2, fit_all, *runs, keep="calls"):
        assert first + second == whole
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


class Configured(Regression):
    def __init__(self, context):
        self.context, self.validation, self.calls = context, 8, []
        self.loader_options = {"shuffle": True, "generator": torch.Generator().manual_seed(3)}
        optimizer = {"type": "Adam", "params": {"lr": 0.02, "torch_adam": True}}
        config = {"train_batch_size": 8, "optimizer": optimizer, "scheduler": WARMUP, "zero_optimization": {"stage": 1}}
        config = truestep.overwrite_deepspeed_config(config, {"zero_optimization": {"reduce_bucket_size": 1000}})
        self.engine = context.wrap_model_engine(deepspeed.initialize(model=network(), config=config)[0])

    @property
    def counters(self):
        return self.engine.global_steps, self.engine.global_samples, self.engine.get_lr()


def test_latest_checkpoint_restores_deepspeeds_own_schedule_and_a_samplers_generator(tmp_path):
    whole = (tmp_path / "whole", 12, {"trial": Configured, "options": {"checkpoint_period": Batch(6)}})
    options = {"latest_checkpoint": str(tmp_path / "whole" / "checkpoint-6")}
    ranks = run_ranks(
        2, fit_all, whole, (tmp_path / "rest", 12, {"trial": Configured, "options": options}), keep="counters"
    )
    assert ranks[0][0] == ranks[0][1]
    assert list(logged(tmp_path / "rest", "loss")) == list(range(7, 13))
    assert_same_weights(weights(tmp_path / "rest"), weights(tmp_path / "whole"), tolerance=0)


def test_a_run_moves_between_stages_rank_counts_and_micro_batches(tmp_path):
    run = {"optimizer": adam, "scheduler": decay}
    run_ranks(2, fit_all, (tmp_path, 2, run | {"stage": 3, "micro": 1}))
    run_ranks(1, fit_all, (tmp_path, 4, run | {"stage": 0, "micro": 4}))
    run_ranks(2, fit_all, (tmp_path, 7, run | {"stage": 2, "micro": 2}))
    losses, _, model = reference(7, **run)
    assert list(logged(tmp_path, "loss").values()) == pytest.approx(losses, rel=1e-5)
    assert_same_weights(weights(tmp_path), model.state_dict())
    assert_refused(2, fit, tmp_path, 9, **run, train_batch_size=16, kind=UsageError, saying=["global_batch_size was 8"])


class Preempted(Noisy):
    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        if batch_idx == 2 and self.context.distributed.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().train_batch(dataloader_iter, epoch_idx, batch_idx)


def test_a_signal_to_one_rank_ends_the_batch_and_saves(tmp_path):
    run = {"stage": 2, "optimizer": adam}
    assert_refused(2, fit, tmp_path / "parts", 6, Preempted, **run, kind=Interrupted, saying=["SIGTERM at step 3"])
    assert saved_steps(tmp_path / "parts") == [3]
    run_ranks(2, fit_all, *((tmp_path / name, 6, {"trial": Noisy} | run) for name in ("parts", "whole")))
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


class WithOwnFiles(Regression):
    def __init__(self, context):
        super().__init__(context, stage=3)
        self.untrained = context.wrap_model_engine(initialize(nn.Linear(5, 3), optimizer=None, stage=3))
        self.loaded = None

    def save(self, context, path):
        (path / f"{context.distributed.rank}.txt").write_text(f"rank {context.distributed.rank}, step {context.step}")

    def load(self, context, load_path):
        self.loaded = (load_path / f"{context.distributed.rank}.txt").read_text()


def save_and_load(folder):
    fit(folder, 2, WithOwnFiles, init={"hparams": {"rate": 0.5}})
    first = weights(folder / "model-model_2")
    with truestep.init(output_dir=folder) as context:
        torch.manual_seed(5)  # so that the untrained engine starts from other weights
        truestep.Trainer(trial := WithOwnFiles(context), context).fit(max_length=Batch(3))
    assert_same_weights(weights(folder / "model-model_2"), first, tolerance=0)
    return trial.loaded


def test_what_a_checkpoint_holds(tmp_path):
    assert run_ranks(2, save_and_load, tmp_path) == ["rank 0, step 2", "rank 1, step 2"]
    checkpoint = tmp_path / "checkpoint-2"
    assert (checkpoint / "code" / "test_resume.py").read_bytes() == Path(__file__).read_bytes()
    assert sorted(path.name[:5] for path in (checkpoint / "engines" / "model").iterdir()) == ["rank0", "rank1"]
    assert {path.suffix for path in checkpoint.rglob("*.*")} == {".json", ".safetensors", ".py", ".txt"}


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 4), nn.Linear(4, 3)
        self.experts = MoE(
            4, nn.Linear(4, 4), num_experts=2, min_capacity=0, ep_size=torch.distributed.get_world_size()
        )

    def forward(self, inputs):
        return self.last(self.experts(self.first(inputs))[0])


class Experts(Regression):
    def model(self):
        return Mixture()


def test_experts_on_different_ranks_resume_their_own_weights(tmp_path):
    run = {"trial": Experts, "optimizer": adam}
    run_ranks(2, fit_all, (tmp_path / "whole", 4, run), (tmp_path / "parts", 2, run), (tmp_path / "parts", 4, run))
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert_refused(1, fit, tmp_path / "parts", 6, **run, saying=["`fit`", "Use the same degree"])

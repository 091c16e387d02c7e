"""DeepSpeed's pipeline engine."""

import pytest
import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from torch import nn
from torch.nn.functional import mse_loss

import truestep
from tests.determined.trials import (
    adam,
    assert_refused,
    examples,
    fit,
    fit_all,
    initialize,
    logged,
    network,
    reference,
    sgd,
    weights,
)
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights


class Pipeline(truestep.DeepSpeedTrial):
    def __init__(self, context, *, stages=2, training=40, validation=16, validation_size=2, **engine):
        self.context, self.sizes = context, (training, validation, validation_size)
        model = PipelineModule(self.layers(), num_stages=stages, loss_fn=mse_loss, partition_method="uniform")
        self.engine = context.wrap_model_engine(initialize(model, **engine))
        assert context.use_pipeline_parallel
        self.calls = []

    def layers(self):
        return list(network())

    def loader(self, count, seed, size):
        self.calls.append("loader")
        return truestep.DataLoader(torch.utils.data.TensorDataset(*examples(count, seed).tensors[1:]), size)

    def build_training_data_loader(self):
        return self.loader(self.sizes[0], 0, self.context.get_train_micro_batch_size_per_gpu())

    def build_validation_data_loader(self):
        return self.loader(self.sizes[1], 1, self.sizes[2])

    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        self.calls.append((batch_idx, dataloader_iter is not None))
        return self.engine.train_batch(dataloader_iter)

    def evaluate_batch(self, dataloader_iter, batch_idx):
        return {"loss": self.engine.eval_batch(dataloader_iter), "calls": 1}

    def evaluation_reducer(self):
        return {"loss": truestep.Reducer.AVG, "calls": truestep.Reducer.SUM}


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("stage", [0, 1])
def test_two_stages_with_clipping_equal_one_process(tmp_path, stage):
    """On stage 0, DeepSpeed alone would clip by the first stage's norm."""
    run = {"trial": Pipeline, "stage": stage, "gradient_clipping": 0.2, "validation_size": 4}
    run["options"] = {"validation_period": truestep.Batch(2)}
    results = run_ranks(2, fit_all, (tmp_path, 6, run))
    losses, norms, model = reference(6, clip=0.2)
    assert min(norms) > 0.2
    assert list(logged(tmp_path, "loss").values()) == pytest.approx(losses, rel=1e-5)
    assert list(logged(tmp_path, "grad_norm").values()) == pytest.approx(norms, rel=1e-5)
    assert set(logged(tmp_path, "examples").values()) == {8}
    assert_same_weights(weights(tmp_path), model.state_dict())
    _, inputs, targets = examples(16, seed=1).tensors
    assert results == [[{"eval_loss": pytest.approx(mse_loss(model(inputs), targets).item()), "eval_calls": 1}]] * 2


class ThreeStages(Pipeline):
    def layers(self):
        return [*network(nn.Linear(7, 7))[:2], network()[2]]


def test_only_the_ends_get_data_and_train_batch_is_called_once(tmp_path):
    ranks = run_ranks(3, fit_all, (tmp_path, 2, {"trial": ThreeStages, "stages": 3}), keep="calls")
    ends, middle = [["loader", "loader", (0, True), (1, True)]], [[(0, False), (1, False)]]
    assert ranks == [ends, middle, ends]


def test_a_pipeline_resumes_with_another_number_of_stages(tmp_path):
    run = {"trial": Pipeline, "stage": 1, "optimizer": adam}
    run_ranks(2, fit_all, (tmp_path, 2, run), (tmp_path, 3, run | {"stages": 1}))
    run_ranks(4, fit_all, (tmp_path, 5, run), (tmp_path, 7, run))  # two replicas of each stage
    assert_same_weights(weights(tmp_path), reference(7, optimizer=adam)[2].state_dict())


def tied_layers():
    torch.manual_seed(2)
    return nn.Linear(5, 5), nn.Linear(5, 3)


class Shared(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.load_state_dict(tied_layers()[0].state_dict())


class Tied(Pipeline):
    def layers(self):
        return [TiedLayerSpec("shared", Shared), nn.Tanh(), TiedLayerSpec("shared", Shared), tied_layers()[1]]


class TiedReference(nn.Module):
    """DeepSpeed ties the weight, and leaves each stage its own bias."""

    def __init__(self):
        super().__init__()
        self.shared, self.last = tied_layers()
        self.bias = nn.Parameter(self.shared.bias.detach().clone())

    def forward(self, inputs):
        return self.last(self.shared(inputs).tanh() @ self.shared.weight.T + self.bias)


@pytest.mark.parametrize("stage", [0, 1])
def test_tied_layers_resume_and_count_once_in_the_norm(tmp_path, stage):
    # Stage 1's norm is DeepSpeed's, which leaves out the second copy's own bias too.
    run = {"trial": Tied, "stage": stage, "gradient_clipping": 0.2 if stage == 0 else 0}
    run_ranks(2, fit_all, (tmp_path, 3, run), (tmp_path, 6, run))
    losses, _, model = reference(6, TiedReference(), sgd, clip=run["gradient_clipping"] or float("inf"))
    assert list(logged(tmp_path, "loss").values()) == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(weights(tmp_path)["tied_modules.shared.weight"], model.shared.weight)


def test_short_micro_batches_are_left_out_with_a_notice(tmp_path):
    """The stages have agreed on the shapes, and would misread a shorter one."""
    run = {"trial": Pipeline, "training": 41, "validation": 11}
    notices = run_ranks(2, fit_all, (tmp_path, 7, run), keep="notices")[0][0]
    assert sum("full micro-batches" in notice or "1 are left out" in notice for notice in notices) == 3
    assert set(logged(tmp_path, "examples").values()) == {8}
    assert_refused(
        2, fit, tmp_path / "few", 1, Pipeline, validation=6, saying=["`evaluate_batch` takes 4", "more data"]
    )

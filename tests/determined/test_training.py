"""Accumulation, the loader and `fit`'s arguments."""

import json

import pytest
import torch
from torch.nn.functional import mse_loss

import truestep
from tests.determined.trials import (
    Regression,
    examples,
    fit,
    fit_all,
    logged,
    reference,
    saved_steps,
    weights,
)
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights
from truestep import Batch, Epoch


class Manual(Regression):
    def __init__(self, context, **arguments):
        super().__init__(context, **arguments)
        context.disable_auto_grad_accumulation()

    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        count, step = self.context.get_num_micro_batches_per_slot(), super().train_batch
        return {"loss": sum(step(dataloader_iter, epoch_idx, batch_idx) for _ in range(count)) / count}


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(("trial", "stage"), [(Regression, 0), (Regression, 2), (Regression, 3), (Manual, 1)])
def test_two_ranks_take_the_steps_of_one_process(tmp_path, trial, stage):
    ranks = run_ranks(2, fit_all, (tmp_path, 7, {"trial": trial, "stage": stage}), keep="calls")
    losses, _, model = reference(7)
    assert list(logged(tmp_path, "loss").values()) == pytest.approx(losses, rel=1e-5)
    assert_same_weights(weights(tmp_path), model.state_dict())
    assert set(logged(tmp_path, "examples").values()) == {8}
    _, inputs, targets = examples(8, seed=1).tensors
    assert logged(tmp_path, "eval_validation_loss") == {7: pytest.approx(mse_loss(model(inputs), targets).item())}
    for rank, (calls,) in enumerate(ranks):  # two micro-batches for each batch_idx, and five batches in an epoch
        firsts = [(4 * call + 2 * rank) % 40 for call in range(14)]
        assert calls == [(call // 10, call // 2, [first, first + 1]) for call, first in enumerate(firsts)]


def test_each_epoch_is_shuffled_anew_and_holds_each_example_once(tmp_path):
    ranks = run_ranks(2, fit_all, (tmp_path, Epoch(2), {"loader": {"shuffle": True}}), keep="calls")
    epochs = [[n for (calls,) in ranks for epoch, _, rows in calls if epoch == index for n in rows] for index in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(40))
    assert epochs[0] != epochs[1]


class Reports(truestep.PyTorchCallback):
    def __init__(self):
        self.lengths = []

    def on_training_workload_end(self, avg_metrics, batch_metrics):
        self.lengths.append(len(batch_metrics))


class Reporting(Regression):
    def build_callbacks(self):
        callback = Reports()
        self.reports = callback.lengths
        return {"reports": callback}


def test_every_period_fires_and_150_batches_are_150(tmp_path):
    """Determined's batch index restarts at each report, so it trains 200 here, and fires only the shortest period."""
    options = {"validation_period": Batch(70), "checkpoint_period": Batch([3, 110]), "checkpoint_policy": "none"}
    run = (tmp_path, 150, {"trial": Reporting, "micro": 4, "options": options})
    assert run_ranks(2, fit_all, run, keep="reports") == [[[100, 50]]] * 2
    assert list(logged(tmp_path, "loss")) == list(range(1, 151))
    assert list(logged(tmp_path, "eval_loss")) == [70, 140, 150]
    assert saved_steps(tmp_path) == [3, 110, 150]


@pytest.mark.parametrize("unit", [Batch, Epoch])
def test_units(unit):
    fired = {value: [n for n in range(1, 7) if unit(value).should_stop(n)] for value in (3, 0, (2, 5), range(4, 6))}
    assert fired == {3: [3, 6], 0: [1, 2, 3, 4, 5, 6], (2, 5): [2, 5], range(4, 6): [4, 5]}
    assert unit(3).value == 3


class Scripted(Regression):
    def evaluate_batch(self, dataloader_iter, batch_idx):
        step = self.context.step
        return {"val_loss": [9, 5, 6, 4, 7, 8][step], "accuracy": [0, 1, 3, 2, 4, 0][step]}


def test_fit_options(tmp_path):
    searcher = {"exp_conf": {"searcher": {"metric": "accuracy", "smaller_is_better": False}}}
    each = {"validation_period": Batch(1)}
    cases = {  # the checkpoints, and the validations
        "best": ({"options": each}, [1, 3, 5], [1, 2, 3, 4, 5]),
        "searcher": ({"options": each, "init": searcher}, [1, 2, 4, 5], [1, 2, 3, 4, 5]),
        "all": ({"options": {"validation_period": Batch(2), "checkpoint_policy": "all"}}, [2, 4, 5], [2, 4, 5]),
        "none": ({"options": each | {"checkpoint_policy": "none"}}, [5], [1, 2, 3, 4, 5]),
        "zero": ({"options": {"step_zero_validation": True, "profiling_enabled": True}}, [5], [0, 5]),
        "epochs": ({"options": {"validation_period": Epoch(1), "checkpoint_period": Epoch(1)}}, [5], [5]),
    }
    run_ranks(2, fit_all, *((tmp_path / name, 5, {"trial": Scripted} | case[0]) for name, case in cases.items()))
    for name, (_, checkpoints, validations) in cases.items():
        assert saved_steps(tmp_path / name) == checkpoints, name
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["step"] for line in lines if "eval_loss" in line] == validations, name
    assert (tmp_path / "zero" / "profile-rank1.json").stat().st_size


class Counting(Regression):
    def evaluate_batch(self, dataloader_iter, batch_idx):
        return {"batches": 1}

    def evaluation_reducer(self):
        return truestep.Reducer.SUM


def test_test_mode_runs_one_batch_of_each_and_saves(tmp_path):
    results = run_ranks(2, fit_all, (tmp_path, 100, {"trial": Counting, "options": {"test_mode": True}}))
    assert results == [[{"eval_batches": 2}]] * 2  # one on each rank
    assert list(logged(tmp_path, "loss")) == saved_steps(tmp_path) == [1]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, context):
        self.context = context

    def __iter__(self):
        data, ranks = examples(), self.context.distributed
        return (data[n % 40] for n in range(self.context.get_initial_batch() * 8 + ranks.rank, 400, ranks.size))


class Foreign(Regression):
    def build_training_data_loader(self):
        self.context.disable_dataset_reproducibility_checks()
        return torch.utils.data.DataLoader(Stream(self.context), batch_size=2)

    def build_validation_data_loader(self):
        return [examples(2, seed=1).tensors] * (1 + self.context.distributed.rank)


def test_a_foreign_loader_is_taken_as_it_is_once_allowed(tmp_path):
    run_ranks(2, fit_all, *((tmp_path, length, {"trial": Foreign, "stage": 3}) for length in (3, 7)))
    assert_same_weights(weights(tmp_path), reference(7)[2].state_dict())


class Stopping(Regression):
    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        if batch_idx == 2 and self.context.distributed.rank == 1:
            self.context.set_stop_requested(True)
            assert self.context.get_stop_requested()
        return super().train_batch(dataloader_iter, epoch_idx, batch_idx)


def test_one_rank_can_stop_the_run(tmp_path):
    run_ranks(2, fit_all, (tmp_path, 20, {"trial": Stopping}))
    assert saved_steps(tmp_path) == list(logged(tmp_path, "eval_loss")) == [3]


class Sliced(Regression):
    """Two ranks hold halves of one layer's outputs, and so share their data."""

    def __init__(self, context, **arguments):
        self.context, rank = context, context.distributed.rank
        super().__init__(context, mpu=TwoSlices(rank), micro=4, **arguments)
        context.set_mpu(
            truestep.ModelParallelUnit(0, 1, should_report_metrics=rank == 1, should_build_data_loader=True)
        )

    def model(self):
        torch.manual_seed(self.context.distributed.rank)
        return torch.nn.Linear(5, 3)


class TwoSlices:
    def __init__(self, rank):
        self.rank, self.alone = rank, [torch.distributed.new_group([each]) for each in range(2)][rank]

    def __getattr__(self, name):
        answers = {
            "get_model_parallel_rank": self.rank,
            "get_model_parallel_world_size": 2,
            "get_model_parallel_group": torch.distributed.group.WORLD,
            "get_data_parallel_rank": 0,
            "get_data_parallel_world_size": 1,
            "get_data_parallel_group": self.alone,
        }
        if name not in answers:
            raise AttributeError(name)
        return lambda: answers[name]


def test_a_custom_mpu_shares_data_and_each_slice_resumes_its_own_weights(tmp_path):
    ranks = run_ranks(2, fit_all, *((tmp_path, length, {"trial": Sliced}) for length in (2, 4)), keep="calls")
    assert ranks[0] == ranks[1]
    for rank in range(2):
        torch.manual_seed(rank)
        losses, _, model = reference(4, torch.nn.Linear(5, 3))
        own = {name: weights(tmp_path)[f"{name}@slice{rank}"] for name in ("weight", "bias")}
        assert_same_weights(own, model.state_dict())
    assert list(logged(tmp_path, "loss").values()) == pytest.approx(losses, rel=1e-5)  # rank 1's alone
    with pytest.raises(truestep.TrialError, match="Use the same degree"):
        run_ranks(1, fit, tmp_path, 6)

"""Validation, reducers and callbacks."""

from pathlib import Path

import pytest
import torch
from torch import nn

import truestep
from tests.determined.trials import Regression, examples, fit, fit_all, network
from tests.support.ranks import run_ranks
from truestep import Batch, Reducer


class Numbers(truestep.MetricReducer):
    def __init__(self):
        self.seen = []

    def reset(self):
        self.seen.clear()

    def per_slot_reduce(self):
        return self.seen

    def cross_slot_reduce(self, per_slot_metrics):
        return {"seen": sorted(number for seen in per_slot_metrics for number in seen)}


class Reducing(Regression):
    def __init__(self, context, **arguments):
        super().__init__(context, **arguments)
        self.numbers = context.wrap_reducer(Numbers())
        self.in_order = context.wrap_reducer(lambda batches: torch.cat(batches), "order", for_training=False)
        self.reports = []

    def loss(self, batch):
        self.numbers.seen += batch[0].tolist()
        self.in_order.update(batch[0])
        return super().loss(batch)

    def evaluate_batch(self, dataloader_iter, batch_idx):
        assert not torch.is_grad_enabled()
        assert not self.engine.module.training
        self.loss(batch := next(dataloader_iter))
        numbers = batch[0].float()
        return {"AVG": numbers.mean(), "SUM": numbers.sum(), "MAX": numbers.max(), "MIN": numbers.min().item()}

    def evaluation_reducer(self):
        return {reducer.name: reducer for reducer in Reducer}

    def build_callbacks(self):
        callback = truestep.PyTorchCallback()
        callback.on_training_workload_end = lambda avg_metrics, batch_metrics: self.reports.append(avg_metrics["seen"])
        return {"reports": callback}


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("count", [5, 1])
def test_each_example_counts_once_though_the_ranks_shares_differ(tmp_path, count):
    run = {"trial": Reducing, "stage": 3, "validation": count}
    numbers = list(range(count))
    expected = {"AVG": sum(numbers) / count, "SUM": sum(numbers), "MAX": count - 1, "MIN": 0}
    expected |= {"seen": numbers, "order": numbers}
    assert run_ranks(2, fit_all, (tmp_path, 1, run)) == [[{f"eval_{k}": v for k, v in expected.items()}]] * 2


def test_a_training_reducer_covers_one_report_and_outlasts_a_validation(tmp_path):
    run = {"trial": Reducing, "options": {"reporting_period": Batch(3), "validation_period": Batch(2)}}
    assert run_ranks(2, fit_all, (tmp_path, 4, run), keep="reports") == [[[list(range(24)), list(range(24, 32))]]] * 2


class Whole(Regression):
    def evaluate_full_dataset(self, data_loader):
        batches = list(data_loader)
        return {"examples": sum(len(batch[0]) for batch in batches), "loss": sum(map(self.loss, batches))}


def test_evaluate_full_dataset_gets_all_the_data(tmp_path):
    runs = ((tmp_path / str(stage), 1, {"trial": Whole, "stage": stage, "validation": 7}) for stage in (0, 3))
    results = [result for rank in run_ranks(2, fit_all, *runs) for result in rank]
    assert results == [{"eval_examples": 7, "eval_loss": pytest.approx(results[0]["eval_loss"])}] * 4


class Native(truestep.Trial):
    def __init__(self, context):
        context.wrap(network, lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
        self.numbers = context.wrap_reducer(Numbers())

    def train_data(self):
        return examples(5)

    def eval_data(self):
        return examples(3)

    def loss(self, model, batch):
        self.numbers.seen += batch[0].tolist()
        return nn.functional.mse_loss(model(batch[1]), batch[2], reduction="sum")


def train_native(folder):
    layout, reports = truestep.Layout(zero_stage=3, per_device_train_batch_size=1), []
    callback = truestep.Callback()
    callback.on_report = lambda context, metrics: reports.append(metrics["seen"])
    with truestep.init(output_dir=folder, recipe=truestep.Recipe(global_batch_size=5), layout=layout) as context:
        return truestep.Trainer(Native(context), context, [callback]).fit(Batch(1))["eval_seen"], reports


def test_a_native_trial_has_reducers_too_and_they_see_no_filler(tmp_path):
    assert run_ranks(2, train_native, tmp_path) == [([0, 1, 2], [[0, 1, 2, 3, 4]])] * 2


class Recorder(truestep.PyTorchCallback):
    def __init__(self, context, events):
        self.context, self.events, self.epochs = context, events, 0

    def on_trial_startup(self, first_batch_idx, checkpoint_uuid):
        self.events.append(f"startup {first_batch_idx} {checkpoint_uuid and Path(checkpoint_uuid).name}")

    def on_training_start(self):
        self.events.append("start")

    def on_trial_shutdown(self):
        self.events.append("shutdown")

    def on_training_epoch_start(self, epoch_idx):
        self.events.append(f"epoch {epoch_idx} at {self.context.current_train_batch()}")

    def on_training_epoch_end(self, epoch_idx):
        self.epochs += 1 + self.context.distributed.rank
        self.events.append(f"end of epoch {epoch_idx} at {self.context.current_train_batch()}")

    def on_training_workload_end(self, avg_metrics, batch_metrics):
        assert avg_metrics == {"loss": pytest.approx(sum(m["loss"] for m in batch_metrics) / len(batch_metrics))}
        self.events.append(f"report of {len(batch_metrics)}")

    def on_validation_start(self):
        self.events.append("validation")

    def on_validation_epoch_start(self):
        self.events.append("validation epoch")

    def on_validation_epoch_end(self, outputs):
        self.events.append(f"{len(outputs)} outputs")

    def on_validation_end(self, metrics):
        self.events.append(f"metrics {list(metrics)}")

    def on_checkpoint_save_start(self, checkpoint):
        checkpoint["note"] = torch.tensor(7)
        self.events.append("save")

    def on_checkpoint_write_end(self, checkpoint_dir):
        assert (Path(checkpoint_dir) / "manifest.json").exists()
        self.events.append(f"wrote {Path(checkpoint_dir).name}")

    def on_checkpoint_load_start(self, checkpoint):
        self.events.append(f"load {checkpoint['note']}")

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state_dict):
        self.epochs = state_dict["epochs"]
        self.events.append(f"state {self.epochs}")


class Recording(Regression):
    def __init__(self, context, events, fails=False):
        super().__init__(context)
        self.events, self.fails = events, fails

    def build_callbacks(self):
        return {"recorder": Recorder(self.context, self.events)}

    def train_batch(self, *arguments):
        if self.fails:
            raise KeyError("the trial's own error")
        return super().train_batch(*arguments)


def record(folder):
    first, second, period = [], [], Batch(5)
    options = {"reporting_period": period, "validation_period": period, "checkpoint_period": period}
    fit(folder, 5, Recording, events=first, options=options)
    with pytest.raises(KeyError, match="own error"):
        fit(folder, 6, Recording, events=second, fails=True)
    return first, second


def test_callbacks_fire_in_order_on_every_rank(tmp_path):
    for rank, (first, second) in enumerate(run_ranks(2, record, tmp_path)):
        assert first == [
            *("startup 0 None", "start", "epoch 0 at 0", "end of epoch 0 at 4", "report of 5"),
            *("validation", "validation epoch", "2 outputs", "metrics ['validation_loss']"),
            *("save", "wrote checkpoint-5", "shutdown"),
        ]
        assert second == ["startup 5 checkpoint-5", "load 7", f"state {1 + rank}", "start", "epoch 1 at 5", "shutdown"]

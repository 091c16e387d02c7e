"""The native API: evaluation, named terms, streams, callbacks, and what a mistake looks like."""

import json
import random
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import truestep
from tests.support import toy
from tests.support.jobs import read_lines, read_steps
from tests.support.ranks import run_ranks, try_ranks
from tests.support.reference import assert_same_weights
from tests.support.toy import LAYOUTS, SignalAt, ToyTrial, final_weights, fit
from truestep import Batch, Epoch
from truestep.errors import Interrupted, TrialError, TruestepError, UsageError

IN_ORDER = {"shuffle": False}
ZERO3 = LAYOUTS["zero3"][1]


class Counted(ToyTrial):
    def __init__(self, context, count):
        super().__init__(context)
        self.count = count

    def eval_data(self):
        return toy.make_examples(self.count)

    def weight(self, example):
        return 1

    def evaluate(self, model, batch):
        model(batch["ids"])
        return {"accuracy": (batch["number"] == 0).sum(), "numbers": batch["number"]}

    def metrics(self, results):
        assert sorted(results["numbers"].tolist()) == list(range(self.count))
        return {"highest": results["numbers"].max()}


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("layout", [{}, ZERO3, {"engine": "fsdp"}], ids=["ddp", "zero3", "fsdp"])
@pytest.mark.parametrize("count", [7, 1])
def test_evaluation_counts_each_example_once(tmp_path, layout, count):
    layout = layout | {"per_device_eval_batch_size": 3}
    results = run_ranks(2, fit, tmp_path, layout, steps=1, trial=Counted, trial_options={"count": count})
    assert results == [{"eval_accuracy": 1 / count, "eval_highest": count - 1, "eval_samples": count}] * 2


def evaluate_at_each_size(folder):
    losses = []
    for size in (1, 3, 8):
        with truestep.init(output_dir=folder, layout=truestep.Layout(per_device_eval_batch_size=size)) as context:
            losses.append(truestep.Trainer(ToyTrial(context), context).evaluate()["eval_loss"])
    return losses


def test_the_evaluation_loss_is_weighted_by_tokens(tmp_path):
    batch = torch.utils.data.default_collate(toy.make_examples(7, seed=1))
    expected = toy.summed_loss(toy.make_net(), batch) / (batch["labels"] != -100).sum()
    assert run_ranks(2, evaluate_at_each_size, tmp_path)[0] == pytest.approx([expected.item()] * 3, rel=1e-6)


class PreparesTooMuch(ToyTrial):
    calls = 0

    def prepare(self, examples):
        self.calls += 1
        assert self.calls <= 2, "the step was taken again"
        if self.calls == 2:
            raise torch.OutOfMemoryError("in the rollouts")
        return examples


def test_running_out_of_memory_in_prepare_leaves_the_micro_batches_as_they_are(tmp_path):
    with pytest.raises(torch.OutOfMemoryError, match="in the rollouts"):
        run_ranks(1, fit, tmp_path, trial=PreparesTooMuch)
    assert not list(tmp_path.glob("memory-cap-*"))


class TwoTerms(ToyTrial):
    def weight(self, example):
        return {"tokens": super().weight(example), "size": 1}

    def loss(self, model, batch):
        return {"tokens": toy.summed_loss(model, batch), "size": model(batch["ids"]).square().mean((1, 2)).sum()}


def test_each_named_term_is_divided_by_its_own_weight(tmp_path):
    options = {"optimizer": toy.plain_sgd, "scheduler": None}
    recipe, layout = IN_ORDER | {"max_grad_norm": 0}, ZERO3 | {"per_device_train_batch_size": 3}
    results = run_ranks(2, fit, tmp_path, layout, steps=1, trial=TwoTerms, trial_options=options, recipe=recipe)[0]
    model, batch = toy.make_net(), torch.utils.data.default_collate(toy.make_examples(40)[:8])
    tokens, size = toy.summed_loss(model, batch) / (batch["labels"] != -100).sum(), model(batch["ids"]).square().mean()
    (tokens + size).backward()
    toy.plain_sgd(model).step()
    (line,) = read_steps(tmp_path)
    assert [line["loss_tokens"], line["loss_size"]] == pytest.approx([tokens.item(), size.item()], rel=1e-5)
    assert results["eval_loss"] == pytest.approx(results["eval_tokens"] + results["eval_size"])
    assert_same_weights(final_weights(tmp_path), model.state_dict())


class Stream:
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


class Streamed(ToyTrial):
    def __init__(self, context, counts=None, declared=True):
        super().__init__(context, examples=20)
        if counts:
            start = sum(counts[: context.distributed.rank])
            self.examples = self.examples[start : start + counts[context.distributed.rank]]
            self.per_rank_streams = declared

    def train_data(self):
        return Stream(self.examples)

    def eval_data(self):
        return Stream(self.examples)


def test_a_shared_stream_gives_the_same_steps_across_a_resume_on_other_ranks(tmp_path):
    options = {"steps": Epoch(2), "trial": Streamed}
    outcomes = try_ranks(2, fit, tmp_path, ZERO3 | {"dataloader_num_workers": 1}, callbacks=[SignalAt(4)], **options)
    assert isinstance(outcomes[0].error, Interrupted), outcomes
    run_ranks(3, fit, tmp_path, **options)
    assert [line["examples"] for line in read_steps(tmp_path)] == [8, 8, 4, 8, 8, 4]
    assert_same_weights(final_weights(tmp_path), toy.reference(6, examples=20)[0])


@pytest.mark.parametrize("layout", [{}, ZERO3], ids=["ddp", "zero3"])
@pytest.mark.parametrize(("counts", "sizes"), [([10, 6], [4, 4, 4, 2, 2]), ([10, 0], [2] * 5)])
def test_uneven_streams_end_and_count_each_example_once(tmp_path, layout, counts, sizes):
    options = {"trial": Streamed, "trial_options": {"counts": counts}, "recipe": {"global_batch_size": 4}}
    results = run_ranks(2, fit, tmp_path, layout | {"per_device_train_batch_size": 1}, steps=Epoch(1), **options)
    assert [line["examples"] for line in read_steps(tmp_path)] == sizes
    assert results[0]["eval_samples"] == sum(counts)


def test_streams_that_differ_unannounced_are_refused(tmp_path):
    with pytest.raises(TrialError, match="per_rank_streams = True"):
        run_ranks(2, fit, tmp_path, trial=Streamed, trial_options={"counts": [10, 10], "declared": False})


class Augmented(list):
    def __getitem__(self, index):
        example = super().__getitem__(index)
        return example | {"ids": (example["ids"] + random.randrange(5) + torch.randint(5, ())) % toy.VOCABULARY}


class Augmenting(ToyTrial):
    def train_data(self):
        return Augmented(self.examples)


def test_random_augmentation_is_the_same_on_any_rank_or_worker(tmp_path):
    run_ranks(1, fit, tmp_path / "one", steps=7, trial=Augmenting)
    run_ranks(2, fit, tmp_path / "two", {"dataloader_num_workers": 2}, steps=7, trial=Augmenting)
    assert_same_weights(final_weights(tmp_path / "two"), final_weights(tmp_path / "one"))


class Plateau(ToyTrial):
    def __init__(self, context):
        super().__init__(context, scheduler=lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, patience=0))

    def metrics(self, results):
        return {"loss": [9, 3, 2, 2.5, 2.1, 2.2, 1, 1][self.context.step]}


def test_early_stopping_and_a_plateau_schedule_keep_their_state_across_a_resume(tmp_path):
    options = {"trial": Plateau, "validation_period": Batch(1)}
    try_ranks(2, fit, tmp_path, callbacks=[truestep.EarlyStopping(patience=3), SignalAt(4)], **options)
    run_ranks(1, fit, tmp_path, callbacks=[truestep.EarlyStopping(patience=3)], **options)
    assert [line["learning_rate"] for line in read_steps(tmp_path)] == pytest.approx([1e-2, 1e-2, 1e-2, 1e-3, 1e-4])
    assert "already finished" in try_ranks(1, fit, tmp_path, **options)[0].output


class Log(truestep.Callback):
    def __init__(self):
        self.events = []

    def on_report(self, context, metrics):
        self.events.append(("report", context.step))

    def on_evaluation(self, context, metrics):
        self.events.append(("evaluate", context.step))


def iterate(folder):
    log = Log()
    with truestep.init(output_dir=folder, recipe=truestep.Recipe(global_batch_size=16)) as context:
        periods = {"reporting_period": Batch(2), "validation_period": Epoch(1), "checkpoint_period": Batch([4])}
        trainer = truestep.Trainer(ToyTrial(context), context, [log])
        for metrics in trainer.steps(Epoch(9), step_zero_validation=True, checkpoint_policy="none", **periods):
            if metrics["step"] == 7 and not context.distributed.is_chief:
                context.request_stop()
    return log.events


def test_the_loop_is_an_iterator_with_periods_and_one_ranks_stop(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = run_ranks(2, iterate, tmp_path)[0]
    evaluations = [("evaluate", step) for step in (0, 3, 6, 7)]
    assert events == sorted([("report", step) for step in (2, 4, 6, 7)] + evaluations, key=lambda event: event[1])
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-7"]
    curve = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("eval/loss")
    expected = [line["eval_loss"] for line in read_lines(tmp_path) if "eval_loss" in line]
    assert [point.value for point in curve] == pytest.approx(expected)


class Cramped(ToyTrial):
    def __init__(self, context, room):
        super().__init__(context)
        self.room = room

    def loss(self, model, batch):
        if model.training and self.context.step == 2 and len(batch["ids"]) > self.room:
            super().loss(model, batch).backward()  # a part of the step is done, and must be forgotten
            torch.empty(2**50, dtype=torch.uint8, device=self.context.device)
        return super().loss(model, batch)


@pytest.mark.gpu
def test_out_of_memory_halves_the_micro_batch_and_redoes_the_step(tmp_path):
    (outcome,) = try_ranks(1, fit, tmp_path, steps=4, recipe=IN_ORDER, trial=Cramped, trial_options={"room": 2})
    assert "at most 4 examples" in outcome.output
    assert "at most 2 examples" in outcome.output
    assert_same_weights(final_weights(tmp_path), toy.reference(4)[0])
    with pytest.raises(TruestepError, match="with one example in a micro-batch"):
        run_ranks(1, fit, tmp_path / "none", trial=Cramped, trial_options={"room": 0})


class CrampedInEvaluation(Cramped):
    def loss(self, model, batch):
        if not model.training and len(batch["ids"]) > self.room:
            torch.empty(2**50, dtype=torch.uint8, device=self.context.device)
        return ToyTrial.loss(self, model, batch)


@pytest.mark.gpu
def test_out_of_memory_in_evaluation_halves_its_micro_batches_and_counts_each_example_once(tmp_path):
    cramped = {"steps": 2, "trial": CrampedInEvaluation, "trial_options": {"room": 1}}
    (expected,), (found,) = run_ranks(1, fit, tmp_path / "roomy", steps=2), run_ranks(1, fit, tmp_path / "a", **cramped)
    assert found == pytest.approx(expected)
    with pytest.raises(TruestepError, match="Lower per_device_eval_batch_size"):
        run_ranks(2, fit, tmp_path / "b", **cramped)


def broken(**methods):
    return type("Broken", (ToyTrial,), methods)


MISTAKES = {
    "unreduced loss": (broken(loss=lambda s, m, b: m(b["ids"])), {}, "`loss` returned a tensor of shape"),
    "float loss": (broken(loss=lambda s, m, b: 1.0), {}, "`loss` returned float"),
    "detached loss": (broken(loss=lambda s, m, b: m(b["ids"]).sum().detach()), {}, "does not depend on any trained"),
    "unweighed term": (broken(weight=lambda s, e: {"a": 1}), {}, "Give every term a weight"),
    "negative weight": (broken(weight=lambda s, e: -1), {}, "`weight` returned -1"),
    "loader": (broken(train_data=lambda s: torch.utils.data.DataLoader(s.examples)), {}, "returned a DataLoader"),
    "generator": (broken(train_data=lambda s: iter(s.examples)), {}, "not a generator"),
    "empty": (broken(train_data=lambda s: []), {}, "empty dataset"),
    "idle step": (broken(train_step=lambda s, w: None), {}, "updated no engine"),
    "varying keys": (broken(evaluate=lambda s, m, b: {str(len(b["ids"])): 1.0}), {}, "same keys every time"),
    "no length": (ToyTrial, {"steps": None}, "has no max_length"),
    "two lengths": (ToyTrial, {"recipe": {"max_steps": 3}}, "Keep one of them"),
    "unknown metric": (ToyTrial, {"metric_for_best_model": "f1"}, "evaluation gives eval_loss"),
    "unused setting": (ToyTrial, {"recipe": {"learning_rate": 1}}, "learning_rate, but nothing uses it"),
}


def make_mistake(folder, name):
    trial, options, _ = MISTAKES[name]
    fit(folder, trial=trial, **options)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_on_every_rank(tmp_path, name):
    for outcome in try_ranks(2, make_mistake, tmp_path, name, timeout=60):
        assert isinstance(outcome.error, UsageError), outcome
        assert MISTAKES[name][2] in str(outcome.error)


class Normalised(ToyTrial):
    def __init__(self, context):
        self.examples, model = toy.make_examples(40), nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1))
        self.engine = context.wrap(model, toy.plain_sgd)
        self.result = model[0].running_mean

    def loss(self, model, batch):
        return model(batch["ids"].float()).square().sum()


def test_batch_statistics_are_warned_of_and_shared(tmp_path):
    outcomes = try_ranks(2, fit, tmp_path, steps=2, trial=Normalised)
    assert "has BatchNorm" in outcomes[0].output
    assert torch.equal(outcomes[0].value, outcomes[1].value)
    assert torch.equal(outcomes[0].value, final_weights(tmp_path)["0.running_mean"])


def test_a_profile_is_a_trace_of_steps(tmp_path):
    run_ranks(1, fit, tmp_path, steps=3, profiling_enabled=True)
    events = json.loads((tmp_path / "profile-rank0.json").read_text())["traceEvents"]
    assert any("Optimizer.step" in event["name"] for event in events)


def test_the_native_api_needs_no_hugging_face():
    names = ", ".join(name for name in truestep.__all__ if name != "init_inference")
    code = f"import sys; from truestep import {names}; assert not {{'transformers', 'deepspeed'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


class Uploads(truestep.Callback):
    def on_end(self, context):
        assert (context.output_dir / "compile.json").exists()
        time.sleep(5)


def test_a_slow_end_is_no_hang(tmp_path):
    run_ranks(1, fit, tmp_path, {"ddp_timeout": 2}, steps=1, callbacks=[Uploads()])
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "finished"


def test_an_evaluation_is_kept_though_the_best_metric_is_not_in_it(tmp_path):
    with pytest.raises(TrialError, match="metric_for_best_model is eval_absent"):
        run_ranks(1, fit, tmp_path, steps=1, metric_for_best_model="absent")
    assert "eval_loss" in read_lines(tmp_path)[-1]

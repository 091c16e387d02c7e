"""A run does not end well with a wrong model, or without saying why it ended."""

import signal

import pytest
import torch
from torch import nn

import truestep
from tests.support import toy
from tests.support.jobs import always_sharded, read_json
from tests.support.ranks import run_ranks, try_ranks
from tests.support.reference import assert_same_weights
from tests.support.toy import ToyTrial, final_weights, fit
from truestep import Batch, EarlyStopping
from truestep.cli.main import main
from truestep.errors import Interrupted, TruestepError, UsageError
from truestep.loop.options import is_greater_better

IN_ORDER = {"shuffle": False}


class Diverging(ToyTrial):
    """Step 3 leaves weights that give NaN."""

    def __init__(self, context, evaluates):
        super().__init__(context, scheduler=None)
        self.eval_data = super().eval_data if evaluates else lambda: None

    def train_step(self, window):
        super().train_step(window)
        if window.step == 3:
            self.engine.model.head.bias.data.fill_(torch.nan)


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(("steps", "evaluates"), [(8, False), (4, False), (3, True), (30, False)])
def test_a_diverged_run_fails_and_keeps_its_last_good_checkpoint(tmp_path, steps, evaluates):
    options = {"trial": Diverging, "trial_options": {"evaluates": evaluates}, "recipe": IN_ORDER, "steps": steps}
    for _ in range(2):
        with pytest.raises(TruestepError, match=r"taken from is .*checkpoint-2"):
            run_ranks(2, fit, tmp_path, checkpoint_period=Batch(1), save_total_limit=1, **options)
    assert read_json(tmp_path / "run.json")["status"] == "failed" and not (tmp_path / "model.safetensors").exists()
    assert not (tmp_path / "checkpoint-1").exists()
    assert main(["export", str(tmp_path), "--output_dir", str(tmp_path / "model")]) == 2
    assert main(["export", str(tmp_path / "checkpoint-2"), "--output_dir", str(tmp_path / "model")]) == 0
    assert_same_weights(final_weights(tmp_path / "model"), toy.reference(2, scheduler=None)[0])


def test_a_diverged_run_may_end_with_an_earlier_best_which_export_takes(tmp_path):
    options = {"trial": Diverging, "trial_options": {"evaluates": True}, "recipe": IN_ORDER, "steps": 5}
    (outcome,) = try_ranks(1, fit, tmp_path, validation_period=Batch(2), load_best_model_at_end=True, **options)
    assert outcome.error is None and "Warning: The loss or its gradient was not finite" in outcome.output
    assert main(["export", str(tmp_path), "--output_dir", str(tmp_path / "model")]) == 0
    assert_same_weights(final_weights(tmp_path / "model"), toy.reference(2, scheduler=None)[0])


class Scored(ToyTrial):
    def __init__(self, context, rows=7):
        super().__init__(context)
        self.rows = rows

    def eval_data(self):
        return toy.make_examples(self.rows, seed=1)

    def metrics(self, results):
        step = self.context.step
        return {"accuracy": [0, 1, 2, 3, 3, 2, 9, 9][step] / self.rows**2, "f1": [0, 9, 1, 2, 3, 1, 0, 0][step]}


def test_early_stopping_follows_the_metrics_name_and_says_why_it_stops(tmp_path):
    options = {"trial": Scored, "trial_options": {"rows": 1}, "validation_period": Batch(1), "steps": 7}
    (outcome,) = try_ranks(1, fit, tmp_path, callbacks=[EarlyStopping("eval_accuracy", patience=2)], **options)
    assert "at step 5: eval_accuracy has not risen above 3 in the last 2 evaluations" in outcome.output
    assert read_json(tmp_path / "run.json")["final_step"] == 5


class Rising(ToyTrial):
    def metrics(self, results):
        return {"quality": self.context.step}


def stop_by_the_best_checkpoints_metric(folder):
    options = {"trial": Rising, "validation_period": Batch(1), "steps": 3, "metric_for_best_model": "quality"}
    assert fit(folder / "a", callbacks=[EarlyStopping("quality", patience=1)], **options)["eval_quality"] == 3
    with pytest.raises(UsageError, match="disagree"):
        fit(folder / "b", callbacks=[EarlyStopping("quality", greater_is_better=False)], **options)


def test_early_stopping_and_the_best_checkpoint_have_one_direction(tmp_path):
    run_ranks(1, stop_by_the_best_checkpoints_metric, tmp_path)


class MostlyInfinite(ToyTrial):
    def loss(self, model, batch):
        return super().loss(model, batch) * (torch.inf if model.training and self.context.step % 4 < 3 else 1)


def test_a_run_that_skips_most_of_its_steps_fails(tmp_path):
    with pytest.raises(TruestepError, match="in 6 steps up to step 8, which is more than 25%"):
        run_ranks(1, fit, tmp_path, trial=MostlyInfinite)


def test_which_way_is_better():
    expected = {True: "eval_accuracy macro_f1 rougeL top1_acc", False: "eval_loss val_rmse wer error_rate logloss"}
    expected[None] = "eval_quality error_score"
    assert {
        way: " ".join(n for n in names.split() if is_greater_better(n) is way) for way, names in expected.items()
    } == expected


@pytest.mark.parametrize(
    ("first", "second", "best"),
    [(("f1", 7), ("f1", 7), 1), (("f1", 7), ("accuracy", 7), 3), (("accuracy", 1), ("accuracy", 7), 3)],
)
def test_evaluations_that_cannot_be_compared_do_not_count_after_a_resume(tmp_path, first, second, best):
    def run(metric, rows, steps):
        options = {"trial": Scored, "trial_options": {"rows": rows}, "metric_for_best_model": metric, "steps": steps}
        return try_ranks(1, fit, tmp_path, validation_period=Batch(1), load_best_model_at_end=True, **options)[0]

    run(*first, 3)
    assert isinstance(run(*second, 3).error, UsageError) == (first != second)
    assert ("no longer count" in run(*second, 5).output) == (first != second)
    assert read_json(tmp_path / "run.json")["final_step"] == best


WRITES = {
    "constant": lambda weight: nn.init.constant_(weight, 0.25),
    "slice": lambda weight: weight.data.__setitem__(slice(None), 0.25),
    "row": lambda weight: weight.data[0].fill_(0.25),
    "data": lambda weight: setattr(weight, "data", torch.full((3, 24), 0.25)),
    "clamp": lambda weight: weight.data.clamp_(min=0),
    "if a matrix": lambda weight: weight.dim() > 1 and nn.init.constant_(weight, 0.25),
    "by its shape": lambda weight: setattr(weight, "data", torch.full(weight.shape, 0.25)),
    "none": lambda weight: weight.requires_grad_(True),
}


def build_and_write(folder, model, write, layout):
    import transformers

    def factory():
        built = transformers.AutoModelForSequenceClassification.from_pretrained(model)
        WRITES[write](built.classifier.weight)
        return built

    with truestep.init(
        output_dir=folder, layout=truestep.Layout(compile="off", mixed_precision="no", **layout)
    ) as context:
        return context.wrap(factory, toy.plain_sgd).state_dict(), factory().state_dict()


@pytest.mark.gpu
@pytest.mark.parametrize("write", WRITES)
def test_a_factorys_writes_hold_under_zero3(tmp_path, tiny_model, write):
    layout = {"deepspeed": always_sharded(3)}
    outcome = try_ranks(2, build_and_write, tmp_path, tiny_model("bert", labels=3), write, layout)[0]
    assert outcome.error is None, outcome.output
    assert_same_weights(*outcome.value, tolerance=0)
    assert ("whole before sharding" in outcome.output) == (write != "none")


class SignalledInTheLastEvaluation(Scored):
    def __init__(self, context, signals):
        super().__init__(context)
        self.signals = signals

    def loss(self, model, batch):
        if self.signals and self.context.step == 2 and model.training:  # so that the evaluation after it is cut short
            signal.raise_signal(signal.SIGTERM)
        return super().loss(model, batch)


def stop_resume_and_repeat(folder):
    options = {"steps": 3, "validation_period": Batch(1), "save_total_limit": 1, "trial": SignalledInTheLastEvaluation}
    options |= {"metric_for_best_model": "accuracy", "load_best_model_at_end": True}
    with pytest.raises(Interrupted):
        fit(folder, {"per_device_eval_batch_size": 1}, trial_options={"signals": True}, **options)
    return [fit(folder, trial_options={"signals": False}, **options) for _ in range(2)]


def test_a_run_that_was_stopped_in_its_last_evaluation_is_known_as_finished_afterwards(tmp_path):
    ((resumed, repeated),) = run_ranks(1, stop_resume_and_repeat, tmp_path)
    assert resumed == repeated and resumed["eval_accuracy"] == 3 / 49
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]


class SignalInTheLastSave(truestep.Callback):
    def on_checkpoint(self, context, path):
        signal.raise_signal(signal.SIGTERM)


def test_a_signal_in_the_final_save_ends_the_program_with_the_model_written(tmp_path):
    with pytest.raises(Interrupted, match="after the last step"):
        run_ranks(1, fit, tmp_path, steps=2, callbacks=[SignalInTheLastSave()], checkpoint_policy="none")
    assert read_json(tmp_path / "run.json")["status"] == "finished" and final_weights(tmp_path)

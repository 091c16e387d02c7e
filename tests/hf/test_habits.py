"""What scripts do that a check on a few examples could miss, or a loop of another make could get wrong."""

import itertools
import random
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.nn import functional

import truestep.hf
from tests.hf.scripts import assert_same, padding, tiny, tokens
from tests.support.ranks import run_ranks
from truestep.errors import Interrupted, UsageError

SAVING = {"save_strategy": "steps", "save_steps": 2}


class Bench:
    """Makes Trainers of one library. Ours accumulates, unless `whole`."""

    def __init__(self, library, folder):
        self.library, self.folder, self.output = library, folder, folder / library.__name__

    def model(self, labels=3):
        return tiny("SequenceClassification", "bert", self.folder, num_labels=labels)

    def rows(self, classes=3):
        draw = random.Random(0)
        return [{"input_ids": tokens(draw), "labels": draw.randrange(classes)} for _ in range(32)]

    def trainer(self, model=None, rows=None, *, whole=False, methods=None, hooks=None, more=None, **arguments):
        parts = 1 if whole or self.library is transformers else 2
        usual = {"per_device_train_batch_size": 8 // parts, "gradient_accumulation_steps": parts, "max_steps": 4}
        usual |= {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        args = transformers.TrainingArguments(str(self.output), **usual | arguments)
        more = {"data_collator": padding(), "eval_dataset": self.rows()[:4]} | (more or {})
        callbacks = [type("Hooks", (transformers.TrainerCallback,), hooks or {})]
        kind = type("Own", (self.library.Trainer,), methods or {})
        return kind(model or self.model(), args, train_dataset=rows or self.rows(), callbacks=callbacks, **more)

    def trained(self, *given, **named):
        (trainer := self.trainer(*given, **named)).train()
        return trainer.model.state_dict()


def loss_of(function):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        others = {name: inputs.pop(name) for name in ("labels", "weight") if name in inputs}
        return function(self, model(**inputs).logits, **others)

    return {"compute_loss": compute_loss}


def a_loss_that_fails_on_one_row(bench):
    def loss(_, logits, labels):
        return functional.binary_cross_entropy_with_logits(logits.squeeze(), labels.float())

    return bench.trained(bench.model(1), bench.rows(2), whole=True, methods=loss_of(loss))


def a_loss_that_follows_the_progress(bench):
    def loss(self, logits, labels):
        return functional.cross_entropy(logits, labels, label_smoothing=self.state.global_step / self.state.max_steps)

    return bench.trained(methods=loss_of(loss))


def examples_weights_that_are_mostly_alike(bench):
    def loss(_, logits, labels, weight):
        return functional.cross_entropy(logits, labels, reduction="none") @ weight / weight.sum()

    rows = [row | {"weight": 5.0 if index % 7 == 3 else 1.0} for index, row in enumerate(bench.rows())]
    return bench.trained(rows=rows, methods=loss_of(loss), remove_unused_columns=False)


def padding_that_the_sample_misses(bench):
    draw, rows = random.Random(0), []
    for index in range(63):  # of which the sample has the even ones
        real = 6 if index % 10 == 1 else 16
        ids = [draw.randrange(4, 96) for _ in range(real)] + [0] * (16 - real)
        rows.append({"input_ids": ids, "attention_mask": [int(each > 0) for each in ids], "labels": ids})
    return bench.trained(tiny("CausalLM", "llama", bench.folder), rows, more={"data_collator": None})


class TwoHeads(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.first, self.mean, self.share = body, torch.nn.Linear(24, 3), torch.nn.Linear(24, 3), 0

    def forward(self, input_ids, attention_mask, labels):
        hidden, mask = self.body(input_ids, attention_mask)[0], attention_mask[..., None]
        second = functional.cross_entropy(self.mean((hidden * mask).sum(1) / mask.sum(1)), labels)
        return (functional.cross_entropy(self.first(hidden[:, 0]), labels) + self.share * second,)


def a_term_that_a_callback_switches_on(bench):
    hooks = {"on_step_begin": lambda _, args, state, control, model, **__: setattr(model, "share", state.global_step)}
    return bench.trained(TwoHeads(bench.model().bert), hooks=hooks)


def freezing_and_unfreezing(bench):
    def on_step_end(self, args, state, control, **_):
        model.bert.requires_grad_(state.global_step == 1)

    (model := bench.model()).bert.requires_grad_(False)
    optimizers = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1), None
    return bench.trained(model, hooks={"on_step_end": on_step_end}, more={"optimizers": optimizers}, **SAVING)


def a_stream_that_can_be_read_once(bench):
    rows = itertools.chain(bench.rows(), bench.rows()[::-1])
    stream = type("Once", (torch.utils.data.IterableDataset,), {"__iter__": lambda _: (row for row in rows)})()
    return bench.trainer().predict(stream).predictions


def a_stop_for_lack_of_time(bench):
    def on_step_end(self, args, state, control, **_):
        control.should_save = control.should_training_stop = state.global_step == 2

    bench.trained(hooks={"on_step_end": on_step_end})
    (trainer := bench.trainer()).train(resume_from_checkpoint=True)
    return trainer.state.global_step, trainer.model.state_dict()


def saving_into_checkpoints(bench):
    def on_save(self, args, state, control, model, **_):
        model.save_pretrained(bench.output / f"checkpoint-{state.global_step}")

    def save_model(self, output_dir=None, _internal_call=False):
        bench.library.Trainer.save_model(self, output_dir, _internal_call)
        Path(output_dir, "head.json").write_text(str(self.state.global_step))

    bench.trained(hooks={"on_save": on_save}, methods={"save_model": save_model}, save_total_limit=1, **SAVING)
    bench.trainer().train(resume_from_checkpoint=True)
    return [int(path.read_text()) for path in bench.output.glob("*/head.json")]


def a_crash_after_a_save(bench):
    with pytest.raises(ZeroDivisionError):
        bench.trained(eval_strategy="epoch", more={"compute_metrics": lambda _: 1 / 0}, **SAVING)
    return transformers.AutoModel.from_pretrained(bench.output / "checkpoint-4").encoder.state_dict()


def metrics_that_are_no_numbers(bench):
    more = {"compute_metrics": lambda found: {"matrix": found.predictions, "text": "x"}}
    (trainer := bench.trainer(eval_strategy="epoch", more=more)).train()
    return trainer.model.training, trainer.state.log_history[0]["eval_matrix"]


def draws_around_predictions(bench):
    def example(self, index):
        return {"pixel_values": torch.randn(3, 8, 8)}

    images = type("Augmented", (torch.utils.data.Dataset,), {"__len__": lambda _: 2, "__getitem__": example})()
    trainer = bench.trainer(
        tiny("ImageClassification", "vit", bench.folder, num_labels=3), more={"data_collator": None}
    )
    draws = [(trainer.predict(images).predictions.sum(), random.random()) for _ in range(3)]
    return [len(set(each)) for each in zip(*draws, strict=True)]


def an_adapter_on_16_bit_weights(bench):
    model = peft.get_peft_model(bench.model().bfloat16(), peft.LoraConfig(task_type="SEQ_CLS", r=2))
    bench.trained(model, bf16=True, max_steps=1)
    return model(input_ids=torch.tensor([[5, 6]])).logits.isfinite()


HABITS = [
    *(a_loss_that_fails_on_one_row, a_loss_that_follows_the_progress, examples_weights_that_are_mostly_alike),
    *(padding_that_the_sample_misses, a_term_that_a_callback_switches_on, freezing_and_unfreezing),
    *(a_stream_that_can_be_read_once, a_stop_for_lack_of_time, saving_into_checkpoints, a_crash_after_a_save),
    *(metrics_that_are_no_numbers, draws_around_predictions, an_adapter_on_16_bit_weights),
]


def in_both(habit, folder):
    return [habit(Bench(library, folder)) for library in (transformers, truestep.hf)]


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.__name__)
def test_it_goes_as_with_transformers(tmp_path, habit):
    theirs, ours = run_ranks(1, in_both, habit, tmp_path)[0]
    assert_same(ours, theirs)


def warned_of(folder):
    def pairs(_, logits, labels):
        alike = labels[:, None] == labels
        return functional.cross_entropy(logits, labels) + (torch.cdist(logits, logits) * alike).sum() / alike.sum()

    def late(self, logits, labels):
        return functional.cross_entropy(logits, labels) + self.state.global_step * logits.mean(0).square().sum()

    bench = Bench(truestep.hf, folder)
    trainers = [bench.trainer(methods=loss_of(loss)) for loss in (pairs, late)]
    experts = tiny("CausalLM", "mixtral", folder, output_router_logits=True)
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in bench.rows()]
    trainers.append(bench.trainer(experts, rows, more={"data_collator": padding("ForSeq2Seq")}))
    for trainer in trainers:
        trainer.train()
    return ["is no mean over" in " ".join(trainer.session.display.notices) for trainer in trainers]


def test_a_term_over_pairs_or_a_late_one_or_a_routers_is_found(tmp_path):
    assert run_ranks(1, warned_of, tmp_path) == [[True] * 3]


def awkward_moments(folder):
    def evaluate_after_a_signal(self, *_, **__):
        signal.raise_signal(signal.SIGTERM)
        trainer.evaluate()

    bench = Bench(truestep.hf, folder)
    with pytest.raises(Interrupted, match="at step 1, and saved"):
        (trainer := bench.trainer(hooks={"on_step_end": evaluate_after_a_signal})).train()
    hooks = {"on_step_end": lambda *_, model, **__: setattr(model.classifier.bias, "requires_grad", False)}
    trainer = bench.trainer(hooks=hooks, deepspeed={"zero_optimization": {"stage": 1}})
    with pytest.raises(UsageError, match="What trains has changed"):
        trainer.train()


def test_a_signal_in_a_callback_saves_and_a_freeze_on_shards_is_refused(tmp_path):
    run_ranks(1, awkward_moments, tmp_path)

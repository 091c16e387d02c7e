"""What the start-up check makes of other losses, models and collators. Each ends as transformers' Trainer does."""

import contextlib
import io

import pytest
import torch
import transformers
from torch.nn import functional

from tests.hf import scripts
from tests.hf.scripts import Script, assert_same, causal, padding, rows_of, run, sequences, tiny, with_loss, words
from tests.support.models import make_tokenizer
from tests.support.ranks import run_ranks

QUARTERS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}


def token_losses(outputs, labels):
    logits, targets = outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:]
    return functional.cross_entropy(logits, targets, reduction="none"), targets != -100


def by_items(outputs, labels, num_items_in_batch=None):
    return token_losses(outputs, labels)[0].sum() / num_items_in_batch


def by_row(outputs, labels, num_items_in_batch=None):
    losses, counted = token_losses(outputs, labels)
    return (losses.sum(1) / counted.sum(1)).mean()


def summed(outputs, labels, num_items_in_batch=None):
    return functional.cross_entropy(outputs.logits, labels, reduction="sum") / 10


def with_pad_as_ignored(folder):
    def loss(outputs, labels, num_items_in_batch=None):
        return functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], ignore_index=0)

    rows = rows_of(lambda draw, ids: {"input_ids": ids, "labels": ids})
    return with_loss(Script(causal(folder).model, rows, padding("ForSeq2Seq", label_pad_token_id=0)), loss)


def with_example_weights(folder):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        weights, labels = inputs.pop("weight"), inputs.pop("labels")
        outputs = model(**inputs)
        loss = functional.cross_entropy(outputs.logits, labels, reduction="none") @ weights / weights.sum()
        return (loss, outputs) if return_outputs else loss

    script = sequences(folder, overrides={"compute_loss": compute_loss}, arguments={"remove_unused_columns": False})
    script.rows = [row | {"weight": 0.5 + index % 4} for index, row in enumerate(scripts.labelled_texts())]
    return script


class MeanPooled(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = body, torch.nn.Linear(24, 3)

    def forward(self, input_ids, attention_mask, labels):
        hidden, mask = self.body(input_ids, attention_mask=attention_mask).last_hidden_state, attention_mask[..., None]
        logits = self.head((hidden * mask).sum(1) / mask.sum(1))
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


def own_module(folder):
    script = sequences(folder, "roberta")
    script.model = MeanPooled(script.model.roberta)
    return script


def left_padded(architecture):
    def make(folder):
        rows = rows_of(lambda draw, ids: {"input_ids": ids, "labels": [-100, *ids[1:]]})
        script = Script(causal(folder, architecture).model, rows, padding("ForSeq2Seq"), evaluates_at_once=True)
        script.collator.tokenizer.padding_side = "left"
        return script

    return make


def flattened(folder):
    script = causal(folder, evaluates_at_once=True)
    script.collator = transformers.DataCollatorWithFlattening()
    return script


def padded_ahead(folder):
    def row(draw, ids):
        return dict(make_tokenizer().pad({"input_ids": ids}, "max_length", max_length=30)) | {"label": draw.random()}

    return Script(tiny("SequenceClassification", "distilbert", folder, num_labels=1), rows_of(row))


def mostly_unlabelled(folder):
    script = causal(folder)
    for row in script.rows[1:21:2] + script.rows[2:21:4]:
        row["labels"] = [-100] * len(row["labels"])
    return script


def reading_logits(folder):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        if self.state.global_step == 2 and model.training:  # long after the check
            assert outputs.logits.shape == (*inputs["input_ids"].shape, 97)
        return (outputs.loss, outputs) if return_outputs else outputs.loss

    return causal(folder, overrides={"compute_loss": compute_loss})


CASES = {
    "divided by the items": (lambda folder: with_loss(causal(folder), by_items), {}, "shifted labels; packed"),
    "a mean of rows' means": (lambda folder: with_loss(left_padded("llama")(folder), by_row), {}, "examples; packed"),
    "ignoring the pad token": (with_pad_as_ignored, {}, "shifted labels; packed"),
    "weights of examples": (with_example_weights, {}, "by the weight; packed"),
    "smoothed labels": (words, {"label_smoothing_factor": 0.2}, "labels; packed"),
    "a module of its own": (own_module, {}, "labels; packed"),
    "a decoder's last token": (lambda folder: sequences(folder, "gpt2"), {}, "labels; packed"),
    "relative positions": (lambda folder: sequences(folder, "deberta-v2"), {}, "labels; in the collator's batches"),
    "a soft cap and a window": (lambda folder: causal(folder, "gemma2"), {}, "labels; packed, with the fused head"),
    "recomputed": (sequences, {"gradient_checkpointing": True}, "labels; packed"),
    "positions that count the padding": (left_padded("gpt2"), {}, "in the collator's batches, with the fused head"),
    "flattened by the collator": (flattened, {}, "in the collator's batches, with the fused head"),
    "padded ahead": (padded_ahead, {}, "examples; packed"),
    "micro-batches without labels": (mostly_unlabelled, {"per_device_train_batch_size": 8}, "packed"),
    "logits read late": (reading_logits, {}, "labels; packed, with the fused head"),
}


def told(*arguments, **options):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return run("truestep", *arguments, **options), printed.getvalue().replace(", taken over the whole step", "")


def both(folder, name):
    make, arguments, _ = CASES[name]
    theirs = run("transformers", make, folder, folder / "theirs", **arguments)
    return *told(make, folder, folder / "ours", **arguments | QUARTERS), theirs


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("name", CASES)
def test_the_step_is_that_of_one_batch(tmp_path, name):
    ours, printed, theirs = run_ranks(1, both, tmp_path, name)[0]
    assert CASES[name][2] in printed, printed
    assert_same(ours, theirs)


def summing(folder):
    make = lambda folder: with_loss(sequences(folder, evaluates_at_once=True), summed)  # noqa: E731
    return run("transformers", make, folder, folder / "theirs"), *told(make, folder, folder / "ours", **QUARTERS)


def test_a_summed_loss_stays_a_sum(tmp_path):
    theirs, ours, printed = run_ranks(1, summing, tmp_path)[0]
    assert "a sum over examples" in printed
    assert_same(ours, theirs)


def contrastive(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    outputs = model(**inputs)
    loss = outputs.loss + (outputs.logits @ outputs.logits.T).logsumexp(1).mean()
    return (loss, outputs) if return_outputs else loss


def two_means(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
    loss = outputs.loss + outputs.logits[:, 0].square().mean()
    return (loss, outputs) if return_outputs else loss


def unexplained(library, folder, kind):
    def make(folder):
        is_contrastive = kind == "contrastive"
        script = (sequences if is_contrastive else causal)(folder, evaluates_at_once=True)
        script.overrides = {"compute_loss": contrastive if is_contrastive else two_means}
        script.model.accepts_loss_kwargs = not is_contrastive  # or transformers would add up the means
        return script

    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "eval_strategy": "no"}
    arguments |= {"num_train_epochs": 1, "max_steps": 2}  # before the epoch's end, where transformers repeats examples
    if library == "transformers":
        return run(library, make, folder, folder / library, **arguments), ""
    return told(make, folder, folder / library, **arguments)


@pytest.mark.parametrize("kind", ["contrastive", "two means"])
def test_a_loss_that_no_weighting_explains_keeps_transformers_meaning(tmp_path, kind):
    run_ranks(1, scripts.make_models, tmp_path)
    (ours, printed), (theirs, _) = (
        run_ranks(2, unexplained, each, tmp_path, kind)[0] for each in ("truestep", "transformers")
    )
    assert printed.partition("The warnings again")[0].count("each micro-batch keeps its own") == 1
    assert_same(ours, theirs)


def in_bf16(folder):
    names = ["words", "answers", "causal", "class weights by hand", "focal"]
    options = {"bf16": True, "max_steps": 1, "eval_strategy": "no"}
    return [told(name, folder, folder / name, **options)[1] for name in names]


@pytest.mark.gpu
def test_the_check_is_as_sharp_in_16_bits(tmp_path):
    expected = [
        "the labels; packed",
        "reads the padding",
        "shifted labels; packed, with the",
        "weights; packed",
        "; packed",
    ]
    for printed, part in zip(run_ranks(1, in_bf16, tmp_path)[0], expected, strict=True):
        assert part in printed, printed

"""`truestep.train` against the plain reference, and as a guest in its caller's process."""

import copy
import logging
import os
import random
import signal
import sys
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers

import truestep
from tests.support.jobs import read_json, read_steps
from tests.support.models import text_rows, token_rows
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_weights, load, train_reference
from truestep.errors import UsageError

ROWS, EVAL_ROWS, TOKENS = text_rows(15), text_rows(11, seed=1), token_rows(15)
PAIRS = {"train_data": ROWS, "eval_data": EVAL_ROWS, "text_columns": ["first", "second"]}


def reference(folder, model=None, rows=ROWS):
    return train_reference(
        folder, rows, rows if rows is TOKENS else EVAL_ROWS, batch=7, steps=4, optimizer="sgd", model=model
    )


def process_state():
    draws = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    levels = [logging.getLogger(name).level for name in ("transformers", "torch.distributed.elastic")]
    hooks = sys.excepthook, sys.stdout, list(warnings.filters), torch.is_grad_enabled()
    return dict(os.environ), draws, handlers, levels, hooks, torch.distributed.is_initialized()


class Losses(truestep.Callback):
    def __init__(self, interrupt_at=None):
        self.losses, self.interrupt_at = [], interrupt_at

    def on_step(self, context, metrics):
        self.losses.append(metrics["loss"])
        if metrics["step"] == self.interrupt_at:
            signal.raise_signal(signal.SIGINT)


def interrupted_then_twice(folder, flags):
    train, seen = truestep.train, Losses(interrupt_at=2)
    torch.set_grad_enabled(False)
    flags |= PAIRS | {"model": folder, "max_steps": 4, "callbacks": [seen], "cache_dir": folder, "token": "made-up"}
    del os.environ["GLOO_SOCKET_IFNAME"]
    before = process_state()
    with pytest.raises(KeyboardInterrupt, match=r"at step 2, and saved .* Make the same call to resume"):
        train(**flags)
    result, again = train(**flags | {"compile": "eager"}), train(**flags)
    assert process_state() == before
    assert (again.metrics, result.output_dir) == (result.metrics, flags["output_dir"])
    model = result.model
    assert type(model) is transformers.BertForSequenceClassification and not model.training
    assert model.config._attn_implementation == "sdpa" and result.tokenizer("w1").input_ids == [2, 5, 3]
    return seen.losses, result.metrics, model.state_dict()


@pytest.mark.quick
@pytest.mark.gpu
def test_an_interrupt_saves_the_same_call_resumes_and_the_process_is_as_it_was(tiny_model, flags):
    folder = tiny_model("bert", labels=3)
    ((losses, metrics, weights),), expected = run_ranks(1, interrupted_then_twice, folder, flags), reference(folder)
    assert losses == pytest.approx(expected.losses, rel=1e-5)
    assert [metrics["eval_loss"], metrics["train_loss"]] == pytest.approx([expected.eval_loss, np.mean(losses)])
    assert_same_weights(weights, expected.weights)
    assert "made-up" not in (flags["output_dir"] / "run.json").read_text()


def made(folder, kind, seed):
    """As a script makes it, with other random weights on each rank and each time that it is run."""
    torch.manual_seed(seed)
    if kind.startswith("language"):
        model = load(folder, classifier=False)
    else:
        names = {"id2label": dict(enumerate("zyx"))} if kind == "frozen" else {"num_labels": 3}
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, **names)
    if kind == "frozen":
        model.bert.embeddings.requires_grad_(False)
    if kind.endswith("changed"):
        model.get_input_embeddings().weight.data *= 2
    if "peft" in kind:
        task_type = "CAUSAL_LM" if kind.startswith("language") else "SEQ_CLS"
        config = peft.LoraConfig(task_type=task_type, r=2, target_modules="all-linear")
        model = peft.get_peft_model(model, config, adapter_name="mine")
    return model


def from_objects(folder, kind, flags):
    rank = int(os.environ.get("RANK", 0))
    model, data = made(folder, kind, rank), {"train_data": TOKENS} if kind.startswith("language") else PAIRS
    before = copy.deepcopy((model.state_dict(), model.config.to_dict()))
    truestep.train(model=model, **flags, **data, max_steps=2)
    assert_same_weights(model.state_dict(), before[0], tolerance=0)
    assert model.config.to_dict() == before[1]
    result = truestep.train(model_name_or_path=made(folder, kind, 10 + rank), **flags, **data, max_steps=4)
    other = made(folder, kind, 0)
    other.get_input_embeddings().weight.data += 1
    with pytest.raises(UsageError, match=r"given model's content has changed.* overwrite_output_dir=True"):
        truestep.train(model=other, **flags, **data, max_steps=4)
    weights = {name.replace(".default", ".mine"): own for name, own in result.model.state_dict().items()}
    return {name: own for name, own in weights.items() if "original_module" not in name}, result.model.config.id2label


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "ranks", "layout"),
    [("frozen", 2, {"zero_stage": 3}), ("peft", 2, {}), ("language", 1, {}), ("language-peft-changed", 1, {})],
)
def test_a_loaded_model_is_trained_as_it_is_and_resumes_when_it_is_made_again(tiny_model, flags, kind, ranks, layout):
    is_language, run = kind.startswith("language"), flags["output_dir"]
    folder = tiny_model("llama") if is_language else tiny_model("bert", head=False)
    expected = reference(folder, made(folder, kind, 0), TOKENS if is_language else ROWS)
    for weights, labels in run_ranks(ranks, from_objects, folder, kind, flags | layout):
        assert_same_weights(weights, {name: own for name, own in expected.weights.items() if "original_" not in name})
        assert kind != "frozen" or list(labels.values()) == list("zyx")
    assert [line["loss"] for line in read_steps(run)] == pytest.approx(expected.losses, rel=1e-5)
    copies = list(run.glob("base-model-*"))
    assert len(copies) == kind.endswith("changed") and not list(run.glob(".truestep*"))
    if "peft" in kind:
        assert read_json(run / "adapter_config.json")["base_model_name_or_path"] == str([*copies, folder][0])


def adapted_then_scored(folder, flags):
    model = made(folder, "classifier", 0)
    first = truestep.train(model=model, **flags | PAIRS, lora_r=2, max_steps=1, learning_rate=1e-12)
    flags |= {"output_dir": first.output_dir.with_name("scores"), "do_train": False}
    scores = [
        truestep.train(model=each, tokenizer=first.tokenizer, **flags | PAIRS | {"train_data": None}).metrics
        for each in (first.model, first.output_dir)
    ]
    return [each["eval_loss"] for each in (first.metrics, *scores)], type(first.model).__name__


def test_adapters_keep_a_loaded_models_head_and_name_its_origin(tiny_model, flags):
    folder = tiny_model("bert", head=False)
    del flags["learning_rate"]
    ((losses, kind),) = run_ranks(1, adapted_then_scored, folder, flags)
    untrained = train_reference(folder, ROWS, EVAL_ROWS, batch=7, steps=0, optimizer="sgd", model=made(folder, "", 0))
    assert (losses, kind) == (pytest.approx([untrained.eval_loss] * 3), "PeftModelForSequenceClassification")
    assert read_json(flags["output_dir"] / "adapter_config.json")["base_model_name_or_path"] == str(folder)


def refusals(folder, flags):
    def changed(change):
        change(model := load(folder, classifier=True))
        return model

    vision = transformers.ViTConfig(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    cases = {
        r"lerning_rate is not a setting. Did you mean learning_rate\?": {"lerning_rate": 1},
        "max_steps cannot be 'many'": {"max_steps": "many"},
        "output_dir is missing": {"output_dir": None},
        "model is missing": {"model": None},
        "no training data. Give train_data,": {"train_data": None},
        "train_data and train_file are one setting": {"train_file": "a.csv"},
        "delimiter applies to files": {"delimiter": ";"},
        "engine='fsdp' cannot use zero_stage": {"engine": "fsdp", "zero_stage": 1},
        "label_column is for .* task='sft'": {"task": "sft", "label_column": "label"},
        "Give eval_data or validation_split_percentage": {"eval_data": None, "eval_steps": 1},
        "which text_columns names": {"text_columns": "third"},
        "Give instances of truestep.Callback.* `truestep.hf.Trainer`": {"callbacks": [transformers.TrainerCallback()]},
        "is a Linear.* write a Trial": {"model": torch.nn.Linear(1, 1)},
        "reads pixel_values.* `truestep.hf.Trainer`": {"model": transformers.ViTModel(vision)},
        "has hooks": {"model": changed(lambda model: model.classifier.register_forward_hook(lambda *_: None))},
        "dropout is not what its config": {"model": changed(lambda model: setattr(model, "dropout", torch.nn.Tanh()))},
        "weights are frozen": {"model": changed(lambda model: model.requires_grad_(False))},
        "cannot be sent to the run's processes": {"callbacks": Losses(x for x in ()), "num_processes": 2},
    }
    for message, arguments in cases.items():
        with pytest.raises(UsageError, match=message) as refused:
            truestep.train(**flags | PAIRS | {"model": folder} | arguments)
        assert "--" not in str(refused.value)


def test_errors_name_arguments(tiny_model, flags):
    run_ranks(1, refusals, tiny_model("bert", labels=3), flags)

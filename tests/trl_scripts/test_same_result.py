"""A TRL script gives TRL's own weights and logs, as if each step were one batch, on every layout."""

import json

import pytest
import torch

from tests.support.ranks import run_ranks
from tests.trl_scripts.scripts import ACCUMULATING, LAYOUTS, SCRIPTS, build, outcome, run, save_models

# TRL's own loss counts its metrics on each rank's micro-batches, and on the start-up check's.
LOSSES_ONLY = ("sft, dft", "sft, prompt tuning", "reward, own loss")
# An evaluation's loss has no term that balances experts here, and no padding is counted among the tokens.
OTHERWISE = {"sft, experts": ("eval_loss", "eval_aux_loss"), "sft, packing": ("num_tokens", "eval_num_tokens")}
ON_RANKS = {
    "ddp": ["sft, packing", "dpo", "reward", "kto", "sft, formatted stream"],
    "zero3": ["sft", "sft, lora", "dpo", "dpo, every loss", "dpo, adapter", "reward", "kto"],
    "fsdp": ["sft, assistant", "dpo, lora", "dpo, stream", "reward, lora", "kto, lora"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def expected(tmp_path_factory, folder):
    return run_ranks(1, run, "trl", list(SCRIPTS), folder, tmp_path_factory.mktemp("trl"))[0]


def assert_same(found, expected, name):
    def comparable(line):
        if name in LOSSES_ONLY:
            return {key: value for key, value in line.items() if key in ("loss", "eval_loss", "grad_norm")}
        return {key: value for key, value in line.items() if key not in OTHERWISE.get(name, ())}

    one, other = (each | {"history": list(map(comparable, each["history"]))} for each in (found, expected))
    torch.testing.assert_close(one, other, rtol=1e-5, atol=1e-5, msg=lambda message: f"{name}: {message}")


@pytest.mark.gpu
def test_accumulating_gives_trls_one_batch(tmp_path, folder, expected):
    for name, found in run_ranks(1, run, "truestep", list(SCRIPTS), folder, tmp_path, **ACCUMULATING)[0].items():
        assert_same(found, expected[name], name)
    for name in ("sft", "dpo", "reward", "kto"):
        assert json.loads((tmp_path / name / "run.json").read_text())["shares_prefixes"]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_give_trls_one_batch(tmp_path, folder, expected, layout):
    for name, found in run_ranks(2, run, "truestep", ON_RANKS[layout], folder, tmp_path, **LAYOUTS[layout])[0].items():
        assert_same(found, expected[name], name)


def resumed(name, folder, output, checkpoint, **arguments):
    (trainer := build("truestep", name, folder, output, **arguments)).train(resume_from_checkpoint=checkpoint)
    return outcome(trainer)


@pytest.mark.parametrize(
    ("first", "name"), [("truestep", "dpo"), ("trl", "dpo, lora"), ("truestep", "kto"), ("trl", "sft, lora")]
)
def test_a_run_resumes_on_another_layout_also_from_trls_checkpoint(tmp_path, folder, expected, first, name):
    run_ranks(1, run, first, [name], folder, tmp_path, save_strategy="steps", save_steps=1)
    checkpoint = str(tmp_path / name / "checkpoint-1")
    found = run_ranks(2, resumed, name, folder, tmp_path / "resumed", checkpoint, **LAYOUTS["zero3"])[0]
    torch.testing.assert_close(found["weights"], expected[name]["weights"], rtol=1e-5, atol=1e-5)
    last, theirs = (each["history"][-2] for each in (found, expected[name]))
    assert last["eval_loss"] == pytest.approx(theirs["eval_loss"], abs=1e-5)
    assert first == "trl" or last["eval_num_tokens"] == theirs["eval_num_tokens"]

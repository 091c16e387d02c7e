"""`dpo` and `reward` on every layout against plain PyTorch, also across a resume without the cache."""

import json
import math
import shutil

import peft
import pytest

from tests.support.jobs import always_sharded, read_json, read_steps, train
from tests.support.models import write_rows
from tests.support.pairs import pair_rows, train_on_pairs
from tests.support.reference import OPTIMIZERS, assert_same_weights, load
from tests.support.trees import tree_pairs

pytestmark = pytest.mark.gpu

# The third step has one pair, so other ranks have none. The fourth starts an epoch.
ROWS, EVAL_ROWS, TEST_ROWS, BATCH, STEPS = pair_rows(11), pair_rows(7, seed=1), pair_rows(4, seed=2), 5, 4
ZERO3, OFFLOAD = {"deepspeed": always_sharded(3)}, {"offload_optimizer_device": "cpu"}
BY_TWO, PADDED = {"per_device_train_batch_size": 2}, {"packing": False}
COMPILED, RECOMPUTED = {"compile": "aot_eager"}, {"gradient_checkpointing": True}
COMPUTING = "Computing the reference's"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


class PairJob:
    def __init__(self, tmp_path, folder, loss_type, rows=ROWS, eval_rows=EVAL_ROWS, **flags):
        self.rows = rows, eval_rows
        self.root, self.folder, self.loss_type, self.run = tmp_path, folder, loss_type, tmp_path / "run"
        files = {"train_file": rows, "validation_file": eval_rows}
        self.flags = {flag: write_rows(tmp_path / f"{flag}.jsonl", rows) for flag, rows in files.items()}
        self.flags |= {"task": "reward"} if loss_type == "reward" else {"loss_type": loss_type}
        self.flags |= {"model_name_or_path": folder, "global_batch_size": BATCH, "shuffle": False}
        self.flags |= OPTIMIZERS["sgd"] | {"max_steps": STEPS, "output_dir": self.run} | flags

    def train(self, ranks=1, **flags):
        if "deepspeed" in flags:
            (self.root / "deepspeed.json").write_text(json.dumps(flags["deepspeed"]))
            flags["deepspeed"] = self.root / "deepspeed.json"
        return train(ranks, **self.flags | flags)

    def load(self, folder):
        if (folder / "adapter_config.json").exists():
            return peft.PeftModel.from_pretrained(self.load(self.folder), folder, is_trainable=True)
        return load(folder, classifier=self.loss_type == "reward")

    def check(self, start=None, tolerance=1e-5):
        model = self.load(start or self.folder)
        expected, margins = train_on_pairs(self.loss_type, model, self.folder, *self.rows, batch=BATCH, steps=STEPS)
        steps, results = read_steps(self.run), read_json(self.run / "eval_results.json")
        assert [line["examples"] for line in steps] == [5, 5, 1, 5]
        assert [line["loss"] for line in steps] == pytest.approx(expected.losses, rel=tolerance)
        assert [line["grad_norm"] for line in steps] == pytest.approx(expected.norms, rel=tolerance)
        assert results["eval_loss"] == pytest.approx(expected.eval_loss, rel=tolerance)
        assert_same_weights(self.load(self.run).state_dict(), expected.weights, tolerance=tolerance)
        prefix = "" if self.loss_type == "reward" else "reward_"
        found = [*(line[f"{prefix}margin"] for line in steps), results[f"eval_{prefix}margin"]]
        assert found == pytest.approx([own.mean().item() for own in margins], rel=tolerance, abs=tolerance)
        if tolerance == 1e-5:  # but for the first step, whose margins may be rounding alone
            found = [*(line[f"{prefix}accuracy"] for line in steps[1:]), results[f"eval_{prefix}accuracy"]]
            assert found == pytest.approx([(own > 1e-6).double().mean().item() for own in margins[1:]])
        if self.loss_type == "sigmoid":
            assert steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(
    ("loss_type", "architecture", "ranks", "layout"),
    [
        ("sigmoid", "llama", 1, {}),
        ("sigmoid", "gemma2", 3, {"micro_batch_tokens": 50}),
        ("sigmoid", "llama", 2, ZERO3 | BY_TWO | COMPILED | RECOMPUTED),
        ("sigmoid", "bloom", 2, {"zero_stage": 1}),  # which cannot be packed
        ("ipo", "mistral", 2, {"engine": "fsdp", "micro_batch_tokens": 50}),
        ("hinge", "granite", 2, {"zero_stage": 2} | OFFLOAD | PADDED),
        ("orpo", "gpt2", 1, {"zero_stage": 0} | BY_TWO),
        ("simpo", "mistral", 2, ZERO3 | OFFLOAD | {"offload_param_device": "cpu"}),
        ("reward", "llama", 2, {"engine": "fsdp"} | BY_TWO | COMPILED),
        ("reward", "gpt2", 1, PADDED),
        ("reward", "bert", 2, ZERO3 | RECOMPUTED),
    ],
)
def test_every_layout_takes_the_references_steps(tmp_path, tiny_model, loss_type, architecture, ranks, layout):
    folder = tiny_model(architecture, labels=1 if loss_type == "reward" else None, dropout=0.3)  # which has to be off
    output = (job := PairJob(tmp_path, folder, loss_type)).train(ranks, **layout)
    job.check()
    assert (COMPUTING in output) == (loss_type in ("sigmoid", "ipo", "hinge"))
    assert read_json(job.run / "run.json")["packed"] == (layout.get("packing", True) and architecture != "bloom")
    report = read_json(job.run / "compile.json")
    assert (report["used"], report["graph_breaks"]) == ("compile" in layout, 0)


@pytest.mark.parametrize(
    ("loss_type", "first", "second"),
    [("sigmoid", ZERO3, {"engine": "fsdp"} | PADDED), ("reward", {"zero_stage": 2}, {"engine": "torch"})],
)
def test_lora_is_exact_across_a_resume_without_the_cache(tmp_path, tiny_model, cache, loss_type, first, second):
    job = PairJob(tmp_path, tiny_model("llama", labels=1 if loss_type == "reward" else None), loss_type, lora_r=3)
    job.train(learning_rate=0, max_steps=1, output_dir=tmp_path / "start")  # the adapter as it begins
    job.train(2, **first, max_steps=1)
    shutil.rmtree(cache)
    job.train(2, **second)
    job.check(tmp_path / "start")


@pytest.mark.parametrize(
    ("loss_type", "architecture", "ranks", "layout"),
    [
        ("sigmoid", "llama", 1, {}),
        ("sigmoid", "mistral", 2, ZERO3 | {"micro_batch_tokens": 60} | COMPILED),
        ("simpo", "gemma2", 1, {"per_device_train_batch_size": 1} | RECOMPUTED),
        ("reward", "llama", 2, {"engine": "fsdp", "micro_batch_tokens": 60}),
        ("reward", "gpt2", 2, {"zero_stage": 2, "per_device_train_batch_size": 1}),
    ],
)
def test_shared_prompts_change_nothing(tmp_path, tiny_model, loss_type, architecture, ranks, layout):
    folder = tiny_model(architecture, labels=1 if loss_type == "reward" else None, dropout=0.3)
    (job := PairJob(tmp_path, folder, loss_type, tree_pairs(11, ranks), tree_pairs(7, 5))).train(ranks, **layout)
    job.check()
    first = read_steps(job.run)[0]
    assert first["computed_tokens"] < 0.6 * first["tokens"]


def test_an_adapter_that_is_trained_further_is_its_own_reference(tmp_path, tiny_model):
    job = PairJob(tmp_path, tiny_model("llama"), "sigmoid")
    job.train(lora_r=3, learning_rate=1, max_steps=2, output_dir=(first := tmp_path / "first"))
    job.train(model_name_or_path=first)
    job.check(first)
    # Scored without training, its reference is the base model, as in its own run.
    scoring = {"do_train": False, "train_file": None, "max_steps": None, "output_dir": tmp_path / "scores"}
    job.train(2, model_name_or_path=first, **scoring | ZERO3)
    assert read_json(tmp_path / "scores/eval_results.json") == pytest.approx(
        read_json(first / "eval_results.json"), abs=1e-5
    )


def test_a_resume_keeps_the_original_reference_to_the_last_bit(tmp_path, tiny_model, cache):
    job = PairJob(tmp_path, tiny_model("llama"), "sigmoid", **BY_TWO, shuffle=True)
    test_file = write_rows(tmp_path / "test.jsonl", TEST_ROWS)
    assert "of 11 training pairs" in job.train(output_dir=tmp_path / "whole", test_file=test_file)
    assert COMPUTING not in job.train(output_dir=tmp_path / "again", beta=0.3, test_file=test_file)
    shutil.rmtree(cache)
    assert "of 5 training pairs" in job.train(max_steps=1)
    shutil.rmtree(cache)
    assert "of 6 training pairs" in (output := job.train()) and "evaluation pairs" not in output
    assert "Nothing to do" in job.train(test_file=test_file)  # which only scores the new file
    assert_same_weights(job.load(job.run).state_dict(), job.load(tmp_path / "whole").state_dict(), tolerance=0)
    assert read_json(job.run / "test_results.json") == read_json(tmp_path / "whole/test_results.json")
    assert abs(read_json(job.run / "test_results.json")["test_reward_margin"]) > 1e-3
    # The same folder with other weights in it is another reference.
    shutil.copytree(job.folder, moved := tmp_path / "model")
    job.train(output_dir=tmp_path / "in place")
    assert COMPUTING not in job.train(model_name_or_path=moved, output_dir=tmp_path / "moved")
    shutil.copy(job.run / "model.safetensors", moved)
    job.train(model_name_or_path=moved, output_dir=tmp_path / "changed")
    assert read_steps(tmp_path / "changed")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_the_reference_covers_a_mixture_and_what_is_held_out(tmp_path, tiny_model):
    """Half a pass meets its other pairs only in the second epoch."""
    job = PairJob(tmp_path, tiny_model("llama"), "sigmoid", shuffle=True, learning_rate=0, max_steps=7)
    files = [job.flags["train_file"], job.flags.pop("validation_file")]
    job.train(train_file=files, mix_weights=[0.5, 1], validation_split_percentage=25, dataloader_num_workers=1)
    losses = [*(line["loss"] for line in read_steps(job.run)), read_json(job.run / "eval_results.json")["eval_loss"]]
    assert losses == pytest.approx([math.log(2)] * 8, abs=1e-6)


@pytest.mark.parametrize("layout", [{"mixed_precision": "bf16"}, {"mixed_precision": "bf16"} | ZERO3])
def test_in_16_bits_the_first_loss_is_still_ln_2(tmp_path, tiny_model, layout):
    (job := PairJob(tmp_path, tiny_model("llama"), "sigmoid")).train(2, **layout | BY_TWO)
    job.check(tolerance=2e-2)

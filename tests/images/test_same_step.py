"""Training on images takes the steps of a plain loop over the model's own processor and forward, on every layout."""

import re

import peft
import pytest

from tests.support.images import FAMILIES, as_rows, load_vlm, plain_loop, processor_of, questions
from tests.support.jobs import read_json, read_steps, train
from tests.support.models import write_rows
from tests.support.reference import OPTIMIZERS, assert_same_weights
from tests.tasks.test_exactness import ENGINES

pytestmark = pytest.mark.gpu

ASKED, BATCH, STEPS = questions(13), 6, 4
TOWER, PROJECTOR = r"vision_model|vision_tower|visual\.(?!.*merger)", r"connector|projector|merger"
FEW, TWO = {"micro_batch_tokens": 70}, {"ranks": 2}
THAWED, RECOMPUTED = {"freeze_vision_tower": False}, {"gradient_checkpointing": True}


class ImageJob:
    def __init__(self, tmp_path, folder, family, *, pairs=False, **recipe):
        self.folder, self.family, self.pairs, self.run = folder, family, pairs, tmp_path / "run"
        self.flags = OPTIMIZERS["sgd"] | recipe | {"model_name_or_path": folder, "output_dir": self.run}
        self.flags |= {"global_batch_size": BATCH, "max_steps": STEPS, "shuffle": False}
        self.flags["train_file"] = write_rows(tmp_path / "train.jsonl", as_rows(tmp_path, ASKED, pairs=pairs))
        evaluated = as_rows(tmp_path, questions(5, seed=1), pairs=pairs)
        self.flags["validation_file"] = write_rows(tmp_path / "eval.jsonl", evaluated)

    def train(self, ranks=1, **layout):
        if "deepspeed" in layout:
            layout["deepspeed"] = write_rows(self.run.with_name("deepspeed.json"), [layout["deepspeed"]])
        return train(ranks, **self.flags | layout)

    def check(self, model=None, found=None, steps=STEPS, tolerance=1e-5):
        if model is None:
            model, frozen = load_vlm(self.folder), [TOWER] * self.flags.get("freeze_vision_tower", True)
            frozen += [PROJECTOR] * self.flags.get("freeze_multi_modal_projector", bool(frozen))
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(not any(re.search(pattern, name) for pattern in frozen))
        given = {"model": model, "processor": processor_of(self.family), "batch": BATCH}
        given["reference"] = load_vlm(self.folder) if self.pairs else None
        losses = plain_loop(asked=ASKED, steps=steps, **given)
        assert [line["loss"] for line in read_steps(self.run)] == pytest.approx(losses, rel=tolerance)
        assert_same_weights((found or load_vlm(self.run)).state_dict(), model.state_dict(), tolerance=tolerance)
        (evaluated,) = plain_loop(asked=questions(5, seed=1), steps=1, **given)
        assert read_json(self.run / "eval_results.json")["eval_loss"] == pytest.approx(evaluated, rel=tolerance)


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("recipe", [{}, THAWED], ids=["frozen", "thawed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_moves_from_engine_to_engine(tmp_path, vlm, family, recipe):
    """Each engine takes a whole epoch: shared images, a window without any, and a rank without a row."""
    job = ImageJob(tmp_path, vlm(family), family, **recipe)
    for number, engine in enumerate(["torch", "zero3", "fsdp"], 1):
        job.train(2, **ENGINES[engine], **FEW, max_steps=3 * number)
    job.check(steps=9)
    steps = read_steps(job.run)
    assert read_json(job.run / "run.json")["packed"] and steps[0]["computed_tokens"] < steps[0]["tokens"]


@pytest.mark.parametrize(
    ("family", "recipe", "layout"),
    [
        ("smolvlm", {"freeze_multi_modal_projector": False}, TWO | ENGINES["zero2"] | FEW),
        ("llava", THAWED, TWO | ENGINES["zero1"] | RECOMPUTED | {"dataloader_num_workers": 1}),
        ("gemma3", THAWED, {"compile": "aot_eager"} | RECOMPUTED | FEW),
        ("gemma3", {}, {"packing": False}),
        ("qwen3", THAWED, TWO | {"packing": False} | ENGINES["fsdp"]),
        ("qwen3", THAWED, TWO | {"sequence_parallel_size": 2} | FEW),
        ("qwen2.5", {}, {"share_prefixes": False, "compile": "aot_eager"}),
    ],
)
def test_other_layouts(tmp_path, vlm, family, recipe, layout):
    job = ImageJob(tmp_path, vlm(family), family, **recipe)
    job.train(**layout)
    job.check()


@pytest.mark.parametrize(("family", "recipe"), [("gemma3", {}), ("qwen3", THAWED)])
def test_preferences(tmp_path, vlm, monkeypatch, family, recipe):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    job = ImageJob(tmp_path, vlm(family), family, pairs=True, **recipe)
    job.flags["ref_model"] = vlm(family) if recipe else None
    job.train(2, **ENGINES["zero3"], **FEW, max_steps=2)
    job.train()
    job.check()


@pytest.mark.parametrize(("family", "recipe"), [("smolvlm", {}), ("qwen2.5", THAWED)])
def test_adapters_get_their_gradient_under_checkpointing(tmp_path, vlm, family, recipe):
    job = ImageJob(tmp_path, vlm(family), family, lora_r=2, **recipe | RECOMPUTED)
    job.train(output_dir=tmp_path / "start", learning_rate=1e-30, max_steps=1)
    job.train(2, **ENGINES["fsdp"])
    folders = tmp_path / "start", job.run
    start, found = (peft.PeftModel.from_pretrained(load_vlm(job.folder), own, is_trainable=True) for own in folders)
    adapted = [name for name, each in found.named_parameters() if "lora_B" in name and each.any()]
    assert adapted and any(re.search(f"{TOWER}|{PROJECTOR}", name) for name in adapted) == bool(recipe)
    job.check(start, found)

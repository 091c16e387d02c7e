"""LoRA on every engine, against peft under the plain PyTorch reference."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support.jobs import always_sharded, read_json, read_steps, train
from tests.support.models import text_rows, token_rows, write_rows
from tests.support.ranks import run_ranks
from tests.support.reference import OPTIMIZERS, assert_same_weights, load, mean_loss, train_reference
from truestep.cli.main import main

pytestmark = pytest.mark.gpu


def adapted(base, adapter, classifier):
    return peft.PeftModel.from_pretrained(load(base, classifier=classifier), adapter, is_trainable=True)


@pytest.mark.parametrize(
    ("architecture", "first", "second"),
    [
        ("llama", {"deepspeed": True, "compile": "aot_eager", "gradient_checkpointing": True}, {"engine": "fsdp"}),
        ("gpt2", {"zero_stage": 1}, {"zero_stage": 2, "offload_optimizer_device": "cpu", "packing": False}),
        ("bert", {"engine": "torch"}, {"deepspeed": True}),
    ],
)
def test_lora_is_exact_across_a_resume_and_merges(tmp_path, tiny_model, architecture, first, second):
    classifier = architecture == "bert"
    base, run = tiny_model(architecture, labels=3 if classifier else None), tmp_path / "run"
    rows = (text_rows if classifier else token_rows)(9)
    (zero3 := tmp_path / "zero3.json").write_text(json.dumps(always_sharded(3)))
    job = {"model_name_or_path": base, "train_file": write_rows(tmp_path / "rows.jsonl", rows), "lora_r": 3}
    job |= OPTIMIZERS["sgd"] | {"global_batch_size": 5, "shuffle": False, "per_device_train_batch_size": 2}
    job |= {"text_columns": ["first", "second"] if classifier else None}
    train(**job | {"learning_rate": 0}, max_steps=1, output_dir=tmp_path / "start")  # the adapter as it begins
    for steps, layout in ((2, first), (4, second)):
        train(
            2, **job | layout | ({"deepspeed": zero3} if "deepspeed" in layout else {}), max_steps=steps, output_dir=run
        )
        assert read_json(run / "run.json")["packed"] == layout.get("packing", True)
        assert read_json(run / "compile.json")["graph_breaks"] == 0
    start = adapted(base, tmp_path / "start", classifier)
    expected = train_reference(base, rows, rows, batch=5, steps=4, optimizer="sgd", model=start)
    assert [line["grad_norm"] for line in read_steps(run)] == pytest.approx(expected.norms, rel=1e-5)
    assert_same_weights(adapted(base, run, classifier).state_dict(), expected.weights)
    stored = [key for file in (run / "checkpoint-4").rglob("rank*.safetensors") for key in load_file(file)]
    assert stored
    assert all("lora_" in key or "modules_to_save" in key for key in stored)

    assert run_ranks(1, main, ["export", str(run), "--merge", "--output_dir", str(tmp_path / "merged")]) == [0]
    from transformers import AutoTokenizer

    with torch.no_grad():
        merged = load(tmp_path / "merged", classifier=classifier)
        loss = mean_loss(merged, AutoTokenizer.from_pretrained(tmp_path / "merged"), rows)
    assert loss.item() == pytest.approx(expected.eval_loss, rel=1e-5)
    assert not (tmp_path / "merged/adapter_config.json").exists()

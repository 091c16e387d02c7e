"""Several labels in a row, against transformers' own loss on one example at a time, and scikit-learn's scores."""

import json
import random

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sklearn.metrics import f1_score

from tests.inference.commands import read_rows, run_command
from tests.support.jobs import always_sharded, read_json, read_steps, train, try_train
from tests.support.models import text_rows, write_rows
from tests.support.ranks import run_ranks
from tests.support.reference import OPTIMIZERS, assert_same_weights, load
from tests.tools.test_verify import verified
from truestep.cli.main import main

NAMES, BATCH, STEPS = ["LABEL_0", "LABEL_1", "LABEL_2", "LABEL_3"], 7, 4
KIND = "multi_label_classification"


def rows_of(count, seed):
    draw = random.Random(seed)
    return [
        {"text": row["first"], "labels": [name for name in NAMES if draw.random() < 0.4]}
        for row in text_rows(count, seed)
    ]


ROWS, EVAL_ROWS = rows_of(15, 0), rows_of(11, 1)  # the third step has one example, so a rank has none


def marks(row):
    return [float(name in row["labels"]) for name in NAMES]


def outputs(model, tokenizer, rows):
    return [model(**tokenizer(row["text"], return_tensors="pt"), labels=torch.tensor([marks(row)])) for row in rows]


def reference(model, tokenizer):
    """Trains `model`, and gives its losses."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=OPTIMIZERS["sgd"]["learning_rate"]), []
    for start in (0, 7, 14, 0):
        loss = torch.stack([each.loss for each in outputs(model, tokenizer, ROWS[start : start + BATCH])]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def job(tmp_path, folder):
    files = {"train_file": ROWS, "validation_file": EVAL_ROWS}
    files = {name: write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()}
    return files | OPTIMIZERS["sgd"] | {"model_name_or_path": folder, "global_batch_size": BATCH, "shuffle": False}


ZERO_3 = {"deepspeed": json.dumps(always_sharded(3))}
CASES = {
    "one-process": ("bert", 1, False, {"compile": "aot_eager"}),
    "ddp-padded": ("bert", 2, False, {"packing": False, "per_device_train_batch_size": 2}),
    "ddp-lora": ("llama", 2, True, {"micro_batch_tokens": 20}),
    "fsdp": ("llama", 2, False, {"engine": "fsdp"}),
    "fsdp-lora": ("bert", 2, True, {"engine": "fsdp"}),
    "zero1": ("bert", 2, False, {"zero_stage": 1, "gradient_checkpointing": True}),
    "zero2-offload-lora": ("bert", 2, True, {"zero_stage": 2, "offload_optimizer_device": "cpu"}),
    "zero3": ("bert", 3, False, ZERO_3 | {"per_device_train_batch_size": 2}),
    "zero3-lora": ("llama", 2, True, ZERO_3),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_every_layout_takes_the_references_steps(tmp_path, tiny_model, case):
    architecture, ranks, has_lora, layout = CASES[case]
    folder, run = tiny_model(architecture, labels=4, problem_type=KIND), tmp_path / "run"
    model, tokenizer = load(folder, classifier=True), transformers.AutoTokenizer.from_pretrained(folder)
    if has_lora:
        # At peft's own scale, random adapters move the fp32 reference itself by 1e-5 from one in fp64.
        torch.manual_seed(0)
        config = peft.LoraConfig(
            task_type="SEQ_CLS", r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
        )
        (model := peft.get_peft_model(model, config)).save_pretrained(folder := tmp_path / "adapter")
    train(ranks, **job(tmp_path, folder), output_dir=run, max_steps=STEPS, **layout)
    assert [line["loss"] for line in read_steps(run)] == pytest.approx(reference(model, tokenizer), rel=1e-5)
    expected = torch.stack([each.loss for each in outputs(model, tokenizer, EVAL_ROWS)]).mean().item()
    assert read_json(run / "eval_results.json")["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert read_json(run / "run.json")["packed"] == layout.get("packing", True)
    if has_lora:
        assert_same_weights(load_file(run / "adapter_model.safetensors"), peft.get_peft_model_state_dict(model))
    else:
        assert_same_weights(load(run, classifier=True).state_dict(), model.state_dict())


@pytest.fixture(scope="module", params=[0, 2], ids=["whole", "lora"])
def trained(request, tmp_path_factory, tiny_model):
    """From a model without a head, and resumed on another layout."""
    folder = tmp_path_factory.mktemp("multi-label")
    flags = job(folder, tiny_model("bert", head=False)) | {"lora_r": request.param}
    train(**flags, output_dir=folder / "straight", max_steps=STEPS)
    train(**flags, output_dir=folder / "run", max_steps=2)
    train(2, **flags, output_dir=folder / "run", max_steps=STEPS, zero_stage=2)
    return folder, flags


def test_a_resume_ends_where_a_straight_run_does(trained):
    run, straight = (load_file(next((trained[0] / name).glob("*model.safetensors"))) for name in ("run", "straight"))
    assert_same_weights(run, straight)


def test_evaluation_predict_and_a_pipeline_agree(trained, tmp_path):
    run = model = trained[0] / "run"
    if trained[1]["lora_r"]:
        model = tmp_path / "merged"
        assert run_ranks(1, main, ["export", str(run), "--merge", "--output_dir", str(model)]) == [0]
    classify = transformers.pipeline("text-classification", str(model), top_k=None, device="cpu")
    scores = [{each["label"]: each["score"] for each in own} for own in classify([row["text"] for row in EVAL_ROWS])]
    predicted, true = [[own[name] > 0.5 for name in NAMES] for own in scores], list(map(marks, EVAL_ROWS))
    expected = {f"f1_{mean}": f1_score(true, predicted, average=mean, zero_division=0) for mean in ("micro", "macro")}
    assert 0 < expected["f1_macro"] != expected["f1_micro"]
    results = read_json(run / "eval_results.json")
    assert {name: results[f"eval_{name}"] for name in expected} == pytest.approx(expected)
    as_columns = [{"comment_text": row["text"], **dict(zip(NAMES, marks(row), strict=True))} for row in EVAL_ROWS]
    for name, rows in (("lists", EVAL_ROWS), ("columns", as_columns)):
        files = {"input_file": write_rows(tmp_path / f"{name}.jsonl", rows), "output_file": tmp_path / f"{name}.ndjson"}
        metrics = run_command("predict", model_name_or_path=run, **files)["metrics"]
        assert {name: metrics[name] for name in expected} == pytest.approx(expected)
        assert [row["scores"] for row in read_rows(files["output_file"])] == [
            pytest.approx(s, abs=1e-5) for s in scores
        ]

    details = read_json(run / "eval_details.json")
    assert [each["f1"] for each in details["classes"]] == pytest.approx(f1_score(true, predicted, average=None))
    assert sum(each["count"] for each in details["mistakes"]) == sum(map(list.__ne__, true, predicted))
    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert "f1_micro" in page and "Worst mistakes" in page and "Confusion matrix" not in page


def test_verify_agrees(tmp_path, tiny_model):
    assert verified(tmp_path, **job(tmp_path, tiny_model("bert", head=False))) == ([], None)


def test_label_smoothing_is_refused(tmp_path, tiny_model):
    code, output = try_train(
        **job(tmp_path, tiny_model("bert")), output_dir=tmp_path / "run", label_smoothing_factor=0.1
    )
    assert code == 2 and "needs one class in each row" in output

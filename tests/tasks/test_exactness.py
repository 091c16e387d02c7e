"""`truestep train` on every layout against the plain PyTorch reference."""

import itertools
import json

import pytest

from tests.support.jobs import always_sharded, read_json, read_steps, train
from tests.support.models import text_rows, token_rows, write_rows
from tests.support.ranks import ON_CUDA
from tests.support.reference import OPTIMIZERS, assert_same_weights, load, train_reference
from truestep.engines.zero.config import STAGE_3_ON_CPU

pytestmark = pytest.mark.gpu

# 15 rows in windows of 7: the third step has one example, so other ranks have none. The fourth starts an epoch.
ROWS, BATCH, STEPS = 15, 7, 4
ENGINES = {
    "torch": {},
    "fsdp": {"engine": "fsdp"},
    "zero0": {"zero_stage": 0},
    "zero1": {"zero_stage": 1},
    "zero2": {"zero_stage": 2},
    "zero3": {"deepspeed": always_sharded(3)},
    "zero2-offload": {"zero_stage": 2, "offload_optimizer_device": "cpu"},
    "zero3-offload": {"deepspeed": always_sharded(3), "offload_optimizer_device": "cpu", "offload_param_device": "cpu"},
}
CUTS = {"whole": {}, "accumulated": {"per_device_train_batch_size": 2}, "by-tokens": {"micro_batch_tokens": 50}}
FACTORS = {
    "ranks": [1, 2, 3],
    "engine": list(ENGINES),
    "cut": list(CUTS),
    "packing": ["packed", "padded"],
    "compile": ["off", "aot_eager"],
    "optimizer": list(OPTIMIZERS),
    "architecture": ["llama", "bert"],
    "recompute": ["kept", "recomputed"],
}


def pairwise(factors):
    """Few cases, in which every two values of every two factors meet."""
    cases = {case: set(itertools.combinations(enumerate(case), 2)) for case in itertools.product(*factors.values())}
    missing = set().union(*cases.values())
    while missing:
        best = max(cases, key=lambda case: len(cases[case] & missing))
        missing -= cases[best]
        yield dict(zip(factors, best, strict=True))


def check(tmp_path, folder, *, classifier, optimizer, ranks=1, tolerance=1e-5, make=None, **layout):
    make = make or (text_rows if classifier else token_rows)
    rows, eval_rows, run = make(ROWS), make(11, seed=1), tmp_path / "run"
    if "deepspeed" in layout:
        (tmp_path / "deepspeed.json").write_text(json.dumps(layout["deepspeed"]))
        layout["deepspeed"] = tmp_path / "deepspeed.json"
    output = train(
        ranks,
        model_name_or_path=folder,
        train_file=write_rows(tmp_path / "train.jsonl", rows),
        validation_file=write_rows(tmp_path / "eval.jsonl", eval_rows),
        text_columns=["first", "second"] if classifier else None,
        global_batch_size=BATCH,
        max_steps=STEPS,
        shuffle=False,
        output_dir=run,
        **OPTIMIZERS[optimizer] | layout,
    )
    expected = train_reference(folder, rows, eval_rows, batch=BATCH, steps=STEPS, optimizer=optimizer)
    steps, results = read_steps(run), read_json(run / "eval_results.json")
    assert [line["examples"] for line in steps] == [7, 7, 1, 7]
    assert [line["loss"] for line in steps] == pytest.approx(expected.losses, rel=tolerance)
    assert [line["grad_norm"] for line in steps] == pytest.approx(expected.norms, rel=tolerance)
    assert [line["learning_rate"] for line in steps] == pytest.approx(expected.rates, rel=1e-12)
    assert results["eval_loss"] == pytest.approx(expected.eval_loss, rel=tolerance)
    assert results["eval_samples"] == 11
    assert_same_weights(load(run, classifier=classifier).state_dict(), expected.weights, tolerance=tolerance)
    return run, output


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("case", list(pairwise(FACTORS)), ids=lambda case: "-".join(map(str, case.values())))
def test_every_layout_takes_the_references_steps(tmp_path, tiny_model, case):
    classifier = case["architecture"] == "bert"
    run, _ = check(
        tmp_path,
        tiny_model(case["architecture"], labels=3 if classifier else None),
        classifier=classifier,
        optimizer=case["optimizer"],
        ranks=case["ranks"],
        packing=case["packing"] == "packed",
        compile=case["compile"],
        gradient_checkpointing=case["recompute"] == "recomputed",
        **ENGINES[case["engine"]] | CUTS[case["cut"]],
    )
    assert read_json(run / "run.json")["packed"] == (case["packing"] == "packed")
    report = read_json(run / "compile.json")
    assert report["used"] == (case["compile"] != "off")
    assert report["graph_breaks"] == 0, report["reasons"]
    assert report["graphs"] <= 6, report["reasons"]


@pytest.mark.parametrize(("ranks", "recompute"), [(2, False), (3, True)])
def test_the_settings_for_zero_3_on_a_cpu_are_exact(tmp_path, tiny_model, ranks, recompute):
    """With the sizes scaled down to the model: several buckets and groups, and tensors that fit in neither."""
    config = always_sharded(3)
    config["zero_optimization"] |= STAGE_3_ON_CPU | {"reduce_bucket_size": 1000, "sub_group_size": 500}
    layout = {"deepspeed": config, "gradient_checkpointing": recompute, **CUTS["accumulated"]}
    check(tmp_path, tiny_model("llama"), classifier=False, optimizer="sgd", ranks=ranks, **layout)


@pytest.mark.parametrize(("architecture", "engine"), [("llama", "zero3"), ("bert", "zero2")])
def test_inductor_takes_the_references_steps(tmp_path, tiny_model, architecture, engine):
    classifier = architecture == "bert"
    folder = tiny_model(architecture, labels=3 if classifier else None)
    run, _ = check(
        tmp_path, folder, classifier=classifier, optimizer="sgd", ranks=2, compile="inductor", **ENGINES[engine]
    )
    report = read_json(run / "compile.json")
    assert (report["backend"], report["used"], report["graph_breaks"]) == ("inductor", True, 0)
    # In fp32 on a GPU, a lone example takes a kernel of its own, in training and in evaluation.
    assert report["recompiles"] <= 2 * ON_CUDA, report["reasons"]


def test_a_mode_that_asks_for_cuda_graphs_trains_and_evaluates(tmp_path, tiny_model):
    layout = {"compile": "inductor", "compile_mode": "reduce-overhead", **CUTS["accumulated"]}
    check(tmp_path, tiny_model("llama"), classifier=False, optimizer="sgd", **layout)


@pytest.mark.parametrize(
    ("architecture", "width", "precision"),
    [("llama", 128, "bf16"), ("mistral", 128, "no"), ("gemma2", 256, "bf16"), ("gemma3_text", 256, "bf16"),
     ("llama", 64, "fp16")],
)  # fmt: skip
def test_heads_of_a_real_width(tmp_path, tiny_model, architecture, width, precision):
    """On a GPU the width and the precision choose the kernel, and FlexAttention needs Inductor."""
    layout = {"mixed_precision": precision, "compile": "inductor" if ON_CUDA else "off"}
    folder, tolerance = tiny_model(architecture, head_dim=width), 1e-5 if precision == "no" else 2e-2
    run, output = check(tmp_path, folder, classifier=False, optimizer="adamw", tolerance=tolerance, **layout)
    assert read_json(run / "run.json")["packed"]
    assert "Attention is slower" not in output


@pytest.mark.parametrize(
    ("architecture", "labels", "packed"),
    [
        *(
            (name, None, True)
            for name in ("qwen2", "mistral", "gemma2", "granite", "mixtral", "gpt2", "gpt_neox", "opt")
        ),
        *((name, None, False) for name in ("bloom", "mamba")),  # ALiBi, and recurrent state
        *((name, 3, True) for name in ("roberta", "distilbert", "llama", "gpt2")),
        *((name, 3, False) for name in ("deberta-v2", "mpnet")),  # relative positions
    ],
)
def test_every_architecture_is_exact_and_packs_where_it_can(tmp_path, tiny_model, architecture, labels, packed):
    run, output = check(tmp_path, tiny_model(architecture, labels=labels), classifier=bool(labels), optimizer="sgd")
    assert read_json(run / "run.json")["packed"] == packed, output
    assert ("Not packing" in output) != packed
    assert "Warning" not in output


IN_16_BITS = {name: ENGINES[name] for name in ("torch", "fsdp", "zero0", "zero2", "zero3", "zero2-offload")} | {
    "zero3-default": {"zero_stage": 3},
    "zero2-fp32-reduction": {"deepspeed": {"zero_optimization": {"stage": 2}, "communication_data_type": "fp32"}},
}


@pytest.mark.parametrize("engine", IN_16_BITS)
def test_bf16_agrees_to_its_rounding(tmp_path, tiny_model, engine):
    layout = IN_16_BITS[engine] | CUTS["accumulated"] | {"mixed_precision": "bf16"}
    run, output = check(
        tmp_path, tiny_model("llama"), classifier=False, optimizer="sgd", ranks=2, tolerance=2e-2, **layout
    )
    assert read_json(run / "run.json")["packed"]
    assert ("Using ZeRO stage 1" in output) == (engine == "zero0")


@pytest.mark.parametrize(
    ("engine", "architecture"), [("torch", "bert"), ("fsdp", "llama"), ("zero2", "llama"), ("zero3", "bert")]
)
def test_lean_training_agrees_to_its_rounding(tmp_path, tiny_model, engine, architecture):
    layout = ENGINES[engine] | CUTS["accumulated"] | {"mixed_precision": "auto", "master_weights": False}
    folder = tiny_model(architecture, labels=3 if (classifier := architecture == "bert") else None)
    run, output = check(tmp_path, folder, classifier=classifier, optimizer="sgd", ranks=2, tolerance=3e-2, **layout)
    assert read_json(run / "run.json")["packed"]
    assert "bf16 without master weights" in output

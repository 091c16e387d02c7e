"""With dropout on, any layout takes the steps of the model's own forward on one example at a time."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash

from tests.support.jobs import always_sharded, flags, read_json, read_steps, train
from tests.support.models import text_rows, token_rows, write_rows
from tests.support.pairs import pair_rows
from tests.support.ranks import ON_CUDA, run_ranks
from tests.support.reference import OPTIMIZERS, assert_same_weights
from tests.support.words import pairs, save_model, sentences
from truestep.cli.main import main
from truestep.kernels.dropout import ATTENTION, Draws, drawing, dropout, token_keys

ALONE = {"packing": False, "per_device_train_batch_size": 1}
RECOMPUTED, CUT = {"gradient_checkpointing": True}, {"micro_batch_tokens": 60}
LORA = {"lora_r": 2, "lora_dropout": 0.3}
DEPENDS = "depend on the layout"


def job(tmp_path, tiny_model, name):
    """The recipe, by the name of an architecture and what it learns."""
    architecture, task = name.split()
    if task == "tags":
        folder = save_model(tmp_path / "model", architecture, dropout=0.2, id2label=dict(enumerate("ABC")))
        rows = sentences(15, tags=list("ABC"))
    elif task == "targets":
        folder, rows = save_model(tmp_path / "model", architecture, dropout=0.2), pairs(15)
    else:
        folder = tiny_model(architecture, labels=3 if task == "classes" else None, dropout=0.2, head=task != "vectors")
        twins = [{"anchor": row["first"], "positive": row["first"]} for row in text_rows(15)]
        rows = {"classes": text_rows(15), "tokens": token_rows(15), "vectors": twins, "pairs": pair_rows(15)}[task]
    return OPTIMIZERS["sgd"] | {
        "model_name_or_path": folder,
        "train_file": write_rows(tmp_path / "rows.jsonl", rows),
        "text_columns": ["first", "second"] if task == "classes" else None,
        "global_batch_size": 7,
        "max_steps": 4,
    }


def assert_same_runs(found, expected):
    for figure in ("loss", "grad_norm"):
        ours, theirs = ([line[figure] for line in read_steps(run)] for run in (found, expected))
        assert ours == pytest.approx(theirs, rel=1e-5)
    ours, theirs = (safetensors.torch.load_file(next(run.glob("*model.safetensors"))) for run in (found, expected))
    assert_same_weights(ours, theirs)


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(
    ("name", "recipe", "layout"),
    [
        ("bert classes", {}, {"ranks": 2, "deepspeed": always_sharded(3), "compile": "inductor", **RECOMPUTED}),
        ("bert classes", LORA, {"ranks": 3, "engine": "fsdp", "compile": "aot_eager", **CUT}),
        ("bert classes", {}, {"packing": False, "compile": "aot_eager", **RECOMPUTED}),
        ("roberta classes", {}, {"ranks": 2}),
        ("distilbert classes", {}, CUT),
        ("mpnet classes", {}, {"ranks": 2, "zero_stage": 2}),
        ("gpt2 tokens", {}, {"ranks": 2, "zero_stage": 1, **CUT}),
        ("opt tokens", {}, {"compile": "aot_eager", **RECOMPUTED}),
        ("gemma2 tokens", LORA, {"attn_implementation": "eager"}),
        ("llama pairs", LORA, {"ranks": 2, **CUT}),
        ("bert vectors", {}, {"ranks": 2, **CUT}),
        ("bert tags", LORA, RECOMPUTED),
        ("t5 targets", LORA, RECOMPUTED),
        pytest.param("t5 targets", {}, {"compile": "aot_eager", **RECOMPUTED}, marks=pytest.mark.slow),
        ("t5 targets", {}, {"packing": False}),
        ("bart targets", {}, {"ranks": 2, "engine": "fsdp", **RECOMPUTED}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_the_masks_are_the_same_on_every_layout(tmp_path, tiny_model, name, recipe, layout):
    recipe = job(tmp_path, tiny_model, name) | recipe
    if "deepspeed" in layout:
        (tmp_path / "deepspeed.json").write_text(json.dumps(layout["deepspeed"]))
        layout = layout | {"deepspeed": tmp_path / "deepspeed.json"}
    output = train(**recipe, **ALONE, output_dir=tmp_path / "alone")
    output += train(**recipe, **layout, output_dir=tmp_path / "run")
    assert_same_runs(tmp_path / "run", tmp_path / "alone")
    assert DEPENDS not in output
    report = read_json(tmp_path / "run/compile.json")
    kinds_of_block = 4 if name.startswith("t5") else 1  # a stack's first makes the bias
    assert report["graph_breaks"] == 0 and report["graphs"] <= 2 * kinds_of_block, report["reasons"]


@pytest.mark.gpu
def test_hidden_and_lora_masks_hold_on_any_device_and_a_gpus_attention_is_announced(tmp_path, tiny_model):
    recipe = job(tmp_path, tiny_model, "bert classes") | LORA
    assert (DEPENDS in train(**recipe, output_dir=tmp_path / "attention")) == ON_CUDA
    config = recipe["model_name_or_path"] = tiny_model("bert", labels=3, dropout=0.25)
    (config / "config.json").write_text(
        json.dumps(read_json(config / "config.json") | {"attention_probs_dropout_prob": 0})
    )
    train(**recipe, **ALONE, output_dir=tmp_path / "alone")
    assert DEPENDS not in train(**recipe, **RECOMPUTED, **CUT, output_dir=tmp_path / "run")
    assert_same_runs(tmp_path / "run", tmp_path / "alone")


def test_twins_steps_and_seeds_get_masks_of_their_own(tmp_path, tiny_model):
    recipe = job(tmp_path, tiny_model, "bert classes") | {"learning_rate": 1e-30, "max_steps": 2}
    write_rows(recipe["train_file"], [{"first": "w1 w2 w3", "second": "w4", "label": n // 9} for n in range(27)])
    losses = []
    for batch, seed in [(1, 0), (1, 1), (2, 0)]:
        run = tmp_path / f"{batch}-{seed}"
        train(**recipe | {"global_batch_size": batch}, seed=seed, shuffle=False, output_dir=run)
        losses += [round(line["loss"], 5) for line in read_steps(run)]
    assert len(set(losses)) == 6


@pytest.mark.parametrize(("architecture", "changes"), [("deberta-v2", {}), ("mixtral", {"router_jitter_noise": 0.1})])
def test_draws_that_belong_to_no_example_are_announced(tmp_path, tiny_model, architecture, changes):
    recipe = job(tmp_path, tiny_model, "bert classes") | {"max_steps": 1}
    recipe["model_name_or_path"] = tiny_model(architecture, labels=3, dropout=0.1, **changes)
    assert DEPENDS in train(**recipe, output_dir=tmp_path / "run")


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_masks_have_their_rate_and_are_independent(rate):
    def kept(seeds, *sites):
        with drawing(Draws([torch.from_numpy(token_keys(seeds, [256] * len(seeds)))])):
            return [dropout(torch.ones(256 * len(seeds), 1024), site, rate) != 0 for site in sites]

    first, again, other = kept([0, 1, 2, 3], "a", "a", "b")
    with drawing(Draws([torch.from_numpy(token_keys([0], [512]))])):
        weights = dropout(torch.ones(1, 8, 512, 512), ATTENTION, rate)[0]
    assert weights.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    weights = weights != 0

    def sigmas(values):
        """How far the mean of standardised values is from 0."""
        return abs(values.mean().item()) * values.numel() ** 0.5

    def standard(mask):
        return (mask.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5

    pairs = [(first, again), (first, other), (first, *kept([4, 5, 6, 7], "a")), (first[:512], first[512:])]
    pairs += [(first[1:], first[:-1]), (first[:, 1:], first[:, :-1]), (weights[1:], weights[:-1])]
    pairs += [(weights[:, 1:], weights[:, :-1]), (weights[..., 1:], weights[..., :-1]), (weights[:4], weights[4:].mT)]
    assert max(sigmas(standard(mask)) for mask in (first, weights)) < 4
    assert max(sigmas(standard(a) * standard(b)) for a, b in pairs) < 4
    # A mask is no outer product: neither any two tokens nor any two channels go together, nor a rectangle's corners.
    values = standard(first)
    for products in (values @ values.T, values.T @ values):
        assert (products[~np.eye(1024, dtype=bool)] / 32).std().item() == pytest.approx(1, abs=0.03)
    assert sigmas(values[::2, ::2] * values[1::2, ::2] * values[::2, 1::2] * values[1::2, 1::2]) < 4


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_the_masks_are_as_defined_and_only_their_keys_are_saved(backend):
    """Against NumPy's products. The two calls share a site, so their order decides their masks."""
    device, tokens, width, saved = torch.device("cuda" if ON_CUDA else "cpu"), 300, 200, []
    keys = token_keys([7], [tokens])
    keys[:4] = [2**31 - 1, 1 - 2**31, 0x7FFF8001, -0x7FFF8001]  # the halves' extremes
    seeds = (xxhash.xxh3_64_intdigest(f"a {call}".encode()) >> 1 for call in (1, 2))
    channels = (np.random.SFC64(seed).random_raw(width).astype(np.int32) | 1 for seed in seeds)
    first, second = (
        keys[:, None] * own >= rate * 2**32 - 2**31 for own, rate in zip(channels, (0.3, 0.5), strict=True)
    )
    expected = torch.from_numpy((first + 1) * second).to(device, torch.bfloat16)

    def twice(input):
        return dropout(dropout(input, "a", 0.3) * 0.7 + input, "a", 0.5) / 2

    function = torch.compile(twice, backend=backend, dynamic=True, fullgraph=True) if backend else twice
    input = torch.ones_like(expected, requires_grad=True)
    noting = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each)
    with drawing(Draws([torch.from_numpy(keys).to(device)])), noting:
        output = function(input)
    for found in (output, *torch.autograd.grad(output.sum(), input)):
        assert torch.equal(found.round(), expected)
    assert sum(each.nbytes for each in saved) <= 2 * 4 * (tokens + width) + 64


def _train_as_first_released(argv):
    from truestep.loop import resume

    resume.judged_by = lambda *_: None  # which that release did not store
    return main(["train", *argv])


def test_a_run_with_the_earlier_masks_resumes_with_one_notice(tmp_path, tiny_model):
    settings = job(tmp_path, tiny_model, "bert classes") | {"output_dir": tmp_path / "run", "compile": "off"}
    assert run_ranks(1, _train_as_first_released, flags(**settings)) == [0]
    assert "An earlier truestep drew" in train(**settings | {"max_steps": 5})
    assert "An earlier truestep drew" not in train(**settings | {"max_steps": 6})
    assert len(read_steps(tmp_path / "run")) == 6

"""A row that is split among ranks, tiled or offloaded takes the steps of plain PyTorch on whole rows."""

import random

import pytest

from tests.support.jobs import flags, read_json, read_steps, train, try_train
from tests.support.models import save_tiny_model, token_rows, write_rows
from tests.support.ranks import run_ranks
from tests.support.reference import OPTIMIZERS
from tests.support.rollouts import grpo_job, load, plain_grpo, read_rollouts, with_many_ends
from tests.support.trees import tree_pairs, tree_rows
from tests.tasks.test_dropout import ALONE, LORA, assert_same_runs, job
from tests.tasks.test_exactness import ENGINES, check
from tests.tasks.test_grpo import assert_trained_as
from tests.tasks.test_preference_exactness import PairJob
from truestep.cli.main import main

RECOMPUTED, COMPILED = {"gradient_checkpointing": True}, {"compile": "aot_eager"}
LEAN = RECOMPUTED | {"activation_offloading": True, "mlp_tile_tokens": 9}
FEW = {"micro_batch_tokens": 50}
GROUPED = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}  # as SmolLM2 has them


def split(size, ranks=None):
    return {"ranks": ranks or size, "sequence_parallel_size": size}


def random_pack(count, seed):
    """Some rows have fewer tokens than there are ranks, and some have labels only at their end."""
    draw = random.Random(seed)
    rows = [[draw.randrange(4, 97) for _ in range(draw.choice([2, 2, 3, 17, 31, 64]))] for _ in range(count)]
    firsts = [draw.choice([0, len(ids) - 1]) for ids in rows]
    return [{"input_ids": ids, "labels": [-100] * first + ids[first:]} for ids, first in zip(rows, firsts, strict=True)]


CASES = [
    ("llama", GROUPED, "packs", "torch", split(2, 4) | FEW),
    ("llama", GROUPED, "trees", "zero3", split(2) | FEW | COMPILED | RECOMPUTED),
    ("llama", {}, "packs", "fsdp", split(3) | {"per_device_train_batch_size": 1}),
    ("llama", {}, "packs", "torch", split(2) | {"compile": "inductor"}),
    ("mistral", {}, "trees", "torch", split(3) | FEW),
    ("mistral", GROUPED, "packs", "zero3", split(2, 4) | {"shard_size": 2} | FEW),
    ("mistral", {}, "packs", "fsdp", split(2) | LEAN),
    ("gemma2", {}, "packs", "torch", split(2)),
    ("gemma2", GROUPED, "packs", "zero3", split(3) | LEAN),
    ("gemma2", {}, "trees", "fsdp", split(2, 4) | {"shard_size": 2} | FEW),
    ("gemma2", {}, "trees", "torch", LEAN | FEW),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("seed", "case"), list(enumerate(CASES)), ids=["-".join((x[0], *x[2:4])) for x in CASES])
def test_random_packs_and_trees_take_the_references_steps(tmp_path, tiny_model, seed, case):
    architecture, changes, kind, engine, layout = case

    def make(count, seed=0, of_case=seed):
        own = of_case + 100 * seed
        return random_pack(count, own) if kind == "packs" else tree_rows(count, own, range(4, 37))

    folder = tiny_model(architecture, **changes)
    run, _ = check(tmp_path, folder, classifier=False, optimizer="sgd", make=make, **ENGINES[engine], **layout)
    steps, report = read_steps(run), read_json(run / "compile.json")
    assert (sum(line["tokens"] - line["computed_tokens"] for line in steps) > 0) == (kind == "trees")
    assert report["graph_breaks"] == 0 and report["graphs"] <= 10, report["reasons"]


@pytest.mark.parametrize(("loss_type", "layout"), [("sigmoid", ENGINES["zero3"]), ("reward", {"mlp_tile_tokens": 20})])
def test_pairs_resume_at_another_degree(tmp_path, tiny_model, monkeypatch, loss_type, layout):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    folder = tiny_model("mistral", labels=1 if loss_type == "reward" else None)
    pairs = PairJob(tmp_path, folder, loss_type, tree_pairs(11), tree_pairs(7, seed=1))
    pairs.train(**split(3), **layout, max_steps=2)
    pairs.train(**split(2), engine="fsdp", shard_size=1)
    pairs.check()


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["zero3", "fsdp"])
def test_16_bits_agree_to_their_rounding(tmp_path, tiny_model, engine):
    layout = ENGINES[engine] | split(2, 4) | LEAN | {"shard_size": 2, "mixed_precision": "bf16", "tolerance": 2e-2}
    check(tmp_path, tiny_model("mistral", head_dim=64), classifier=False, optimizer="sgd", make=tree_rows, **layout)


def test_grpos_training_pass_is_split(tmp_path):
    model = with_many_ends(save_tiny_model(tmp_path / "model", "llama"))
    train(**grpo_job(tmp_path, model), beta=0.2, **split(2))
    assert_trained_as(tmp_path / "run", plain_grpo(load(model), read_rollouts(tmp_path / "run"), beta=0.2))


def test_distillation_is_split(tmp_path, tiny_model):
    teacher = tiny_model("mistral")
    recipe = grpo_job(tmp_path, tiny_model("llama"), reward_funcs=None, num_generations=None, max_steps=2)
    for name, layout in {"whole": {}, "split": split(2)}.items():
        train(**recipe | {"output_dir": tmp_path / name}, teacher_model_name_or_path=teacher, **layout)
    assert_same_runs(tmp_path / "split", tmp_path / "whole")


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("architecture", "changes", "recipe", "layout"),
    [
        ("gpt2", {"dropout": 0.2}, {}, split(2) | LEAN),
        (
            "llama",
            {"dropout": 0.2} | DYNAMIC,
            LORA | {"neftune_noise_alpha": 5, "max_seq_length": 60},
            split(3),
        ),
        ("mixtral", {}, {"router_aux_loss_coef": 0.5}, split(2) | {"mlp_tile_tokens": 30}),
    ],
)
def test_masks_noise_frequencies_and_routing_are_the_whole_rows(
    tmp_path, tiny_model, architecture, changes, recipe, layout
):
    recipe = (
        job(tmp_path, tiny_model, "llama tokens") | {"model_name_or_path": tiny_model(architecture, **changes)} | recipe
    )
    train(**recipe, **ALONE, output_dir=tmp_path / "alone")
    train(**recipe, **layout, output_dir=tmp_path / "run")
    assert_same_runs(tmp_path / "run", tmp_path / "alone")


def test_groups_of_shards_step_whole_parameters_and_resume(tmp_path, tiny_model):
    recipe = job(tmp_path, tiny_model, "llama tokens") | {
        "optim": "adafactor",
        "optim_args": None,
        "learning_rate": 1e-3,
    }
    train(**recipe, output_dir=tmp_path / "alone")
    train(4, **recipe | {"max_steps": 2}, shard_size=2, output_dir=tmp_path / "run")
    train(4, **recipe, shard_size=2, zero_stage=3, output_dir=tmp_path / "run")
    assert_same_runs(tmp_path / "run", tmp_path / "alone")


def train_twice(*commands):
    return [main(["train", *words]) for words in commands]


def test_one_process_builds_two_models_in_groups_of_shards(tmp_path, tiny_model):
    recipe = job(tmp_path, tiny_model, "llama tokens") | {"max_steps": 1, "shard_size": 2, "zero_stage": 3}
    commands = [flags(**recipe, compile="off", report_to="none", output_dir=tmp_path / name) for name in "ab"]
    assert run_ranks(4, train_twice, *commands)[0] == [0, 0]
    assert_same_runs(tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("mamba", {}, "as it is not packed"),
        ("llama", {"num_attention_heads": 1}, "each of 2 ranks needs an attention head, and it has 1"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_with_the_reason(tmp_path, tiny_model, architecture, changes, message):
    rows, folder = write_rows(tmp_path / "rows.jsonl", token_rows(8)), tiny_model(architecture, **changes)
    code, output = try_train(model_name_or_path=folder, train_file=rows, output_dir=tmp_path / "run", **split(2))
    assert code == 2 and "cannot have --sequence_parallel_size" in output and message in output


def test_verify_covers_them(tmp_path, tiny_model, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", token_rows(12))
    layout = {"num_processes": 2, "sequence_parallel_size": 2, "shard_size": 1, "compile": "off"} | LEAN
    recipe = {"model_name_or_path": tiny_model("llama"), "train_file": rows, "global_batch_size": 4} | OPTIMIZERS["sgd"]
    assert main(["verify", *flags(**recipe, **layout)]) == 0, capsys.readouterr()

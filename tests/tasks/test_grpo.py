"""GRPO draws the same rollouts on every layout and after a kill, and learns from them what plain PyTorch does."""

import collections
import json
import os
import signal

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support.jobs import always_sharded, read_lines, read_steps, train, try_train
from tests.support.models import make_tokenizer, save_tiny_model, write_rows
from tests.support.ranks import finish_saving
from tests.support.reference import assert_same_weights
from tests.support.rollouts import (
    ENDS,
    GROUP,
    by_step,
    grpo_job,
    high_words,
    load,
    logits_of,
    plain_grpo,
    prompt_rows,
    read_rollouts,
    with_many_ends,
)

ZERO_3, FSDP = {"ranks": 2, "deepspeed": always_sharded(3)}, {"ranks": 2, "engine": "fsdp"}
LAYOUTS = {
    "ddp": {"ranks": 2, "per_device_train_batch_size": 3},
    "zero 3": ZERO_3 | {"micro_batch_tokens": 60},
    "fsdp": FSDP | {"micro_batch_tokens": 60, "gradient_checkpointing": True},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_many_ends(save_tiny_model(tmp_path_factory.mktemp("model"), "llama"))


def on(folder, layout):
    if "deepspeed" not in layout:
        return layout
    return layout | {"deepspeed": write_rows(folder / "zero.json", [layout["deepspeed"]])}


def drawn(run):
    names = ("step", "row", "sample", "prompt_ids", "completion_ids", "reward")
    return [[line[name] for name in names] for line in read_rollouts(run)]


def assert_trained_as(run, expected):
    found, weights = load_file(run / "model.safetensors"), expected.state_dict()
    assert_same_weights(found, {name: weights[name] for name in found})


@pytest.fixture(scope="module")
def twenty_steps(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("alone")
    train(**grpo_job(folder, model, max_steps=20))
    return folder / "run", plain_grpo(load(model), read_rollouts(folder / "run"))


@pytest.mark.quick
@pytest.mark.gpu
def test_one_process_learns_what_plain_pytorch_does(twenty_steps):
    run, expected = twenty_steps
    assert_trained_as(run, expected)
    steps, lines, rows = read_steps(run), read_rollouts(run), prompt_rows(11)
    assert sorted(line["row"] for line in lines if line["step"] <= 4) == sorted(list(range(11)) * GROUP)
    for line in lines:
        ids = line["completion_ids"]
        assert line["prompt_ids"] == make_tokenizer()(rows[line["row"]]["prompt"]).input_ids
        assert not set(ids[:-1]) & set(ENDS) and (ids[-1] in ENDS or len(ids) == 12)
        assert [line["reward"]] == high_words([ids], [rows[line["row"]]["level"]])
    for step, own in zip(steps, by_step(lines), strict=True):
        assert step["reward"] == step["rewards/high_words"] == pytest.approx(sum(x["reward"] for x in own) / len(own))
        assert step["truncated_ratio"] == sum(x["completion_ids"][-1] not in ENDS for x in own) / len(own)
        trained = [line for line in own if line["advantage"]]
        assert step["examples"] == max(len(trained), 1) and step.get("logprob_gap", 0) < 1e-5
        assert step["zero_advantage_ratio"] == pytest.approx(1 - len(trained) / len(own))
        long_prompts = {tuple(line["prompt_ids"]) for line in trained if len(line["prompt_ids"]) >= 32}
        others = [line["prompt_ids"] for line in trained if len(line["prompt_ids"]) < 32]
        once = [*long_prompts, *others, *(line["completion_ids"] for line in trained)]
        assert step["computed_tokens"] <= max(sum(map(len, once)), 2)


def test_the_drawn_ids_are_trained_where_their_text_has_others(twenty_steps):
    """The weights are those of the ids, as the test above shows. The text of some completions would not give them."""
    lines = [
        line for line in read_rollouts(twenty_steps[0]) if line["advantage"] and line["completion_ids"][-1] in ENDS
    ]
    assert any(make_tokenizer()(line["completion"]).input_ids != line["completion_ids"][:-1] for line in lines)


@pytest.mark.slow
@pytest.mark.gpu
def test_inductor_draws_the_same_rollouts(tmp_path, model, twenty_steps):
    train(**grpo_job(tmp_path, model), compile="inductor")
    assert drawn(tmp_path / "run") == [line for line in drawn(twenty_steps[0]) if line[0] <= 4]
    assert_trained_as(tmp_path / "run", plain_grpo(load(model), read_rollouts(tmp_path / "run")))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_draws_the_same_rollouts(tmp_path, model, twenty_steps, layout):
    train(**grpo_job(tmp_path, model, max_steps=20), **on(tmp_path, LAYOUTS[layout]))
    assert drawn(tmp_path / "run") == drawn(twenty_steps[0])
    assert_trained_as(tmp_path / "run", twenty_steps[1])


def killing(trainer_state, **columns):
    """Dies after generating, and before the update."""
    if str(trainer_state.global_step) == os.environ.get("DIES_AFTER"):
        finish_saving()
        os.kill(os.getpid(), signal.SIGKILL)
    return high_words(**columns)


@pytest.mark.gpu
@pytest.mark.parametrize(("iterations", "saved", "dies"), [(1, 7, 9), (2, 3, 4)])
def test_a_killed_run_resumes_on_another_layout(tmp_path, model, monkeypatch, twenty_steps, iterations, saved, dies):
    """With two iterations, the checkpoint lies between the two steps on one batch of rollouts."""
    job = {"reward_funcs": f"{__name__}.killing", "num_iterations": iterations, "max_steps": 20 // iterations}
    job, whole = grpo_job(tmp_path, model, **job, save_steps=saved), twenty_steps[0]
    if iterations > 1:
        train(**job | {"output_dir": (whole := tmp_path / "whole")})
        assert {line["step"] for line in read_rollouts(whole)} == {1, 3, 5, 7, 9}
        assert max(step["clip_ratio"] for step in read_steps(whole)[::2]) == 0
    monkeypatch.setenv("DIES_AFTER", str(dies))
    assert try_train(**job, **FSDP)[0] != 0
    monkeypatch.delenv("DIES_AFTER")
    train(**job, **on(tmp_path, ZERO_3))
    assert f'"step": {saved}, "event": "resume"' in (tmp_path / "run/events.jsonl").read_text()
    assert drawn(tmp_path / "run") == drawn(whole)
    assert_trained_as(tmp_path / "run", plain_grpo(load(model), read_rollouts(whole), num_iterations=iterations))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "recipe", "layout"),
    [
        ("gemma2", {"temperature": 0.7, "beta": 0.5}, {"micro_batch_tokens": 50}),
        ("mistral", {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "beta": 0.5}, {"gradient_accumulation_steps": 4}),
        ("llama", {"top_p": 0.6}, ZERO_3 | {"ds3_gather_for_generation": False}),
        ("llama", {"beta": 0.3, "num_iterations": 2}, FSDP | {"ranks": 4, "micro_batch_tokens": 50}),
        ("llama", {}, ZERO_3 | {"ranks": 4, "ds3_gather_for_generation": False}),
        ("bloom", {"temperature": 1.3}, FSDP),
        ("bloom", {}, ZERO_3 | {"ds3_gather_for_generation": False}),
    ],
    ids=[
        "soft cap",
        "cut-offs",
        "no gathering",
        "fewer prompts than ranks",
        "idle ranks",
        "padded",
        "padded, no gathering",
    ],
)
def test_the_trainer_has_the_samplers_distribution(tmp_path, architecture, recipe, layout):
    model = with_many_ends(save_tiny_model(tmp_path / "model", architecture))
    train(**grpo_job(tmp_path, model), **recipe, **on(tmp_path, layout))
    assert max(step.get("logprob_gap", 0) for step in read_steps(tmp_path / "run")) < 1e-5
    assert_trained_as(tmp_path / "run", plain_grpo(load(model), read_rollouts(tmp_path / "run"), **recipe))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout", [{"compile": "eager"}, LAYOUTS["zero 3"], FSDP | {"micro_batch_tokens": 60}], ids=str
)
def test_lora_is_its_own_reference_and_is_sampled_as_it_is_now(tmp_path, model, layout):
    job = grpo_job(tmp_path, model, lora_r=2, lora_alpha=32, beta=0.5)
    train(**job | {"max_steps": 1, "learning_rate": 0, "output_dir": tmp_path / "start"})
    for steps in (2, 4):
        train(**job | {"max_steps": steps}, **on(tmp_path, layout))
    start = peft.PeftModel.from_pretrained(load(model), tmp_path / "start", is_trainable=True)
    expected = plain_grpo(start, read_rollouts(tmp_path / "run"), beta=0.5, reference=load(model))
    assert_same_weights(load_file(tmp_path / "run/adapter_model.safetensors"), peft.get_peft_model_state_dict(expected))
    steps = read_steps(tmp_path / "run")
    assert steps[0]["kl"] < 1e-9 < 1e-4 < steps[-1]["kl"] and max(step["logprob_gap"] for step in steps) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [
        {},
        ZERO_3,
        FSDP,
        {"mixed_precision": "fp16"},
        {"load_in_4bit": True, "lora_r": 2},
        FSDP | {"load_in_4bit": True, "lora_r": 2},
    ],
    ids=str,
)
def test_in_fewer_bits_the_gap_stays_small(tmp_path, model, layout):
    train(**grpo_job(tmp_path, model, max_steps=3, beta=0.1, mixed_precision="bf16") | on(tmp_path, layout))
    assert all(step["logprob_gap"] < 0.03 and step["grad_norm"] > 0 for step in read_steps(tmp_path / "run"))


def trls_weights(model, folder, lines, steps, options):
    """TRL's GRPOTrainer on given rollouts, with all of a step's in one batch."""
    import datasets
    import trl

    rounds, rows = iter(by_step(lines)), prompt_rows(11)

    def recorded(prompts, trainer):
        own = next(rounds)
        given = {name: [line[name] for line in own] for name in ("prompt_ids", "completion_ids", "reward")}
        return given | {"logprobs": None}

    sizes = {"per_device_train_batch_size": 3 * GROUP, "num_generations": GROUP, "max_completion_length": 12}
    plain = {
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
    }
    recipe = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    arguments = trl.GRPOConfig(str(folder), max_steps=steps, **sizes, **plain, **recipe, **options)
    data = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(str(model), lambda reward, **_: reward, arguments, data, rollout_func=recorded)
    trainer.train()
    return trainer.model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "dapo", "epsilon": 0.05, "epsilon_high": 0.1, "mask_truncated_completions": True},
        {"loss_type": "grpo", "beta": 0.2, "temperature": 0.8, "scale_rewards": "batch", "epsilon": 0.05},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True, "beta": 0.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02},
    ],
    ids=lambda options: " ".join(map(str, options.values())),
)
def test_each_loss_takes_trls_steps(tmp_path, model, options):
    options = options | {"num_iterations": 2}
    train(**grpo_job(tmp_path, model, learning_rate=0.5), **options, micro_batch_tokens=60)
    assert "epsilon" not in options or read_steps(tmp_path / "run")[1]["clip_ratio"] > 0
    assert_trained_as(tmp_path / "run", trls_weights(model, tmp_path, read_rollouts(tmp_path / "run"), 4, options))


def constant(completions):
    return [0.1] * len(completions)


def test_equal_rewards_give_a_gradient_of_zeros(tmp_path, model):
    output = train(**grpo_job(tmp_path, model, reward_funcs=f"{__name__}.constant", max_steps=2), **FSDP)
    assert [(step["grad_norm"], step["tokens"]) for step in read_steps(tmp_path / "run")] == [(0, 2), (0, 2)]
    assert_trained_as(tmp_path / "run", load(model))
    assert "teach nothing" in output


def enormous(trainer_state, **columns):
    return [reward * (1e39 if trainer_state.global_step == 1 else 1) for reward in high_words(**columns)]


def test_a_skipped_update_leaves_the_sampler_sound(tmp_path, model):
    train(**grpo_job(tmp_path, model, reward_funcs=f"{__name__}.enormous", scale_rewards="none", max_steps=3))
    steps = read_steps(tmp_path / "run")
    assert [step.get("skipped") for step in steps] == [None, True, None] and steps[2]["logprob_gap"] < 1e-5


def test_rollouts_follow_the_models_distribution(tmp_path, model):
    job = grpo_job(tmp_path, model, reward_funcs=f"{__name__}.constant", max_steps=1, max_completion_length=1)
    job |= {"train_file": write_rows(tmp_path / "one.jsonl", prompt_rows(1)), "num_generations": 3000}
    train(**job, temperature=0.5)
    lines = read_rollouts(tmp_path / "run")
    counts = collections.Counter(line["completion_ids"][0] for line in lines)
    chances = (logits_of(load(model), lines[0])[0][0].detach() / 0.5).softmax(-1)
    found = torch.tensor([counts[token] for token in range(len(chances))])
    assert ((found - 3000 * chances).square() / (3000 * chances)).sum() < 150  # chi-squared, of 96 degrees of freedom
    entropy = torch.special.entr(chances).sum().item()
    assert read_steps(tmp_path / "run")[0]["entropy"] == pytest.approx(entropy, rel=1e-4)


def test_an_evaluation_scores_held_out_prompts_alike_on_any_layout(tmp_path, model):
    job = grpo_job(tmp_path, model, validation_file=write_rows(tmp_path / "eval.jsonl", prompt_rows(5, seed=1)))
    job |= {"eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True, "num_generations_eval": 2}
    train(**job)
    train(**job | {"output_dir": tmp_path / "sharded"}, **on(tmp_path, ZERO_3), micro_batch_tokens=45)
    found, other = ([x for x in read_lines(tmp_path / run) if "eval_loss" in x] for run in ("run", "sharded"))
    for one, another in zip(found, other, strict=True):
        assert one == pytest.approx(another, rel=1e-5)
        assert one["eval_samples"] == 10 and one["eval_loss"] == pytest.approx(-one["eval_reward"])
    best = max(found, key=lambda line: line["eval_reward"])
    assert json.loads((tmp_path / "run/run.json").read_text())["final_step"] == best["step"]
    assert len(read_rollouts(tmp_path / "run")) == 11 * GROUP
    train(**job | {"model_name_or_path": tmp_path / "run", "output_dir": tmp_path / "scored", "do_train": False})
    scored = json.loads((tmp_path / "scored/eval_results.json").read_text())
    assert scored["eval_reward"] == pytest.approx(best["eval_reward"])


def test_the_log_of_rollouts_keeps_to_its_size(tmp_path, model, twenty_steps):
    train(**grpo_job(tmp_path, model, max_steps=20, max_rollouts_megabytes=0.03))
    kept = drawn(tmp_path / "run")
    assert 12_000 < (tmp_path / "run/rollouts.jsonl").stat().st_size <= 30_000
    assert kept == drawn(twenty_steps[0])[-len(kept) :]


def test_prompts_are_held_out_of_the_training_file(tmp_path, model):
    train(**grpo_job(tmp_path, model, max_steps=3, validation_split_percentage=20))
    assert read_lines(tmp_path / "run")[-1]["eval_samples"] == 2 * GROUP
    assert len({line["row"] for line in read_rollouts(tmp_path / "run")}) == 9

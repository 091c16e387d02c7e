"""Reward functions, tools and a user's own rollouts: what they get, and what happens when they go wrong."""

import asyncio
import json
import math
import re
import shutil
import time

import pytest
import torch
import transformers

import truestep
from tests.support.chat import template, tokenizer_for
from tests.support.jobs import read_json, read_steps, train, try_train
from tests.support.models import make_tokenizer, save_tiny_model, write_rows
from tests.support.ranks import run_ranks
from tests.support.rollouts import (
    GROUP,
    REWARD,
    SGD,
    by_step,
    grpo_job,
    high_words,
    load,
    log_probabilities,
    plain_grpo,
    prompt_rows,
    read_rollouts,
)
from tests.tasks.test_grpo import FSDP, ZERO_3, assert_trained_as, drawn, model, on  # noqa: F401
from truestep.cli.main import main
from truestep.tasks.grpo.exact_match import exact_match
from truestep.tasks.rollouts.functions import load_function
from truestep.tasks.rollouts.tools import read_turn

FUNCTIONS = """
import asyncio

def length(prompts, completions, completion_ids, level, trainer_state, log_extra, log_metric, **others):
    assert not others and len(set(prompts)) == 1 and trainer_state.max_steps == 2
    log_extra("words", [len(text.split()) for text in completions])
    log_metric("mean_level", level[0])
    return [len(ids) for ids in completion_ids]

async def picky(completions, level):
    await asyncio.sleep(0.01)
    return [None if own == 0 else float("w1" in text) for text, own in zip(completions, level)]
"""


def test_trls_functions_a_reward_model_and_weights(tmp_path, model, tiny_model):  # noqa: F811
    (file := tmp_path / "random.py").write_text(FUNCTIONS)  # which must not replace Python's own module
    scorer = tiny_model("llama", labels=1)
    settings = {"task": "grpo", "reward_funcs": [f"{file}:length", f"{file}:picky", str(scorer)]}
    config = write_rows(tmp_path / "job.yaml", [settings | {"reward_weights": [0.1, -2, 1]}])
    train(2, **grpo_job(tmp_path, model, reward_funcs=None, max_steps=2), config=config)
    scoring, rows = transformers.AutoModelForSequenceClassification.from_pretrained(scorer), prompt_rows(11)
    for line in read_rollouts(tmp_path / "run"):
        ids = make_tokenizer()(f"{line['prompt']} {line['completion']} </s>", return_tensors="pt")
        picky = bool(rows[line["row"]]["level"]) and "w1" in line["completion"]
        expected = 0.1 * len(line["completion_ids"]) - 2 * picky + scoring(**ids).logits.item()
        assert line["reward"] == pytest.approx(expected, abs=1e-5)
        assert line["words"] == len(line["completion"].split()) and line["mean_level"] == rows[line["row"]]["level"]
    assert {"rewards/length", "rewards/picky", "mean_level"} < read_steps(tmp_path / "run")[0].keys()


def train_in_python(model, folder, ranks):  # noqa: F811
    rows = [{"prompt": [{"role": "user", "content": "w1 w2"}], "answer": "w5"}, {"prompt": "w3", "answer": 7}]
    seen = lambda prompts, completions, **_: [  # noqa: E731
        float(type(prompt) is type(completion) and len(str(completion)))
        for prompt, completion in zip(prompts, completions, strict=True)
    ]
    functions = [seen, "exact_match", "trl.rewards.think_format_reward"][: 2 if ranks else 3]
    options = {"max_steps": 1, "max_completion_length": 4, "report_to": "none", "compile": "off", "use_cpu": True}
    options["max_unknown_share"] = 1  # the tiny tokenizer cannot spell a role's name
    data = rows if ranks else rows[:1]
    truestep.train(model=model, train_data=data, reward_funcs=functions, output_dir=folder, zero_stage=ranks, **options)


@pytest.mark.parametrize("stage", [None, 1], ids=["in this process", "sent to another"])
def test_functions_are_given_in_python(tmp_path, model, stage):  # noqa: F811
    train_in_python(model, tmp_path, stage) if stage else run_ranks(1, train_in_python, model, tmp_path, stage)
    lines, record = read_rollouts(tmp_path), read_json(tmp_path / "run.json")
    assert len(lines) == (16 if stage else 8) and sum(line["rewards/<lambda>"] > 0 for line in lines) > len(lines) * 0.7
    assert record["task"] == "grpo" and record["recipe"]["learning_rate"] == 1e-6
    assert [record["data"][name] for name in ("loss_type", "beta", "num_generations")] == ["dapo", 0, 8]


def is_bad(ids, trainer_state):
    return trainer_state.global_step == 1 and len(ids) % 2 == 0


def raising(completion_ids, trainer_state):
    return [1 / (not is_bad(ids, trainer_state)) for ids in completion_ids]


def hanging(completion_ids, trainer_state):
    return [time.sleep(600 * is_bad(ids, trainer_state)) or 1 for ids in completion_ids]


async def waiting(completion_ids, trainer_state):
    return [await asyncio.sleep(600 * is_bad(ids, trainer_state), 1) for ids in completion_ids]


def undefined(completion_ids, trainer_state):
    return [math.nan if is_bad(ids, trainer_state) else 1 for ids in completion_ids]


@pytest.mark.parametrize(
    ("name", "cause", "ranks"),
    [
        ("raising", r"raised ZeroDivisionError: division by zero \(.*test_rewards.py, line \d+\)", 2),
        ("hanging", r"did not return within 0.5 s \(--function_timeout\)", 1),
        ("waiting", r"did not return within 0.5 s \(--function_timeout\)", 1),
        ("undefined", "returned nan, where a number or None is needed", 1),
    ],
)
def test_a_failing_reward_is_named_with_its_row_and_completion(tmp_path, model, name, cause, ranks):  # noqa: F811
    job = grpo_job(tmp_path, model, reward_funcs=f"{__name__}.{name}", max_steps=2, save_steps=1)
    code, output = try_train(ranks, **job, function_timeout=0.5 if ranks == 1 else None)
    found = re.search(rf"reward function {name} {cause}, on row (\d+) .* Completion (\d) is '(.*)'\. Mend", output)
    assert code == 2 and found, output
    (mended := tmp_path / "mended.py").write_text(f"def {name}(completions):\n    return [1] * len(completions)")
    train(**job | {"reward_funcs": f"{mended}:{name}"})
    assert '"step": 1, "event": "resume"' in (tmp_path / "run/events.jsonl").read_text()
    lines = {(str(line["row"]), str(line["sample"])): line for line in by_step(read_rollouts(tmp_path / "run"))[1]}
    assert lines[found[1], found[2]]["completion"] == found[3]
    assert len(lines[found[1], found[2]]["completion_ids"]) % 2 == 0


def test_an_edited_file_is_read_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # which is undone afterwards, with what loading adds
    for value in (1, 2):
        (file := tmp_path / "edited.py").write_text(f"def reward():\n    return {value}")
        assert load_function(f"{file}:reward", "--reward_funcs")() == value


def too_few(completions):
    return [1]


@pytest.mark.quick(cases=2)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward_funcs": None, "task": "grpo"}, "needs --reward_funcs"),
        ({"reward_funcs": "absent.py:f"}, "Cannot load --reward_funcs absent.py:f: FileNotFoundError"),
        ({"reward_funcs": f"{__name__}.too_few"}, "not a list of 4 rewards"),
        ({"reward_funcs": "exact_match"}, "exact_match needs the right answers"),
        ({"reward_weights": [1, 2]}, "2 values for 1"),
        ({"function_timeout": 1200}, "over a third of --ddp_timeout"),
        ({"num_generations_eval": 2}, "needs evaluation data"),
        ({"loss_type": "ipo"}, "'dapo', 'grpo' or 'dr_grpo'"),
        ({"task": "sft"}, "does not go with --task sft"),
        ({"max_seq_length": 20}, "leaves no room for a completion within 20"),
        ({"rollout_func": f"{__name__}.too_few", "top_k": 5}, "does not go with --rollout_func"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_what_cannot_work_is_refused(tmp_path, model, changes, message):  # noqa: F811
    code, output = try_train(**grpo_job(tmp_path, model, **changes))
    assert code == 2 and message in output, output


@pytest.mark.quick
@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (" Paris\n", "Paris", 1),
        ("paris", "Paris", 0),
        ("It is 18", 18, 0),
        ("So 9 * 2.\n#### 1,800.", "She makes 9 * 200.\n#### 1800", 1),
        (r"\boxed{1} or rather \boxed{\frac{1}{2}}", r"\frac{1}{2}", 1),
        ([{"role": "assistant", "content": "<think>#### 3</think> 0.0"}], 0, 1),
        ("<answer>\n1,5\n</answer>", "15", 0),
        (r"#### So: \boxed{\frac{\sqrt{3}}{2}}.", r"<answer>\frac{\sqrt{3}}{2}</answer>", 1),
        ("", None, None),
        (r"\boxed{\$70,\!000}", "#### 70000", 1),
        (r"\boxed{1{,}000}", "1000", 1),
        (r"\boxed{2\text{ million}}", "2", 0),
        (r"\boxed{1\,2}", "12", 0),
        ("**Answer:**\nLondon", "**Answer:**\nParis", 0),
        ("**Answer:**\n42", 42, 1),
        ("#### $18", 18, 1),
        (r"\boxed{\text{red}}", r"\text{blue}", 0),
        ("Answer: 3 is wrong.\n**Answer:** 34", "34", 1),
        ("NYC", ["New York", "NYC"], 1),
        ("4", [4], 1),
        ("4", [4, 5], 0),
        ("[4, 5]", [4, 5], 1),
    ],
)
def test_exact_match(completion, answer, reward):
    assert exact_match([completion], Answer=[answer], prompts=["?"]) == [reward]


def test_exact_match_reads_verls_rows_and_misses_their_answers_before_training(tmp_path, model):  # noqa: F811
    assert exact_match(["7", "8"], reward_model=[{"ground_truth": "7", "style": "rule"}] * 2) == [1, 0]
    assert exact_match(["7"], reward_model=["its name"], solution=["7"]) == [1]
    rows = write_rows(tmp_path / "a.jsonl", [{"prompt": [{"role": "user", "content": "w1"}], "key": 7}])
    code, output = try_train(**grpo_job(tmp_path, model, reward_funcs="exact_match") | {"train_file": rows})
    assert code == 2 and "exact_match needs the right answers" in output


def test_a_reward_model_from_elsewhere_reads_through_its_template(tmp_path, model, tiny_model):  # noqa: F811
    scorer, tokenizer = shutil.copytree(tiny_model("llama", labels=1), tmp_path / "scorer"), make_tokenizer()
    tokenizer.chat_template = "{% for each in messages %}w7 w8 {{ each.content }} </s> {% endfor %}"
    tokenizer.chat_template += "{{ 'w7 w8 ' if add_generation_prompt }}"
    tokenizer.save_pretrained(scorer)
    train(**grpo_job(tmp_path, model, reward_funcs=scorer, max_steps=1))
    scoring = transformers.AutoModelForSequenceClassification.from_pretrained(scorer)
    for line in read_rollouts(tmp_path / "run"):
        turns = [{"role": "user", "content": line["prompt"]}, {"role": "assistant", "content": line["completion"]}]
        ids = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
        assert line["reward"] == pytest.approx(scoring(ids).logits.item(), abs=1e-5)


def environment(prompts, trainer):
    """Two turns with a word between them. Its sampler is a little off, and it hands the rewards a column."""
    first = trainer.generate(trainer.prompt_ids)
    so_far = [[*ids, 50] for ids in first["completion_ids"]]
    second = trainer.generate([prompt + ids for prompt, ids in zip(trainer.prompt_ids, so_far, strict=True)])
    pairs = list(zip(first["logprobs"], second["logprobs"], strict=True))
    return {
        "prompt_ids": trainer.prompt_ids,
        "completion_ids": [one + other for one, other in zip(so_far, second["completion_ids"], strict=True)],
        "logprobs": [[value - 0.07 for value in [*one, 0, *other]] for one, other in pairs],
        "env_mask": [[1] * len(one) + [0] + [1] * len(other) for one, other in pairs],
        "level": [1] * len(prompts),
    }


@pytest.mark.parametrize(("mode", "layout"), [(None, ZERO_3), ("token_truncate", {})], ids=str)
def test_a_rollout_func_and_its_correction(tmp_path, model, mode, layout):  # noqa: F811
    job = grpo_job(tmp_path, model, rollout_func=f"{__name__}.environment", max_steps=1)
    job |= {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": mode and 1.05}
    train(**job, **on(tmp_path, layout))
    lines, expected = read_rollouts(tmp_path / "run"), load(model)
    lengths = [sum(line["completion_mask"]) for line in lines]
    assert min(lengths) < math.log(3) / 0.07 < max(lengths)
    for line, length in zip(lines, lengths, strict=True):
        assert [line["reward"]] == high_words([line["completion_ids"]], [1])
        weight = 1.05 if mode else math.exp(0.07 * length) * (math.exp(0.07 * length) <= 3)
        (-weight * line["advantage"] * log_probabilities(expected, line).sum() / sum(lengths)).backward()
    torch.optim.SGD(expected.parameters(), SGD["learning_rate"]).step()
    assert_trained_as(tmp_path / "run", expected)
    assert read_steps(tmp_path / "run")[0]["logprob_gap"] == pytest.approx(0.07, abs=1e-5)
    if layout:
        train(**job | {"output_dir": tmp_path / "alone"})
        assert drawn(tmp_path / "alone") == drawn(tmp_path / "run")


async def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: One number.
        b: Another.
    """
    return a / b


CALLS = ['<tool_call>\n{"name": "divide", "arguments": {"a": 6, "b": %d}}\n</tool_call>' % b for b in (3, 0)]  # noqa: UP031


def calling_model(folder):
    """Each call is one token of its own, and the model writes little but calls and ends."""
    tokenizer = tokenizer_for(template("qwen2_5"), ["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([transformers.AddedToken(each, normalized=False) for each in CALLS])
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    sizes = {"n_embd": 24, "n_inner": 24, "n_layer": 2, "n_head": 3, "rotary_dim": 4, "n_positions": 2048}
    torch.manual_seed(0)
    config = transformers.GPTJConfig(vocab_size=len(tokenizer), bos_token_id=end, eos_token_id=end, **sizes)
    built = transformers.GPTJForCausalLM(config)
    built.lm_head.bias.data[[end, *tokenizer.convert_tokens_to_ids(CALLS)]] = 8
    built.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def results(completions, **_):
    return [sum(turn["content"] == "2.0" for turn in turns if turn["role"] == "tool") for turns in completions]


@pytest.mark.gpu
def test_tools_answer_in_the_chat_template_and_are_not_trained_on(tmp_path):
    tokenizer = calling_model(folder := tmp_path / "model")
    job = grpo_job(tmp_path, folder, reward_funcs=f"{__name__}.results", tools=f"{__name__}.divide", max_steps=1)
    job |= {"train_file": write_rows(tmp_path / "rows.jsonl", [{"question": f"What is {n}?"} for n in range(3)])}
    job |= {"max_completion_length": 300, "max_tool_calling_iterations": 2}
    train(**job)
    train(**job | {"output_dir": tmp_path / "sharded"}, **FSDP)
    lines, schemas = read_rollouts(tmp_path / "run"), [transformers.utils.get_json_schema(divide)]
    assert drawn(tmp_path / "sharded") == drawn(tmp_path / "run")
    answered = set()
    for line in lines:
        turns = [{"role": "user", "content": f"What is {line['row']}?"}]
        prompt = tokenizer.apply_chat_template(turns, tools=schemas, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(line["prompt_ids"]) == prompt
        pairs = zip(line["completion_ids"], line.get("completion_mask", ()), strict=False)
        told = tokenizer.decode([token for token, is_drawn in pairs if not is_drawn])
        response = r"\n<tool_response>\n(2\.0|\{'error': 'division by zero'\})\n</tool_response>"
        assert re.fullmatch(rf"(\n<\|im_start\|>user({response})+<\|im_end\|>\n<\|im_start\|>assistant\n){{0,2}}", told)
        assert line["reward"] == told.count("2.0")
        answered |= set(re.findall(response, told))
    assert len(answered) == 2
    assert_trained_as(tmp_path / "run", plain_grpo(load(folder), lines))


@pytest.mark.quick
def test_calls_are_read_in_each_familys_spelling():
    for text in (CALLS[0], '{"name": "divide", "parameters": {"a": 6, "b": 3}}', f"[{CALLS[0][12:-13]}]"):
        turn = read_turn(f"<think>{CALLS[1]}</think>{{no JSON {text}")
        assert [call["function"] for call in turn["tool_calls"]] == [{"name": "divide", "arguments": {"a": 6, "b": 3}}]
        assert turn["content"].endswith("{no JSON")
    assert read_turn('{"name": "Ada"}') == {"role": "assistant", "content": '{"name": "Ada"}'}


def stale_sampler():
    from truestep.inference.decoding.decoder import SlotDecoder
    from truestep.inference.decoding.generator import Generator

    logits, Generator.prepare = SlotDecoder._logits, lambda *_: True
    SlotDecoder._logits = lambda *arguments: logits(*arguments) * 3


@pytest.mark.parametrize(
    ("changes", "fault", "cause"),
    [
        ({"beta": 0.1, "num_iterations": 2, "top_k": 30, "num_processes": 2, "engine": "fsdp"}, None, None),
        ({"reward_funcs": None, "num_generations": None, "teacher_model_name_or_path": "qwen2"}, None, None),
        ({}, stale_sampler, "rollouts"),
    ],
    ids=["grpo", "distill", "a planted fault"],
)
def test_verify_covers_rollouts(tmp_path, model, tiny_model, changes, fault, cause):  # noqa: F811
    from tests.tools.test_verify import verified

    teacher = {name: tiny_model(value) for name, value in changes.items() if name.startswith("teacher")}
    job = grpo_job(tmp_path, model, output_dir=None, max_steps=None) | changes | teacher
    assert verified(tmp_path, fault, **job)[1] == cause


def test_the_report_shows_completions_as_text(tmp_path):
    folder, tokenizer = save_tiny_model(tmp_path / "model", "llama"), make_tokenizer()
    tokenizer.save_pretrained(folder)
    rows = [{"prompt": "w1 w2 w3 w4 w5 <script>alert(1)</script>", "level": 1}]
    job = grpo_job(tmp_path, folder, max_steps=2, num_generations=4 * GROUP, reward_funcs=REWARD)
    train(**job | {"train_file": write_rows(tmp_path / "rows.jsonl", rows)})
    assert main(["report", str(tmp_path / "run")]) == 0
    page = (tmp_path / "run/report.html").read_text()
    ranked = sorted(by_step(read_rollouts(tmp_path / "run"))[-1], key=lambda line: -line["reward"])
    shown = re.findall(r'<div dir="auto">(.*?)</div>', page)
    assert shown[1::2] == [line["completion"] for line in ranked[:5] + ranked[-5:]]
    assert "<script>alert" not in page and "&lt;script&gt;alert" in shown[0] and "Reward" in page
    assert json.loads((tmp_path / "run/run.json").read_text())["files"].count("rollouts.jsonl") == 1

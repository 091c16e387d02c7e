"""A GRPO script: TRL's steps on given rollouts, and the same rollouts on every layout."""

import datetime
import math

import pytest
import torch
import transformers
from trl.chat_template_utils import add_response_schema

from tests.support.chat import template, tokenizer_for
from tests.support.ranks import run_ranks
from tests.support.rollouts import GROUP, by_step, high_words, load, plain_grpo, read_rollouts, with_many_ends
from tests.tasks.test_rewards import calling_model, divide, results
from tests.trl_scripts.scripts import LAYOUTS, STOCK_ZERO_3, Script, asked, build, lora, outcome, prompt, save_models
from truestep.errors import UsageError

CONFIG = {"num_generations": GROUP, "max_completion_length": 10, "learning_rate": 0.05, "lr_scheduler_type": "constant"}
CONFIG |= {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": GROUP}


def row(draw):
    return {"prompt": prompt(draw), "level": draw.randrange(3)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with_many_ends((folder := save_models(tmp_path_factory.mktemp("models"))) / "llama")
    return folder


async def sometimes(completion_ids, trainer_state, **_):
    return [len(trainer_state.log_history) + ids[0] / 10 if len(ids) % 2 else math.nan for ids in completion_ids]


def run(library, folder, output, *, streams=False, chats=False, more=None, **arguments):
    given = {"reward_funcs": high_words} | (more or {})
    if chats:
        torch.manual_seed(0)
        scorer = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "other", num_labels=1)
        given |= {"reward_funcs": [high_words, scorer, sometimes], "peft_config": lora()}
    script = Script(
        "GRPO", (lambda draw: row(draw) | {"prompt": asked(draw)}) if chats else row, CONFIG, streams=streams
    )
    (trainer := build(library, script, folder, output, given, **arguments)).train()
    return outcome(trainer)


@pytest.mark.gpu
def test_every_layout_draws_the_same_rollouts_and_learns_what_plain_pytorch_does(tmp_path, folder):
    recipe = {"beta": 0.3, "num_iterations": 2}
    alone = run_ranks(1, run, "truestep", folder, tmp_path / "alone", streams=True, **recipe)[0]
    lines = read_rollouts(tmp_path / "alone")
    assert list(map(len, by_step(lines))) == [8, 8]  # TRL's batch counts completions
    expected = plain_grpo(load(folder / "llama"), lines, **recipe).state_dict()
    torch.testing.assert_close(alone["weights"], {name: expected[name] for name in alone["weights"]})
    zero = LAYOUTS["zero3"] | {"deepspeed": STOCK_ZERO_3 | {"train_batch_size": 8}}
    found = run_ranks(2, run, "truestep", folder, tmp_path / "zero", streams=True, **recipe, **zero)[0]
    assert [each["completion_ids"] for each in read_rollouts(tmp_path / "zero")] == [x["completion_ids"] for x in lines]
    torch.testing.assert_close(found, alone, rtol=1e-5, atol=1e-5)


def test_ranks_that_share_a_row_need_whole_groups(tmp_path, folder):
    split = {"more": {"sequence_parallel_size": 2}, "per_device_train_batch_size": GROUP // 2}
    with pytest.raises(UsageError, match="completions are no multiple of a prompt's"):
        run_ranks(2, run, "truestep", folder, tmp_path, **split)


def made_up(prompts, trainer):
    """Rollouts that follow from the prompts alone, and so are the same for both libraries."""
    tokenizer = trainer.processing_class
    ids = [tokenizer.apply_chat_template(each, add_generation_prompt=True, return_dict=False) for each in prompts]
    ends = [[10 + (own[-3] + 7 * (n % GROUP) + k) % 40 for k in range(2 + n % GROUP)] for n, own in enumerate(ids)]
    return {"prompt_ids": ids, "completion_ids": [[*each, 3] for each in ends], "logprobs": None}


def test_on_given_rollouts_the_weights_and_logs_are_trls(tmp_path, folder):
    given = {
        "chats": True,
        "more": {"rollout_func": made_up},
        "beta": 0.2,
        "reward_weights": [1, 0.3, 2],
        "max_steps": 3,
    }
    given |= {"shuffle_dataset": False, "eval_strategy": "no", "loss_type": "grpo", "log_completions": True}
    theirs, ours = (run_ranks(1, run, name, folder, tmp_path / name, **given)[0] for name in ("trl", "truestep"))
    for line in theirs["history"]:  # only a sampler knows that, and this function gives none
        line.pop("entropy", None)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert not math.isnan(ours["history"][0]["rewards/other/mean"])
    assert (tmp_path / "truestep/completions/completions_00003.parquet").exists()


def seen_by_functions(library, folder, output):
    seen = []

    def generated(prompts, trainer):
        seen.append(trainer.model.generation_config.eos_token_id)
        return made_up(prompts, trainer)

    def dated(day, completion_ids, **_):
        seen.extend(day)
        return list(map(len, completion_ids))

    def dated_row(draw):
        turns = [turn | {"tool_calls": None} for turn in asked(draw)]
        return {"prompt": turns, "day": datetime.date(2020, 1, 1) + datetime.timedelta(draw.randrange(999))}

    script, given = Script("GRPO", dated_row, CONFIG), {"reward_funcs": dated, "rollout_func": generated}
    more = {"max_steps": -1, "per_device_train_batch_size": 8 * GROUP, "eval_strategy": "no"}
    build(library, script, folder, output, given, **more).train()
    return seen


def test_functions_see_trls_rows_in_trls_order_over_two_epochs(tmp_path, folder):
    theirs, ours = (run_ranks(1, seen_by_functions, name, folder, tmp_path / name)[0] for name in ("trl", "truestep"))
    assert ours == theirs and theirs[0]


def test_without_vllm_the_loss_has_no_cut_off_as_in_trl(tmp_path, folder):
    found = run_ranks(1, run, "truestep", folder, tmp_path, top_k=5, eval_strategy="no", max_steps=2)[0]["weights"]
    expected = plain_grpo(load(folder / "llama"), read_rollouts(tmp_path)).state_dict()
    torch.testing.assert_close(found, {name: expected[name] for name in found})


def with_tools(folder):
    tokenizer = calling_model(folder / "llama")
    tokenizer.chat_template += "{{ mood if add_generation_prompt }}"
    tokenizer.response_template = add_response_schema(tokenizer_for(template("qwen3"), [])).response_template
    given = {"reward_funcs": results, "tools": [divide], "processing_class": tokenizer}
    script = Script("GRPO", lambda _: {"prompt": [{"role": "user", "content": "Well?"}]}, CONFIG)
    more = {"max_completion_length": 300, "max_steps": 1, "chat_template_kwargs": {"mood": "Calmly:"}}
    build("truestep", script, folder, folder / "run", given, **more, eval_strategy="no").train()
    lines = (line for line in read_rollouts(folder / "run") if "completion_mask" in line)
    return [tokenizer.decode(line["completion_ids"]) for line in lines]


def test_the_templates_options_hold_after_a_tools_result(tmp_path):
    texts = run_ranks(1, with_tools, tmp_path)[0]
    cues = [text.count("</tool_response><|im_end|>\n<|im_start|>assistant\nCalmly:") for text in texts]
    assert any(cues) and cues == [text.count("<|im_start|>assistant") for text in texts]


def resumed_from_trl(folder, output):
    script, more = Script("GRPO", row, CONFIG), {"num_iterations": 2, "eval_strategy": "no", "max_steps": 2}
    for library, start in (("trl", None), ("truestep", str(output / "checkpoint-1"))):
        saves = {"save_strategy": "steps", "save_steps": 1}
        build(library, script, folder, output, {"reward_funcs": high_words}, **more, **saves).train(start)


def test_trls_checkpoint_in_the_middle_of_a_round_is_refused(tmp_path, folder):
    with pytest.raises(UsageError, match="a multiple of num_iterations, 2"):
        run_ranks(1, resumed_from_trl, folder, tmp_path)

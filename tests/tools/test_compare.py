"""`truestep compare`, and `generate --num_return_sequences` with a reward model."""

import json
import shutil

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

from tests.inference.commands import own_completions, read_rows, run_command, try_command
from tests.report.test_report import Page, report
from tests.support import words
from tests.support.chat import TOOLS, assistant, call, template, tokenizer_for, user
from tests.support.jobs import flags, train
from tests.support.models import save_tiny_model, text_rows, write_rows
from tests.support.pairs import answer_log_probability, pair_rows, score
from tests.support.ranks import try_ranks
from tests.support.rollouts import REWARD, grpo_job, prompt_rows
from tests.tasks.test_embedding import TRIPLETS, make_rows
from truestep.cli.main import main
from truestep.tasks.answer_scores import Answer, Question, scores_of
from truestep.tools.compare.intervals import difference, mean_score

MARKUP = "<script>alert(1)</script>"
TEST = [{"prompt": f"w{number} w90", "completion": "w1 w2"} for number in range(40, 52)]
TEST[7] = {"prompt": f"{MARKUP} w90", "completion": "w8 w9 w10"}


def try_compare(folder, *models, rows, **settings):
    settings |= {"test_file": write_rows(folder / "test.jsonl", rows), "output_file": folder / "page.html"}
    (outcome,) = try_ranks(1, main, ["compare", *map(str, models), *flags(**settings)])
    assert not outcome.error, outcome.output
    return outcome.exit_code or outcome.value, outcome.output


def compared(folder, *models, rows, **settings):
    code, output = try_compare(folder, *models, rows=rows, **settings, json=True)
    assert code == 0, output
    found = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    return [(run["verdict"], {each["metric"]: each for each in run["metrics"]}) for run in found["runs"]], found


@pytest.fixture(scope="module")
def tuned(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("tuned")
    rows = write_rows(root / "a.jsonl", [{"prompt": f"w{n} w90", "completion": "w1 w2"} for n in range(42)])
    job = {"max_steps": 25, "learning_rate": 0.03, "validation_file": rows, "sample_prompts": rows, "eval_steps": 25}
    train(model_name_or_path=tiny_model("llama"), train_file=rows, output_dir=root / "run", **job)
    return root / "run"


@pytest.mark.gpu
@pytest.mark.quick
def test_a_tuned_model_is_better_and_a_copy_is_too_close_to_tell(tiny_model, tuned, tmp_path):
    base, copy = tiny_model("llama"), shutil.copytree(tiny_model("llama"), tmp_path / "copy")
    ((verdict, scores), (copys, _)), found = compared(tmp_path, base, tuned, copy, rows=TEST, max_new_tokens=6)
    assert (verdict, copys) == ("better", "too close to tell")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    for key, folder in {"base": base, "value": tuned}.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        with torch.no_grad():
            sums, counts = zip(*(answer_log_probability(model, tokenizer, *row.values()) for row in TEST), strict=True)
        assert scores["loss"][key] == pytest.approx(
            -float(sum(sums)) / sum(counts), rel=2e-2 if torch.cuda.is_available() else 1e-5
        )
    assert (scores["exact_match"]["base"], scores["exact_match"]["value"]) == (0, pytest.approx(11 / 12))
    assert scores["stops"]["value"] == 1 and scores["loss"]["low"] < scores["loss"]["high"] < 0
    assert any("2 of the 12 test rows are also in the training data" in notice for notice in found["notices"])
    page = Page(tmp_path / "page.html")
    assert MARKUP in page.text and "script" not in dict(page.elements)
    assert own_completions(base, [TEST[0]["prompt"]], 6)[0].strip() in page.text


def test_the_rows_that_got_worse_come_first(tiny_model, tuned, tmp_path):
    code, output = try_compare(tmp_path, tuned, tiny_model("llama"), rows=TEST, max_new_tokens=6)
    assert code == 0 and f"against {tuned}: worse" in output, output
    text = Page(tmp_path / "page.html").text
    assert text.index(MARKUP) > max(text.index(row["prompt"]) for row in TEST[:7] + TEST[8:])


def test_rewards_and_a_reward_models_win_rate(tiny_model, tmp_path):
    base, judge, rows = tiny_model("llama"), tiny_model("llama", labels=1), prompt_rows(12, seed=1)
    train(**grpo_job(tmp_path, base, max_steps=2, learning_rate=1))
    given = {"reward_funcs": REWARD, "reward_model": judge, "max_new_tokens": 4}
    ((_, scores),), _ = compared(tmp_path, base, tmp_path / "run", rows=rows, **given)
    assert set(scores) == {"stops", "rewards/high_words", "win_rate"}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    tokenizer, prompts = transformers.AutoTokenizer.from_pretrained(judge), [row["prompt"] for row in rows]
    with torch.no_grad():
        old, new = (
            np.array([float(score(model, tokenizer, *pair)) for pair in zip(prompts, answers, strict=True)])
            for answers in (own_completions(folder, prompts, 4) for folder in (base, tmp_path / "run"))
        )
    assert (old != new).any() and scores["win_rate"]["value"] == pytest.approx(np.mean((new > old) + (new == old) / 2))


@pytest.mark.parametrize(
    ("task", "metric"),
    [
        ("classification", "accuracy"),
        ("dpo", "loss"),
        ("reward", "accuracy"),
        ("tagging", "f1"),
        ("seq2seq", "loss"),
        ("embedding", "loss"),
    ],
)
def test_a_task_has_the_scores_of_its_own_evaluation(tiny_model, tmp_path, task, metric):
    texts = {"text_columns": ["first", "second"]}
    base, training, rows, own = {
        "classification": lambda: (tiny_model("bert", head=False), text_rows(9), text_rows(14, 1), texts),
        "dpo": lambda: (tiny_model("llama"), pair_rows(9), pair_rows(14, 1), {"task": "dpo"}),
        "reward": lambda: (tiny_model("llama"), pair_rows(9), pair_rows(14, 1), {"task": "reward"}),
        "tagging": lambda: (words.save_model(tmp_path / "m", "bert"), words.sentences(9), words.sentences(14, 1), {}),
        "seq2seq": lambda: (words.save_model(tmp_path / "m", "t5"), words.pairs(9), words.pairs(14, 1), {}),
        "embedding": lambda: (tiny_model("bert", head=False), TRIPLETS, make_rows(TRIPLETS[0], 24, 1), {}),
    }[task]()  # fmt: skip
    files = {"train_file": write_rows(tmp_path / "a.jsonl", training), "validation_file": tmp_path / "test.jsonl"}
    write_rows(files["validation_file"], rows)
    train(model_name_or_path=base, output_dir=tmp_path / "run", max_steps=2, learning_rate=0.01, **files, **own)
    short = {"max_new_tokens": 4} if task in ("dpo", "seq2seq") else {}
    ((_, scores),), _ = compared(tmp_path, base, tmp_path / "run", rows=rows, **short)
    expected = json.loads((tmp_path / "run/eval_results.json").read_text())[f"eval_{metric}"]
    assert scores["loss"]["base"] != scores["loss"]["value"] and scores[metric]["verdict"]
    if task != "embedding":  # whose loss depends on which rows share a batch
        assert scores[metric]["value"] == pytest.approx(expected, rel=1e-5)


def test_runs_on_preferences_are_compared_against_their_start_or_on_other_rows(tiny_model, tmp_path):
    job = {"model_name_or_path": tiny_model("llama"), "train_file": write_rows(tmp_path / "a.jsonl", pair_rows(9))}
    rows, runs = pair_rows(14, 1), [tmp_path / "a", tmp_path / "b"]
    job |= {"task": "dpo", "max_steps": 2, "validation_file": write_rows(tmp_path / "b.jsonl", rows)}
    for run, rate in zip(runs, (0.01, 0.02), strict=True):
        train(**job, output_dir=run, learning_rate=rate)
    ((_, scores),), _ = compared(tmp_path, *runs, rows=rows, max_new_tokens=4)
    expected = [json.loads((run / "eval_results.json").read_text())["eval_loss"] for run in runs]
    assert [scores["loss"]["base"], scores["loss"]["value"]] == pytest.approx(expected, rel=1e-5)
    assert scores["stops"]["rows"] == sum(len(row["chosen"].split()) < 4 for row in rows)
    ((_, scores),), _ = compared(tmp_path, *runs, rows=TEST, max_new_tokens=4)
    assert scores["loss"]["base"] > 2 and "exact_match" in scores


def test_an_answer_that_is_marked_bad_is_nothing_to_match(tiny_model, tuned, tmp_path):
    rows = [row | {"label": number % 3 > 0} for number, row in enumerate(TEST)]
    for task, expected in (("kto", (8, 7 / 8)), (None, (12, 11 / 12))):  # to SFT such a label means nothing
        ((_, scores),), _ = compared(tmp_path, tiny_model("llama"), tuned, rows=rows, max_new_tokens=6, task=task)
        assert (scores["exact_match"]["rows"], scores["exact_match"]["value"]) == expected


def test_a_run_on_rollouts_is_asked_as_it_was_trained(tmp_path):
    tokenizer = tokenizer_for(template("qwen3_5_think"), ["<|im_start|>", "<|im_end|>"])
    base = save_tiny_model(tmp_path / "base", "llama", vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(base)
    train(**grpo_job(tmp_path, base, max_steps=1, learning_rate=0, use_chat_template=False))
    rows = prompt_rows(2)
    compared(tmp_path, base, tmp_path / "run", rows=rows, max_new_tokens=6)
    page = Page(tmp_path / "page.html").text
    assert all(each.strip() in page for each in own_completions(base, [row["prompt"] for row in rows], 6))
    rows = [{"messages": [user("Oslo?"), call("Oslo")], "tools": TOOLS}]  # which this template writes as XML
    ((_, scores),), found = compared(tmp_path, base, base, rows=rows, max_new_tokens=2)
    assert "valid_tool_calls" not in scores and any("Tool calls are not scored" in each for each in found["notices"])


@pytest.mark.quick
def test_the_interval_is_scipys_paired_bootstrap():
    generator = np.random.default_rng(0)
    old = generator.normal(size=200) * 10
    new = old + generator.normal(0.3, size=200)
    found = difference("reward", mean_score(old), mean_score(new))
    expected = scipy.stats.bootstrap((new - old,), np.mean, method="percentile", rng=0).confidence_interval
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=0.02) and found.verdict == "better"
    assert difference("reward", mean_score(old[:5]), mean_score(old[:5] + 1)).verdict == "too close to tell"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("expected", "function", "is_valid", "matches"),
    [
        (call("Oslo"), {"arguments": {"city": "Oslo"}, "name": "weather"}, True, True),
        (call("Oslo"), {"name": "weather", "arguments": {"city": "Rome"}}, True, False),
        (call("Oslo"), {"name": "weather", "arguments": {}}, False, False),
        (call("Oslo"), {"name": "climate", "arguments": {"city": "Oslo"}}, False, False),
        (call("Oslo"), None, False, False),
        (assistant("No"), None, np.nan, True),
        (assistant("No"), {"name": "weather", "arguments": {"city": "Oslo"}}, np.nan, False),
    ],
)
def test_tool_calls(expected, function, is_valid, matches):
    text = f"<tool_call>\n{json.dumps(function)}\n</tool_call>" if function else "No"
    scores = scores_of(Question([], TOOLS, expected, {}), Answer(text, True, [], []))
    np.testing.assert_equal([scores["valid_tool_calls"], scores["matching_tool_calls"]], [is_valid, matches])


def test_any_of_a_rows_answers_matches(tiny_model, tuned, tmp_path):
    rows = [{"prompt": row["prompt"], "answer": ["w9", "w1 w2"]} for row in TEST[:3]]
    ((_, scores),), _ = compared(tmp_path, tiny_model("llama"), tuned, rows=rows, max_new_tokens=6)
    assert scores["exact_match"]["value"] == 1


def test_settings_for_answers_are_refused_where_there_are_none(tiny_model, tmp_path):
    code, output = try_compare(tmp_path, *[tiny_model("llama")] * 2, rows=TEST, generate=False, reward_funcs=REWARD)
    assert code == 2 and "--reward_funcs is for a language model's answers" in output


def test_the_report_has_a_baselines_scores_and_a_runs_samples(tiny_model, tuned):
    baseline, rows = tuned.with_name("baseline"), tuned.with_name("a.jsonl")
    train(model_name_or_path=tiny_model("llama"), validation_file=rows, do_train=False, output_dir=baseline)
    text = report(baseline, tuned).text
    loss = json.loads((baseline / "eval_results.json").read_text())["eval_loss"]
    assert f"Last eval_loss {loss:.4g}" in text and "none: a baseline" in text and "w0 w90 w1 w2" in text


def test_samples_that_a_reward_model_ranks_are_pairs_to_train_on(tiny_model, tmp_path):
    base, judge = tiny_model("llama"), tiny_model("llama", labels=1)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in prompt_rows(5)])
    job = {"model_name_or_path": base, "input_file": prompts, "temperature": 1, "max_new_tokens": 5}
    for ranks, size in ((1, 8), (2, 2)):
        output_file = tmp_path / f"{ranks}.jsonl"
        run_command("generate", ranks, **job, num_return_sequences=3, batch_size=size, output_file=output_file)
    assert (samples := read_rows(tmp_path / "1.jsonl")) == read_rows(tmp_path / "2.jsonl")
    assert [len(set(row["completions"])) for row in samples] == [3] * 5
    run_command("predict", model_name_or_path=judge, input_file=output_file, output_file=tmp_path / "pairs.jsonl")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge)
    for row in read_rows(tmp_path / "pairs.jsonl"):
        with torch.no_grad():
            rewards = [float(score(model, tokenizer, row["prompt"], text)) for text in row["completions"]]
        assert row["rewards"] == pytest.approx(rewards, abs=1e-5)
        assert [row["chosen"], row["rejected"]] == [
            row["completions"][pick(rewards)] for pick in (np.argmax, np.argmin)
        ]
    job = {"train_file": tmp_path / "pairs.jsonl", "output_dir": tmp_path / "run", "max_steps": 1}
    assert "dpo with" in train(model_name_or_path=base, **job)
    code, output = try_command("generate", model_name_or_path=base, prompt="w1", num_return_sequences=2)
    assert code == 2 and "Give --temperature 1" in output


def test_the_test_file_is_read_by_its_own_flags_when_it_is_looked_for_in_training(tiny_model, tuned, tmp_path):
    (rows := tmp_path / "test.txt").write_text(
        "prompt~completion\n" + "".join(f"w{n} w90~w1 w2\n" for n in range(39, 51))
    )
    given = flags(test_file=rows, file_format="csv", delimiter="~", generate=False, output_file=tmp_path / "page.html")
    (outcome,) = try_ranks(1, main, ["compare", str(tiny_model("llama")), str(tuned), *given])
    assert "3 of the 12 test rows are also in the training data" in outcome.output, outcome.output


def test_an_encoder_decoders_rouge_is_that_of_its_own_evaluation(tmp_path):
    base, rows = words.save_model(tmp_path / "m", "t5"), words.pairs(14, 1)
    rows = [row | {"target": f"{rows[0]['target']} {row['target']}"} for row in rows]  # a start that is soon learned
    files = {"train_file": write_rows(tmp_path / "a.jsonl", rows), "validation_file": tmp_path / "a.jsonl"}
    job = {"max_steps": 30, "learning_rate": 0.02, "predict_with_generate": True, "generation_max_length": 8}
    train(model_name_or_path=base, output_dir=tmp_path / "run", **files, **job)
    ((_, scores),), _ = compared(
        tmp_path, base, tmp_path / "run", rows=rows, predict_with_generate=True, generate=False
    )
    expected = json.loads((tmp_path / "run/eval_results.json").read_text())["eval_rouge1"]
    assert scores["rouge1"]["value"] == pytest.approx(expected) and expected > 0

"""`truestep data`."""

import json
import subprocess
import sys

import pytest

from truestep.cli.data import run

pytestmark = pytest.mark.quick

WITHOUT_TORCH = "import sys; from truestep.cli.data import run; run(sys.argv[1:]); assert 'torch' not in sys.modules"


def test_json_without_a_model_needs_no_torch(write):
    train, validation = write("a.csv", "text,label\none,a\n\ntwo,b\nthree,b\n"), write("b.csv", "text,label\nx,b\n")
    command = [sys.executable, "-c", WITHOUT_TORCH, "--json", train, "--validation_file", validation]
    summary = json.loads(subprocess.check_output(command, timeout=60))
    assert (summary["format"], summary["rows"], summary["columns"]) == ("csv", 3, ["text", "label"])
    assert (summary["label_counts"], summary["validation"]["label_counts"]) == ({"a": 1, "b": 2}, {"a": 0, "b": 1})
    assert any("1 row skipped as blank (line 3)" in notice for notice in summary["notices"])


def test_columns_are_shown_where_the_task_is_unclear(write, capsys):
    assert run([write("a.jsonl", [{"a": "x", "b": "y", "c": "z"}])]) == 0
    shown = capsys.readouterr().out
    assert "a, b, c" in shown and "--text_columns" in shown


def test_the_data_cannot_steer_the_terminal(write, capsys):
    run([write("a.jsonl", [{"text": "\x1b[2J[bold]a\rb", "label": "\x1b]0;x\x07", "\x1b[31m": 1}])])
    shown = capsys.readouterr().out
    assert r"\x1b[2J[bold]a\rb" in shown
    assert shown.replace("\n", "").isprintable()


@pytest.fixture
def model(gpt, tmp_path):
    from transformers import GPT2Config

    gpt.save_pretrained(tmp_path / "model")
    GPT2Config(vocab_size=len(gpt), bos_token_id=0, eos_token_id=1).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def test_with_a_model_lengths_and_labelled_tokens_are_shown(write, gpt, model, capsys):
    rows = [{"prompt": "the cat sat " * 10, "completion": "no"}, {"prompt": "why?", "completion": "yes"}]
    arguments = [write("a.jsonl", rows), "--model_name_or_path", model, "--max_seq_length", "12"]
    run(arguments)
    assert "  why?\n  [[yes</s>]]\n" in capsys.readouterr().out
    run([*arguments, "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["examples"], summary["truncated"], summary["without_labelled_tokens"]) == (2, 1, 1)
    assert summary["lengths"]["max"] == len(gpt(rows[0]["prompt"])["input_ids"] + gpt("no</s>")["input_ids"])

"""The tutorial's own code blocks, in their order, with a tiny random model in place of the real one."""

import csv
import itertools
import json
import os
import re
import runpy
import shlex
import signal
import string
import threading
import urllib.request
from http.server import HTTPServer
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import transformers
import yaml
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support.jobs import read_json, read_lines, read_steps
from tests.support.models import SPECIAL, make_tokenizer, save_tiny_model
from tests.support.ranks import run_ranks, try_ranks
from truestep.cli.main import main

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text()
FILES = dict(re.findall(r"as `([\w.]+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL))
COMMANDS = [
    shlex.split(line) for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL) for line in block.splitlines()
]
STOP = 3


def run(*commands):
    for program, *arguments in commands:
        if program == "python":
            runpy.run_path(*arguments, run_name="__main__")
        else:
            assert program == "truestep" and main(arguments) == 0, arguments


def run_until_ctrl_c(command):
    steps = itertools.count(1)
    register_optimizer_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT) if next(steps) == STOP else None)
    return main(command[1:])


def serve_one_request(command, url, text):
    """The server gets a free port in place of its own, and the request follows it there."""
    answers, bind = [], HTTPServer.server_bind

    def bind_to_a_free_port(server):
        assert url == "http://{}:{}".format(*server.server_address) and server.server_address[0] == "127.0.0.1"
        server.server_address = ("127.0.0.1", 0)
        bind(server)

    def answer_once(server):
        threading.Thread(target=server.handle_request, daemon=True).start()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{server.server_port}", text.encode(), timeout=60) as response:
            answers.append(json.load(response))

    with mock.patch.multiple(HTTPServer, server_bind=bind_to_a_free_port, serve_forever=answer_once):
        run(command)
    return answers[0]


def within(folder, function, *args):
    os.chdir(folder)
    return function(*args)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def spelling_tokenizer():
    """The tiny one, with letters in place of its words, so that it knows English."""
    tokenizer, letters = make_tokenizer(encoder=True, token_types=True), string.ascii_letters + string.digits
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *letters])}
    tokenizer.backend_tokenizer.model = tokenizers.models.BPE(vocabulary, [], unk_token="<unk>")
    return tokenizer


def test_it_takes_a_csv_to_a_served_model(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    job = yaml.safe_load(FILES["topics.yaml"])
    stand_in = save_tiny_model(tmp_path / job["model_name_or_path"], "bert", head=False)  # it wins over the Hub's name
    spelling_tokenizer().save_pretrained(stand_in)
    folder = tmp_path / job["output_dir"]
    make_data, data, train, resume, report, export, predict, serve, curl = COMMANDS

    run_ranks(1, within, tmp_path, run, make_data, data)
    training, held_out = read_csv(tmp_path / "train.csv"), read_csv(tmp_path / "test.csv")
    assert len({row["text"] for row in training + held_out}) == len(training) + len(held_out)

    (stopped,) = try_ranks(1, within, tmp_path, run_until_ctrl_c, train)
    assert read_json(folder / "run.json")["status"] == "stopped" and (folder / f"checkpoint-{STOP}").is_dir()
    run_ranks(2, within, tmp_path, run, resume)
    record, epochs = read_json(folder / "run.json"), job["num_train_epochs"]
    assert (record["status"], record["layout"]["zero_stage"]) == ("finished", 2)
    assert f"checkpoint-{STOP}" in stopped.output
    assert sum(step["examples"] for step in read_steps(folder)) == epochs * len(training)
    assert sum("eval_accuracy" in line for line in read_lines(folder)) == epochs

    run_ranks(1, within, tmp_path, run, report, export, predict)
    assert "Stops and resumes" in (folder / "report.html").read_text()
    program, option, text, url = curl
    assert (program, option) == ("curl", "--data")
    (served,) = run_ranks(1, within, tmp_path, serve_one_request, serve, url, text)

    classify = transformers.pipeline("text-classification", str(tmp_path / "model"), device="cpu")
    (expected,) = classify(text)
    assert served == {"prediction": expected["label"], "score": pytest.approx(expected["score"], abs=6e-4)}
    labelled, expected = read_csv(tmp_path / "labelled.csv"), classify([row["text"] for row in held_out])
    assert [row["prediction"] for row in labelled] == [row["label"] for row in expected]
    assert [float(row["score"]) for row in labelled] == pytest.approx([row["score"] for row in expected], abs=1e-4)

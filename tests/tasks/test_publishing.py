"""The model card, and the upload to a Hub of the tests' own."""

import html
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading

import huggingface_hub
import markdown_it
import pytest

from tests.support.hub import COMMANDS, start_hub
from tests.support.jobs import flags, read_json, train
from tests.support.models import text_rows, write_rows
from truestep.cli.main import main
from truestep.jobs.publishing.publisher import _for_others

LABELS = ["<script>alert(1)</script>", "`` [x](http://a.example) ![y](z)", "a | b\n---\n# c"]


@pytest.fixture
def job(tmp_path, tiny_model):
    rows = [{"text": row["first"], "label": LABELS[row["label"]]} for row in text_rows(12)]
    files = {"train_file": write_rows(tmp_path / "```<b>*a*: 'x.jsonl", rows), "output_dir": tmp_path / "run"}
    return files | {"model_name_or_path": tiny_model("bert", head=False), "max_steps": 2, "learning_rate": 0.02}


def rendered(folder):
    """The front matter, the page's tags, and the text of its code."""
    card = huggingface_hub.ModelCard.load(folder / "README.md")
    page = markdown_it.MarkdownIt("commonmark").enable("table").render(card.text)
    code = map(html.unescape, re.findall(r"<code[^>]*>(.*?)</code>", page, re.DOTALL))
    return card.data.to_dict(), set(re.findall(r"<(\w+)", page)), list(code)


def test_the_card_tells_the_run_and_users_text_stays_text(job, tmp_path):
    run, data = job["output_dir"], job["train_file"]
    train(2, **job, validation_file=data, test_file=data, save_steps=1, token="hf_madeup")
    metadata, tags, code = rendered(run)
    assert metadata == {"library_name": "transformers", "tags": ["truestep"], "truestep_mixed_precision": "no"}
    assert tags == {"h1", "h2", "ul", "li", "p", "code", "pre"}
    assert str(tmp_path.parent) not in (run / "README.md").read_text()
    assert {data.name, job["model_name_or_path"].name, *(label.replace("\n", r"\n") for label in LABELS)} <= set(code)
    scores = read_json(run / "eval_results.json") | read_json(run / "test_results.json") | {"learning_rate": 0.02}
    assert {name: float(code[code.index(name) + 1]) for name in scores} == pytest.approx(scores, rel=1e-5)
    command = shlex.split(next(text for text in code if text.startswith("truestep train")))
    typed = read_json(run / "run.json")["command"]
    assert command == [word.rpartition("/")[2] for word in typed] and "hf_madeup" not in (run / "README.md").read_text()

    shutil.copytree(run / "checkpoint-2", tmp_path / "moved")
    for name, source in {"final": run, "early": run / "checkpoint-1", "alone": tmp_path / "moved"}.items():
        assert main(["export", str(source), "--output_dir", str(tmp_path / name)]) == 0
    assert (tmp_path / "final/README.md").read_text() == (run / "README.md").read_text()
    assert {"eval_loss", "test_loss", "1 of 2"} & set(rendered(tmp_path / "early")[2]) == {"1 of 2"}
    assert {"eval_loss", "test_loss"} & set(rendered(tmp_path / "alone")[2]) == {"eval_loss"}


def test_only_an_unedited_card_is_replaced(job):
    card = job["output_dir"] / "README.md"
    train(**job)
    train(**job | {"max_steps": 3})
    assert "3 of 3" in card.read_text()
    card.write_text(edited := card.read_text().replace("tags:", "license: mit\ntags:"))
    assert "has been edited, so it is kept" in train(**job, overwrite_output_dir=True)
    assert card.read_text() == edited


@pytest.fixture
def hub(tmp_path):
    (server, environment), log = start_hub(tmp_path), tmp_path / "log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    with (
        server,
        log.open("a") as errors,
        subprocess.Popen([sys.executable, "-c", COMMANDS], stderr=errors, **pipes) as process,
    ):

        def push(code, message, **settings):
            log.write_text("")
            words = ["train", "--push_to_hub", *flags(compile="off", report_to="none", **settings)]
            print(json.dumps(words), file=process.stdin, flush=True)
            assert (process.stdout.readline(), message in log.read_text()) == (f"{code}\n", True), log.read_text()

        server.push, server.process = push, process
        yield server
        server.shutdown()


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_upload_from_its_check_to_its_retry(job, hub, tmp_path):
    run = job["output_dir"]
    hub.push(2, "needs an access token", **job)
    hub.push(2, "cannot name a repository", **job, token="writer", hub_model_id="a/b/c")
    hub.private = False
    hub.push(2, "a token with write access", **job, token="reader", hub_model_id="me/run")
    job |= {"token": "writer"}
    hub.push(2, "exists and is public", **job)
    assert not run.exists()

    run.mkdir()
    for name in ("README.md", "secrets.json"):
        (run / name).write_text("mine")
    hub.private, hub.fault = None, lambda: "Out of storage"
    hub.push(1, "Out of storage. The model is safe in", **job)
    finished, stalled = contents(run), threading.Event()
    hub.fault = lambda: (hub.process.send_signal(signal.SIGTERM), stalled.wait(60))
    hub.push(143, "The upload was stopped", **job)
    stalled.set()
    hub.fault, hub.files = None, {"adapter_config.json": b"earlier", "notes.txt": b"theirs"}
    hub.push(0, f"uploaded to {hub.url}/me/run", **job)
    assert hub.private and contents(run) == finished and finished["README.md"] == b"mine"
    model = {
        name: finished[name] for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    }
    assert hub.files == model | {"notes.txt": b"theirs", "README.md": hub.files["README.md"]}
    assert b"2 of 2" in hub.files["README.md"] and b"writer" not in hub.files["README.md"]

    (run / "README.md").write_bytes(edited := hub.files["README.md"] + b"My notes")
    hub.push(0, "has been edited", **job)
    (run / "README.md").unlink()
    hub.push(0, "me/run keeps its own README.md", **job | {"max_steps": 3})
    assert hub.files["README.md"] == edited
    assert hub.files["model.safetensors"] == (run / "model.safetensors").read_bytes() != model["model.safetensors"]

    hub.private, hub.files = None, {}
    hub.push(0, "uploaded to", **job | {"output_dir": tmp_path / "adapter"}, lora_r=1, hub_private_repo=False)
    assert not hub.private and "adapter_config.json" in hub.files
    assert [name for name, content in hub.files.items() if bytes(tmp_path.parent) in content] == []


@pytest.mark.parametrize(("base", "name"), [("/x/gpt2", None), (f"/models--me--base/snapshots/{'a' * 40}", "me/base")])
def test_an_uploaded_adapter_names_no_base_but_its_own(tmp_path, base, name):
    (config := tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    assert json.loads(_for_others(config))["base_model_name_or_path"] == name

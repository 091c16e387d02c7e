"""A task is one folder and one line: every command then knows it."""

import csv
import json

import pytest
import torch
import transformers

from tests.inference.commands import read_rows, try_command
from tests.support.jobs import flags, read_steps
from tests.support.models import text_rows
from tests.support.ranks import run_ranks
from truestep.cli.main import main
from truestep.cli.verify import build_parser
from truestep.config.resolve import resolve_job
from truestep.tasks import registry
from truestep.tools import worker
from truestep.tools.verify.compare import verify
from truestep.tools.verify.plan import make_plan

LINE = "tests.tasks.rating:Rating"
ROWS = [{"text": row["first"], "stars": 1 + n % 10, "votes": 1 + n % 3} for n, row in enumerate(text_rows(12))]


def registered(function, *arguments):
    registry.TASKS.append(LINE)
    return function(*arguments)


def main_with_it(arguments):
    return registered(main, arguments)


def command(name, ranks=1, **settings):
    code, output = try_command(name, ranks, entry=main_with_it, **settings)
    assert code == 0, output
    return output


def ratings(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return torch.cat([10 * model(**tokenizer(row["text"], return_tensors="pt")).logits[0].sigmoid() for row in ROWS])


@pytest.fixture
def job(tmp_path, tiny_model):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([ROWS[0].keys(), *(row.values() for row in ROWS)])
    return {"model_name_or_path": tiny_model("bert", labels=1), "train_file": tmp_path / "rows.csv"}


@pytest.mark.quick
def test_data_infers_it_and_its_flag_belongs_to_it(job):
    shown = json.loads(command("data", **job, json=True).splitlines()[-1])
    assert (shown["task"], shown["examples"], shown["example"]["label"]) == ("rating", 12, 0.2)
    code, output = try_command("data", entry=main_with_it, **job, most_stars=10, task="sft")
    assert code == 2 and "--most_stars is for rating" in output


def test_it_trains_on_its_own_loss_and_predicts(tmp_path, job):
    run, layout = tmp_path / "run", {"zero_stage": 2, "compile": "off", "mixed_precision": "no"}
    command("train", 2, **job, **layout, most_stars=10, global_batch_size=12, max_steps=2, output_dir=run)
    stars, votes = (torch.tensor([row[name] for row in ROWS]) for name in ("stars", "votes"))
    first_loss = (votes * ((ratings(job["model_name_or_path"]) - stars) / 10).square()).sum() / votes.sum()
    assert read_steps(run)[0]["loss"] == pytest.approx(first_loss.item(), rel=1e-5)
    command("predict", model_name_or_path=run, input_file=job["train_file"], output_file=tmp_path / "out.jsonl")
    assert [row["rating"] for row in read_rows(tmp_path / "out.jsonl")] == pytest.approx(
        ratings(run).tolist(), rel=1e-5
    )


def test_verify_checks_it(tmp_path, job, monkeypatch):
    def start(ranks, *arguments):
        return run_ranks(ranks, registered, worker.call, *arguments)[0]

    monkeypatch.setattr(registry, "TASKS", [*registry.TASKS, LINE])
    stated, _ = build_parser().parse(flags(**job, most_stars=10, num_processes=2, compile="off", global_batch_size=4))
    rows, cause = verify(make_plan(resolve_job(stated, None), None, tmp_path), start, print)
    assert cause is None and all(row.difference is not None and row.agrees for row in rows)

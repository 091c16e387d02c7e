"""The manual's examples run, and its links lead somewhere."""

import csv
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.support.jobs import read_steps
from tests.support.models import text_rows
from tests.support.ranks import run_ranks
from truestep.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_in(folder, arguments):
    os.chdir(folder)
    return main(arguments)


def test_the_readmes_commands_take_a_csv_to_predictions(tmp_path, tiny_model):
    (tmp_path / "bert-base-cased").symlink_to(tiny_model("bert", head=False))  # a folder wins over the Hub's name
    with (tmp_path / "reviews.csv").open("w", newline="") as file:
        rows = [(row["first"], ["bad", "good"][row["label"]]) for row in text_rows(24, classes=2)]
        csv.writer(file).writerows([("text", "label"), *rows])
    commands = [
        line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("truestep")
    ]
    assert len(commands) == 6
    for command in commands:
        assert run_ranks(1, run_in, tmp_path, shlex.split(command)[1:]) == [0], command
    assert (tmp_path / "runs/reviews/report.html").exists()
    assert len((tmp_path / "labels.csv").read_text().splitlines()) == 25


def run_script(folder, code):
    os.chdir(folder)
    exec(code, {})


def test_the_trial_page_opens_with_a_script_that_learns(tmp_path):
    run_ranks(2, run_script, tmp_path, blocks("docs/trial-api.md", "python")[0])
    steps = read_steps(tmp_path / "runs/regression")
    assert steps[-1]["loss"] < steps[0]["loss"] / 20


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_its_heading(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading

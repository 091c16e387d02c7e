"""What a release trained on, and today's would read otherwise or refuse, still resumes."""

import contextlib
import datetime
import json
import shutil
from pathlib import Path

import pytest

from tests.support.jobs import read_json, read_steps
from tests.support.ranks import try_ranks
from truestep.cli.main import main

RELEASE = Path(__file__).with_name("8272a20")
COMMON = "--lora_r 1 --global_batch_size 2 --compile off --mixed_precision no --report_to none"
# Each run's flags, and what its resume says.
RUNS = {
    "marked": ("--model_name_or_path llama --train_file corrected/marked.jsonl", "read this data otherwise"),
    "dated": ("--model_name_or_path corrected/dated-llama --train_file chat.jsonl", "template's date stays"),
    "pairs": ("--model_name_or_path llama --train_file corrected/pairs.jsonl", "all the same"),
    "joined": ("--model_name_or_path bert --train_file corrected/joined.csv", "resumes as it began"),
    "vision": ("--model_name_or_path corrected/qwen --train_file corrected/tokens.jsonl", "Resuming from"),
}


def train(folder, name, steps, output_dir=None, day=None):
    class Day(datetime.date):
        today = staticmethod(lambda: day)

    if day:
        datetime.date = Day
    words = f"train {COMMON} {RUNS[name][0]} --max_steps {steps} --output_dir {output_dir or f'corrected/{name}'}"
    with contextlib.chdir(folder):
        return main(words.split())


@pytest.fixture
def release(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "release")


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("name", RUNS)
def test_the_run_resumes_with_a_notice_and_then_again(release, name):
    before = read_steps(run := release / "corrected" / name)
    first, second = (try_ranks(1, train, release, name, steps)[0] for steps in (3, 4))
    assert (first.value, second.value) == (0, 0), first.output + second.output
    assert RUNS[name][1] in first.output
    assert read_steps(run)[:2] == before and read_json(run / "run.json")["final_step"] == 4


def test_cells_of_several_labels_stay_classes_only_in_the_run_that_began_so(release):
    assert [try_ranks(1, train, release, "joined", 3, folder)[0].value for folder in (None, "new")] == [0, 0]
    old, new = (read_json(release / folder / "run.json")["identity"] for folder in ("corrected/joined", "new"))
    assert (old["labels"], new["labels"]) == (["bad", "bad|slow", "good", "slow"], ["bad", "good", "slow"])


def test_changed_data_is_still_refused(release):
    path = release / "corrected/marked.jsonl"
    path.write_text(path.read_text().replace("w7", "w8"))
    assert "content has changed" in try_ranks(1, train, release, "marked", 3)[0].output


def test_marking_turns_in_todays_run_is_a_change(release):
    marked = (path := release / "corrected/marked.jsonl").read_text()
    path.write_text(marked.replace(json.dumps({"loss": False})[1:-1], '"loss": true'))
    assert try_ranks(1, train, release, "marked", 1, "new")[0].value == 0
    path.write_text(marked)
    assert "content has changed" in try_ranks(1, train, release, "marked", 2, "new")[0].output


def test_a_dated_template_keeps_the_runs_day(release):
    for steps, day in ((1, datetime.date(2030, 1, 1)), (2, datetime.date(2030, 1, 2))):
        assert try_ranks(1, train, release, "dated", steps, "new", day)[0].value == 0
    assert read_json(release / "new/run.json")["identity"]["the date in the chat template"] == "2030-01-01"
    assert try_ranks(1, train, release, "dated", 1, "other", day)[0].value == 0
    assert read_steps(release / "other")[0]["loss"] != read_steps(release / "new")[0]["loss"]

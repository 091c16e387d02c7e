"""Holding out, several files, overlap and long rows."""

import collections
import json
import random

import pytest

from tests.support.data import prepare
from tests.support.models import WORDS, make_tokenizer, write_rows
from truestep.cli.main import main
from truestep.errors import UsageError

pytestmark = pytest.mark.quick


def labelled(counts, start=0):
    """Sorted by label, and no two alike."""
    labels = [label for label, count in counts.items() for _ in range(count)]
    return [{"text": f"w{n // 90} w{n % 90}", "label": label} for n, label in enumerate(labels, start)]


def tokens(examples):
    return [tuple(example.input_ids.tolist()) for example in examples]


@pytest.fixture
def split(tmp_path):
    def run(*files, **flags):
        paths = [str(write_rows(tmp_path / f"{index}.jsonl", rows)) for index, rows in enumerate(files)]
        return prepare(make_tokenizer(), paths, **flags)

    return run


def test_each_class_gives_its_share_and_keeps_an_example(split):
    data = split(labelled({"a": 200, "b": 50, "c": 10, "d": 1}), validation_split_percentage=20)
    assert collections.Counter(example.target for example in data.eval) == {0: 40, 1: 10, 2: 2}
    assert len(data.train) == 209 and len({*tokens(data.train), *tokens(data.eval)}) == 261


def test_the_split_follows_the_seed_and_not_the_files_order(split):
    def held(rows, seed):
        return set(tokens(split(rows, validation_split_percentage=10, seed=seed).eval))

    rows = labelled({"a": 60, "b": 60})
    assert held(rows, 1) == held(rows[::-1], 1) != held(rows, 2)


@pytest.mark.parametrize("seed", range(5))
def test_identical_rows_stay_on_one_side_also_across_files(split, seed):
    draw = random.Random(seed)
    files = [[{"text": draw.choice(WORDS[:60]), "label": draw.choice("ab")} for _ in range(100)] for _ in range(2)]
    data = split(*files, validation_split_percentage=25, seed=seed)
    assert not set(tokens(data.train)) & set(tokens(data.eval))
    assert len(data.train) + len(data.eval) == 200 and abs(len(data.eval) - 50) <= 5


def test_too_little_to_hold_out_is_refused(split):
    with pytest.raises(UsageError, match="holds out none of 4 examples"):
        split(labelled({"a": 2, "b": 2}), validation_split_percentage=1)


def test_the_classes_come_from_all_files(split):
    data = split(labelled({"good": 3}), labelled({"bad": 2}, 3))
    assert data.label_names == ("bad", "good") and [example.target for example in data.train] == [1, 1, 1, 0, 0]


def test_files_of_different_spellings_are_read_as_each_is_alone(split):
    files = [
        [{"messages": [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]}],
        [{"conversations": [{"from": "human", "value": "w3"}, {"from": "gpt", "value": "w4"}]}],
        [{"instruction": "w5", "input": "w6", "output": "w7"}],
    ]
    assert tokens(split(*files).train) == [tokens(split(rows).train)[0] for rows in files]


def test_weights_are_passes_and_a_part_of_one_moves_on(split):
    data = split(labelled({"a": 4}), labelled({"b": 10}, 4), labelled({"c": 3}, 14), mix_weights=[2, 0.5, 0]).train
    epochs = [collections.Counter(data.epoch_rows(epoch, 0, True).tolist()) for epoch in range(2)]
    assert data.epoch_size == 13 and all(epoch.total() == 13 for epoch in epochs)
    assert epochs[0] + epochs[1] == dict.fromkeys(range(4), 4) | dict.fromkeys(range(4, 14), 1)
    with pytest.raises(UsageError, match="2 values for 1 of"):
        split(labelled({"a": 2, "b": 2}), mix_weights=[1, 1])


@pytest.mark.parametrize("with_model", [False, True])
def test_the_data_command_counts_rows_that_are_also_in_training(tmp_path, tiny_model, capsys, with_model):
    rows = labelled({"a": 10, "b": 10})
    files = {"train_file": rows[:8] + rows[12:], "validation_file": rows[5:12], "test_file": rows[8:12]}
    words = [f"--{flag}={write_rows(tmp_path / f'{flag}.jsonl', own)}" for flag, own in files.items()]
    assert (
        main(["data", *words, "--json", *[f"--model_name_or_path={tiny_model('bert', head=False)}"] * with_model]) == 0
    )
    summary = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [summary[name]["also_in_training"] for name in ("validation", "test")] == [3, 0]
    assert sum(notice.startswith("Warning: ") and "3 of its 7" in notice for notice in summary["notices"]) == 1


def test_long_rows_are_told_with_the_cap_that_keeps_them(split):
    rows = [{"prompt": "w1 " * length, "completion": "w2 " * 9} for length in (20, 30, 50)]
    with pytest.raises(UsageError, match=r"have 30 to 60 tokens, and half have over 40\. --max_seq_length 60 keeps"):
        split(rows, max_length=16)
    (warning,) = [notice for notice in split(rows, max_length=35).notices if notice.startswith("Warning: ")]
    assert "50% of the text to learn from is cut off at 35 tokens" in warning
    assert not any("Warning" in notice for notice in split(rows, max_length=59).notices)

import csv

import pytest

from truestep.data.readers.files import open_table


@pytest.mark.quick(cases=2)
@pytest.mark.parametrize(("name", "count"), [("train.tsv", 3668), ("dev.tsv", 408)])
def test_mrpc_is_unaltered(shared_data, name, count):
    path = shared_data / "mrpc" / name
    lines = path.read_text("utf-8-sig").rstrip("\n").split("\n")[1:]
    assert ["\t".join(row.values.values()) for row in open_table(path)] == lines
    assert len(lines) == count


def test_banking77_is_unaltered(shared_data):
    path = shared_data / "banking77" / "train.csv"
    with path.open(encoding="utf-8", newline="") as file:
        assert [row.values for row in open_table(path)] == list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("name", "task", "rows"),
    [
        ("mrpc/dev.tsv", "classification", 408),
        ("banking77/test.csv", "classification", 3080),
        ("gsm8k/test.jsonl", "sft", 1319),
        ("chat/dolly_alpaca.json", "sft", 2102),
        ("chat/messages_gsm8k_train.jsonl", "sft", 449),
        ("chat/messages_toolcall.jsonl", "sft", 86),
        ("chat/sharegpt_dummy_conversation.json", "sft", 500),
    ],
)
def test_every_row_becomes_an_example_without_a_flag(prepared, gpt, shared_data, name, task, rows):
    data = prepared(gpt, str(shared_data / name), max_length=100_000)
    assert (data.task, len(data.train)) == (task, rows)
    assert data.train.weights.min() > 0


def test_shakespeare_is_whole(prepared, gpt, shared_data):
    path = shared_data / "shakespeare" / "input.txt"
    assert "".join(gpt.decode(e.input_ids) for e in prepared(gpt, str(path)).train) == path.read_text() + "</s>"

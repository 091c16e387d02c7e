"""However rows write their several labels, the examples are the same."""

import csv
import io
import json

import datasets
import pytest

from truestep.cli.data import run
from truestep.errors import UsageError

pytestmark = pytest.mark.quick

NAMES = ["anger", "fear", "joy"]
SETS = [[2], [0, 1], [1], [], [0], [0, 1, 2], [1, 2]]
TEXTS = [f"the cat {number}" for number in range(len(SETS))]


def named(indices):
    return [NAMES[index] for index in indices]


def marks(indices):
    return [int(index in indices) for index in range(3)]


def table(cells, columns=("labels",), delimiter=","):
    file = io.StringIO()
    rows = ([text, *(cell if len(columns) > 1 else [cell])] for text, cell in zip(TEXTS, cells, strict=False))
    csv.writer(file, delimiter=delimiter).writerows([["text", *columns], *rows])
    return file.getvalue()


def sets_of(examples):
    return [example.extras["labels"].tolist() for example in examples]


def rows(*labels):
    return [{"text": f"row {number}", "labels": own} for number, own in enumerate(labels)]


CELLS = {
    "commas": lambda own: ",".join(named(own)),
    "bars": lambda own: "|".join(named(own)),
    "untidy": lambda own: "".join(f" {name.upper() if len(own) == 3 else name} ;" for name in named(own[::-1])),
    "json": lambda own: json.dumps(named(own)),
    "python": lambda own: repr(named(own)),
    "numpy": lambda own: repr(named(own)).replace(",", ""),
    "postgres": lambda own: "{" + ",".join(named(own)) + "}",
    "ids": lambda own: ",".join(map(str, own)),
    "listed ids": str,
    "numpy ids": lambda own: str(own).replace(",", ""),
    "vectors": lambda own: str(marks(own)),
    "numpy vectors": lambda own: "[" + " ".join(f"{mark}." for mark in marks(own)) + "]",
}


@pytest.mark.parametrize("form", CELLS)
@pytest.mark.parametrize("flags", [{}, {"multi_label": True}], ids=["inferred", "asked"])
def test_cells(prepared, bert, write, form, flags):
    cells = list(map(CELLS[form], SETS))
    validation = write("dev.tsv", table(cells[:3], delimiter="\t"))
    data = prepared(bert, write("a.csv", table(cells)), validation_file=validation, **flags)
    assert (sets_of(data.train), sets_of(data.eval)) == (SETS, SETS[:3])
    assert list(data.label_names) == (list("012") if "ids" in form or "vectors" in form else NAMES)
    assert any("multi-label: 3 of 7 rows" in notice for notice in data.notices)


@pytest.mark.parametrize("form", [named, list, marks, lambda own: [float(mark) for mark in marks(own)]])
def test_lists(prepared, bert, write, form):
    data = prepared(bert, write("a.jsonl", rows(*map(form, SETS), None)))
    assert sets_of(data.train) == SETS and any("1 row skipped for having no label" in n for n in data.notices)


def test_a_list_may_come_late(prepared, bert, write):
    assert sets_of(prepared(bert, write("a.jsonl", rows(*"ab" * 60, ["a", "b"]))).train)[-2:] == [[1], [0, 1]]


def test_a_list_is_found_under_any_name(prepared, bert, write):
    content = [{"plot": text, "genres": named(own)} for text, own in zip(TEXTS, SETS, strict=True)]
    assert sets_of(prepared(bert, write("a.jsonl", content)).train) == SETS


def test_a_data_set_names_its_classes(prepared, bert, tmp_path):
    kinds = {"text": datasets.Value("string"), "labels": datasets.List(datasets.ClassLabel(names=list("zyxw")))}
    datasets.Dataset.from_list(rows(*SETS), datasets.Features(kinds)).save_to_disk(tmp_path / "set")
    data = prepared(bert, dataset_name=str(tmp_path / "set"))
    assert (data.label_names, sets_of(data.train)) == (tuple("zyxw"), SETS)


@pytest.mark.parametrize("spelling", [("0", "1"), ("FALSE", "TRUE"), ("0.0", "1.000E+00"), ("", "1"), ("No", "yes")])
@pytest.mark.parametrize("flags", [{}, {"label_columns": ["z", "y", "x"]}], ids=["inferred", "named"])
def test_columns_keep_their_order_and_are_found_by_name(prepared, bert, write, spelling, flags):
    cells = [[spelling[mark] for mark in marks(own)] for own in SETS]
    validation = write("dev.csv", table([own[::-1] for own in cells], "XYZ", ";"))
    data = prepared(bert, write("a.csv", table(cells, "zyx")), validation_file=validation, **flags)
    assert (data.label_names, sets_of(data.train), sets_of(data.eval)) == (tuple("zyx"), SETS, SETS)
    assert "from 'text' to the 0/1 columns 'z', 'y', 'x'." in data.notices[0]


def test_flags_settle_what_is_in_doubt(prepared, bert, write):
    pairs = write("a.jsonl", rows("4", "27", "4,27", "4,0"))
    assert sets_of(prepared(bert, pairs, multi_label=True).train) == [[1], [2], [1, 2], [0, 1]]
    words = write("b.jsonl", rows("a, b", "c", "a, b + c"))
    assert prepared(bert, words, label_separator="+").label_names == ("a, b", "c")
    joined = write("c.jsonl", rows("a", "b", "a|b"))
    assert prepared(bert, joined, multi_label=False).label_names == ("a", "a|b", "b")
    one_hot = write("d.csv", table([[1, 0], [0, 1]], "xy"))
    assert sets_of(prepared(bert, one_hot, multi_label=True).train) == [[0], [1]]


def test_all_training_files_give_labels_and_a_model_keeps_its_order(prepared, bert, write):
    files = [write("a.jsonl", rows(["b"], ["b", "c"])), write("b.csv", table(["a|c"]))]
    assert sets_of(prepared(bert, files).train) == [[1], [1, 2], [0, 2]]
    assert sets_of(prepared(bert, files, known_labels="cba", max_train_samples=1).train) == [[1], [0, 2]]


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (rows([0.2, 0.8]), {}, "line 1: 0.2 is among the labels"),
        (rows("[0.2, 0.8]"), {}, "line 1: 0.2 is among the labels"),
        (rows([1], 4.27), {}, "line 2: 4.27 .* spreadsheet"),
        (rows([[0, 5, "PER"]]), {}, "is among the labels"),
        (rows([0, 1, 1], [1, 0]), {}, "line 1: .* same number of places"),
        (rows([], []), {}, "no row has any label"),
        (rows(["a"], []), {}, "needs two"),
        (rows(["a", "b"]), {"multi_label": False}, "not a single value"),
        (rows("a"), {"multi_label": True, "regression": True}, "does not go with --regression"),
        (rows("a"), {"label_separator": ""}, "cannot be empty"),
        ([{"text": "a", "x": 1, "y": 1, "z": z} for z in [*"010101", "n/a"]], {}, "line 7: 'z' is 'n/a'"),
        ([{"text": "a", "x": 1, "y": -1}], {"label_columns": ["x", "y"]}, "line 1: 'y' is -1"),
    ],
)
def test_refusals(prepared, bert, write, content, flags, cause):
    with pytest.raises(UsageError, match=cause):
        prepared(bert, write("a.jsonl", content), **flags)


def test_evaluation_data_has_the_training_datas_labels(prepared, bert, write):
    with pytest.raises(UsageError, match="line 2: the label 'c' is unknown"):
        prepared(bert, write("a.jsonl", rows(["a", "b"])), validation_file=write("b.jsonl", rows(["a"], ["b", "c"])))
    with pytest.raises(UsageError, match="lacks the training data's label 'z'"):
        prepared(bert, write("a.csv", table([[1, 1, 0]], "xyz")), validation_file=write("b.csv", table([[1, 1]], "xy")))
    data = prepared(bert, write("c.jsonl", rows([0, 2], [1])), validation_file=write("d.jsonl", rows([0, 1])))
    assert sets_of(data.eval) == [[0, 1]]  # and no vector


def test_data_shows_the_labels(tiny_model, write, capsys):
    path = write("a.jsonl", [row | {"text": "w1"} for row in rows(*map(named, SETS[1:]))])
    run([path, "--model_name_or_path", str(tiny_model("bert"))])
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("classification, multi-label", "fear (4)", "label: ['anger', 'fear']"))

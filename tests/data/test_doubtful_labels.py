"""A classifier or a tagger learns what its labels and columns mean, or asks."""

import pytest

from truestep.errors import UsageError

pytestmark = pytest.mark.quick


def labelled(*labels, key="label"):
    return [{"text": f"row {number}", key: label} for number, label in enumerate(labels)]


@pytest.mark.parametrize("labels", [["a", "none"], [0.5, 1.5], [["a", "b"], ["b"]]])
def test_marks_of_missing_values_are_skipped(prepared, bert, write, labels):
    data = prepared(bert, write("a.jsonl", labelled(*labels, "#N/A", "#REF!", "nan", "NULL", "<NA>", "\\N")))
    assert len(data.train) == 2 and any("6 rows skipped for having no label" in notice for notice in data.notices)


def test_nan_stays_among_languages_and_in_a_stored_run(prepared, bert, write):
    codes = [f"a{letter}a" for letter in "abcdefghijklmnopqrstuvwxyz"]
    assert "nan" in prepared(bert, write("a.jsonl", labelled(*codes, "nan"))).label_names
    assert "nan" in prepared(bert, write("b.jsonl", labelled("a", "nan")), former_defaults=True).label_names


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([0, 1, -1], "stands for none"),
        ([-0.5, 1.5, -999], "stands for none"),
        (["a", "b", "?"], "stands for none"),
        (range(100, 4100, 100), "40 whole numbers from 100 to 4000"),
    ],
)
def test_doubtful_labels_are_refused_unless_the_task_is_named(prepared, bert, write, labels, cause):
    path = write("a.jsonl", labelled(*labels))
    with pytest.raises(UsageError, match=cause):
        prepared(bert, path)
    assert len(prepared(bert, path, task="classification").train) == len(labels)


@pytest.mark.parametrize("labels", [[-1, 1], [-2, -1, 0], [".", "?", "none"], range(77)])
def test_ordinary_labels_raise_no_doubt(prepared, bert, write, labels):
    assert len(prepared(bert, write("a.jsonl", labelled(*labels))).label_names) == len(labels)


@pytest.mark.parametrize(("key", "count"), [("category", 1), ("verdict", 3)])
def test_rows_with_their_label_under_another_key_are_refused(prepared, bert, write, key, count):
    with pytest.raises(UsageError, match="lack the key 'label'"):
        prepared(bert, write("a.jsonl", labelled("a", "b") + labelled(*"a" * count, key=key)))


def test_a_stray_tag_is_refused(prepared, bert, write):
    with pytest.raises(UsageError, match=r"the tag '0', first at .*line 1"):
        prepared(bert, write("a.jsonl", [{"tokens": ["a", "b", "c"], "tags": ["B-PER", "O", "0"]}]))


@pytest.mark.parametrize(
    ("names", "queries", "used"),
    [("query document", "a b", 2), ("question text", "a b", 2), ("query text", "NO_QUERY NO_QUERY", 1)],
)
def test_a_query_is_read_with_its_text(prepared, bert, write, names, queries, used):
    query, text = names.split()
    path = write("a.jsonl", [{query: each, text: "c", "label": n} for n, each in enumerate(queries.split())])
    assert prepared(bert, path).splits[0].schema.inputs == (query, text)[-used:]
    assert prepared(bert, path, former_defaults=True).splits[0].schema.inputs == (text,)


def test_one_output_on_labels_of_0_and_1_needs_the_flag(prepared, bert, write):
    job = {"train_file": write("a.jsonl", labelled(0, 1)), "known_labels": ["LABEL_0"]}
    with pytest.raises(UsageError, match="cross-encoder"):
        prepared(bert, **job)
    assert [prepared(bert, **job, regression=each).is_regression for each in (True, False)] == [True, False]

import types

import pytest

from tests.support.data import candidates
from truestep.data.readers.files import open_table
from truestep.data.readers.sources import find_sources
from truestep.errors import UsageError

pytestmark = pytest.mark.quick

CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def schema(write):
    def schema(rows, **settings):
        task, found = candidates(**settings).choose(open_table(write("a.jsonl", rows)))
        return types.SimpleNamespace(task=task.name, columns=found.columns, **vars(found))

    return schema


@pytest.mark.parametrize(
    ("row", "task", "columns"),
    [
        ({"Text": "a", " LABEL": 1, "score": 2}, "classification", ("Text", " LABEL")),
        ({"question": "a", "sentence": "b", "label": 1}, "classification", ("question", "sentence", "label")),
        ({"id": 1, "headline": "a", "category": "b"}, "classification", ("headline", "category")),
        ({"text": "a", "url": "b", "id": 1}, "causal-lm", ("text",)),
        ({"answer": "a", "question": "b"}, "sft", ("question", "answer")),
        ({"instruction": "a", "input": "", "output": "b", "text": "ab"}, "sft", ("instruction", "output")),
        ({"dialogue": CHAT, "id": 1}, "sft", ("dialogue",)),
        ({"input_ids": [1, 2], "labels": [1, 2]}, "sft", ("input_ids", "labels")),
        ({"input_ids": [1, 2], "label": 1}, "classification", ("input_ids", "label")),
    ],
)
def test_the_task_follows_from_the_columns(schema, row, task, columns):
    found = schema([row])
    assert (found.task, found.columns) == (task, columns)


def test_of_two_unknown_columns_the_one_that_repeats_is_the_label(schema):
    assert schema([{"mood": "ab"[n % 2], "post": f"text {n}"} for n in range(6)]).columns == ("post", "mood")


def test_a_named_column_may_first_appear_late(schema):
    assert schema([{"text": "a"}] * 2000 + [{"text": "b", "verdict": 1}], label_column="verdict").target == "verdict"


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"text": "a", "stars": 5, "shop": "b"}, {}, "do not settle the task. Give --text_columns and --label_column"),
        ({"prompt": "a", "response": "b", "label": 1}, {}, "Give --task"),
        ({"text": "a", "category": "b", "intent": "c"}, {}, "is the label. Give --label_column"),
        ({"text": "a", "label": 1}, {"label_column": "lable"}, "no column 'lable'.* Did you mean 'label'"),
        ({"text": "a", "label": 1}, {"label_column": "2"}, "no column '2'"),
        ({"text": "a", "label": 1}, {"text_columns": ["text"], "label_column": "0"}, "one column has two roles"),
        ({"text": "a", "label": 1}, {"task": "sft", "label_column": "label"}, "does not go with --task sft"),
        ({"text": "a"}, {"task": "sft", "prompt_column": "text"}, "Give --prompt_column and --completion_column"),
    ],
)
def test_doubt_or_contradiction_names_the_flags(schema, row, settings, message):
    with pytest.raises(UsageError, match=message):
        schema([row], **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no training data"),
        ({"task_name": "mrcp"}, "not a GLUE task"),
        ({"train_file": "a.csv", "dataset_name": "b"}, "Give one of them"),
        ({"dataset_name": "b", "encoding": "gbk"}, "--encoding applies to files"),
    ],
)
def test_sources_that_do_not_add_up(settings, message):
    with pytest.raises(UsageError, match=message):
        allowed = candidates(**settings)
        find_sources(allowed.data, allowed.reading, need_train=True)

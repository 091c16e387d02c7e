"""Data in memory gives the examples that the same rows in a file give."""

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
import torch
from PIL import Image

from tests.support.data import candidates
from tests.support.models import text_rows, write_rows
from truestep.errors import UsageError
from truestep.jobs.data import split_builder
from truestep.models.starting_point import starting_point
from truestep.python.arguments import resolve_call

ROWS = [{"text": row["first"], "label": row["label"]} for row in text_rows(9)]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


@pytest.fixture
def prepare(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))

    def prepare(data, **arguments):
        job = resolve_call({"model": tiny_model("bert"), "train_data": data, "output_dir": "run"} | arguments, None).job
        builder = split_builder(candidates(**vars(job.data), **job.task_flags), starting_point(job.model), None)
        return builder.prepare(in_memory=job.sources)

    return prepare


FORMS = {
    "dicts": lambda: ROWS,
    "tensors": lambda: [{"text": np.str_(row["text"]), "label": torch.tensor(row["label"])} for row in ROWS],
    "columns": lambda: COLUMNS | {"label": np.array(COLUMNS["label"])},
    "frame": lambda: pandas.DataFrame([*ROWS, {"text": "w1"}], index=range(20, 10, -1)),
    "typed frame": lambda: pandas.DataFrame([*ROWS, {"text": "w1"}]).convert_dtypes().astype({"text": "category"}),
    "arrow": lambda: pyarrow.table(COLUMNS),
    "dataset": lambda: datasets.Dataset.from_list(ROWS[::-1]).select(range(8, -1, -1)).with_format("torch"),
    "transformed": lambda: datasets.Dataset.from_dict({"n": range(9)}).with_transform(
        lambda batch: {name: [own[n] for n in batch["n"]] for name, own in COLUMNS.items()}
    ),
    "torch": lambda: torch.utils.data.Subset(ROWS, range(9)),
}


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_read_as_the_file_is(prepare, tmp_path, form):
    expected = prepare(write_rows(tmp_path / "rows.jsonl", ROWS))
    found = prepare(FORMS[form]())
    assert (found.train.fingerprint, found.facts) == (expected.train.fingerprint, expected.facts)


@pytest.mark.parametrize("form", [list, pandas.DataFrame, datasets.Dataset.from_list])
def test_a_changed_row_is_not_taken_from_the_cache(prepare, form):
    assert prepare(form(ROWS)).train.fingerprint != prepare(form([*ROWS[:-1], ROWS[0]])).train.fingerprint


def test_strings_are_documents_and_named_sets_are_evaluated_apart(prepare):
    data = prepare(COLUMNS["text"], eval_data={"old": [{"text": "w1 w2"}], "new": pandas.DataFrame({"text": ["w3"]})})
    assert (data.task.name, len(data.train), list(data.eval.parts)) == ("causal-lm", 9, ["old", "new"])


IMAGE = Image.new("RGB", (4, 4))
SOUNDS = datasets.Dataset.from_list([{"audio": {"bytes": b"RIFF", "path": "1.wav"}, "text": "w1"}])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "train_data is empty"),
        (["absent.csv", "b.csv"], "absent.csv does not exist"),
        (iter(ROWS), "has no length"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), r"such as data\['train'\]"),
        ({"text": ["w1"], "label": [0, 1]}, "not of columns of one length"),
        (pandas.DataFrame([["w1", "w2"]], columns=["text", "text"]), "two columns named 'text'"),
        ([*ROWS, {"text": None, "label": 0}], "train_data, index 9: 'text' is null"),
        ([(torch.ones(1, 4, 4), 1)], "index 0: the row is a tuple.* `truestep.hf.Trainer`"),
        ([row | {"x": IMAGE} for row in ROWS], "'x' holds images.* `truestep.hf.Trainer`"),
        ([{"x": torch.ones(3, 4, 4), "label": n} for n in range(2)], "'x' holds images"),
        (pandas.DataFrame({"x": [np.ones((4, 4))] * 2, "label": [0, 1]}), "'x' holds images"),
        ([{"speech": np.ones(20_000), "text": "w1"}], "'speech' holds images, audio"),
        (datasets.Dataset.from_list([{"image": IMAGE, "label": n} for n in range(2)]), "'image' holds images"),
        (SOUNDS.cast_column("audio", datasets.Audio()), "'audio' holds images, audio"),
    ],
)
def test_refusals(prepare, data, cause):
    with pytest.raises(UsageError, match=cause):
        prepare(data)

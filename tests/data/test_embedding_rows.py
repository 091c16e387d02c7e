"""An embedding model's rows and settings are honoured, or refused."""

import json

import pytest
import transformers

from tests.support.data import candidates
from truestep.errors import UsageError
from truestep.jobs.data import split_builder
from truestep.models.starting_point import StartingPoint
from truestep.tasks.embedding.pooling import Pooling
from truestep.tasks.pairs.sequences import sequences_of

pytestmark = pytest.mark.quick


def pairs(header, cells):
    return header + "".join(f"\nthe cat,a dog,{cell}" for cell in cells.split(";"))


@pytest.mark.parametrize(
    ("header", "cells", "scores"),
    [
        ("question1,question2,is_duplicate", "no;Yes", [0, 1]),
        ("first,second,same", "no;yes", [0, 1]),
        ("question1,question2,is_duplicate", "-1;1", [-1, 1]),
        ("sentence1,sentence2,relatedness", "1.5;4", [1.5, 4]),
        ("query,document,label", "0;1;2", [0, 1, 2]),
        ("anchor,positive,label", "pets;pets", [None, None]),
        ("sentence1,sentence2,year", "1999;2000", [None, None]),
    ],
)
def test_a_pairs_score_is_found(prepared, bert, write, header, cells, scores):
    data = prepared(bert, write("a.csv", pairs(header, cells)), task="embedding", header_line=1)
    assert [each.target for each in data.train] == scores


@pytest.mark.parametrize(
    ("header", "cells", "remedy"),
    [
        ("query,positive,score", "0.2;0.9", {"score_column": "score"}),
        ("query,positive,score", "0.2;0.9", {"text_columns": ["query", "positive"]}),
        ("query,positive,negative,label", "no one,-2.5;no one,3", {"text_columns": ["query", "positive", "negative"]}),
        ("premise,hypothesis,label", "0;1;2", {"score_column": "label"}),
        ("sentence1,sentence2,label", "0;1;2", {"score_column": "label"}),
    ],
)
def test_numbers_of_unclear_meaning_are_refused_with_a_remedy(prepared, bert, write, header, cells, remedy):
    path = write("a.csv", pairs(header, cells))
    with pytest.raises(UsageError, match=f"--{next(iter(remedy))}"):
        prepared(bert, path, task="embedding")
    assert prepared(bert, path, task="embedding", **remedy).train


def texts(tokenizer, data):
    return [[tokenizer.decode(text.input_ids) for text in sequences_of(each)] for each in data.train]


def test_every_positive_and_negative_is_used(prepared, gpt, write):
    path = write("a.jsonl", [{"sentence1": "a", "sentence2": ["b", "c"], "negative": "d"}])
    assert texts(gpt, prepared(gpt, path, task="embedding")) == [["a", "b", "d"], ["a", "c", "d"]]
    assert texts(gpt, prepared(gpt, path, task="embedding", former_defaults=True)) == [["a", "b"]]


@pytest.fixture
def built(gpt, write, tmp_path):
    """Prepares a row for a model whose files hold these settings."""

    def built(row, settings=(), reading=(), pooling=(), **flags):
        Pooling().write(tmp_path / "model", 8)
        files = {"config_sentence_transformers": settings, "sentence_bert_config": reading, "1_Pooling/config": pooling}
        for name, content in files.items():
            write(f"model/{name}.json", json.dumps(dict(content)))
        config = transformers.BertConfig(max_position_embeddings=4096, name_or_path=str(tmp_path / "model"))
        start = StartingPoint("model", None, config, gpt, None, len(gpt))
        rows = row if isinstance(row, list) else [row]
        return split_builder(candidates(train_file=write("a.jsonl", rows), **flags), start, None).prepare()

    return built


def test_the_models_prompts_and_letter_case_are_used(built, gpt):
    row, settings = (
        {"query": "A", "positive": "B", "negative": "d: C"},
        {"prompts": {"query": "q: ", "document": "d: "}},
    )
    assert texts(gpt, built(row)) == [["A", "B", "d: C"]]
    assert texts(gpt, built(row, settings, {"do_lower_case": True})) == [["q: a", "d: b", "d: c"]]
    with pytest.raises(UsageError, match="include_prompt"):
        built(row, settings, pooling={"include_prompt": False})


def test_a_text_is_cut_at_the_models_own_limit(built):
    row = {"query": "a", "positive": "x" * 3000}
    assert built(row, reading={"max_seq_length": 2000}).train.lengths.tolist() == [2001]


@pytest.mark.parametrize("row", [{"question": "a", "answer": "b"}, {"sentence1": "a", "sentence2": "b", "score": 0.5}])
def test_an_embedding_model_is_not_trained_for_another_task_on_its_own_rows(built, row):
    with pytest.raises(UsageError, match="Give --task embedding"):
        built(row)
    assert built(row, task="embedding").train
    assert built([{"sentence1": "a", "sentence2": "b", "label": n} for n in (0, 1)]).task.name == "classification"


def test_other_modules_are_refused_also_without_a_pooling(write, tmp_path):
    write("modules.json", json.dumps([{"type": f"models.{kind}", "path": ""} for kind in ("Transformer", "Dense")]))
    with pytest.raises(UsageError, match="Dense module"):
        Pooling.of(transformers.BertConfig(name_or_path=str(tmp_path)))

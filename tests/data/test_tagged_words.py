"""Tagged words in every spelling, and how they become examples."""

import csv
import itertools
import json
import random

import datasets
import pytest

from tests.support.data import candidates, table
from truestep.cli.data import run
from truestep.errors import UsageError
from truestep.tasks.token_classification.tags import TagSet

pytestmark = pytest.mark.quick

SENTENCES = [
    [("#", "O"), ("Ann", "B-PER"), ("Lee", "I-PER"), ("ran", "O"), ("#", "O"), (".", "O")],
    [("#Rome", "B-LOC"), ('"', "O"), ("1", "O"), (".", "O")],
    [("the", "O"), ("cat", "O")],
]
WORDS, TAGS = ([[pair[side] for pair in sentence] for sentence in SENTENCES] for side in (0, 1))
NAMES = ["O", "B-LOC", "B-PER", "I-PER"]
ROWS = [{"tokens": words, "ner_tags": tags} for words, tags in zip(WORDS, TAGS, strict=True)]


def conll(line="{1}\t{2}\n", before="", after="\n"):
    lines = ("".join(line.format(n, *pair) for n, pair in enumerate(sentence, 1)) for sentence in SENTENCES)
    return "".join(before + own + after for own in lines)


def read(path, **flags):
    task, schema = candidates(**flags).choose(found := table(path, **flags))
    records = list(task.records(found, schema, found.new_tally()))
    return task.name, [list(record.content) for record in records], [record.target for record in records]


FILES = {
    "tabs.conll": conll(),
    "blank_with_white_space.tsv": conll(after="\t\n \n"),
    "tag_first.txt": conll("{2}\t{1}\n"),
    "no_last_line.txt": conll().rstrip(),
    "windows.txt": "\ufeff" + conll("{1} {2} \r\n", after="\r\n"),
    "eng.train": "-DOCSTART- -X- -X- O\n\n" + conll("{1} NN B-NP {2}\n"),
    "aligned.iob": conll("{1:<9}{2}\n", before="# newdoc\n"),
    "comment_as_wide_as_a_word.conll": conll("{1} _ _ {2}\n", before="# id 7f3 domain=en\n"),
    "numbered.iob2": conll("{0}\t{1}\t{2}\t-\t-\n", before="# text = a b\n#\thttp://x.test\t[2009]\n"),
    "header.tsv": "Export of May\n\nWord\tPOS\tTag\n" + conll("{1}\tNN\t{2}\n"),
    "tree.conllu": conll("{0}\t{1}\t_\t{2}" + "\t_" * 6 + "\n", before="# id = 1\n1-2\tdel" + "\t_" * 8 + "\n"),
    "lists.jsonl": ROWS,
    "labels.json": json.dumps([{"id": 1, "Words": row["tokens"], "labels": row["ner_tags"]} for row in ROWS]),
}


@pytest.mark.parametrize("name", FILES)
def test_each_spelling_gives_the_same_sentences(write, name):
    assert read(write(name, FILES[name])) == ("token-classification", WORDS, TAGS)


def test_lists_in_a_csv_and_class_names_in_parquet(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("tokens", "tags"), *zip(WORDS, TAGS, strict=True)])
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner_tags": datasets.List(datasets.ClassLabel(names=NAMES)),
    }
    numbered = [row | {"ner_tags": list(map(NAMES.index, row["ner_tags"]))} for row in ROWS]
    datasets.Dataset.from_list(numbered, datasets.Features(features)).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.csv") == read(tmp_path / "a.parquet") == ("token-classification", WORDS, TAGS)


def test_chunks_are_not_taken_for_entities_where_a_file_has_none(write):
    assert read(write("a.txt", "the DT B-NP O\n. . O O\n"))[2] == [["O", "O"]]


def test_columns_are_chosen_by_position(write):
    path = write("a.txt", conll("x {2} {1} B-NP\n"))
    assert read(path, text_columns=["2"], label_column="1") == ("token-classification", WORDS, TAGS)


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("a.conll", conll() + "word\n", "line 16: 'word' has 1 cell, and other words have 2"),
        ("a.jsonl", [*ROWS, {"tokens": ["a", "b"], "ner_tags": ["O"]}], "line 4: 'ner_tags' has 1 tag for 2 words"),
        ("a.jsonl", [*ROWS, {"tokens": ["a", None], "ner_tags": ["O", "O"]}], "line 4: 'tokens' .* no null"),
        ("a.conll", "a\tO\n\nb\tO\n", "a tagger needs two"),
    ],
)
def test_bad_input_names_its_cause(prepared, bert, write, name, content, error):
    with pytest.raises(UsageError, match=error):
        prepared(bert, write(name, content))


def test_tags_come_from_the_training_data(prepared, bert, write):
    path = write("a.conll", conll())
    data = prepared(bert, path, validation_file=write("b.jsonl", [{"tokens": ["Ann"], "tags": ["b-per"]}]))
    assert data.facts["names"] == NAMES and data.eval[0].labels.max() == NAMES.index("B-PER")
    with pytest.raises(UsageError, match=r"c\.conll, line 3: the tag 'B-ORG' is not among those learned"):
        prepared(bert, path, validation_file=write("c.conll", "a\tO\n\nb\tB-ORG\n"))


def test_a_title_that_looks_like_a_word_is_named_where_the_task_is(prepared, bert, write):
    notices = prepared(bert, write("a.conll", "Annual report\n\n" + conll()), task="token-classification").notices
    assert any("'report', first at" in notice and "line 1" in notice for notice in notices)


@pytest.mark.parametrize("style", ["bert", "llama", "gpt"])
@pytest.mark.parametrize("length", [3, 9, 20, 512])
def test_every_word_is_tagged_once_on_its_first_piece(prepared, make_tokenizer, write, style, length):
    draw, tokenizer = random.Random(length), make_tokenizer(style)
    words = draw.choices(["the", "cat", "parked", "Questionable", "x" * 12, "."], k=60)
    tags = draw.choices(NAMES, k=60)
    windows = list(prepared(tokenizer, write("a.jsonl", [{"tokens": words, "tags": tags}]), max_length=length).train)
    tagged = [(own.input_ids[own.labels >= 0], own.labels[own.labels >= 0]) for own in windows]
    pieces, labels = (list(itertools.chain(*side)) for side in zip(*tagged, strict=True))
    assert [NAMES[label] for label in labels] == tags
    for word, piece in zip(words, tokenizer.convert_ids_to_tokens(pieces), strict=True):
        assert word.startswith(piece.lstrip("▁Ġ"))
    assert max(len(own.input_ids) for own in windows) <= length and (len(windows) == 1) == (length == 512)
    if length == 512:
        assert windows[0].input_ids.tolist() == tokenizer(" ".join(words))["input_ids"]


def test_a_sentences_windows_are_held_out_together(prepared, bert, write):
    rows = [{"tokens": [str(n), *["the", "cat"] * 15], "tags": ["B-PER", *["O"] * 30]} for n in range(10)]
    data = prepared(bert, write("a.jsonl", rows), max_length=12, validation_split_percentage=30)
    assert len(data.eval) > 3 and (data.train.weights.sum(), data.eval.weights.sum()) == (7 * 31, 3 * 31)


@pytest.mark.parametrize(
    "tags",
    [
        "B-A I-A O B-A B-B",
        "I-A I-A O I-A I-B",
        "B-A E-A O S-A S-B",
        "B-A L-A O U-A U-B",
        "B_A I_A o B_A B_B",
        "AA AA O AA BB",
    ],
)
def test_every_scheme_marks_the_same_entities(tags):
    names = TagSet(sorted(set(tags.split())))
    assert [(kind[0], *span) for kind, *span in names.entities(map(names.index, tags.split()))] == [
        ("A", 0, 2),
        ("A", 3, 4),
        ("B", 4, 5),
    ]


def test_parts_of_speech_are_scored_by_word():
    scores = TagSet(["NOUN", "VERB"]).scores([[0, 0, 1]], [[0, 1, 1]])
    assert scores == pytest.approx({"f1": 2 / 3, "precision": 0.75, "recall": 0.75, "accuracy": 2 / 3})


@pytest.mark.parametrize(("name", "rows", "words"), [("train", 3394, 62730), ("dev", 1009, 15733)])
def test_wnut17_is_read_as_it_is(shared_data, capsys, name, rows, words):
    run([str(shared_data / f"wnut17/{name}.conll"), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["task"], summary["rows"]) == ("token-classification", rows)
    assert sum(summary["label_counts"].values()) == words

"""Data that is meant for another job is refused with its cause, until --task names the task."""

import json
import random

import pytest
import transformers

from tests.support.data import candidates
from truestep.cli.data import run
from truestep.errors import UsageError
from truestep.jobs.prepare import SplitBuilder
from truestep.tasks.base import Task

pytestmark = pytest.mark.quick

CHAT = [{"role": "user", "content": "<image> why?"}, {"role": "assistant", "content": "yes"}]
ALPACA = {"instruction": "why?", "output": "yes"}
IDS = [str(number) for number in range(28)]


def labelled(*labels):
    return [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]


def inputs(*texts):
    return [{"text": text, "label": number % 2} for number, text in enumerate(texts)]


def conll(line, tags=("B-PER", "O", "O")):
    sentences = [zip((name, f"saw{name}", "."), tags, strict=True) for name in ("Ann", "Bob", "Cy", "Di")]
    return "".join("".join(line.format(*pair) for pair in sentence) + "\n" for sentence in sentences)


MISMATCHES = {
    "kto.jsonl": ([ALPACA | {"kto_tag": tag} for tag in (False, True)], "sft", "preferences"),
    "commas.csv": ("word,label\n" + conll("{},{}\n"), "classification", "CoNLL"),
    "token_tags.jsonl": ([{"input_ids": [7, 8, 9], "labels": [-100, 0, 1]}] * 10, "sft", "are not the tokens"),
    "fasttext.txt": ("__label__a the cat\n__label__b a dog ran\n", "causal-lm", "--delimiter ' '"),
    "ids.jsonl": (labelled(*IDS, "4,27"), "classification", "'4,27' probably lists several classes"),
    "unsorted_ids.jsonl": (labelled(*IDS, "27,4", "3,12"), "classification", "lists several classes"),
    "spaces.jsonl": (labelled(*"abc", "a b", "b c", "a c"), "classification", "give --label_separator ' '"),
    "ordered.jsonl": (labelled(["a", "a", "b"], ["b", "b"]), "classification", "labels repeat"),
    "sentences.jsonl": (
        labelled(*([f"a short summary, number {n}"] for n in range(30))),
        "classification",
        "are texts",
    ),
    "summaries.jsonl": (labelled(*(f"a short summary, number {n}" for n in range(30))), "classification", "are texts"),
    "listing.txt": ("a/1.jpg 0\na/2.jpg 1\n", "causal-lm", "the lines name images"),
}

TAGGED = {
    "tabs.conll": (conll("{}\t{}\n"), "classification"),
    "parts_of_speech.tsv": ("word\tlabel\n" + conll("{}\t{}\n", ("NOUN", "VERB", "PUNCT")), "classification"),
    "spaces.txt": (conll("{} NN I-NP {}\n"), "causal-lm"),
    "tree.conllu": ("# id = 1\n" + conll("1\t{}\t_\t{}" + "\t_" * 6 + "\n", "NVP"), "causal-lm"),
}


@pytest.mark.parametrize("name", TAGGED)
def test_tagged_words_are_read_for_another_task_only_if_it_is_named(prepared, gpt, write, name):
    path, task = write(name, TAGGED[name][0]), TAGGED[name][1]
    assert prepared(gpt, path).task == "token-classification"
    named = prepared(gpt, path, task=task)
    assert named.task == task and any("all the same, as --task says" in notice for notice in named.notices)


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_is_refused_shown_and_lifted_by_the_task(prepared, gpt, write, capsys, monkeypatch, name):
    content, task, cause = MISMATCHES[name]
    path = write(name, content)
    with pytest.raises(UsageError, match=f"{cause}.* give --task {task}"):
        prepared(gpt, path)
    assert run([path]) == 0 and cause in capsys.readouterr().out
    named = prepared(gpt, path, task=task)
    assert any("all the same, as --task says" in notice for notice in named.notices)
    monkeypatch.setattr(Task, "refuse_unless_named", lambda *_: [])
    assert prepared(gpt, path).train.fingerprint == named.train.fingerprint


@pytest.mark.parametrize(
    "row", [ALPACA | {"chosen": "yes", "rejected": "no"}, {"messages": CHAT, "rejected_response": "no way"}]
)
def test_preferences_are_sft_only_where_it_is_named(prepared, gpt, write, row):
    assert prepared(gpt, path := write("a.jsonl", [row])).task == "dpo"
    assert any("all the same, as --task says" in notice for notice in prepared(gpt, path, task="sft").notices)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "why?", "reply": "yes", "kto_tag": True, "by": "a"}, "preferences"),
        ({"input_values": [0.1, 0.2], "label": 1}, "'input_values' holds images.*truestep.hf"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}, CHAT[1]]}, "truestep.hf"),
        ({"path": "1.mp3", "sentence": "the cat", "age": 3}, "'path' holds images, audio"),
    ],
)
def test_the_cause_is_named_where_no_task_fits(prepared, gpt, write, row, cause):
    with pytest.raises(UsageError, match=cause):
        prepared(gpt, write("a.jsonl", [row]))


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        ([{"prompt": "why?", "chosen": "yes", "rejected": "no"}], {"completion_column": "chosen"}),
        ([row | {"rejected": False, "image": "1.jpg"} for row in inputs("a loan", "a card")], {}),
        ([row | {"x": {"bytes": ""}} for row in inputs("a loan", "a card")], {"text_columns": "text"}),
        ([row | {"embedding": [0.5, 0.1]} for row in inputs("a loan", "a card")], {}),
        (inputs("I cannot open the file cat.jpg", "why is it named photo.png"), {}),
        (labelled("O", "A", "B", "AB"), {}),
        ([{"text": "Ann", "label": "f"}, {"text": "Bob", "label": "m"}], {}),
        (labelled("pop", "rock", "pop rock", "Arts, Crafts", "Toys, Games"), {}),
        (labelled(*IDS, "4,27"), {"regression": True}),
    ],
)
def test_ordinary_data_is_not_refused(prepared, gpt, write, rows, flags):
    data = prepared(gpt, write("a.jsonl", rows), **flags)
    assert len(data.train) == len(rows) and not any("all the same" in notice for notice in data.notices)


@pytest.mark.parametrize(
    ("rows", "task", "text"),
    [
        (inputs("my cats/cat 1.JPG", "https://x.test/2.png?w=3"), "classification", {"text_columns": "text"}),
        ([{"prompt": "clips/1.wav", "completion": "yes"}], "sft", {"prompt_column": "prompt"}),
        ([{"messages": CHAT, "images": ["1.jpg"]}], "sft", {"text_columns": "messages"}),
        ([{"file_name": "1.png", "text": "a cat"}], "causal-lm", {"text_columns": "text"}),
        ([row | {"x": {"bytes": ""}} for row in inputs(*"ab")], "classification", {"text_columns": "text"}),
        ([row | {"pixel_values": [[0.5]]} for row in inputs(*"ab")], "classification", {"text_columns": "text"}),
    ],
)
def test_images_and_sounds_need_the_task_and_the_texts_columns_or_a_resume(prepared, gpt, write, rows, task, text):
    path = write("a.jsonl", rows)
    for flags in ({}, {"task": task}):
        with pytest.raises(UsageError, match=r"holds images, audio .* `truestep\.hf\.Trainer`"):
            prepared(gpt, path, **flags)
    chosen = prepared(gpt, path, task=task, **text)
    resumed = prepared(gpt, path, task=task, former_defaults=True)
    assert chosen.train.fingerprint == resumed.train.fingerprint


@pytest.mark.parametrize("name", ["images", "images/cat/1.JPG", "images/*/*"])
def test_files_of_images_are_refused(write, tmp_path, name):
    write("images/cat/1.JPG", b"\xff\xd8\xff")
    with pytest.raises(UsageError, match=r"truestep\.hf"):
        run([str(tmp_path / name)])


@pytest.mark.parametrize(("top", "step"), [(5, 0.5), (5, 0.25), (10, 0.1), (100, 0.1), (100, 0.01)])
@pytest.mark.parametrize("whole_share", [0, 0.8])
def test_decimal_commas_stay_numbers(prepared, bert, write, top, step, whole_share):
    draw = random.Random(0)
    steps = [1 if draw.random() < whole_share else step for _ in range(300)]
    numbers = [round(draw.randrange(round(top / each) + 1) * each, 2) for each in steps]
    data = prepared(bert, write("a.jsonl", labelled(*(f"{number:g}".replace(".", ",") for number in numbers))))
    assert [example.target for example in data.train] == pytest.approx(numbers)


@pytest.mark.parametrize(
    ("name", "content", "task"), [("a.txt", "the cat sat\n", "causal-lm"), ("a.jsonl", [{"messages": CHAT}], "sft")]
)
def test_an_encoder_decoder_keeps_its_encoder(gpt, write, name, content, task):
    def prepare(path, config, **flags):
        return SplitBuilder(candidates(train_file=path, **flags), gpt, config, 32).prepare()

    path, bart = write(name, content), transformers.BartConfig()
    with pytest.raises(UsageError, match=f"bart.* drops its encoder.* --task {task}"):
        prepare(path, bart)
    decoder = transformers.BartConfig(is_encoder_decoder=False, architectures=["BartForCausalLM"])
    assert prepare(path, bart, task=task).train.fingerprint == prepare(path, decoder).train.fingerprint
    assert len(prepare(write("b.jsonl", labelled(0, 1)), bart).train) == 2


@pytest.mark.parametrize(
    ("labels", "warned"),
    [
        (["pos", "neg", "NA", "none"], ["NA", "none"]),
        ([-1, 1], []),
        ([-2, -1, 0, 1], []),
    ],
)
def test_a_label_that_stands_for_none_is_kept_with_a_warning(prepared, bert, write, labels, warned):
    data = prepared(bert, write("a.jsonl", labelled(*labels)))
    assert len(data.train) == len(labels)
    assert [notice.split("'")[1] for notice in data.notices if "often stands for none" in notice] == warned


@pytest.mark.parametrize(
    ("arguments", "task", "said"),
    [
        ("preference/alpaca_with_preference.json", "dpo", "6 rows whose two answers are the same"),
        ("preference/sharegpt_dpo_en_demo.json", "dpo", "from 'conversations', 'chosen', 'rejected'"),
        ("wnut17/dev.conll", "token-classification", "from '0' to '1'"),
        ("goemotions/dev.tsv --text_columns 0 --label_column 1", "classification", "multi-label"),
        ("stsb/dev.csv --text_columns 0 1 --label_column 2", "classification", "regression"),
    ],
)
def test_public_data(shared_data, capsys, arguments, task, said):
    name, *flags = arguments.split()
    run([str(shared_data / name), *flags, "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert summary["task"] == task and said in summary["notices"][-1]

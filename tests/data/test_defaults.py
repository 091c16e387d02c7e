"""With no flag, nothing in the data is lost, left stale, or trained on against its meaning."""

import pytest
import transformers

from tests.support.data import candidates
from truestep.cli.data import run
from truestep.data.columns import UnclearTask
from truestep.data.readers import conll
from truestep.data.store.cache import config_digest, tokenizer_digest
from truestep.errors import UsageError
from truestep.models.starting_point import StartingPoint
from truestep.tasks.job_data import split_builder


def texts(*words):
    return [{"text": f"the {word}"} for word in words]


def decoded(tokenizer, examples):
    return [tokenizer.decode(each.input_ids, skip_special_tokens=True).removeprefix("the ") for each in examples]


def test_files_with_like_names_are_all_used(prepared, gpt, write):
    counts = {"chat_2.jsonl": 4, "chat.en.jsonl": 3, "chat.de.jsonl": 5}
    files = [write(name, texts(*[name] * count)) for name, count in counts.items()]
    data = prepared(gpt, files, validation_file=files, test_file=files)
    assert [len(data.train), len(data.eval), len(data.test), len(data.eval.parts)] == [12, 12, 12, 3]


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "dev.jsonl", "test.jsonl"],
        ["mine_Train-00.jsonl", "mine_VALIDATION-00.jsonl", "mine_test-00.jsonl"],
        ["data.jsonl", "eval.jsonl", "testing.jsonl"],
        ["train/0.jsonl", "val/0.jsonl", "test/0.jsonl"],
    ],
)
def test_a_folder_gives_each_use_its_own_files(prepared, gpt, write, tmp_path, names):
    for name, word in zip(names, ("cat", "dog", "mat"), strict=True):
        write(f"test_data/{name}", texts(word))
    for path in (str(tmp_path / "test_data"), str(tmp_path / "test_data/**/*.jsonl")):
        data = prepared(gpt, path, validation_file=path, test_file=path)
        assert [decoded(gpt, each) for each in (data.train, data.eval, data.test)] == [["cat"], ["dog"], ["mat"]]
        assert any("not read" in notice for notice in data.notices)


def test_a_folder_of_held_out_files_is_not_trained_on(prepared, gpt, write, tmp_path):
    for name in ("dev", "test"):
        write(f"data/{name}.jsonl", texts("cat"))
    with pytest.raises(UsageError, match="none for training"):
        prepared(gpt, str(tmp_path / "data"))


@pytest.mark.parametrize(("names", "documents"), [("training.md testing.md", 2), ("wiki.train.txt wiki.test.txt", 1)])
def test_documents_are_parts_only_beside_one_called_train(prepared, gpt, write, tmp_path, names, documents):
    for name in names.split():
        write(f"data/{name}", "the cat")
    assert len(prepared(gpt, str(tmp_path / "data")).train) == documents


def test_a_column_gives_each_use_its_own_rows(prepared, gpt, write):
    path = write("a.csv", "text,Split\nthe cat,train\nthe dog,Dev\nthe mat,test\nthe park,\n")
    data = prepared(gpt, path, validation_file=path, test_file=path, text_columns=["text"], task="causal-lm")
    assert [decoded(gpt, each) for each in (data.train, data.eval, data.test)] == [["cat", "park"], ["dog"], ["mat"]]
    assert any("and not 'Dev', 'test'" in notice for notice in data.notices)
    assert len(prepared(gpt, path, text_columns=["text"], task="causal-lm", former_defaults=True).train) == 4
    alone = write("b.jsonl", [row | {"split": "test"} for row in texts("cat", "dog")])
    assert decoded(gpt, prepared(gpt, alone).train) == ["cat", "dog"]  # as the file was named for training


@pytest.mark.parametrize(
    ("columns", "marks"),
    [("question1,question2,is_duplicate", "0 1"), ("anchor,positive,label", "0 1"), ("text1,text2,same", "False TRUE")],
)
def test_pairs_that_are_marked_as_unlike_are_not_positives(prepared, bert, write, columns, marks):
    path = write("a.csv", columns + "".join(f"\nthe cat,a dog,{mark}" for mark in marks.split()))
    assert [each.target for each in prepared(bert, path, task="embedding").train] == [0, 1]


def test_two_columns_of_marks_are_for_the_user_to_settle(prepared, bert, write):
    with pytest.raises(UnclearTask, match="which of 'same', 'seen' says"):
        prepared(bert, write("a.csv", "text1,text2,same,seen\na,b,0,1\nc,d,1,0"), task="embedding")


def test_data_shows_an_embedding_pairs_texts_apart(tiny_model, write, capsys):
    path = write("a.jsonl", [{"anchor": "w1", "positive": "w2", "negative": "w3"}])
    assert run([path, "--model_name_or_path", str(tiny_model("llama"))]) == 0
    assert "(anchor)\n  w1\n  \n  (positive)\n  w2\n  \n  (negative 1)\n  w3" in capsys.readouterr().out


def test_a_margin_must_be_a_number(prepared, gpt, write):
    with pytest.raises(UsageError, match="line 1: 'margin' holds 'much'"):
        prepared(
            gpt, write("a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c", "margin": "much"}]), task="reward"
        )


@pytest.mark.parametrize(
    ("flags", "longest"),
    [
        ({"task": "sft"}, 1500),
        ({"task": "dpo"}, 2 * 1500),
        ({"task": "reward"}, 2 * 1500),
        ({"task": "sft", "max_seq_length": 100}, 100),
        ({"task": "sft", "former_defaults": True}, 1024),
        ({"task": "causal-lm", "text_columns": ["completion"]}, 1024),
    ],
)
def test_answers_are_cut_only_at_the_models_own_limit(gpt, write, flags, longest):
    answers = {"completion": "x" * 2000} if "sft" in flags.values() or "text_columns" in flags else {}
    path = write("a.jsonl", [{"prompt": "a"} | (answers or {"chosen": "x" * 2000, "rejected": "y" * 2000})])
    start = StartingPoint("model", None, transformers.LlamaConfig(max_position_embeddings=1500), gpt, None, len(gpt))
    assert split_builder(candidates(train_file=path, **flags), start, None).prepare().train.lengths.max() == longest


def test_any_setting_of_a_tokenizer_or_a_config_is_in_the_caches_key(tmp_path, make_tokenizer):
    def saved(name, **settings):
        transformers.NllbTokenizer(**settings).save_pretrained(tmp_path / name)
        return tokenizer_digest(transformers.AutoTokenizer.from_pretrained(tmp_path / name))

    assert saved("a", tgt_lang="deu_Latn") == saved("moved", tgt_lang="deu_Latn") != saved("b", tgt_lang="fra_Latn")
    before = tokenizer_digest(tokenizer := make_tokenizer())
    tokenizer.a_later_setting = True
    assert tokenizer_digest(tokenizer) != before
    assert len({config_digest(transformers.BartConfig(max_position_embeddings=count)) for count in (8, 9)}) == 2


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ("billing login billing|bug login|bug billing|login|bug", ("billing", "bug", "login")),
        (
            "shop|hats shop|bags help|hats help|bags",
            ("help|bags", "help|hats", "shop|bags", "shop|hats"),
        ),  # a hierarchy
    ],
)
def test_a_tag_need_not_stand_alone(prepared, bert, write, labels, names):
    path = write("a.jsonl", [{"text": "the cat", "label": label} for label in labels.split()])
    assert prepared(bert, path).label_names == names


def test_an_endless_sentence_is_refused_at_the_limit_of_a_row(prepared, bert, write, monkeypatch):
    monkeypatch.setattr(conll, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(UsageError, match=r"line 4: the row is over the limit .* blank line"):
        prepared(bert, write("a.conll", "Ann\tB-PER\nsat\tO\n\n" + "the\tO\n" * 50 + "a broken line\t1\t2\n"))

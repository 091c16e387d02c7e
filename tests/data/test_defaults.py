"""With no flag, nothing in the data is lost, left stale, or trained on against its meaning."""

import json

import pytest
import transformers

from tests.support.chat import TOOLS, assistant, taught, template, tokenizer_for, user
from tests.support.data import candidates, table
from tests.support.models import make_tokenizer
from truestep.cli.data import run
from truestep.data.columns import UnclearTask
from truestep.data.readers import conll
from truestep.data.store.cache import config_digest, tokenizer_digest
from truestep.errors import UsageError
from truestep.jobs.data import split_builder
from truestep.models.starting_point import StartingPoint

pytestmark = pytest.mark.quick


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


ASKED = {"role": "system", "content": "Be brief"}, user("Add\n\n1 and 2")
ALPACA = {"system": "Be brief", "instruction": "Add", "input": "1 and 2", "output": "3"}


def as_trained(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)


@pytest.mark.parametrize(
    ("row", "flags", "messages"),
    [
        (ALPACA, {}, ASKED),
        (ALPACA, {"prompt_column": "instruction", "completion_column": "output"}, ASKED),
        ({"system_prompt": "Be brief", "question": "Add", "context": "1 and 2", "answer": "3"}, {}, ASKED),
        ({"prompt": "Add", "completion": "3</s>"}, {}, [user("Add")]),
        ({"prompt": json.dumps([user("Add")]), "completion": json.dumps([assistant("3")])}, {}, [user("Add")]),
        (ALPACA | {"history": [["Hi", "Yes"]]}, {}, [ASKED[0], user("Hi"), assistant("Yes"), ASKED[1]]),
        ({"messages": [user("Add")], "response": "3"}, {}, [user("Add")]),
    ],
)
def test_all_of_a_prompt_goes_through_the_chat_template(prepared, write, row, flags, messages):
    tokenizer = tokenizer_for(template("smollm2"))
    (example,) = prepared(tokenizer, write("a.jsonl", [row]), **flags).train
    assert tokenizer.decode(example.input_ids) == as_trained(tokenizer, [*messages, assistant("3")])
    assert taught(tokenizer, example) == ["Yes<|im_end|>"] * ("history" in row) + ["3<|im_end|>"]


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_a_pairs_prompt_goes_through_the_chat_template(prepared, write, task):
    tokenizer, row = tokenizer_for(template("qwen2_5")), {"prompt": "Add", "chosen": "3", "rejected": "4"}
    for more, earlier in (({}, []), ({"history": [["Hi", "Yes"]], "tools": TOOLS}, [user("Hi"), assistant("Yes")])):
        (pair,) = prepared(tokenizer, write("a.jsonl", [row | more]), task=task, max_length=9999).train
        both = [as_trained(tokenizer, [*earlier, user("Add"), assistant(n)], tools=more.get("tools")) for n in "34"]
        assert tokenizer.decode(pair.input_ids) == "".join(both)


def test_a_prompt_stays_as_written_if_it_spells_the_template_or_the_flag_says_so(prepared, write):
    tokenizer = tokenizer_for(template("smollm2"))
    spelt = as_trained(tokenizer, [user("Add")], add_generation_prompt=True)
    for prompt, flags in ((spelt, {}), ("Add\n", {"use_chat_template": False})):
        data = prepared(tokenizer, write("a.jsonl", [{"prompt": prompt, "completion": "3"}]), **flags)
        assert tokenizer.decode(data.train[0].input_ids) == f"{prompt}3</s>"
        assert data.prompts_as_turns == (not flags)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [user("a"), assistant("b")], "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        ({"prompt": "What is <image>?", "completion": "b", "images": ["https://example.org/1"]}, "images"),
        ({"prompt": "a", "completion": " "}, "empty in every row"),
    ],
)
def test_a_row_that_cannot_be_learned_as_it_is_meant_is_refused(prepared, gpt, write, row, cause):
    with pytest.raises(UsageError, match=cause):
        prepared(gpt, write("a.jsonl", [row]))


def test_bad_and_empty_answers_are_not_learned(prepared, gpt, write):
    answers = [("cat", True), ("dog", False), ("", True)]
    rows = [{"prompt": "a", "completion": answer, "label": label} for answer, label in answers]
    data = prepared(gpt, write("a.jsonl", rows), task="sft")
    assert [taught(gpt, example) for example in data.train] == [["cat</s>"]]


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
@pytest.mark.parametrize("packing", [{"seq_lengths": [3, 2]}, {"position_ids": [0, 1, 2, 0, 1]}])
def test_tokenized_rows_keep_their_masks_and_their_documents(prepared, gpt, write, mask, packing):
    data = prepared(gpt, write("a.jsonl", [{"input_ids": [5, 6, 7, 8, 9], mask: [0, 0, 1, 0, 1], **packing}]))
    assert [example.labels.tolist() for example in data.train] == [[-100, -100, 7], [-100, 9]]


def test_text_that_the_tokenizer_cannot_spell_is_counted_and_refused_above_a_share(prepared, write):
    tokenizer = make_tokenizer(encoder=True)
    rows = [{"text": "w1 w2 w3 w4", "label": index % 2} for index in range(4)]
    data = prepared(tokenizer, write("a.jsonl", [*rows, {"text": "w1 í", "label": 0}]))
    assert any("1 row with text that the tokenizer cannot spell" in note and "line 5" in note for note in data.notices)
    path = write("b.jsonl", [row | {"text": "w1 í { <"} for row in rows])
    with pytest.raises(UsageError, match=r"50\.0% of the tokens are the unknown token <unk>, such as for .*'í'"):
        prepared(tokenizer, path)
    assert len(prepared(tokenizer, path, max_unknown_share=1).train) == 4


def built(tokenizer, config, **flags):
    start = StartingPoint("model", None, config, tokenizer, None, len(tokenizer))
    return split_builder(candidates(**flags), start, None).prepare()


def test_targets_that_the_model_could_never_write_are_refused(write):
    rows = [{"source": "w1 " * 20, "target": "w2 " * 20 + "{"}] * 4
    with pytest.raises(UsageError, match="in 4 of 4 targets"):
        built(make_tokenizer(encoder=True), transformers.T5Config(), train_file=write("a.jsonl", rows))


@pytest.mark.parametrize("text", ["text,score\n{}Total,9.5\n", "text;score\n{}\nGrand total:;9,5\nAverage;3,1\n"])
def test_a_row_of_totals_is_left_out_and_named(write, text):
    rows = "the cat,2.5\ntotal,3.0\nthe dog,4.0\n".replace(",", text[4]).replace(".", "," if ";" in text else ".")
    found = table(write("a.csv", text.format(rows)))
    assert [row.values["text"] for row in found] == ["the cat", "total", "the dog"]
    assert any("left out as the table's total (line " in notice for notice in found.notices)


def test_the_word_total_with_a_label_is_an_example(write):
    assert len(list(table(write("a.csv", "text,label\ncat,0\ndog,1\ntotal,1\n")))) == 3


@pytest.mark.parametrize("labels", [["4,27", "2", "8,20"], ["3,12", "1,4"], ["27,4", "3,12", "8", "2"]])
def test_a_short_file_of_class_ids_does_not_pass_for_decimals(prepared, bert, write, labels):
    path = write("a.tsv", "text\tlabel\n" + "".join(f"the cat\t{label}\n" for label in labels))
    with pytest.raises(UsageError, match="probably lists several classes"):
        prepared(bert, path)


def test_a_further_file_may_have_other_column_names(prepared, gpt, write):
    flags = {"prompt_column": "q", "completion_column": "a", "test_file": write("b.csv", "answer,question\ndog,the\n")}
    assert taught(gpt, prepared(gpt, write("a.csv", "q,a\nthe,cat\n"), **flags).test[0]) == ["dog</s>"]
    with pytest.raises(UsageError, match="has no column 'q'"):  # there, `answer` is not what is learned
        prepared(gpt, write("a.csv", "q,a,answer\nthe,cat,no\n"), **flags)


def test_a_folder_may_hold_rows_of_several_spellings(prepared, gpt, write, tmp_path):
    write("data/a.jsonl", [{"messages": [user("a"), assistant("cat")]}])
    write("data/b.jsonl", [{"instruction": "a", "output": "dog"}])
    assert [taught(gpt, each) for each in prepared(gpt, str(tmp_path / "data")).train] == [["cat</s>"], ["dog</s>"]]


def test_a_file_that_is_too_long_for_the_model_does_not_end_the_report(tiny_model, write, capsys):
    files = [write(f"{n}.jsonl", [{"prompt": "w1 " * n, "completion": "w2"}]) for n in (300, 3)]
    with pytest.raises(UsageError, match="The model has 256 positions") as refusal:
        run([*files, "--model_name_or_path", str(tiny_model("llama"))])
    assert "--max_seq_length" not in str(refusal.value) and f"{files[1]}\n  format" in capsys.readouterr().out


def test_a_classifier_reads_as_much_as_the_model_can(write):
    rows = [{"text": "w1 " * 1500, "label": label} for label in (0, 1)]
    config = transformers.BertConfig(max_position_embeddings=4096)
    data = built(make_tokenizer(encoder=True), config, train_file=write("a.jsonl", rows))
    assert data.train.lengths.tolist() == [1502, 1502]

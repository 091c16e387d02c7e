"""Rows of preferences, in every spelling, become the same tokens as SFT makes of each answer."""

import csv
import io
import json

import pytest

from tests.support.chat import TOOLS, assistant, call, taught, user
from truestep.cli.data import run
from truestep.errors import UsageError
from truestep.tasks.pairs.sequences import sequences_of

pytestmark = pytest.mark.quick

GOOD, BAD, SYSTEM = "the cat sat", "the dog ran", {"role": "system", "content": "Be brief"}
HISTORY = [SYSTEM, user("why?"), assistant("yes"), user("who?")]
SHAREGPT = [
    {"from": role, "value": turn["content"]}
    for role, turn in zip(["system", "human", "gpt", "human"], HISTORY, strict=True)
]
ANSWERS = {"chosen": GOOD, "rejected": BAD}
TURNS = {name: [assistant(text)] for name, text in ANSWERS.items()}
WHOLE = {name: HISTORY + turns for name, turns in TURNS.items()}


def as_csv(row, write_cell=json.dumps):
    cells = [value if isinstance(value, str) else write_cell(value) for value in row.values()]
    csv.writer(text := io.StringIO()).writerows([row, cells, cells])
    return text.getvalue()


def tokens(examples):
    return [(example.input_ids.tolist(), example.labels.tolist()) for example in examples]


CHAT = (HISTORY, [assistant(GOOD)], [assistant(BAD)])
# A file's row, and the prompt and completions that give the same tokens in SFT.
SPELLINGS = {
    "text": ({"prompt": "who?"} | ANSWERS, ("who?", GOOD, BAD)),
    "spaced": ({"prompt": "who?", "chosen": " a", "rejected": " b"}, ("who?", " a", " b")),
    "half spaced": ({"prompt": "who?", "chosen": " a", "rejected": "b"}, ("who?\n", " a", "b")),
    "alpaca": ({"instruction": "who?", "input": "A", "output": "no"} | ANSWERS, ("who?\n\nA", GOOD, BAD)),
    "orca": ({"system": "Be brief", "Question": "who?"} | ANSWERS, ("Be brief\n\nwho?", GOOD, BAD)),
    "implicit text": (
        {"chosen": "Q: who? A: the cat", "rejected": "Q: who? A: the cow"},
        ("Q: who? A: the", " cat", " cow"),
    ),
    "beside a response": ({"query": "who?", "response": GOOD, "rejected_response": BAD}, ("who?", GOOD, BAD)),
    "turns": ({"prompt": HISTORY} | TURNS, CHAT),
    "turns and texts": ({"prompt": HISTORY} | ANSWERS, CHAT),
    "a text and turns": ({"system": "Be brief", "prompt": "why?"} | TURNS, (HISTORY[:2], *CHAT[1:])),
    "implicit turns": (WHOLE, CHAT),
    "ultrafeedback": ({"prompt": "who?", "messages": WHOLE["chosen"]} | WHOLE, CHAT),
    "sharegpt": (
        {"conversations": SHAREGPT} | {name: {"from": "gpt", "value": text} for name, text in ANSWERS.items()},
        CHAT,
    ),
    "openai": ({"input": {"messages": HISTORY}, "preferred_output": CHAT[1], "non_preferred_output": CHAT[2]}, CHAT),
    "swift": ({"messages": WHOLE["chosen"], "rejected_response": BAD}, CHAT),
    "swift's whole": ({"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]}, CHAT),
    "chosen twice": ({"messages": WHOLE["chosen"]} | ANSWERS, CHAT),
    "later turns": (
        {"chosen": [*WHOLE["chosen"], user("so?"), assistant("no")], "rejected": WHOLE["rejected"]},
        (HISTORY, [assistant(GOOD), user("so?"), assistant("no")], CHAT[2]),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_sfts_tokens(prepared, gpt, write, name):
    row, (prompt, *answers) = SPELLINGS[name]
    expected = prepared(gpt, write("sft.jsonl", [{"prompt": prompt, "completion": answer} for answer in answers]))
    for path in (write("a.jsonl", [row]), write("a.csv", as_csv(row))):
        data = prepared(gpt, path)
        assert data.task == "dpo" and tokens(sequences_of(data.train[0])) == tokens(expected.train)
        assert (data.end_tokens, data.chat_template) == (expected.end_tokens, expected.chat_template)


def test_openais_tools_and_calls_are_kept(prepared, gpt, write):
    given = {"messages": [user("why?")], "tools": TOOLS}
    row = {"input": given, "preferred_output": [call("Oslo")], "non_preferred_output": [assistant("no")]}
    chosen, rejected = sequences_of(prepared(gpt, write("a.jsonl", [row]), max_length=2000).train[0])
    assert "FORECAST" in gpt.decode(rejected.input_ids) and "Oslo" in taught(gpt, chosen)[0]


def test_flags_name_other_columns_and_settle_the_task(prepared, gpt, write):
    usual = prepared(gpt, write("a.jsonl", [{"prompt": "who?"} | ANSWERS]))
    path, flags = write("b.jsonl", [{"q": "who?", "a": GOOD, "b": BAD}]), {"chosen_column": "a", "rejected_column": "2"}
    assert prepared(gpt, path, prompt_column="q", **flags).train.fingerprint == usual.train.fingerprint
    with pytest.raises(
        UsageError, match="--beta is for dpo, grpo, distill and kto, and does not go with --task reward"
    ):
        prepared(gpt, path, task="reward", beta=0.1)
    with pytest.raises(UsageError, match="simpo_gamma needs"):
        prepared(gpt, path, simpo_gamma=1)


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_a_pair_is_cut_at_its_ends_and_left_out_if_nothing_differs_before(prepared, gpt, write, task):
    long = "the cat sat " * 5
    rows = [
        {"prompt": "the", "chosen": long, "rejected": f"A {long}"},
        {"prompt": long} | ANSWERS,
        {"prompt": "the", "chosen": long + GOOD, "rejected": long + BAD},
        {"prompt": "the", "chosen": GOOD, "rejected": GOOD},
        {"prompt": "the", "chosen": GOOD, "rejected": ""},
    ]
    data = prepared(gpt, write("a.jsonl", rows), max_length=8, task=task)
    assert [[len(each.input_ids) for each in sequences_of(pair)] for pair in data.train] == [[8, 8], [6, 6], [6, 3]]
    said = " ".join(data.notices)
    assert "3 rows truncated" in said and "2 rows left out" in said and "8 tokens (line 2, line 3)" in said
    assert "1 row whose two answers are the same" in said and "1 row kept with an empty answer" in said
    with pytest.raises(UsageError, match="Every row is cut off"):
        prepared(gpt, write("b.jsonl", rows[1:3]), max_length=8, task=task)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", [{"prompt": "a"} | ANSWERS, {"prompt": "a", "chosen": "b"}], "line 2: 'rejected' is missing"),
        ("a.jsonl", [{"prompt": HISTORY} | TURNS | {"rejected": []}], "'rejected' has no assistant's turn"),
        ("a.jsonl", [{"chosen": HISTORY[:2], "rejected": HISTORY[:3]}], "'chosen' has no assistant's turn"),
        ("a.jsonl", [TURNS], "have no prompt"),
        ("a.jsonl", [{"prompt": "a", "chosen": ["b", "c"], "rejected": ["d"]}], "is not a conversation"),
        ("a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "b"}], "the same in every row"),
        ("a.jsonl", [{"prompt": HISTORY, "images": ["1.jpg"]} | TURNS], "'images' holds images"),
        ("a.csv", as_csv(WHOLE, repr), "not a JSON list"),
    ],
)
def test_bad_rows_are_refused_with_their_cause(prepared, gpt, write, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        prepared(gpt, write(name, content))


def test_an_encoder_reads_each_answer_beside_its_prompt(prepared, bert, write):
    data = prepared(
        bert, write("a.jsonl", [{"prompt": "who?"} | ANSWERS, {"prompt": [user("who?")]} | TURNS]), task="reward"
    )
    for pair in data.train:
        found = [
            {name: getattr(each, name).tolist() for name in ("input_ids", "token_type_ids")}
            for each in sequences_of(pair)
        ]
        assert found == [dict(bert("who?", answer, return_attention_mask=False)) for answer in (GOOD, BAD)]


def test_data_shows_both_answers(tiny_model, write, capsys):
    path = write("a.jsonl", [{"prompt": "w1", "chosen": "w2 w3", "rejected": "w4"}])
    assert run([path, "--model_name_or_path", str(tiny_model("llama"))]) == 0
    shown = capsys.readouterr().out
    assert "(chosen)\n  w1[[w2 w3 </s>]]\n  \n  (rejected)\n  w1[[w4 </s>]]" in shown and "7, of which 5 are" in shown


@pytest.mark.parametrize(("name", "pairs"), [("alpaca_with_preference", 1100), ("sharegpt_dpo_en_demo", 300)])
def test_the_public_files_are_read_as_they_are(prepared, gpt, shared_data, name, pairs):
    path = shared_data / f"preference/{name}.json"
    data, rows = prepared(gpt, str(path), max_length=50_000, max_train_samples=40), json.loads(path.read_bytes())
    assert data.task == "dpo" and len(rows) == pairs
    for pair, row in zip(data.train, rows[:40], strict=True):
        answers = [row[name] if isinstance(row[name], str) else row[name]["value"] for name in ANSWERS]
        assert [taught(gpt, each) for each in sequences_of(pair)] == [[f"{answer}</s>"] for answer in answers]

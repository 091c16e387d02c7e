"""The work on a row grows with what is kept of it, counted in characters."""

import random

import pytest

from tests.support.chat import TOOLS, assistant, call, result, taught, template, tokenizer_for, user
from truestep.data.text.long_texts import LONG_CHARACTERS, clip_texts

TEXT = "".join(random.Random(0).choices(["the", " cat", " sat", ".", "\n", "  ", " on"], k=70_000))


@pytest.fixture
def count(monkeypatch):
    """The size of each text that a tokenizer is given, or that its template writes."""

    def count(tokenizer, method):
        sizes, original = [], getattr(type(tokenizer), method)

        def counted(self, *texts, **options):
            outcome = original(self, *texts, **options)
            sizes.append(len(outcome) if isinstance(outcome, str) else sum(len("".join(batch)) for batch in texts))
            return outcome

        monkeypatch.setattr(type(tokenizer), method, counted)
        return sizes

    return count


@pytest.mark.quick(cases=2)
@pytest.mark.parametrize("style", ["gpt", "llama"])
@pytest.mark.parametrize("text", [TEXT, "t" + "hecat" * 40_000], ids=["words", "one word"])
@pytest.mark.parametrize("form", ["completion", "conversation", "turns"])
def test_only_the_start_of_a_long_row_is_tokenized(prepared, make_tokenizer, write, count, style, text, form):
    def row(text):
        more = [turn for at in range(0, len(text), 5000) for turn in (user("why?"), assistant(text[at : at + 5000]))]
        messages = more if form == "turns" else [user("why?"), assistant(text)]
        return {"prompt": "why?", "completion": text} if form == "completion" else {"messages": messages}

    tokenizer = make_tokenizer(style)
    whole = prepared(tokenizer, write("a.jsonl", [row(text[:20_000])]), max_length=128).train
    sizes = count(tokenizer, "__call__")
    data = prepared(tokenizer, write("b.jsonl", [row(text)]), max_length=128)
    assert data.train.fingerprint == whole.fingerprint
    assert sum(sizes) < 25_000 < len(text) / 5
    assert any("the length is an estimate (line 1)" in notice for notice in data.notices)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("texts", [[TEXT], ["the cat", TEXT], [TEXT, TEXT[:600]], [TEXT[:600], TEXT]], ids=range(4))
def test_a_long_text_to_classify_is_cut_as_the_tokenizer_cuts_it(prepared, make_tokenizer, write, count, side, texts):
    tokenizer, names = make_tokenizer("bert"), ("first", "second")[: len(texts)]
    tokenizer.truncation_side = side
    expected = tokenizer(*texts, truncation=True, max_length=128)["input_ids"]
    sizes, rows = count(tokenizer, "__call__"), [dict(zip(names, texts, strict=True)), dict.fromkeys(names, "a")]
    path = write("a.jsonl", [row | {"label": label} for row, label in zip(rows, "ab", strict=True)])
    assert prepared(tokenizer, path, max_length=128, text_columns=names).train[0].input_ids.tolist() == expected
    assert max(sizes) < len(TEXT) / 2


@pytest.mark.parametrize("style", ["gpt", "llama"])
def test_a_long_document_is_tokenized_in_pieces(prepared, make_tokenizer, write, count, style):
    tokenizer, text = make_tokenizer(style), TEXT * 3
    expected = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    sizes = count(tokenizer, "__call__")
    blocks = prepared(tokenizer, write("a.jsonl", [{"text": text}]), max_length=1000).train
    assert [token for block in blocks for token in block.input_ids.tolist()] == expected
    assert max(sizes) < 5 * LONG_CHARACTERS < len(text)


@pytest.mark.parametrize("second", [TEXT[:-9], TEXT], ids=["shorter", "as long"])
def test_the_longer_of_two_long_texts_stays_the_longer(bert, second):
    texts = clip_texts(bert, (TEXT, second), 128)
    lengths = [len(bert(text)["input_ids"]) for text in texts]
    assert sum(map(len, texts)) < len(TEXT)
    assert min(lengths) > 128 and (lengths[0] > lengths[1]) == (second != TEXT)


def chat(turns):
    return [user("Say yes"), assistant("yes")] * (turns // 2)


def agent(turns, reasoning="so"):
    steps = ((call(f"{step:04}", reasoning_content=reasoning), result(f"{step:04}")) for step in range(turns // 2 - 1))
    return [user("Look"), *(turn for step in steps for turn in step), assistant("yes")]


def hasty_agent(turns):
    return agent(turns, reasoning=None)


@pytest.mark.parametrize(
    ("name", "make", "turns"),
    [("qwen3", chat, 1000), ("glm5", chat, 1000), ("qwen3", agent, 1000), ("llama3_1", hasty_agent, 1000)]
    + [(name, agent, 120) for name in ("gptoss", "gemma4", "gemma4_v5", "gemma4_v7")],  # themselves quadratic
)
def test_more_turns_take_no_more_renderings(prepared, write, count, name, make, turns):
    tokenizer = tokenizer_for(template(name))
    sizes, ratios = count(tokenizer, "apply_chat_template"), []
    for length in (turns // 5, turns):
        sizes.clear()
        row = {"messages": make(length), "tools": TOOLS}
        example = prepared(tokenizer, write("a.jsonl", [row]), max_length=10**6).train[0]
        assert len(taught(tokenizer, example)) == length // 2
        ratios.append(sum(sizes) / max(sizes))
    assert ratios[1] <= 1.1 * ratios[0]

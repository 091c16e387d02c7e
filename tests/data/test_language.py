"""Language models: no token of a text is lost, and exactly the answers and their end tokens are labelled."""

import json
import random

import pytest

from tests.support.chat import taught
from truestep.data.columns import choose_prompt
from truestep.data.example import IGNORED
from truestep.data.readers.files import open_table
from truestep.data.text.prompts import PromptFormat
from truestep.data.text.records import read_prompt
from truestep.errors import UsageError

pytestmark = pytest.mark.quick

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
# The system prompt moves to the last question, so a conversation's start is no prefix of it.
INSTRUCT = (
    "<s>{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] "
    "{% if loop.revindex <= 2 %}{{ messages[0].content }} {% endif %}{{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
)
ENDLESS = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}{{ '\\n\\n' }}{% endfor %}"
WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'tool' and not messages[loop.index0 - 1].tool_calls %}{{ raise_exception('no call') }}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}"
    "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def turns(*contents, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


# The first answer also occurs in the question, and the second question spells an answer's frame.
CHAT = turns("Say yes", "yes", "assistant\nno", "the cat sat", system="Be brief")


@pytest.mark.parametrize("style", ["gpt", "llama"])
def test_a_text_file_gives_the_tokens_of_the_whole_text(prepared, make_tokenizer, write, style):
    tokenizer = make_tokenizer(style)
    text = "".join(random.Random(0).choices(["the", " cat", " sat", ".", "\n", "\n\n", "  ", " on"], k=60_000))
    data = prepared(tokenizer, write("a.txt", text.replace("\n", "\r\n")), max_length=100)
    assert (data.task, set(data.train.lengths[:-1])) == ("causal-lm", {100})
    assert [t for e in data.train for t in e.input_ids] == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    assert data.train[3].labels.tolist() == data.train[3].input_ids.tolist()


def test_rows_are_documents_that_are_split_and_ended_once(prepared, gpt, write):
    texts = ["the cat", "", "a dog ran " * 10, "yes</s>"]
    data = prepared(gpt, write("a.jsonl", [{"text": text} for text in texts]), max_length=8)
    blocks = [gpt.decode(example.input_ids) for example in data.train]
    assert (blocks[0], "".join(blocks[1:-1]), blocks[-1]) == ("the cat</s>", texts[2] + "</s>", "yes</s>")
    assert data.train.lengths.max() == 8
    for counted in ("1 row skipped for having no text (line 2)", "1 row split into blocks of 8 tokens (line 3)"):
        assert any(counted in notice for notice in data.notices)


@pytest.mark.parametrize("style", ["gpt", "llama"])
@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"prompt": "why?", "completion": "the cat"}, "why?\n", "the cat"),
        ({"prompt": "why?", "completion": " the cat"}, "why?", " the cat"),
        ({"prompt": "Answer: ", "completion": "the cat"}, "Answer: ", "the cat"),
        ({"question": "6 * 7", "answer": 42}, "6 * 7\n", "42"),
        ({"instruction": "Name it", "input": "a pet", "output": "cat</s>"}, "Name it\n\na pet\n", "cat"),
        ({"instruction": "Name it", "input": None, "output": "cat"}, "Name it\n", "cat"),
    ],
)
def test_a_completion_follows_the_prompt_that_generation_uses(
    prepared, make_tokenizer, write, style, row, prompt, answer
):
    tokenizer, path = make_tokenizer(style), write("a.jsonl", [row])
    (example,) = prepared(tokenizer, path).train
    assert taught(tokenizer, example) == [answer + "</s>"]
    assert example.input_ids[example.labels == IGNORED].tolist() == tokenizer(prompt)["input_ids"]

    table = open_table(path)
    read = read_prompt(next(iter(table)), choose_prompt(table))
    separator = "" if answer.startswith(" ") else "\n"
    assert PromptFormat(tokenizer).prompt_ids(read, separator) == tokenizer(prompt)["input_ids"]


@pytest.mark.parametrize("style", ["gpt", "llama"])
@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (CHATML, ["yes<|im_end|>", "the cat sat<|im_end|>"]),
        (INSTRUCT, [" yes</s>", " the cat sat</s>"]),
        (None, ["yes</s>", "the cat sat</s>"]),
    ],
    ids=["chatml", "instruct", "none"],
)
def test_exactly_the_answers_and_their_end_tokens(prepared, make_tokenizer, write, style, template, answers):
    tokenizer = make_tokenizer(style, template)
    assert tokenizer.pad_token == tokenizer.eos_token
    data = prepared(tokenizer, write("a.jsonl", [{"messages": CHAT}]))
    example = data.train[0]
    assert taught(tokenizer, example) == answers
    assert (data.chat_template is None, tokenizer.chat_template) == (template is not None, template)

    tokenizer.chat_template = template or data.chat_template  # as it is saved with the model
    expected = tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert tokenizer.decode(example.input_ids) == tokenizer.decode(expected)
    if style == "gpt":
        assert example.input_ids.tolist() == expected

    table = open_table(write("b.jsonl", [{"messages": CHAT[:-1]}]))
    prompt = PromptFormat(tokenizer).prompt_ids(read_prompt(next(iter(table)), choose_prompt(table)))
    assert example.input_ids[: len(prompt)].tolist() == prompt
    assert example.labels[len(prompt) - 1] == IGNORED != example.labels[len(prompt)]


def test_a_template_without_end_tokens_gets_one(prepared, make_tokenizer, write):
    tokenizer = make_tokenizer("gpt", ENDLESS)
    data = prepared(tokenizer, write("a.jsonl", [{"messages": CHAT}]))
    assert taught(tokenizer, data.train[0]) == ["yes", "the cat sat</s>"]
    assert any("does not end its turns" in notice for notice in data.notices)


def test_a_template_that_keeps_only_the_last_reasoning(prepared, make_tokenizer, write):
    reasoning = (
        "{% set parts = m.content.removeprefix('<think>').rpartition('</think>') %}"
        "{% if loop.last and m.role == 'assistant' %}<think>{{ parts[0] }}</think>{% endif %}{{ parts[2] }}"
    )
    tokenizer = make_tokenizer("gpt", CHATML.replace("{{ m.content }}", reasoning))
    rows = [
        {"messages": turns("a", "no")},
        {"messages": turns("a", "<think>so</think>no", "b", "<think>ah</think>yes")},
    ]
    data = prepared(tokenizer, write("a.jsonl", rows))
    assert taught(tokenizer, data.train[0]) == ["<think></think>no<|im_end|>"]  # all that follows the generation prompt
    assert taught(tokenizer, data.train[1]) == ["<think>ah</think>yes<|im_end|>"]
    assert taught(tokenizer, data.train[2]) == ["<think>so</think>no<|im_end|>"]
    assert any("1 row split into several examples" in notice for notice in data.notices)


def test_spellings_of_one_conversation_agree(prepared, gpt, write):
    speakers = {"user": "human", "assistant": "gpt"}
    sharegpt = [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in CHAT[1:]]
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}], "tool_calls": None} for turn in CHAT]
    paths = [
        write("a.jsonl", [{"messages": CHAT}]),
        write("b.json", json.dumps([{"system": "Be brief", "conversations": sharegpt}])),
        write("c.jsonl", [{"messages": parts}]),
        *(
            write(
                f"{key}.jsonl", [{"messages": [t | {"content": [{"type": "text", key: t["content"]}]} for t in CHAT]}]
            )
            for key in ("value", "content")
        ),
        write("d.csv", 'messages\n"' + json.dumps(CHAT).replace('"', '""') + '"\n'),
    ]
    assert len({prepared(gpt, path).train.fingerprint for path in paths}) == 1


@pytest.mark.parametrize(
    "row",
    [{"prompt": CHAT[:-1], "completion": CHAT[-1:]}, {"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]}],
)
def test_an_earlier_answer_can_be_context_only(prepared, gpt, write, row):
    assert taught(gpt, prepared(gpt, write("a.jsonl", [row])).train[0]) == ["the cat sat</s>"]


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (WITH_TOOLS, "weather(Oslo)"),
        (CHATML, '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'),
    ],
    ids=["native", "as text"],
)
def test_tool_calls_are_learned_and_their_results_are_not(prepared, make_tokenizer, write, template, call):
    tokenizer = make_tokenizer("gpt", template)
    calls = [{"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
    messages = [
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "minus five"},
        {"role": "assistant", "content": "yes"},
    ]
    data = prepared(tokenizer, write("a.jsonl", [{"messages": messages, "tools": [{"description": "forecast"}]}]))
    assert taught(tokenizer, data.train[0]) == [call + "<|im_end|>", "yes<|im_end|>"]
    assert all(word in tokenizer.decode(data.train[0].input_ids) for word in ("forecast", "minus five"))
    assert any("tool use written as text" in notice for notice in data.notices) == (template is CHATML)


@pytest.mark.parametrize(
    ("check", "message"),
    [("{{ raise_exception('No system') }}", r"refuses the conversation \(No system\)"), ("", r"drop turn 1 \(system")],
)
def test_a_turn_that_the_template_cannot_write_is_not_lost(prepared, make_tokenizer, write, check, message):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}CHECK{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    rows = [{"messages": CHAT[1:]}, {"messages": CHAT}]
    with pytest.raises(UsageError, match=f"line 2: .*{message}"):
        prepared(make_tokenizer("gpt", template.replace("CHECK", check)), write("a.jsonl", rows))


def test_a_row_cut_before_its_answer_is_kept_and_shown_and_all_such_is_an_error(prepared, gpt, write):
    long, short = {"prompt": "the cat sat " * 10, "completion": "yes"}, {"prompt": "why", "completion": "no"}
    data = prepared(gpt, write("a.jsonl", [long, short]), max_length=12)
    weights = [(example.labels[1:] != IGNORED).sum() for example in data.train]
    assert weights == data.train.weights.tolist() == [0, len(gpt("no</s>")["input_ids"])]
    assert any("1 row with no labelled token, and so no effect (line 1)" in notice for notice in data.notices)
    with pytest.raises(UsageError, match=r"no labelled token at all.* --max_seq_length \d+ keeps them whole"):
        prepared(gpt, write("b.jsonl", [long, long]), max_length=12)
    with pytest.raises(UsageError, match=r"no labelled token at all.* an assistant's turn"):
        prepared(gpt, write("c.jsonl", [{"messages": turns("hi")}]))


def test_tokenized_rows_are_taken_as_they_are(prepared, gpt, write):
    rows = [
        {"input_ids": [5, 6, 7], "labels": [-100, 9, 7]},
        {"input_ids": [8, 9]},
        {"input_ids": [5, 6, 1], "labels": [5, 6, 1], "attention_mask": [1, 1, 0]},
    ]
    data = prepared(gpt, path := write("a.jsonl", rows), task="causal-lm")
    examples = [(each.input_ids.tolist(), each.labels.tolist()) for each in data.train]
    assert examples == [([5, 6, 7], [-100, 9, 7]), ([8, 9], [8, 9]), ([5, 6], [5, 6])]
    with pytest.raises(UsageError, match="line 2: the row has no labels, though others have"):
        prepared(gpt, path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 50000]}, "the token id 50000 is outside the model's vocabulary of 50,000"),
        ({"input_ids": [1, 2], "labels": [1]}, "'labels' has 1 values for 2 tokens"),
        ({"input_ids": [1, 2.5]}, "a list of one or more integers"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "a token id is negative"),
        ({"prompt": "a", "completion": None}, "'completion' is null"),
        ({"prompt": "a \ud83d", "completion": "b"}, "half of a character"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "turn 1 has the role 'narrator'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "Only text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "value": "a.png"}]}]}, "Only text"),
        ({"messages": turns(*"ab" * 501)}, "over the limit of 1,000"),
    ],
)
def test_a_bad_row_is_named(prepared, gpt, write, row, message):
    with pytest.raises(UsageError, match=f"a.jsonl, line 1: .*{message}"):
        prepared(gpt, write("a.jsonl", [row]), vocab_size=50000)


def test_an_encoders_tokenizer_is_refused(prepared, bert, write):
    with pytest.raises(UsageError, match="no end token"):
        prepared(bert, write("a.txt", "the cat"))

"""Real chat templates: the text is transformers' own, and the labels are those of the templates' generation markers."""

import itertools
import json
import re

import pytest

from tests.support.chat import SCHEMA, TEMPLATES, TOOLS, assistant, call, result, taught, template, tokenizer_for, user
from truestep.data.example import IGNORED
from truestep.data.readers.table import Row, Tally
from truestep.data.text.encode import Encoder
from truestep.data.text.messages import read_conversation
from truestep.data.text.prompts import PromptFormat
from truestep.data.text.records import Record
from truestep.errors import UsageError

PLAIN = [user("ASK1"), assistant("SAY1"), user("ASK2"), assistant("SAY2")]
REASONED = [
    user("ASK1"),
    assistant("SAY1", reasoning_content="WHY1"),
    user("ASK2"),
    assistant("SAY2", reasoning_content="WHY2"),
]
CALLED = [user("ASK1"), call("Oslo"), result("Oslo"), assistant("SAY1")]
AGENT = [
    *(user("ASK1"), call("Oslo", words="WAIT"), result("Oslo"), call("Rome"), result("Rome"), assistant("SAY1")),
    *(user("ASK2"), call("Bern", reasoning_content="WHY2"), result("Bern"), assistant("SAY2")),
]
CONVERSATIONS = [(PLAIN, None), (REASONED, None), (CALLED[:2], [SCHEMA]), (AGENT, TOOLS)]
# Markers may also cover what the generation prompt writes, and a token after the one that stops generation.
ONLY_MARKED = re.compile(r"(\s|<assistant>|<\|start\|>assistant|</?think>|<\|channel>thought|</s>|<\|end\|>)*")
# They leave out reasoning where the generation prompt rules it out.
ONLY_LABELLED = re.compile(r"(\s|</?think>|WHY\d)*")
# As Mistral 7B's of v0.3: the tools move to the last question, plain turns alternate, and ids have nine characters.
MOVING_TOOLS = (
    "{% set plain = messages | rejectattr('tool_calls') | rejectattr('role', 'eq', 'tool') | list %}"
    "{% for m in plain %}{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('alternate') }}"
    "{% endif %}{% endfor %}<s>{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and m == messages | selectattr('role', 'eq', 'user') | list | last %}[TOOLS] {{ tools | tojson }}"
    "{% endif %}[INST] {{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS]{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %} {{ c.function | tojson }} {{ c.id }}"
    "{% endfor %}</s>{% elif m.role == 'tool' %}[RESULT] {{ m.content }} {{ m.tool_call_id }}[/RESULT]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)


def conversation(messages, tools=None):
    return read_conversation(Row({}, "a", 1), messages, None, tools)


@pytest.mark.quick(cases=2)
@pytest.mark.parametrize("name", sorted(path.stem for path in TEMPLATES.glob("*.jinja")))
def test_every_template_of_trl(name):
    tokenizer = tokenizer_for(source := template(name))
    encoder = Encoder(tokenizer, 100_000, None, Tally())
    examples = list(encoder.exchanges(Record(Row({}, "a", 1), conversation(*row)) for row in CONVERSATIONS))
    tokenizer.chat_template, is_marked = encoder.supplied_template or source, "endgeneration" in source
    for (messages, tools), example in zip(CONVERSATIONS, examples, strict=True):
        ids, answers = example.input_ids.tolist(), taught(tokenizer, example)
        own = tokenizer.apply_chat_template(messages, tools, return_dict=True, return_assistant_tokens_mask=is_marked)
        is_left_open = name.startswith("glm") and not is_marked
        assert ids[: -1 if is_left_open else None] == own["input_ids"]

        given, text, learned = json.dumps([messages, tools]), tokenizer.decode(ids), "".join(answers)
        assert all(word in text and word not in learned for word in re.findall(r"ASK\d|RESULT\w|FORECAST", given))
        assert all(word in learned for word in re.findall(r"SAY\d|Oslo|Rome|Bern", given))
        assert all(word in learned for word in re.findall(r"WHY\d|WAIT", text))
        assert example.labels[example.labels != IGNORED][-1] in encoder.end_tokens
        if is_marked:
            flags = zip(example.labels != IGNORED, own["assistant_masks"], ids, strict=True)
            for (is_labelled, is_masked), run in itertools.groupby(flags, key=lambda token: token[:2]):
                if is_labelled != is_masked:
                    allowed = ONLY_LABELLED if is_labelled else ONLY_MARKED
                    assert allowed.fullmatch(tokenizer.decode([token for *_, token in run]))


def test_trl_ships_its_templates():
    assert len(list(TEMPLATES.glob("*.jinja"))) > 100


GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>'
GLM_CALL = "</think><tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
AS_TEXT = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "messages", "answers", "ends"),
    [
        (
            "qwen3_5_nothink",
            [*PLAIN[:2], *REASONED[2:]],
            ["SAY1<|im_end|>", "WHY2\n</think>\n\nSAY2<|im_end|>"],
            "<|im_end|>",
        ),
        ("gemma4_v5", CALLED, [GEMMA_CALL, "SAY1<turn|>"], "<turn|><|tool_response>"),
        ("gemma4_v7", CALLED, [GEMMA_CALL, "SAY1<turn|>"], "<turn|><|tool_response>"),
        (
            "gemma4_v10",
            [user("ASK1"), call("Oslo", reasoning_content="WHY1"), *CALLED[2:]],
            ["<|channel>thought\nWHY1\n<channel|>" + GEMMA_CALL, "SAY1<turn|>"],
            "<turn|><|tool_response>",
        ),
        ("gemma", CALLED, [AS_TEXT + "<end_of_turn>", "SAY1<end_of_turn>"], "<end_of_turn>"),
        ("glm5_3", CALLED, [GLM_CALL + "<|observation|>", "</think>SAY1<|user|>"], "<|user|><|observation|>"),
        ("glm5_3", PLAIN, ["</think>SAY1<|user|>", "</think>SAY2<|user|>"], "<|user|><|observation|>"),
        ("olmo3_instruct", PLAIN, ["SAY1<|im_end|>", "SAY2</s>"], "</s><|im_end|>"),
        ("cohere2", PLAIN[:2], ["SAY1<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"], "<|END_OF_TURN_TOKEN|>"),
        ("gptoss", PLAIN[:2], ["<|channel|>final<|message|>SAY1<|return|>"], "<|return|><|call|>"),
    ],
)
def test_answers_end_with_the_tokens_that_stop_generation(prepared, write, name, messages, answers, ends):
    tokenizer, row = tokenizer_for(template(name)), {"messages": messages, "tools": [SCHEMA]}
    data = prepared(tokenizer, write("a.jsonl", [row]), max_length=10_000)
    assert taught(tokenizer, data.train[0]) == answers
    assert tokenizer.decode(data.end_tokens) == ends


def test_arguments_are_json_text_for_a_template_that_joins_them(prepared, write):
    tokenizer = tokenizer_for(template("deepseekv3"))
    example = prepared(tokenizer, write("a.jsonl", [{"messages": CALLED}])).train[0]
    as_text = assistant(
        "", tool_calls=[{"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
    )
    assert example.input_ids.tolist() == tokenizer.apply_chat_template([CALLED[0], as_text, *CALLED[2:]])["input_ids"]


@pytest.mark.parametrize("schema", [SCHEMA, {"name": "weather", "parameters": SCHEMA["parameters"]}])
def test_a_bare_schema_is_wrapped_for_a_template_that_needs_it(prepared, write, schema):
    tokenizer = tokenizer_for(template("gptoss"))
    example = prepared(tokenizer, write("a.jsonl", [{"messages": CALLED, "tools": [schema]}]), max_length=9999).train[0]
    wrapped = [{"type": "function", "function": {"description": ""} | schema}]
    assert example.input_ids.tolist() == tokenizer.apply_chat_template(CALLED, wrapped)["input_ids"]


@pytest.mark.parametrize(
    ("given", "written"), [("abcDEF123", "abcDEF123"), ("call_x9", "000callx9"), (None, "000000001")]
)
def test_a_call_and_a_further_exchange_where_the_tools_move(prepared, write, given, written):
    asking = assistant("", tool_calls=[call("Oslo")["tool_calls"][0] | {"id": given}])
    messages = [user("ASK1"), asking, result("Oslo") | {"tool_call_id": given}, *PLAIN[1:]]
    tokenizer = tokenizer_for(MOVING_TOOLS)
    example = prepared(tokenizer, write("a.jsonl", [{"messages": messages, "tools": TOOLS}])).train[0]
    called = f'[TOOL_CALLS] {{"name": "weather", "arguments": {{"city": "Oslo"}}}} {written}</s>'
    assert taught(tokenizer, example) == [called, " SAY1</s>", " SAY2</s>"]
    assert f"[RESULT] RESULTO {written}[/RESULT] SAY1</s>[TOOLS]" in tokenizer.decode(example.input_ids)


@pytest.mark.parametrize("source", [None, "smollm2", "gemma", "idefics3", "named"])
def test_a_saved_template_writes_what_was_trained_in_any_spelling(prepared, write, source):
    sources = (
        {"default": template("smollm2"), "brief": template("phi3")}
        if source == "named"
        else source and template(source)
    )
    both = call("Oslo", "Rome")
    for each in both["tool_calls"]:
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    messages = [user("ASK1"), both | {"content": None}, result("Oslo"), result("Rome"), assistant("SAY1")]
    tokenizer, path = tokenizer_for(sources), write("a.jsonl", [{"messages": messages, "tools": TOOLS}])
    plain = write("b.jsonl", [{"messages": PLAIN}])
    before = prepared(tokenizer, plain, max_length=9999).train
    first = prepared(tokenizer, plain, validation_file=path, max_length=9999)
    ids = first.eval[0].input_ids.tolist()
    assert all(word in tokenizer.decode(ids) for word in ("FORECAST", AS_TEXT, "RESULTR"))
    assert any("the chat template is adapted" in notice for notice in first.notices)

    tokenizer.chat_template = first.chat_template
    assert tokenizer.apply_chat_template(messages, TOOLS)["input_ids"] == ids
    assert tokenizer.apply_chat_template(PLAIN)["input_ids"] == before[0].input_ids.tolist()
    again = prepared(tokenizer, path, max_length=9999)
    assert (again.train.fingerprint, again.chat_template) == (first.eval.fingerprint, first.chat_template)
    prompt = PromptFormat(tokenizer).prompt_ids(conversation(messages[:-1], TOOLS))
    assert prompt == ids[: len(prompt)] and tokenizer.decode(ids[len(prompt) :]).lstrip().startswith("SAY1")


def test_a_template_that_needs_no_help_is_saved_as_it_is(prepared, write):
    rows = [{"messages": CALLED, "tools": TOOLS}]
    assert prepared(tokenizer_for(template("gemma4")), write("a.jsonl", rows), max_length=9999).chat_template is None


@pytest.mark.parametrize(
    ("name", "messages", "loss"),
    [
        ("smollm2", REASONED[:2], "the reasoning"),
        ("smollm2", [user("a"), assistant("b", thinking="so")], "the reasoning"),
        ("qwen3", REASONED, None),
        ("qwen3", REASONED[:2], None),
        ("gptoss", [user("a"), call("Oslo", "Rome")], "a tool call"),
        ("qwen3", [user("a"), call("Oslo", "Rome")], None),
    ],
)
def test_all_of_an_answer_is_learned_or_the_row_is_refused(prepared, write, name, messages, loss):
    tokenizer, path = tokenizer_for(template(name)), write("a.jsonl", [{"messages": messages}])
    if loss:
        with pytest.raises(UsageError, match=f"line 1: the tokenizer's chat template drops {loss} of turn 2"):
            prepared(tokenizer, path)
        return
    learned = "".join(answer for example in prepared(tokenizer, path).train for answer in taught(tokenizer, example))
    assert all(learned.count(word) == 1 for word in re.findall(r"(?:WHY|SAY)\d|(?<!0)Oslo|(?<!0)Rome", str(messages)))


def test_an_ending_that_is_no_token_is_announced(prepared, write):
    data = prepared(tokenizer_for(template("smollm2"), tags=[]), write("a.jsonl", [{"messages": PLAIN}]))
    assert any("ends a turn with '<|im_end|>'" in notice and "stop_strings" in notice for notice in data.notices)

"""Labels that differ from those of release 8272a20, whose runs know their data by its fingerprint."""

import pytest
import transformers

from tests.support.chat import SCHEMA, TOOLS, assistant, call, result, taught, template, tokenizer_for, user
from tests.support.data import candidates
from truestep.errors import UsageError
from truestep.jobs.migrations import first_fingerprint
from truestep.jobs.prepare import SplitBuilder

pytestmark = pytest.mark.quick

PLAIN = [user("ASK1"), assistant("SAY1"), user("ASK2"), assistant("SAY2")]
CALLED = [user("ASK1"), call("Oslo", words="WAIT"), result("Oslo"), *PLAIN[1:]]
MARKED = [user("ASK1"), assistant("SAY1", loss=False), *PLAIN[2:]]
IN_PARTS = [*CALLED[:2], result("Oslo") | {"content": [{"type": "text", "value": "cold"}]}, *CALLED[3:]]
LONG = [turn for index in range(9) for turn in (user("Say yes"), assistant("yes", reasoning_content="so" * index))]
ENDING, LEFT_OUT, IN_FULL = "the token that ends an answer", "are left out", "written in full"
# The template, the turns of the middle row, its tools, the most tokens, and the correction.
CASES = {
    "marked": ("qwen2_5", MARKED, None, 4096, LEFT_OUT),
    "marked, and cut off": ("phi3", PLAIN + MARKED, None, 30, None),
    "next role": ("glm4moe", CALLED, TOOLS, 4096, ENDING),
    "earlier turn": ("olmo3_instruct", PLAIN, None, 4096, ENDING),
    "second token": ("cohere2", PLAIN, None, 4096, ENDING),
    "inner result": ("gemma4_v5", [*CALLED[:1], call("Oslo"), *CALLED[2:]], TOOLS, 4096, "results are not learned"),
    "dropped call": ("deepseek_r1_distill", CALLED, None, 4096, IN_FULL),
    "dropped tools": ("phi4_mini", CALLED, TOOLS, 4096, IN_FULL),
    "result in parts": ("qwen3", IN_PARTS, TOOLS, 4096, IN_FULL),
    "native tools": ("qwen3", CALLED, [SCHEMA], 4096, None),
    "tools as text": ("smollm2", CALLED, TOOLS, 4096, None),
    "no template": (None, CALLED, TOOLS, 4096, None),
    "many turns": ("qwen3_5_think", LONG, None, 4096, None),
    "long row": ("mistral", [user("a"), assistant("the cat " * 20_000), *PLAIN], None, 64, None),
}
# What that release's `truestep data --json` prints.
RELEASED = {
    "marked": "7f85e1ae19a77c7692f1edda21384409",
    "marked, and cut off": "3d6c2dd163b4227eb065651568e688da",
    "next role": "443fed14c32328ac21822153d9589655",
    "earlier turn": "482ad525eb2769bc3063e9583b0e4e43",
    "second token": "c1dc851ad65c34fd3e6e87beffc68615",
    "inner result": "15ec87c07ae2682126cd51e823c3a34b",
    "dropped call": "1c290a5eb484bcc49f10eb55932ba892",
    "dropped tools": "e707b7df155747a9cf0f9546d7b46568",
    "result in parts": "75f11e26808ebbe06b5049a20de0e21a",
    "native tools": "b0c8519a7f02bb1e7110070114c88215",
    "tools as text": "360f18416c6db5a2a63c8c2e4e01aff7",
    "no template": "d35dd069fb2546de4a202ea6c0c833c0",
    "many turns": "7cc06cb59af9b6f2392f5bf2f660864b",
    "long row": "a021158715afb8244c6d43dc98618978",
}


def rows_of(messages, tools):
    return [{"messages": PLAIN[:2]}, {"messages": messages, "tools": tools}, {"messages": PLAIN[2:]}]


def fingerprints(tokenizer, path, length=4096):
    """As today's release resumes such a run, and as the first one read its data."""
    flags = candidates(train_file=path, former_defaults=True)
    data = SplitBuilder(flags, tokenizer, transformers.PretrainedConfig(), length).prepare()
    return data.train.fingerprint, first_fingerprint(data, tokenizer)


@pytest.mark.parametrize("case", CASES)
def test_the_released_fingerprint_is_kept_or_known(write, case):
    name, messages, tools, length, correction = CASES[case]
    tokenizer, path = tokenizer_for(name and template(name)), write("a.jsonl", rows_of(messages, tools))
    today, first = fingerprints(tokenizer, path, length)
    assert first == RELEASED[case] and (today != first) == bool(correction)


@pytest.mark.parametrize("change", [{1: assistant("SAY3", loss=False)}, {1: assistant("SAY1", weight=0, loss=False)}])
def test_changed_data_does_not_pass_for_corrected(write, change):
    messages = [change.get(index, turn) for index, turn in enumerate(MARKED)]
    path = write("a.jsonl", rows_of(messages, None))
    assert RELEASED["marked"] not in fingerprints(tokenizer_for(template("qwen2_5")), path)


def test_data_that_was_refused_has_no_former_fingerprint(write):
    rows = [{"messages": MARKED}, {"messages": CALLED, "tools": TOOLS}]
    assert fingerprints(tokenizer_for(template("gemma")), write("a.jsonl", rows))[1] is None


@pytest.mark.parametrize(
    ("mark", "is_learned"),
    [
        *[({key: value}, False) for key in ("loss", "train", "loss_weight") for value in (False, 0, 0.0, "False")],
        *[({key: value}, True) for key in ("loss", "train", "loss_weight") for value in (True, 1.0, None)],
        ({"training": False}, False),
        ({"masked": True}, False),
        ({"masked": False}, True),
    ],
)
def test_a_turn_can_be_marked_as_context(prepared, gpt, write, mark, is_learned):
    messages = [user("ASK1"), assistant("SAY1", **mark), *PLAIN[2:]]
    data = prepared(gpt, write("a.jsonl", [{"system": "Be brief", "messages": messages}]))
    assert taught(gpt, data.train[0]) == ["SAY1</s>"] * is_learned + ["SAY2</s>"]
    assert not any("weight" in notice for notice in data.notices)


def test_a_weight_between_is_refused(prepared, gpt, write):
    with pytest.raises(UsageError, match=r"line 1: a turn has the weight 0\.5"):
        prepared(gpt, write("a.jsonl", [{"messages": [user("a"), assistant("b", loss_weight=0.5)]}]))

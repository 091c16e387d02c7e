"""Generation gives a model the prompt that training gave it."""

import json

import pytest
import transformers

from tests.support.models import make_tokenizer
from truestep.data.readers.files import open_table
from truestep.data.text.source_format import SourceFormat
from truestep.inference.text import TextFormat, remember_template_use

pytestmark = pytest.mark.quick
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {{ eos_token }} {% endfor %}"
SYSTEM, QUESTION = {"role": "system", "content": "the dog"}, {"role": "user", "content": "the cat"}


@pytest.fixture
def tokenizer():
    own = make_tokenizer()
    own.chat_template = TEMPLATE
    return own


@pytest.fixture
def prompt(tokenizer, tmp_path):
    def prompt(row, config=None, column=None, **options):
        (path := tmp_path / "rows.jsonl").write_text(json.dumps(row) + "\n")
        table, text = open_table(str(path)), TextFormat(tokenizer, config or transformers.LlamaConfig(), 4, **options)
        return text.request(0, next(iter(table)), text.schema(table, column), table.new_tally()).prompt

    return prompt


def test_a_system_column_is_a_system_turn_also_where_chat_is_stated(prompt, tokenizer):
    remember_template_use(tokenizer, True)
    row = {"system": "the dog", "prompt": "the cat"}
    assert prompt(row, chat=True) == prompt(row) == prompt({"messages": [SYSTEM, QUESTION]})


def test_a_prompt_that_is_named_history_is_read_once(prompt):
    assert prompt({"history": [QUESTION]}) == prompt({"messages": [QUESTION]})
    assert prompt({"history": "the cat"}, column="history") == prompt({"prompt": "the cat"})


def test_a_history_follows_the_system_turn(prompt):
    earlier = [QUESTION, {"role": "assistant", "content": "the mat"}]
    whole = prompt({"messages": [SYSTEM, *earlier, QUESTION]})
    assert prompt({"history": earlier, "messages": [SYSTEM, QUESTION]}) == whole


@pytest.mark.parametrize("column", [None, "question"])
def test_an_encoder_decoder_gets_a_context_only_if_training_read_one(prompt, tokenizer, column):
    row, config = {"question": "the cat", "context": "the mat"}, transformers.T5Config()
    for roles, expected in (((), "the cat"), (("context",), "the cat\n\nthe mat")):
        SourceFormat(columns=("question",), roles=roles).remember(tokenizer)
        assert prompt(row, config, column) == tokenizer(expected)["input_ids"]

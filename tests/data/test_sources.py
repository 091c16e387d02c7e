"""Sources and targets for an encoder-decoder."""

import json

import pytest
import transformers

from tests.support.data import candidates
from truestep.cli.data import run
from truestep.errors import UsageError
from truestep.jobs.prepare import SplitBuilder
from truestep.tasks.seq2seq.examples import references, split

pytestmark = pytest.mark.quick

SOURCE, TARGET = "the cat sat. A dog ran.", "the cat ran"


@pytest.fixture
def prepare(gpt, write):
    def prepare(rows, config=None, name="a.jsonl", **flags):
        chosen = candidates(train_file=write(name, rows), **flags)
        return SplitBuilder(chosen, gpt, config or transformers.BartConfig(), 64).prepare()

    return prepare


def texts(tokenizer, examples):
    return [tuple(map(tokenizer.decode, split(example))) for example in examples]


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"source": SOURCE, "target": TARGET, "title": "a title"}, {}),
        ({"Article": ["the cat sat.", "A dog ran."], "Highlights": [TARGET], "id": 1}, {}),
        ({"prompt": SOURCE, "completion": TARGET}, {}),
        ({"instruction": SOURCE, "input": "", "output": TARGET}, {}),
        ({"translation": {"de": TARGET, "en": SOURCE}}, {"source_lang": "en", "target_lang": "de"}),
        ({"a": TARGET, "b": SOURCE, "c": 1}, {"prompt_column": "b", "completion_column": "0"}),
        ({"body": SOURCE, "gist": ["the cat", "ran"]}, {"join_targets": True}),
        ({"text": "sat. A dog ran.", "summary": TARGET}, {"source_prefix": "the cat "}),
    ],
)
def test_each_spelling_gives_the_same_example(prepare, gpt, row, flags):
    data = prepare([row], **flags)
    assert data.task.name == "seq2seq" and texts(gpt, data.train) == [(SOURCE, f"{TARGET}</s>")]
    assert data.train.total_weight == len(gpt(TARGET)["input_ids"]) + 1


def test_lists_in_a_csv(prepare, gpt):
    data = prepare(f"source;target\n['the cat sat.', 'A dog ran.'];['{TARGET}']\n", name="a.csv")
    assert texts(gpt, data.train) == [(SOURCE, f"{TARGET}</s>")]


def test_each_reference_is_learned_and_all_are_kept_for_scores(prepare, gpt, write):
    rows = [{"source": SOURCE, "target": [TARGET, "a dog"]}, {"source": "why?", "target": []}]
    data = prepare(rows, validation_file=write("b.jsonl", rows))
    assert [target for _, target in texts(gpt, data.train)] == [f"{TARGET}</s>", "a dog</s>"]
    assert [references(example) for example in (*data.train, *data.eval)] == [[TARGET, "a dog"], [], [TARGET, "a dog"]]
    assert any("1 row skipped for having no target (line 2)" in notice for notice in data.notices)


def test_a_long_target_is_cut_and_still_ends(prepare, gpt):
    data = prepare([{"source": SOURCE, "target": SOURCE}], max_target_length=3)
    assert texts(gpt, data.train) == [(SOURCE, "the cat</s>")]
    assert any("target truncated to 3 tokens" in notice for notice in data.notices)


def test_the_model_and_the_cells_decide_the_task(prepare):
    row, flags = {"a": SOURCE, "b": TARGET}, {"prompt_column": "a", "completion_column": "b"}
    assert prepare([row], transformers.GPT2Config(), **flags).task.name == "sft"
    for labels, task in (("a short summary, number {}", "seq2seq"), ("class {}", "classification")):
        assert prepare([{"text": f"row {n}", "label": labels.format(n)} for n in range(30)]).task.name == task
    assert prepare([{"text": SOURCE, "summary": TARGET, "score": n} for n in (1, 2)]).task.name == "classification"
    assert (
        prepare([{"input": SOURCE, "target": "yes" if n % 2 else "no"} for n in range(8)]).task.name == "classification"
    )


@pytest.mark.parametrize(
    ("row", "flags", "error"),
    [
        ({"source": SOURCE, "target": TARGET}, {"config": transformers.GPT2Config()}, "needs an encoder-decoder"),
        ({"translation": {"de": TARGET, "en": SOURCE}}, {}, "languages 'de', 'en'. Give --source_lang"),
        ({"source": [SOURCE, None], "target": TARGET}, {}, "line 1: 'source' is null"),
        ({"source": SOURCE, "target": TARGET}, {"generation_num_beams": 2}, "needs --predict_with_generate"),
    ],
)
def test_bad_input_names_its_cause(prepare, row, flags, error):
    with pytest.raises(UsageError, match=error):
        prepare([row], **flags)


def test_scitldr_is_read_as_it_is(shared_data, capsys):
    run([str(shared_data / "scitldr/dev.jsonl"), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["task"], summary["rows"]) == ("seq2seq", 619)

"""The output file, and text on its way there."""

import pytest
import transformers

from tests.support.models import make_tokenizer
from truestep.errors import UsageError
from truestep.inference.output import Output, Result, journal_of
from truestep.inference.text import TextFormat

JOB = {"model": "a"}


@pytest.fixture
def stopped(tmp_path):
    """Rows 0 and 1 are written, and row 3 waits for row 2."""
    output = Output(tmp_path / "out.csv", "head\n", JOB)
    output.add([Result(1, "one\n", 1), Result(3, "three\n", 3), Result(0, "zero\n", 0)])
    output.close(complete=False)
    assert output.path.read_text() == "head\nzero\none\n"
    return output.path


@pytest.mark.quick
def test_lines_cut_by_a_kill_are_mended_and_waiting_rows_are_kept(stopped):
    stopped.write_text("head\nzero\no")
    with journal_of(stopped).open("a") as journal:
        journal.write('[2, "tw')
    output = Output(stopped, "head\n", JOB)
    output.add([Result(2, "two\n", 2)])
    output.close(complete=False)
    Output(stopped, "head\n", JOB).close(complete=True)
    assert stopped.read_text() == "head\nzero\none\ntwo\nthree\n" and list(output.values) == [0, 1, 2, 3]
    with pytest.raises(UsageError, match="never replaces"):
        Output(stopped, "head\n", JOB)


@pytest.mark.parametrize("edited", ["head\nZERO\none\n", "head\nzero\none\nmine\n"])
def test_an_edited_output_is_left_alone(stopped, edited):
    stopped.write_text(edited)
    with pytest.raises(UsageError, match="was changed"):
        Output(stopped, "head\n", JOB)
    assert stopped.read_text() == edited


def test_two_jobs_cannot_write_one_file(stopped):
    first = Output(stopped, "head\n", JOB)
    with pytest.raises(UsageError, match="Another job"):
        Output(stopped, "head\n", JOB)
    first.close(complete=False)


def test_a_stream_holds_back_what_may_still_change():
    text = TextFormat(make_tokenizer(), transformers.LlamaConfig(), 4, stop=["END"])
    assert [text.settled(given) for given in ("a EN", "a\ufffd", "a ENa")] == ["a ", "a", "a ENa"]

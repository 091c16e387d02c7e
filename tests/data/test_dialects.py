"""Single quotes, lines of a label and a text, and legacy bytes that pass for UTF-8."""

import csv
import io

import pytest

from tests.support.data import table as opened
from truestep.errors import UsageError
from truestep.inference.output import Output, Result
from truestep.inference.settings import FileSettings

pytestmark = pytest.mark.quick

ROWS = [
    {"label": "sport", "text": "Late win; fans cheer, loudly"},
    {"label": "news", "text": 'It\'s a "quiet" day'},
    {"label": "sport", "text": "Draw"},
]


def values(path, **settings):
    return [row.values for row in opened(path, **settings)]


def single_quoted(rows, delimiter, quoting):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["label", "text"], delimiter=delimiter, quotechar="'", quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ";,\t|")
def test_single_quotes_need_the_flag_and_say_so(prepared, bert, write, delimiter, quoting):
    path = write("a.csv", single_quoted(ROWS, delimiter, quoting))
    assert values(path, quotechar="'") == ROWS
    try:
        said = " ".join(prepared(bert, path).notices)
    except UsageError as error:
        said = str(error)
    assert "--quotechar" in said


def test_a_late_cell_in_single_quotes_names_the_flag(write):
    with pytest.raises(UsageError, match=r"line 9002: the row has 3 cells.* --quotechar"):
        values(write("a.csv", "label;text\n" + "news;A quiet day\n" * 9000 + "sport;'Late win; fans cheer'\n"))


def test_apostrophes_need_no_notice(write):
    table = opened(write("a.csv", "text,label\n'Tis the fans' day,a\n\"so, 'yes', then\",b\n'em all,a\nthe fans',b\n"))
    assert [row.values["text"] for row in table] == ["'Tis the fans' day", "so, 'yes', then", "'em all", "the fans'"]
    assert table.notices == []


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("a.csv", {"quotechar": "''"}, "--quotechar cannot be"),
        ("a.csv", {"quotechar": ",", "delimiter": ","}, "cannot both separate and enclose"),
        ("a.csv", {"quotechar": "'", "quoting": False}, "does not go with --quoting false"),
        ("a.csv", {"quotechar": "'"}, "line 2: a cell opens with the quote '"),
        ("a.txt", {"quotechar": "'", "file_format": "text"}, "--quotechar does not apply"),
    ],
)
def test_a_quotechar_that_cannot_work(write, name, settings, message):
    with pytest.raises(UsageError, match=message):
        values(write(name, "text,label\n'never closed,a\n"), **settings)


def test_an_output_goes_on_only_with_the_same_quote(tmp_path):
    reader = {name: value for name, value in vars(FileSettings()).items() if not name.endswith("_file")}
    stopped = Output(path := tmp_path / "out.jsonl", "", {"settings": [reader, {}]})
    stopped.add([Result(0, "a\n")])
    stopped.close(complete=False)
    with pytest.raises(UsageError, match="another job"):
        Output(path, "", {"settings": [reader | {"quotechar": "'"}, {}]})
    assert len(Output(path, "", {"settings": [reader, {}]}).values) == 1


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.train"])
@pytest.mark.parametrize(
    ("top", "line"),
    [("", "{label} {text}\n"), ("", "__label__{label} {text}\r\n\r\n"), ("label text\n", "{label}  {text}\n")],
)
def test_lines_of_a_label_and_a_text(prepared, bert, write, name, top, line):
    path = write(name, top + "".join(line.format(**row) for row in ROWS))
    assert values(path, delimiter=" ") == ROWS
    clean = prepared(bert, write("clean.jsonl", ROWS)).train.fingerprint
    for flags in ({}, {"label_column": "0", "text_columns": ["1"]}):
        assert prepared(bert, path, delimiter=" ", **flags).train.fingerprint == clean


def test_texts_of_one_length_are_not_columns(write):
    path = write("a.txt", "".join(f"{number % 2} text number {number}\n" for number in range(9)))
    assert values(path, delimiter=" ")[3] == {"label": "1", "text": "text number 3"}


def test_fasttexts_marks_never_become_text(prepared, bert, write):
    path = write("a.txt", "__label__a one two\nthree four __label__b\nno label\n__label__a __label__b five six\n")
    rows = [("a", "one two"), ("b", "three four "), ("", "no label"), (["a", "b"], "five six")]
    assert [tuple(row.values()) for row in values(path, delimiter=" ")] == rows
    assert [each.extras["labels"].tolist() for each in prepared(bert, path, delimiter=" ").train] == [
        [0],
        [1],
        [],
        [0, 1],
    ]


def test_a_table_between_spaces_stays_a_table(write):
    text = 'id text label\n1 "a b" x\n2 c y\n'
    assert values(write("a.txt", text), delimiter=" ")[0] == {"id": "1", "text": "a b", "label": "x"}
    assert values(write("b.txt", 'x "a b"\ny c\nx d\n'), delimiter=" ")[0] == {"0": "x", "1": "a b"}
    with pytest.raises(UsageError, match="line 4: the row has 4 cells"):
        values(write("c.txt", text + "3 d e x\n"), delimiter=" ")
    with pytest.raises(UsageError, match="must start with its label"):
        values(write("d.txt", "".join(f"w{n % 9} {'a ' * (n % 3)}{'xy'[n % 2]}\n" for n in range(40))), delimiter=" ")


@pytest.mark.parametrize("place", [0, 150, 300])
@pytest.mark.parametrize("pair", ["Ûª", "‰Ûª"])
@pytest.mark.parametrize("text", ["Win £{} if you call now", "Price £{}"])
def test_windows_1252_with_a_few_pairs_that_are_valid_utf_8(write, place, pair, text):
    texts = [text.format(number) for number in range(300)]
    texts[place:place] = [f"It{pair}s your turn"] * 4
    path = write("a.csv", ("text,label\n" + "".join(f"{text},a\n" for text in texts)).encode("cp1252"))
    assert [row["text"] for row in values(path)] == texts

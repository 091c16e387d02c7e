"""A file as people save it gives the rows of a clean one, or a message with the line and the cause."""

import bz2
import gzip
import json
import lzma
import os
import time
import tracemalloc

import pytest

from tests.support.data import table as opened
from truestep.data.readers.files import open_table
from truestep.data.readers.table import MAX_ROW_CHARACTERS
from truestep.errors import UsageError

pytestmark = pytest.mark.quick

ROWS = [
    {"text": "Where is my café card", "label": "late"},
    {"text": "NA", "label": "fine"},
    {"text": "Thanks for the help", "label": "fine"},
]
CLEAN = "text,label\nWhere is my café card,late\nNA,fine\nThanks for the help,fine\n"
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16_without_mark.csv": CLEAN.encode("utf-16-be"),
    "utf32.csv": CLEAN.encode("utf-32"),
    "latin1.csv": CLEAN.encode("latin-1"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.CSV": CLEAN.replace(",", ";"),
    "pipes.csv": CLEAN.replace(",", "|"),
    "tabs.csv": CLEAN.replace(",", "\t"),
    "commas.tsv": CLEAN,
    "excel_unicode.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "hint.csv": "sep=;\n" + CLEAN.replace(",", ";"),
    "padded.csv": CLEAN.replace(",", ", "),
    "title.csv": "Support tickets, 2024\nExported by,Ann\n\n" + CLEAN,
    "blank_rows.csv": CLEAN.replace("NA", "\n  \n,\nNA") + "\n,\n",
    "unnamed_columns.csv": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "header_spaces.csv": CLEAN.replace("text,label", " text ,label "),
    "concatenated.csv": CLEAN.replace("NA", "text,label\nNA"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "packed.csv.bz2": bz2.compress(CLEAN.encode()),
    "packed.jsonl.xz": lzma.compress(JSONL.encode()),
    "lines.json": JSONL,
    "no_extension": JSONL,
    "respelt.jsonl": JSONL.replace('{"text": "NA"', '{"Text ": "NA"'),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=0),
}


def values(path, **settings):
    return [row.values for row in opened(path, **settings)]


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_form_gives_the_clean_rows(write, name):
    assert values(write(name, SAVED[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "notice"),
    [
        ("latin1.csv", "read as CP1252"),
        ("title.csv", "the header is on line 4"),
        ("blank_rows.csv", "5 rows skipped as blank (line 3, "),
        ("concatenated.csv", "1 row skipped for repeating the header (line 3)"),
        ("excel_unicode.txt", "read as TSV"),
    ],
)
def test_what_was_decided_is_announced(write, name, notice):
    table = open_table(write(name, SAVED[name]))
    list(table), list(table)
    assert sum(notice in line for line in table.notices) == 1


def test_csv_text_is_unchanged_and_a_ragged_row_is_named(write):
    sound = '\ufefftext,label\n"a, b\nc",x\nNA,y\n"say ""hi""",x\n 007 ,y\n'
    rows = list(open_table(write("sound.csv", sound)))
    assert [(row.line, row.values["text"]) for row in rows] == [
        (2, "a, b\nc"),
        (4, "NA"),
        (5, 'say "hi"'),
        (6, " 007 "),
    ]
    with pytest.raises(UsageError, match=r"ragged.csv, line 7: the row has 3 cells, but the table has 2 columns"):
        values(write("ragged.csv", sound + "one, two,x\n"))


def test_an_unquoted_comma_does_not_slip_into_an_unnamed_column(write):
    with pytest.raises(UsageError, match="line 1102: the row has 4 cells"):
        values(write("a.csv", "text,label,\n" + "fine,x,\n" * 1100 + "one, two,x,\n"))


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ('"opens\t0\nplain\t1\ncloses"\t0\n', ['"opens', "plain", 'closes"']),
        ('"Hi" she said\t0\n"Whole"\t1\n', ['"Hi" she said', '"Whole"']),
        ('"Whole"\t0\nplain\t1\n', ['"Whole"', "plain"]),
        ('"say ""hi"""\t0\nplain\t1\n', ['say "hi"', "plain"]),
        ('"two\nlines"\t0\n"a\ttab"\t1\n', ["two\nlines", "a\ttab"]),
        ('"all"\t0\n"quoted"\t1\n', ["all", "quoted"]),
    ],
)
def test_quotes_in_a_tsv_are_text_unless_they_enclose_cells(write, body, texts):
    assert [row["text"] for row in values(write("a.tsv", "text\tlabel\n" + body))] == texts


@pytest.mark.parametrize(
    "content", ["good\t1\nbad\t0\n", "good\tpos\nfine\tpos\n", "It was a really fine film.\tpos\n"]
)
def test_without_a_header_the_first_line_is_an_example(write, content):
    assert ["\t".join(row.values()) for row in values(write("a.tsv", content))] == content.splitlines()


def test_an_ambiguous_header_is_settled_by_a_flag_or_a_named_column(write):
    path = write("a.csv", "source,gloss\nchat,cat\nchien,dog\n")
    with pytest.raises(UsageError, match=r"line 1: cannot tell .* --header_line 1 .* --header_line 0"):
        open_table(path)
    assert len(values(path, header_line=0)) == 3
    assert values(path, header_line=1) == values(path, prompt_column="source")
    assert values(path, header_line=1)[0] == {"source": "chat", "gloss": "cat"}


def test_a_first_row_with_a_rare_label_is_not_taken_for_a_header(write):
    path = write("a.tsv", "a rare first one\trare\n" + "some other text\tpos\nmore of it\tneg\n" * 4)
    with pytest.raises(UsageError, match="cannot tell"):
        open_table(path)
    assert len(values(path, text_columns=["0"], label_column="1")) == 9


def test_a_field_may_be_null_early_and_mixed_in_type_and_a_broken_line_is_named(write):
    rows = [{"text": "a", "note": None}] * 10_000 + [{"text": 1, "note": "late"}, {"text": "b", "note": [2], "new": 3}]
    table = open_table(write("a.jsonl", rows))
    assert [row.values for row in table] == rows
    assert table.columns == ["text", "note", "new"]
    with pytest.raises(UsageError, match=r"b.jsonl, line 10001: not valid JSON"):
        values(write("b.jsonl", '{"text": "a"}\n' * 10_000 + '{"text": "b\n{"text": "c"}\n'))


def test_a_legacy_byte_at_the_end_of_a_long_file_decides_its_encoding(write):
    path = write("a.csv", b"text,label\n" + (b"x" * 1000 + b",a\n") * 1500 + "café,b\n".encode("latin-1"))
    assert values(path)[-1]["text"] == "café"


@pytest.mark.parametrize(
    ("text", "encoding", "rows"),
    [
        ("naïve café, où?", "cp1252", 1),
        ("£5 for ÛªX and £6", "cp1252", 60),  # DB AA is also valid UTF-8
        ("Где моя карта", "cp1251", 1),
        ("今天天气很好我们去公园", "gbk", 3),
        ("Zażółć gęślą jaźń i proszę o pomoc", "cp1250", 30),
    ],
)
def test_a_legacy_encoding_is_detected_and_announced(write, text, encoding, rows):
    path = write("a.tsv", ("text\tlabel\n" + f"{text}\ta\n" * rows).encode(encoding))
    assert values(path) == [{"text": text, "label": "a"}] * rows
    assert "If wrong, give --encoding" in open_table(path).notices[0]


@pytest.mark.parametrize("text", ["plain", "a +AGkAbg- b", "café"])
def test_ascii_and_utf_8_need_no_notice(write, text):
    table = open_table(write("a.csv", f"text,label\n{text},a\n"))
    assert ([row.values["text"] for row in table], table.notices) == ([text], [])


def test_the_flag_overrides_the_detection(write):
    assert values(write("a.csv", "text,label\nné,a\n".encode("cp1252")), encoding="cp1251")[0]["text"] == "nй"
    assert values(write("b.csv", CLEAN.encode("utf-16-be")), encoding="utf-16") == ROWS


def test_a_header_that_starts_like_a_picture_is_text(write):
    assert values(write("a.csv", "BMI,label\n21,a\n")) == [{"BMI": "21", "label": "a"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.txt", " \n\n", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.csv", 'text,label\nfine,a\n"never closed,b\nmore,c\n', "line 3: a cell opens with a double quote"),
        ("a.csv", "text,label\nfine,a\nshort\n", "line 3: the row has 1 cell"),
        ("a.csv", "text,label\né,a\n".encode() + b"\xe9,b\n", "line 3: the text is not valid UTF-8"),
        ("a.csv", ("text,label\n" + "é,a\n" * 2000).encode() + b"\xe9,b\n", "line 2002: the text is not valid UTF-8"),
        ("a.csv", bytes(range(256)), "is not text"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cut short"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}\n]', "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: .* closing ] is missing"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', "line 2: a row must be an object"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "line 1: .*'text' appears twice"),
        ("a.json", '{"text": {"0": "a"}, "label": {"0": 1}}', "holds columns, not rows"),
        ("a.parquet", "text", "not a readable Parquet file"),
        ("a.xlsx", "text", "not a readable xlsx workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_a_broken_file_is_refused_with_its_cause(write, name, content, message):
    with pytest.raises(UsageError, match=message):
        values(write(name, content))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lambda: '{"text": "' + "x" * MAX_ROW_CHARACTERS + '"}\n', "line 1: the row is over the limit"),
        ("a.json", lambda: '[\n{"text": "' + "x" * 2 * MAX_ROW_CHARACTERS, "line 2: the row is over the limit"),
        ("a.csv", lambda: 'text,label\n"' + ("x" * 999 + "\n") * 11_000, "line 2: the row is over the limit"),
        ("a.jsonl", lambda: '{"text": ' + "[" * 70 + "]" * 70 + "}\n", "line 1: the JSON is nested over 64 deep"),
        ("a.json", lambda: "[" * 1_000_000, "nested over 64 deep"),
    ],
)
def test_input_past_a_limit_is_refused_quickly(write, name, content, message):
    path = write(name, content())
    start = time.process_time()
    with pytest.raises(UsageError, match=message):
        values(path)
    assert time.process_time() - start < 3


def test_a_json_array_is_not_held_in_memory(write):
    path = write("a.json", json.dumps([{"text": "x" * 10_000}] * 2000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in open_table(path)) == 2000
        assert tracemalloc.get_traced_memory()[1] < 5_000_000  # of 20 MB
    finally:
        tracemalloc.stop()


def test_parquet_and_workbooks(tmp_path):
    import openpyxl
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert values(tmp_path / "a.parquet") == ROWS

    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Tickets")
    for cells in (["A title"], [], [None, "text", "label"], *([None, *row.values()] for row in ROWS)):
        sheet.append(cells)
    book.save(tmp_path / "a.xlsx")
    table = open_table(tmp_path / "a.xlsx")
    assert [(row.line, row.values) for row in table] == list(enumerate(ROWS, 4))
    assert "read only the sheet 'Tickets'" in table.notices[0]
    with pytest.raises(UsageError, match="no sheet 'Nope'"):
        values(tmp_path / "a.xlsx", sheet_name="Nope")


def test_a_folder_or_glob_is_read_in_natural_order(write, tmp_path):
    write("set [1]/part-10.jsonl", ROWS[2:])
    write("set [1]/part-2.csv", "Label,Text\nfine,NA\n")
    write("set [1]/part-1.jsonl", ROWS[:1])
    write("set [1]/README.md", "About")
    write("set [1]/.hidden/part-3.jsonl", ROWS)
    table = open_table(tmp_path / "set [1]")
    assert [row.values for row in table] == ROWS
    assert any("not read: 'README.md'" in notice for notice in table.notices)
    assert values(tmp_path / "set*" / "*.jsonl") == [ROWS[0], ROWS[2]]


def test_paths_and_settings_that_cannot_work_are_refused(write, tmp_path):
    write("mixed/a.csv", CLEAN)
    write("mixed/b.csv", "question,answer\nwhy,because\n")
    os.mkfifo(tmp_path / "pipe")
    for path, settings, message in [
        (tmp_path / "absent.csv", {}, "does not exist"),
        (tmp_path / "mixed", {}, "differs in its columns"),
        (tmp_path / "pipe", {}, "is a pipe"),
        (write("a.jsonl", ROWS), {"delimiter": ";"}, "--delimiter does not apply"),
        (write("a.csv", CLEAN), {"encoding": "base64"}, "--encoding 'base64' is unknown"),
    ]:
        with pytest.raises(UsageError, match=message):
            values(path, **settings)

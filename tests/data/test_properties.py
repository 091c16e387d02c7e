"""Whatever a standard writer wrote is read back unchanged, and anything else is read or refused, never a crash."""

import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.data import candidates
from truestep.data.readers.files import open_table
from truestep.errors import UsageError
from truestep.tasks.survey import Scan

pytestmark = pytest.mark.quick

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=[*HealthCheck]
)
texts = st.lists(st.sampled_from([*"ab1 ,;|\t\"'\\\né中😀\u2028", "NA", "null"]), max_size=8).map("".join)
rows = st.lists(st.fixed_dictionaries({"text": texts, "label": st.sampled_from(["x", "y"])}), min_size=1, max_size=8)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
line_ends = st.sampled_from(["\n", "\r\n"])


@seeded
@given(rows, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), line_ends, encodings)
def test_what_the_csv_module_writes(write, rows, delimiter, quoting, line_end, encoding):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["text", "label"], delimiter=delimiter, quoting=quoting, lineterminator=line_end)
    writer.writeheader()
    writer.writerows(rows)
    assert [row.values for row in open_table(write("a.csv", text.getvalue().encode(encoding)))] == rows


@seeded
@given(st.lists(st.text('ab ",', max_size=6), max_size=8), line_ends)
def test_a_raw_tsv_with_a_stray_quote(write, cells, line_end):
    cells = [*cells, 'a 5" nail']
    lines = ["text\tlabel", *(f"{cell}\tx" for cell in cells)]
    assert [row.values["text"] for row in open_table(write("a.tsv", line_end.join(lines)))] == cells


@seeded
@given(rows, st.sampled_from([None, 1]), st.booleans(), encodings, st.integers(0, 60))
def test_json_rows_and_their_lines(write, rows, indent, as_array, encoding, offset):
    rows = [{"text": "x" * (65_500 - offset), "label": 1.5}, *rows]  # the next rows straddle a chunk's end
    parts = [json.dumps(row, indent=indent, ensure_ascii=bool(offset % 2)) for row in rows]
    text = "[" + ",\n".join(parts) + "]" if as_array else "\n".join(parts)
    read = list(open_table(write("a.json", text.encode(encoding))))
    assert [row.values for row in read] == rows
    assert [row.line for row in read] == [1 + index * (4 if indent else 1) for index in range(len(rows))]


FRAGMENTS = [b"text", b"label", b'"text"', b'"messages"', b'"input_ids"', b"1", b"1,5", b"null", b"\xe9", b"\xff\xfe"]


@settings(seeded, max_examples=400)
@given(
    st.sampled_from([b"", b"text,label\n", b'{"text": "a", "label": ', b'{"messages": [', b'{"input_ids": ']),
    st.lists(st.sampled_from([*FRAGMENTS, *(bytes([byte]) for byte in b'a,\t";:[]{} \r\n\n\0')]), max_size=14),
    st.sampled_from([b"", b"}", b"]}"]),
    st.sampled_from(["csv", "tsv", "json", "jsonl", "txt"]),
)
def test_any_content_is_read_or_refused_by_name(write, start, fragments, end, suffix):
    path = write(f"a.{suffix}", b"".join([start, *fragments, end]))
    try:
        table = open_table(path)
        task, schema = candidates().choose(table)
        assert task.survey(Scan(table, schema, None, training=True)).rows > 0
    except UsageError as error:
        assert path in str(error)
        assert str(error).isprintable()

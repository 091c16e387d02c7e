"""Opens a file, a folder or a glob as one table, whatever the format."""

import dataclasses
import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from truestep.config.job import Reading
from truestep.data.readers.binary import read_parquet, read_workbook
from truestep.data.readers.conll import has_word_lines, read_conll
from truestep.data.readers.decoding import COMPRESSED_SUFFIXES, TextFile, open_bytes, open_text
from truestep.data.readers.delimited import read_delimited
from truestep.data.readers.json_rows import read_json
from truestep.data.readers.table import BLANK, Row, Table, Tally, empty, fold, listing, plural
from truestep.errors import UsageError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), "conll"),
    ".csv": "csv",
    ".json": "json",
}
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|dataset_dict\.json|~\$.*", re.IGNORECASE)
_MEDIA = re.compile(r".*\.(jpe?g|png|gif|bmp|webp|tiff?|wav|mp3|flac|ogg|opus|m4a|mp4|avi|mov)", re.IGNORECASE)
_PACKED = (".zst", ".zstd", ".lz4", ".br", ".zip", ".7z")  # in ways that no reader undoes
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
}
# The settings that only some formats can honour.
_APPLIES_TO = {
    "encoding": ("csv", "tsv", "json", "jsonl", "text", "conll"),
    "delimiter": ("csv", "tsv"),
    "quoting": ("csv", "tsv"),
    "quotechar": ("csv", "tsv"),
    "header_line": ("csv", "tsv", "xlsx"),
    "sheet_name": ("xlsx",),
}
READER_SETTINGS = ("file_format", *_APPLIES_TO)


def open_table(path: str | os.PathLike[str], settings: Reading | None = None, only: list[str] | None = None) -> Table:
    """`settings` can settle what would be detected, and the columns that it names help to find the header.

    `only` chooses among a folder's or a glob's files.
    """
    name = os.fspath(path)
    found, others = find_files(name)
    files = only or found
    passed_over = sorted(set(found) - set(files), key=_natural_order) + others
    if not (settings and settings.has_former_defaults):
        _refuse_packed(name, found, others)
    tables = [_open_file(file, settings or Reading()) for file in files]
    if files == [name]:
        return tables[0]
    table = _join(name, tables)
    if passed_over:
        table.notes.append(f"not read: {listing(Path(file).name for file in passed_over)}.")
    return table


def find_files(name: str) -> tuple[list[str], list[str]]:
    """The data files that a name stands for, in order, and the other files that it covers."""
    path = Path(name).expanduser()
    if path.is_file():
        _refuse_media(name, [name])
        return [name if path == Path(name) else str(path)], []
    if name and path.is_dir():
        found = [file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts)]
    elif name and path.exists():
        raise UsageError(f"{name} is a pipe or a device, and the data is read more than once. Save it to a file.")
    elif not (found := [Path(match) for match in glob.glob(str(path), recursive=True) if name]):  # noqa: PTH207
        raise UsageError(f"{name!r} does not exist, and matches no file (in {Path.cwd()}). Check the path.")
    files = sorted((str(file) for file in found if file.is_file()), key=_natural_order)
    data = [file for file in files if not _NOT_DATA.fullmatch(Path(file).name)]
    if path.is_dir():
        known = [file for file in data if named_format(file)]
        data = [file for file in known if named_format(file) != "text"] or known
    _refuse_media(name, data or files)
    if not data:
        raise UsageError(f"{name} holds no data file ({', '.join(FORMATS)}). Name the files, or a glob for them.")
    return data, sorted(set(files) - set(data))


def _refuse_packed(name: str, found: list[str], others: list[str]) -> None:
    """A shard that cannot be read would be lost, unless it lies there unpacked too."""
    for packed in (Path(file) for file in others if file.lower().endswith(_PACKED)):
        form = named_format(unpacked := str(packed.with_suffix("")))
        if form and unpacked not in found and (form != "text" or named_format(found[0]) == "text"):
            raise UsageError(
                f"{name} holds {packed.name}, whose compression cannot be read. Unpack it, or give a glob without it."
            )


def _refuse_media(name: str, files: list[str]) -> None:
    if 2 * len(media := list(filter(_MEDIA.fullmatch, files))) > len(files):
        raise UsageError(
            f"{name} is images, audio or video, such as {Path(media[0]).name}, and the tasks read only text. "
            "To train on those, use `truestep.hf.Trainer`."
        )


def _natural_order(file: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", file))]


def named_format(file: str) -> str | None:
    path = Path(file.lower())
    return FORMATS.get((path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix)


def _open_file(path: str, settings: Reading) -> Table:
    with open_bytes(path) as content:
        magic = content.read(32)
    if not magic:
        raise empty(path)
    named = settings.file_format or named_format(path)
    if named == "conll" and settings.has_word_lines is False:
        named = settings.file_format
    for start, what in _UNREADABLE.items():
        if magic.startswith(start):
            raise UsageError(f"{path} is {what}.")
    if magic.startswith(b"PK\x03\x04") and named != "xlsx":
        raise UsageError(f"{path} is a zip archive. Unpack it, or give --file_format xlsx if it is a workbook.")
    if named == "parquet" or magic.startswith(b"PAR1\x15"):
        table = read_parquet(path)
    elif named == "xlsx":
        table = read_workbook(path, settings)
    else:
        file = open_text(path, settings.encoding)
        form = settings.file_format or _text_format(file.head(), named, settings)
        if form == "text":
            table = _read_plain(file)
        elif form == "conll":
            table = read_conll(file)
        else:
            table = read_json(file, form) if form in ("json", "jsonl") else read_delimited(file, form, settings)
        if named in (None, "text") and form != "text":
            table.notes.insert(0, f"read as {table.format.upper()}. For plain text, give --file_format text.")
        table.notes[:0] = file.notes
    for setting, formats in _APPLIES_TO.items():
        if getattr(settings, setting) is not None and table.format not in formats:
            raise UsageError(f"--{setting} does not apply to {path}, which is {table.format}. Drop it.")
    return table


def _text_format(head: str, named: str | None, settings: Reading) -> str:
    if named in ("json", "jsonl"):
        return named
    lines = [line for line in re.split(r"[\r\n]+", head) if line.strip()][:100]
    if lines and (_is_json_object(lines[0]) or re.match(r'\s*\[\s*\{\s*"', head)):
        return "json"
    may_be_conll = named != "csv" and settings.has_word_lines is not False
    if named == "conll" or (may_be_conll and has_word_lines(head, expected=bool(settings.has_word_lines))):
        return "conll"
    if named in ("csv", "tsv"):
        return named
    if settings.delimiter or settings.quotechar or settings.is_table:
        return "tsv"
    if settings.is_table is not None:
        return "text"
    whole = lines[:-1] if len(lines) > 2 else lines  # the last may be cut
    tabs = {line.strip().count("\t") for line in whole}
    return "tsv" if len(whole) > 1 and len(tabs) == 1 and tabs != {0} else "text"


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _read_plain(file: TextFile) -> Table:
    def read(tally: Tally) -> Iterator[Row]:
        for number, line in enumerate(file.lines(), 1):
            row = Row({"text": line.rstrip("\r\n")}, file.path, number)
            if line.isspace():
                tally.add(BLANK, row)
            else:
                yield row

    if all(chunk.isspace() for chunk in file.chunks()):
        raise empty(file.path)
    notes = ["line ends are read as LF."] if "\r" in file.head() else []
    return Table(file.path, "text", ["text"], read, notes, documents=[file.chunks])


def _join(name: str, tables: list[Table]) -> Table:
    """The files' rows in turn, under the first file's spelling of each column."""
    first = tables[0]
    columns: list[str] = []
    spelling: dict[str, str] = {}

    def learn(table: Table) -> None:
        earlier = {fold(column): column for column in columns if column not in table.columns}
        for column in table.columns:
            if column not in spelling:
                spelling[column] = earlier.get(fold(column), column)
                columns.extend([column] if spelling[column] == column else [])

    for table in tables:
        fixed = not {table.format, first.format} & {"json", "jsonl"}
        own, firsts = set(map(fold, table.columns)), set(map(fold, first.columns))
        differs = own != firsts if fixed else own.isdisjoint(firsts)
        if differs or bool(table.documents) != bool(first.documents) or table.class_names != first.class_names:
            raise UsageError(
                f"{table.name} ({table.format}: {listing(table.columns)}) differs in its columns or classes from "
                f"{first.name} ({first.format}: {listing(first.columns)}). Give a glob for files of one kind."
            )
        learn(table)

    def read(tally: Tally) -> Iterator[Row]:
        for table in tables:
            for row in table.read(tally):
                if not spelling.keys() >= row.values.keys():
                    learn(table)
                row.values = {spelling[key]: value for key, value in row.values.items()}
                yield row

    files = [Path(table.name).name for table in tables]
    notes = [f"read {plural(len(files), 'file')}: {listing(files, 8)}."]
    sources: dict[str, list[str]] = {}
    for file, table in zip(files, tables, strict=True):
        for note in table.notes:
            sources.setdefault(note, []).append(file)
    notes += [f"in {listing(files, 3)}, {note}" for note, files in sources.items()]
    documents = [document for table in tables for document in table.documents]
    return dataclasses.replace(
        first, name=name, columns=columns, read=read, notes=notes, documents=documents, files=len(tables)
    )

"""Rows with images, in any of their usual spellings, as rows of text in which a mark stands for each image."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import xxhash

from truestep.data.columns import as_list
from truestep.data.images.files import digest_of, source_of
from truestep.data.images.format import ImageFormat
from truestep.data.readers.table import Row, Table, Tally, fold, plural
from truestep.data.text.messages import IMAGE_MARK, Conversation
from truestep.data.text.records import Completion, read_cell
from truestep.errors import UsageError

Exchange = str | Completion | Conversation

_COLUMNS = ("image", "images", "image_path", "image_paths", "image_url", "image_urls")
_RARER_COLUMNS = ("img", "photo", "picture")  # beside one of the others, such a column is more likely a caption
_PARTS = ("image", "image_url", "input_image")
_SOURCES = ("image", "image_url", "url", "path", "value")  # the keys under which such a part holds its image
_OF_TOOLS = ("tools", "functions", "tool_calls", "function_call")
# LLaVA parts its placeholder from the text by a newline. A chat template writes its own, if its model wants one.
_PLACEHOLDER = re.compile(r"\n<image>\Z|<image>\n?")
_NAMES_IMAGE = re.compile(r"data:|https?://|.*\.(jpe?g|png|webp|gif|bmp|tiff?|p[pg]m|heic|avif)\Z", re.IGNORECASE)


def mark(number: int | str = "") -> str:
    return f"\ue002{number}\ue003"


@dataclasses.dataclass
class RowImages:
    """`values` begin with those of the row's column, which marks without a number stand for in their order."""

    values: list[Any]
    listed: int
    folder: Path  # that paths count from
    has_parts: bool = False  # some turn is a list of parts, which would show where each image stands
    asks: bool = False  # some part is an image
    measured: dict[int, Any] = dataclasses.field(default_factory=dict)  # by number, from `ImageFormat.measure`

    def marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return _PLACEHOLDER.sub(mark(), value)
        if isinstance(value, list):
            return list(map(self.marked, value))
        if not isinstance(value, dict):
            return value
        self.has_parts |= value.get("type") == "text"
        if value.get("type") not in _PARTS:
            return {key: own if key in _OF_TOOLS else self.marked(own) for key, own in value.items()}
        own, self.asks = next(filter(_is_given, map(value.get, _SOURCES)), None), True
        self.values += [] if own is None else [own]
        return {"type": "text", "text": mark("" if own is None else len(self.values) - 1)}

    def source(self, number: int) -> Any:
        return source_of(self.values[number], self.folder)

    def measure(self, number: int, images: ImageFormat) -> Any:
        if number not in self.measured:
            self.measured[number] = images.measure(self.source(number))
        return self.measured[number]


def _is_given(value: Any) -> bool:
    """Parquet gives every part the keys of all the others, as nulls, and a CSV has empty cells."""
    if isinstance(value, dict):
        return any(map(_is_given, value.values()))
    return bool(value.strip()) if isinstance(value, str) else not (value is None or isinstance(value, float))


def _image_columns(columns: Collection[str]) -> list[str]:
    usual, rarer = ([each for each in columns if fold(each) in names] for names in (_COLUMNS, _RARER_COLUMNS))
    return usual or rarer


def with_marks(row: Row) -> Row:
    of_images = _image_columns(row.values)
    cells = [row.values[column] for column in of_images]
    lists = ([cell] if (own := as_list(cell)) is None else own for cell in cells)
    listed = next(filter(None, (list(filter(_is_given, own)) for own in lists)), [])
    images = RowImages(listed, len(listed), Path(row.file).parent if Path(row.file).is_file() else Path())
    texts = {}
    for column in (column for column in row.values if column not in of_images):
        texts[column] = row.values[column]
        with contextlib.suppress(UsageError):  # the task reports such a cell, if it reads it
            texts[column] = read_cell(row, column)
    marked = {name: own if name in _OF_TOOLS else images.marked(_as_turns(own)) for name, own in texts.items()}
    return dataclasses.replace(row, values=marked, images=images)


def _as_turns(value: Any) -> Any:
    """The Cauldron and FineVision list each question with its answer."""
    roles = "user", "assistant"
    if not (isinstance(value, list) and all(isinstance(each, dict) and each.keys() >= {*roles} for each in value)):
        return value
    return [{"role": role, "content": each[role]} for each in value for role in roles]


def table_with_marks(table: Table) -> Table:
    columns = [column for column in table.columns if column not in _image_columns(table.columns)]
    return dataclasses.replace(table, columns=columns, read=lambda tally: map(with_marks, table.read(tally)))


def image_stamps(table: Table) -> str | None:
    """A digest that changes when one of the table's images does, or None if it has none.

    A column of other texts, such as Docker's images, holds none.
    """
    stamps, found = xxhash.xxh3_128(), False
    with contextlib.suppress(UsageError):  # a bad row is reported when it is read in earnest
        for row in () if table.documents else map(with_marks, table.read(Tally())):
            found = found or row.images.asks or any(map(_is_image, row.images.values))
            found = found or bool(
                row.images.values and IMAGE_MARK.search(json.dumps(row.values, ensure_ascii=False, default=str))
            )
            for number in range(len(row.images.values)):
                with contextlib.suppress(UsageError, OSError, ValueError):
                    stamps.update(_stamp(row.images.source(number)).encode())
    return stamps.hexdigest() if found else None


def _is_image(value: Any) -> bool:
    return bool(_NAMES_IMAGE.match(value.strip())) if isinstance(value, str) else not isinstance(value, int)


def _stamp(source: Any) -> str:
    if isinstance(source, Path):
        return ascii((source, (stat := source.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return "" if isinstance(source, bytes) else str(digest_of(source))  # bytes are a part of the rows' own digest


def texts_of(content: Exchange) -> list[str]:
    if isinstance(content, Conversation):
        return [message["content"] for message in content.messages]
    return [content] if isinstance(content, str) else [content.prompt, content.answer]


def with_texts(content: Any, texts: list[str]) -> Any:
    if isinstance(content, Conversation):
        messages = [message | {"content": text} for message, text in zip(content.messages, texts, strict=True)]
        return dataclasses.replace(content, messages=messages)
    return texts[0] if isinstance(content, str) else dataclasses.replace(content, prompt=texts[0], answer=texts[1])


def numbers_in(content: Exchange) -> Iterator[int]:
    return (int(number) for text in texts_of(content) for number in IMAGE_MARK.findall(text))


def numbered(content: Any, row: Row) -> Any:
    """Gives each mark its image's number. Where no place is marked, the images open the first question, as in TRL."""
    images, texts = row.images, texts_of(content)
    found = [number for text in texts for number in IMAGE_MARK.findall(text)]
    roles = [message["role"] for message in content.messages] if isinstance(content, Conversation) else ["user"]
    if not found and not images.has_parts and "user" in roles:
        texts[roles.index("user")] = mark() * images.listed + texts[roles.index("user")]
    # A column may repeat the images that the parts hold themselves.
    elif images.listed not in (found.count(""), len(found)) or any(int(x or -1) >= len(images.values) for x in found):
        counts = f"{plural(found.count(''), 'placeholder')} for {plural(images.listed, 'image')}"
        raise row.error(f"the text has {counts}. Give one for each.")
    numbers = iter(range(images.listed))
    return with_texts(content, [IMAGE_MARK.sub(lambda at: mark(at[1] or next(numbers)), text) for text in texts])

"""From a file's bytes to its text: compression and encoding."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from truestep.data.readers.table import MAX_ROW_CHARACTERS, excerpt, too_long
from truestep.errors import UsageError

CHUNK = 1 << 20
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextlib.contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """The file's content, decompressed."""
    try:
        with Path(path).open("rb") as file:
            magic = file.peek(10)
            opener = next((opener for start, opener in _DECOMPRESSORS.items() if re.match(start, magic)), None)
            with opener(file) if opener else contextlib.nullcontext(file) as content:
                yield content
    except PermissionError:
        raise UsageError(f"{path} may not be read by this user. Change its permissions.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"{path} cannot be read: {error}. If it is damaged or cut short, copy it again.") from None


@dataclass(frozen=True)
class TextFile:
    path: str
    encoding: str
    notes: tuple[str, ...] = ()

    @contextlib.contextmanager
    def _open(self, newline: str | None) -> Iterator[IO[str]]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with open_bytes(self.path) as content, io.TextIOWrapper(content, encoding, newline=newline) as text:
            yield text

    def lines(self) -> Iterator[str]:
        """Each line with its own line end."""
        with self._open(newline="") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise too_long(self.path, number)
                yield line

    def chunks(self, size: int = 1 << 16) -> Iterator[str]:
        """The text in pieces, with every line end as a line feed."""
        with self._open(newline=None) as text:
            yield from iter(lambda: text.read(size), "")

    def head(self, size: int = 1 << 16) -> str:
        with self._open(newline="") as text:
            return text.read(size)


def open_text(path: str, encoding: str | None = None) -> TextFile:
    """Checks that the whole file decodes, since the one byte that tells may be its last."""
    with open_bytes(path) as content:
        head = content.read(4096)
    stated = _known(encoding) if encoding else _wide_encoding(head)
    if stated in ("utf-16", "utf-32") and not head.startswith(tuple(_MARKS)):
        stated = _wide_encoding(head) or f"{stated}-le"  # these two decoders insist on a mark
    if stated is None and len(re.findall(rb"[\x00-\x08\x0e-\x1a]", head)) > max(8, len(head) // 20):
        raise UsageError(f"{path} is not text. Save the data as CSV, TSV, JSON, JSONL, Parquet, xlsx or plain text.")
    fault = _first_fault(path, stated or "utf-8")
    if fault is None:
        notes = (f"read as {stated.upper()}.",) if stated and not encoding else ()
        return TextFile(path, stated or "utf-8", notes)
    line, sample = fault
    if stated is None and _looks_western(sample) and not _holds_utf8(path) and not _first_fault(path, "cp1252"):
        word = re.findall(r"[!-~]{0,20}[^\x00-\x7f]+[!-~]{0,20}", sample.decode("cp1252"))[0]
        note = f"not UTF-8, so read as Windows-1252 (line {line} has {excerpt(word)}). If wrong, give --encoding."
        return TextFile(path, "cp1252", (note,))
    raise UsageError(
        f"{path}, line {line}: the text is not valid {(stated or 'utf-8').upper()}. "
        f"Repair the line, save the file as UTF-8, or give --encoding{_guess(sample)}."
    )


def _known(encoding: str) -> str:
    try:
        "a".encode(encoding)  # lookup alone accepts codecs that are not for text
        return codecs.lookup(encoding).name
    except LookupError:
        raise UsageError(f"--encoding {encoding!r} is unknown. Give a name such as utf-8, cp1252 or gbk.") from None


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(1, len(head) // 8) and min(even, odd) * 8 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _first_fault(path: str, encoding: str) -> tuple[int, bytes] | None:
    """The first line that does not decode, and bytes from its start on."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    with open_bytes(path) as content:
        while True:
            chunk = content.read(CHUNK)
            try:
                line += decoder.decode(chunk, final=not chunk).count("\n")
            except UnicodeDecodeError as error:
                before = error.object[: error.start]
                start = max(before.rfind(b"\n") + 1, error.start - 100)
                return line + before.decode(encoding, "ignore").count("\n"), error.object[start : start + (1 << 16)]
            if not chunk:
                return None


def _holds_utf8(path: str) -> bool:
    """Whether some characters are UTF-8: then the file is damaged or mixed, and any one encoding would garble it."""
    with open_bytes(path) as content:
        return any(not chunk.decode("utf-8", "ignore").isascii() for chunk in iter(lambda: content.read(CHUNK), b""))


def _looks_western(sample: bytes) -> bool:
    """Western text has accents here and there. Other scripts come in runs, or use bytes that it has no need of."""
    runs = re.findall(rb"[\x80-\xff]+", sample)
    strange = sum(len(run) for run in runs if len(run) > 2 or re.search(rb"[\x81-\x83\x86-\x90\x98\x9d\xb3\xb9]", run))
    return strange * 5 <= sum(map(len, runs))


def _guess(sample: bytes) -> str:
    import charset_normalizer

    best = charset_normalizer.from_bytes(sample[: sample.rfind(b"\n") + 1] or sample).best()
    return f" (it may be {best.encoding})" if best and not best.encoding.startswith("utf") else ""

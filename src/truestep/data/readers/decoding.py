"""From a file's bytes to its text: compression and encoding."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from truestep.config.encoding import detect_encoding
from truestep.data.readers.table import MAX_ROW_CHARACTERS, too_long
from truestep.errors import UsageError

CHUNK = 1 << 20
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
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
    name = _known(encoding or _detect(path))
    if encoding and name in ("utf-16", "utf-32"):  # whose decoders insist on a mark of the byte order
        name = found if (found := _known(_detect(path))).startswith(name) else f"{name}-le"
    if line := _first_fault(path, name):
        raise UsageError(
            f"{path}, line {line}: the text is not valid {name.upper()}. "
            "Repair the line, save the file as UTF-8, or give --encoding. A file that is not text cannot be read."
        )
    is_usual = encoding or name in ("utf-8", "utf-8-sig")
    return TextFile(path, name, () if is_usual else (f"read as {name.upper()}. If wrong, give --encoding.",))


def _detect(path: str) -> str:
    """chardet looks at a file's start only, so it is given that and the first lines that are more than ASCII."""
    with open_bytes(path) as content:
        head, lines = content.read(4096), iter(lambda: content.readline(4096), b"")
        return detect_encoding(head + b"".join(itertools.islice((line for line in lines if not line.isascii()), 200)))


def _known(encoding: str) -> str:
    try:
        "a".encode(encoding)  # lookup alone accepts codecs that are not for text
        return codecs.lookup(encoding).name
    except LookupError:
        raise UsageError(f"--encoding {encoding!r} is unknown. Give a name such as utf-8, cp1252 or gbk.") from None


def _first_fault(path: str, encoding: str) -> int | None:
    """The first line that does not decode."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(path) as content:
        try:
            for chunk in itertools.chain(iter(lambda: content.read(CHUNK), b""), [b""]):
                line += decoder.decode(chunk, final=not chunk).count("\n")
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].decode(encoding, "ignore").count("\n")
    return None

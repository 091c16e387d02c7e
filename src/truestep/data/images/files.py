"""Reads an image from wherever a row has it. Nothing is fetched from a URL."""

import base64
import binascii
import io
import re
from pathlib import Path
from typing import Any

import xxhash

from truestep.data.example import IMAGE_DIGEST_BITS, FilePart
from truestep.data.readers.table import excerpt
from truestep.errors import UsageError

MAX_IMAGE_PIXELS = 89_478_485  # Pillow's limit, past which a small file can unpack to fill the memory
MAX_IMAGE_BYTES = 2**28
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # Pillow reads some others through outside programs


def pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise UsageError('Reading images needs Pillow. Install it: pip install "truestep[images]"') from None
    return PIL


def source_of(value: Any, folder: Path) -> Any:
    """What a cell names: a path, a file's bytes, or an image that is already decoded."""
    if isinstance(value, dict):  # as the datasets library stores an image, or as OpenAI's API takes one
        value = value.get("bytes") or value.get("path") or value.get("url") or value
    if isinstance(value, bytes) or hasattr(value, "getbands"):
        return value
    if not isinstance(value, str | Path):
        raise UsageError(f"{excerpt(value)} is no image. Give a file's path, its bytes or a data URL.")
    name = str(value).strip().removeprefix("file://")
    if name.startswith("data:"):
        try:
            return base64.b64decode(name.partition(",")[2])
        except (binascii.Error, ValueError):
            raise UsageError(f"the data URL {excerpt(name)} is not in base64. Encode the image again.") from None
    if re.match(r"\w+://", name):
        raise UsageError(f"the image {excerpt(name)} is a URL, and none is fetched. Download it, and give its path.")
    return (folder / Path(name.replace("\\", "/")).expanduser()).absolute()  # Windows writes backslashes


def content_of(source: Any) -> Any:
    """A file's bytes, or the decoded image that was given."""
    if not isinstance(source, Path | FilePart):
        return source
    path, start, size = (source, 0, -1) if isinstance(source, Path) else source
    try:
        if not path.is_file():
            raise UsageError(f"there is no image {str(path)!r}. A path counts from the data file's folder.")
        if size < 0 and path.stat().st_size > MAX_IMAGE_BYTES:
            raise UsageError(f"the image {str(path)!r} is over the limit of {MAX_IMAGE_BYTES:,} bytes. Scale it down.")
        with path.open("rb") as file:
            file.seek(start)
            return file.read(size)
    except (OSError, ValueError) as error:
        raise UsageError(f"the image {excerpt(str(path), 200)} cannot be read ({error}).") from None


def digest_of(content: Any) -> int:
    if not isinstance(content, bytes):
        content = repr((content.mode, content.size, content.getpalette())).encode() + content.tobytes()
    return xxhash.xxh3_64_intdigest(content) >> (64 - IMAGE_DIGEST_BITS)


def decoded(content: Any, name: str = "the image") -> Any:
    """The image as a person sees it: upright, in RGB, and on white where it is transparent."""
    library, too_large = pillow(), f"{name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
    try:
        image = library.Image.open(io.BytesIO(content), formats=_FORMATS) if isinstance(content, bytes) else content
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise UsageError(too_large)
        has_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        image = library.ImageOps.exif_transpose(image)
        if has_16_bits:  # a conversion would cut such a scan's values off at 255
            image = image.convert("I").point(lambda value: value / 256)
        elif image.mode in ("I", "F") and not ((ends := image.getextrema())[0] >= 0 and 1 < ends[1] <= 255):
            raise UsageError(f"{name} has values from {ends[0]:g} to {ends[1]:g}, of no known scale. Save it as a PNG.")
        if image.has_transparency_data:
            image = library.Image.alpha_composite(library.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except UsageError:
        raise
    except library.Image.DecompressionBombError:
        raise UsageError(too_large) from None
    except Exception as error:  # a damaged file fails anywhere in a decoder, with any type
        cause = f"it is none of {', '.join(_FORMATS)}" if isinstance(error, library.UnidentifiedImageError) else error
        raise UsageError(f"{name} is broken ({cause}). Save or copy it again.") from None


def as_png(image: Any) -> bytes:
    decoded(image).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()

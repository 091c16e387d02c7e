"""Data that a task could read, but that is meant for another job. Each check gives the cause, or None."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from truestep.data.columns import Schema, UnclearTask, all_named
from truestep.data.example import IGNORED
from truestep.data.readers import names
from truestep.data.readers.label_lines import MARK, is_marked
from truestep.data.readers.table import Row, Table, excerpt, fold, listing
from truestep.errors import UsageError
from truestep.tasks.survey import Scan

DESIRABLE = "desirable"  # among a schema's extras: the column that says if an answer is one to learn
_ROWS = 200
_TAG = re.compile(r"O|[BIESLUM][-_]\S+|[BI]")
_MEDIA = re.compile(
    r"[^\n]{1,2000}\.(jpe?g|png|gif|bmp|webp|tiff?|heic|dcm|nii(\.gz)?|wav|mp3|flac|ogg|opus|m4a|aac|sph"
    r"|mp4|avi|mov|mkv|webm)(\?\S*)?|data:(image|audio|video)/\S+",
    re.IGNORECASE,
)
_NAMES_FILE = re.compile(r"image|img|audio|video|wav|file|path", re.IGNORECASE)
_SIGNALS = ("img", "pixels", "pixel_values", "input_values", "input_features", "speech", "waveform", "array")


class AnotherJob(UnclearTask):
    """A refusal that naming the task lifts."""


class Mismatch(NamedTuple):
    cause: str
    remedy: str
    is_final: bool = False  # naming the task does not lift it
    is_media: bool = False


def mismatch_of_rows(table: Table, schema: Schema | None, asked: Collection[str]) -> Mismatch | None:
    """Judges the first rows. `schema` is None if no task fits the columns. `asked` are those that flags name."""
    if table.documents:
        return _mismatch_of_text(next(table.documents[0](), ""))
    rows: list[Row] = []
    with contextlib.suppress(UsageError):  # a bad row is the survey's to report, if it is among those in use
        rows.extend(itertools.islice(table, _ROWS))
    if not rows:
        return None
    if schema and schema.kind == "tokens":
        return _token_tags(rows, schema)
    word, tag = (schema.inputs[0], schema.target) if schema else (table.columns[0], table.columns[-1])
    return (
        _preferences(table, rows, schema, asked)
        or _media(table, rows, schema, asked)
        or _tagged_words([(row.line, str(row.values.get(word)), str(row.values.get(tag or ""))) for row in rows])
    )


def mismatch_of_language_model(scan: Scan) -> Mismatch | None:
    if scan.training_facts is not None or not getattr(scan.config, "is_encoder_decoder", False):
        return None
    return Mismatch(
        f"the model ({scan.config.model_type}) is an encoder-decoder, and a language model's task drops its encoder",
        "Give it rows of a source and a target, or choose a decoder-only model",
    )


def _mismatch_of_text(head: str) -> Mismatch | None:
    if is_marked(head):
        return Mismatch(
            f"the lines start with {MARK}, as fastText's examples do", "Give --delimiter ' ' to read labels"
        )
    numbered = enumerate(head.split("\n")[:_ROWS])
    lines = [(number, line.split()) for number, line in numbered if line.strip() and not line.startswith("# ")]
    if _mostly(_is_media(cells[0]) and len(cells) <= 2 for _, cells in lines):
        return _files_as_text("the lines name", lines[0][1][0])
    width = max(widths := Counter(len(cells) for _, cells in lines), key=widths.__getitem__, default=0)
    if width < 2 or not _mostly(len(cells) == width for _, cells in lines):
        return None
    # CoNLL-U numbers its words, and has their tags in the fourth of ten columns.
    word, tag = (1, 3) if width == 10 and lines[0][1][0][0].isdecimal() else (0, -1)
    return _tagged_words([(number, cells[word], cells[tag]) for number, cells in lines if len(cells) == width])


def _mostly(truths: Iterable[Any]) -> bool:
    counts = Counter(map(bool, truths))
    return counts[True] > 0 and counts[True] >= 0.9 * counts.total()


def _values(rows: list[Row], column: str) -> list[Any]:
    return [value for row in rows if not _is_empty(value := row.values.get(column))]


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list) and not value)


def _preferences(table: Table, rows: list[Row], schema: Schema | None, asked: Collection[str]) -> Mismatch | None:
    chosen, rejected = all_named(table, names.CHOSEN), all_named(table, names.REJECTED)
    # Alone, such a column may be a yes or no beside an ordinary text.
    has_answers = any(" " in str(value) for column in rejected for value in _values(rows, column))
    found = [*chosen, *rejected] if rejected and (chosen or has_answers) else all_named(table, ["kto_tag"])
    if not found or {*found, schema and schema.target}.intersection(asked):
        return None
    if schema and (schema.kind == "pairs" or DESIRABLE in schema.extras):
        return None
    return Mismatch(
        f"the rows are preferences ({listing(found)}), and only --task dpo, reward or kto learns from those",
        "To learn the better answers alone, give --prompt_column and --completion_column",
    )


def _is_media(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_media, value[:1]))
    if isinstance(value, dict):  # as the datasets library stores an image or a sound
        return not value.keys().isdisjoint(("bytes", "array")) or _is_media(value.get("path"))
    if isinstance(value, str):
        return bool(_MEDIA.fullmatch(value.strip())) and value.count(" ") < (8 if re.search(r"[/\\]", value) else 3)
    return type(value).__module__.startswith(("PIL.", "torchcodec.", "datasets."))  # and as that library decodes one


def _is_signal(value: Any, column: str) -> bool:
    """Whether a cell holds pixels or audio samples. Only the column's name tells them from other numbers."""
    while isinstance(value, list) and value and isinstance(value[0], list):
        value = value[0]
    is_numbers = hasattr(value, "shape") or (isinstance(value, list) and isinstance(next(iter(value), ""), int | float))
    is_image = getattr(value, "ndim", 0) > 1 and min(value.shape[-2:]) > 1
    return is_image or (is_numbers and fold(column) in (*names.MEDIA, *_SIGNALS))


def _files_as_text(subject: str, example: Any) -> Mismatch:
    return Mismatch(
        f"{subject} images, audio or video, such as {excerpt(example)}, and this job reads only text",
        "Questions about images need a vision-language model, and --task sft or dpo. "
        "For all else, use `truestep.hf.Trainer`, which runs a script written for transformers' Trainer",
    )


def _media(table: Table, rows: list[Row], schema: Schema | None, asked: Collection[str]) -> Mismatch | None:
    """Finds media in any column: a text may describe or ask about them, unless the flags chose the text alone."""
    used = schema.columns if schema else table.columns
    is_chosen, is_labelled = schema and set(schema.inputs) <= set(asked), schema and schema.kind == "texts"
    for column in table.columns:
        values = _values(rows, column)
        if column not in used:
            has_prompts = schema and schema.kind not in ("texts", "documents")
            if is_chosen and not (has_prompts and fold(column) in names.MEDIA):
                continue
            # A path is often only a row's origin, such as a product's photo beside its review.
            if _mostly(isinstance(value, str) for value in values) and (is_labelled or not _NAMES_FILE.search(column)):
                continue
        if _mostly(_is_media(value) or _is_signal(value, column) for value in values):
            is_final = not is_chosen or (column in used and not isinstance(values[0], str))
            cause, remedy, *_ = _files_as_text(f"{excerpt(column)} holds", values[0])
            alone = ". For a text alone, give --task and name its columns" if is_final and column not in used else ""
            return Mismatch(cause, remedy + alone, is_final, is_media=True)
    return None


def _tagged_words(lines: list[tuple[int, str, str]]) -> Mismatch | None:
    """Finds words with their tags that were not read as CoNLL. `lines` are each line's number, word and tag."""
    if not _mostly(len(word.split()) == 1 for _, word, _ in lines):
        return None
    tags = {tag for _, _, tag in lines}
    has_spans = "O" in tags and any(len(tag) > 2 for tag in tags) and all(map(_TAG.fullmatch, tags))
    pairs = itertools.pairwise(lines)
    ends = sum(word in (".", "!", "?", "。") and after > line + 1 for (line, word, _), (after, _, _) in pairs)
    if len(tags) < 2 or not (has_spans or ends):
        return None
    return Mismatch(
        f"each line is one word with its tag ({listing(sorted(tags), 3)}), as in CoNLL",
        "To tag words, save them with tabs, no quotes and a blank line after each sentence",
    )


def _token_tags(rows: list[Row], schema: Schema) -> Mismatch | None:
    differ: list[bool] = []
    for row in rows:
        tokens, labels = row.values.get(schema.inputs[0]), row.values.get(schema.target or "")
        if isinstance(tokens, list) and isinstance(labels, list) and len(differ) < 10_000:
            differ += [token != label for token, label in zip(tokens, labels, strict=False) if label != IGNORED]
    if len(differ) < 20 or not _mostly(differ):
        return None
    return Mismatch(
        "the labels are not the tokens that they stand beside, so they are tags, another text or already shifted",
        f"For a language model, make each label its own token, or {IGNORED}",
    )

"""Very long texts, of which a tokenizer would need some hundred bytes for each character at once."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from truestep.data.text.tokens import CONTEXT_CHARACTERS, Segment, continuations, tokenize

LONG_CHARACTERS = 1 << 16  # up to here a text is tokenized whole, so that its length is exact
_WORD_END = re.compile(r".*\w(?= \w)", re.DOTALL)
_LINE_END = re.compile(r".*\S\n(?=\S)", re.DOTALL)
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)|(?<=\S\n)(?=\S)")


def clip(tokenizer: Any, text: str, tokens: int, keep_end: bool = False) -> str:
    """Shortens a long text so that its first `tokens` tokens, or its last, stay those of the whole text."""
    size = max(8 * tokens, LONG_CHARACTERS // 16)
    while len(text) > 4 * size:
        # Twice the text has to give the same tokens, or they depend on where it is cut.
        parts = [_end(text, n) if keep_end else text[:n] for n in (size, 2 * size + 1)]
        shorter, longer = (ids[::-1] if keep_end else ids for ids in tokenize(tokenizer, parts))
        if len(shorter) > tokens and shorter[:tokens] == longer[:tokens]:
            return parts[1]
        size *= 4
    return text


def _end(text: str, size: int) -> str:
    """The end of a text, from the start of a word, as a word's tokens depend on where it starts."""
    return text[max(text.rfind(" ", 0, -size), text.rfind("\n", 0, -size), 0) :]


def clip_segments(tokenizer: Any, segments: list[Segment], tokens: int) -> list[Segment]:
    if characters(segments) <= LONG_CHARACTERS:
        return segments
    text, kept = "".join(segment.text for segment in segments), []
    if (room := len(clip(tokenizer, text, tokens))) == len(text):
        return segments
    for segment in segments:
        if room > 0:
            kept.append(Segment(segment.text[:room], segment.labelled))
        room -= len(segment.text)
    return kept


def characters(segments: Sequence[Segment]) -> int:
    return sum(len(segment.text) for segment in segments)


def clip_texts(tokenizer: Any, texts: tuple[str, ...], tokens: int) -> tuple[str, ...]:
    """Shortens a text or a pair. Truncation cuts the longer of a pair first, so that one stays the longer."""
    if max(map(len, texts)) <= LONG_CHARACTERS:
        return texts
    keep_end = tokenizer.truncation_side == "left"
    if len(texts) == 1:
        return (clip(tokenizer, texts[0], tokens, keep_end),)
    is_reversed = _has_more_tokens(tokenizer, *texts)
    shorter, longer = reversed(texts) if is_reversed else texts
    shorter = clip(tokenizer, shorter, tokens, keep_end)
    longer = clip(tokenizer, longer, max(tokens, len(tokenize(tokenizer, [shorter])[0])), keep_end)
    return (longer, shorter) if is_reversed else (shorter, longer)


def _has_more_tokens(tokenizer: Any, first: str, second: str) -> bool:
    """Whether the first text has more tokens than the second. It counts only until one of them ends."""
    pieces = [itertools.pairwise(["", *cut_between_tokens(tokenizer, text)]) for text in (first, second)]
    counts = [0, 0]
    while piece := next(pieces[behind := counts[0] > counts[1]], None):
        counts[behind] += len(continuations(tokenizer, [piece])[0])
    return behind


def cut_between_tokens(tokenizer: Any, text: str) -> Iterator[str]:
    """The same text in pieces, cut only between words that share no token."""
    start = position = 0
    while match := _BETWEEN_WORDS.search(text, position + LONG_CHARACTERS):
        position = match.start()
        before = text[position - CONTEXT_CHARACTERS : position]
        head, both = tokenize(tokenizer, [before, before + text[position : position + CONTEXT_CHARACTERS]])
        if both[: len(head)] == head:
            yield text[start:position]
            start = position
    yield text[start:]


def cut_between_words(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut where tokenizers end a token anyway."""
    held = ""
    for chunk in chunks:
        if held:
            match = _WORD_END.match(held) or _LINE_END.match(held)
            cut = match.end() if match else len(held)
            yield held[:cut]
            held = held[cut:]
        held += chunk
    yield held

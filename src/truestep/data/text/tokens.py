"""Tokenizes text that comes in segments, with a token boundary at each join and otherwise as if it were whole."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from truestep.errors import UsageError

CONTEXT_CHARACTERS = 48


class Segment(NamedTuple):
    text: str
    labelled: bool


def end_token(tokenizer: Any) -> str:
    if tokenizer.eos_token is None:
        raise UsageError(
            "The model's tokenizer has no end token, so it cannot learn to write text. "
            "Use a causal language model, or data with labels."
        )
    return str(tokenizer.eos_token)


def tokenize(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    options = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}
    return tokenizer(texts, verbose=False, **options)["input_ids"] if texts else []


def start_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text: its start token, or nothing."""
    (bare,), whole = tokenize(tokenizer, ["a"]), tokenizer("a")["input_ids"]
    return next((whole[:n] for n in range(len(whole)) if bare and whole[n : n + len(bare)] == bare), [])


def closes_texts(tokenizer: Any) -> bool:
    """Whether the tokenizer puts a token of its own after a text, as an encoder's does."""
    return tokenizer("a")["input_ids"][-1:] != tokenize(tokenizer, ["a"])[0][-1:]


def continuations(tokenizer: Any, pairs: Sequence[tuple[str, str]]) -> list[list[int]]:
    """For each (what came before, text), the text's tokens.

    On its own a text may get other tokens than in context: SentencePiece starts it with a space.
    """
    contexts = [before[-CONTEXT_CHARACTERS:] for before, _ in pairs]
    joined = tokenize(tokenizer, [context + text for context, (_, text) in zip(contexts, pairs, strict=True)])
    distinct = list(dict.fromkeys(contexts))
    heads = dict(zip(distinct, tokenize(tokenizer, distinct), strict=True))
    return [
        ids[len(heads[context]) :] if ids[: len(heads[context])] == heads[context] else _apart(tokenizer, text)
        for context, ids, (_, text) in zip(contexts, joined, pairs, strict=True)
    ]


def _apart(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a text whose start merges with what came before: after a character that it does not merge with."""
    for anchor in "\n0.":
        head, ids = tokenize(tokenizer, [anchor, anchor + text])
        if head and ids[: len(head)] == head:
            return ids[len(head) :]
    return tokenize(tokenizer, [text])[0]


def tokenize_segments(tokenizer: Any, texts: Sequence[Sequence[Segment]]) -> Iterator[list[list[int]]]:
    """For each text, the tokens of each of its segments."""
    pairs = []
    for segments in texts:
        before = ""
        for segment in segments:
            pairs.append((before, segment.text))
            before = (before + segment.text)[-CONTEXT_CHARACTERS:]
    pieces = iter(continuations(tokenizer, pairs))
    return ([next(pieces) for _ in segments] for segments in texts)

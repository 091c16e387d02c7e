"""Counts the text that a tokenizer cannot spell, and turns into its unknown token."""

from collections.abc import Callable
from typing import Any

from truestep.data.readers.table import SHOWN, Row, listing, plural
from truestep.data.text.tokens import tokenize

MOST_UNKNOWN = 0.2


class UnknownTokens:
    def __init__(self, tokenizer: Any, count: Callable[[str, Row], None]) -> None:
        self._tokenizer, self._count = tokenizer, count
        # GPT-2's unknown token is its end token, and never stands for text.
        others = (tokenizer.eos_token_id, tokenizer.bos_token_id)
        self._id = None if tokenizer.unk_token_id in others else tokenizer.unk_token_id
        self._tokens = self._unknown = self._targets = self._spoilt_targets = self._searches = 0
        self._characters: dict[str, None] = {}

    def see(self, row: Row | None, ids: list[int], text: str = "", *, is_target: bool = False) -> None:
        """A target counts as a whole, since one unknown token keeps the model from ever writing it."""
        unknown = 0 if self._id is None else ids.count(self._id)
        self._tokens, self._unknown = self._tokens + len(ids), self._unknown + unknown
        self._targets += is_target
        self._spoilt_targets += is_target and unknown > 0
        if unknown and row:
            self._count("with text that the tokenizer cannot spell, and reads as its unknown token", row)
        if unknown and self._searches < SHOWN:
            self._searches += 1
            own = list(dict.fromkeys("".join(text[:10_000].split())))
            pairs = zip(own, tokenize(self._tokenizer, own), strict=True)
            self._characters |= {character: None for character, tokens in pairs if self._id in tokens}

    @property
    def share(self) -> float:
        """The share of tokens that are unknown, or of targets with such a token, whichever is more."""
        return max(self._unknown / max(self._tokens, 1), self._spoilt_targets / max(self._targets, 1))

    def describe(self) -> str | None:
        if not self._unknown:
            return None
        examples = f", such as for {listing(list(self._characters)[:SHOWN])}" if self._characters else ""
        targets = f", in {self._spoilt_targets:,} of {plural(self._targets, 'target')}" if self._spoilt_targets else ""
        share = f"{self._unknown / self._tokens:.1%} of the tokens"
        return f"{share} are the unknown token {self._tokenizer.unk_token}{targets}{examples}"

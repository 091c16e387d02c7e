"""From sentences to examples. A word's first piece carries its tag, and a long sentence is several windows."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from truestep.data.example import GROUP, IGNORED, Example
from truestep.data.text.encode import Encoder, check_vocabulary
from truestep.data.text.records import Record
from truestep.errors import UsageError

FIRST_WORD = "first_word"  # in `extras`: the place in its sentence of a window's first tagged word
_CONTEXT_SHARE = 8  # on each side of a window's tagged words, untagged ones take up to an eighth of it


def windows(bounds: Sequence[int], room: int) -> Iterator[tuple[int, int, int, int]]:
    """Word n is the pieces from bounds[n] to bounds[n + 1]. A window is four words: from, tagged from, tagged to, to.

    Every word is tagged in exactly one.
    """
    words, margin, start = len(bounds) - 1, room // _CONTEXT_SHARE, 0
    while start < words:
        left = min(bisect.bisect_left(bounds, max(bounds[start] - margin, bounds[start + 1] - room)), start)
        right = max(bisect.bisect_right(bounds, bounds[left] + room) - 1, start + 1)
        stop = right if right == words else max(bisect.bisect_left(bounds, bounds[right] - margin), start + 1)
        yield left, start, stop, right
        start = stop


class WordEncoder(Encoder):
    def sentences(self, records: Iterable[Record]) -> Iterator[list[Example]]:
        """Yields each record's windows. A record's content is its words, and its target their tags' numbers."""
        if not self.tokenizer.is_fast:
            raise UsageError("Tags need a tokenizer that tells where its tokens lie. Choose another model.")
        frame = self.tokenizer("a", return_special_tokens_mask=True)
        own = np.flatnonzero(np.equal(frame["special_tokens_mask"], 0))
        opening, closing = frame["input_ids"][: own[0]], frame["input_ids"][own[-1] + 1 :]
        if (room := self.max_length - len(opening + closing)) < 1:
            raise UsageError(f"--max_seq_length {self.max_length} leaves no room for a word. Raise it.")
        for batch in self._batches(records):
            for record, (ids, firsts) in zip(batch, self._pieces([each.content for each in batch]), strict=True):
                if None in firsts:
                    ids, firsts = self._with_stand_ins(record, firsts)
                check_vocabulary(record.row, max(ids, default=0), self._vocab_size)
                self.unknown.see(record.row, ids, " ".join(record.content))
                self.full_lengths[len(opening + ids + closing)] += 1
                yield list(self._windows(record, ids, firsts, (opening, closing), room))

    def _pieces(self, sentences: Sequence[Sequence[str]]) -> Iterator[tuple[list[int], list[Any]]]:
        """The ids, and each word's first piece or None. Words are joined by spaces, as they are in a plain text."""
        texts = list(map(" ".join, sentences))
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for words, ids, offsets in zip(sentences, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            starts, ends = itertools.accumulate((len(word) + 1 for word in words), initial=0), [b for _, b in offsets]
            firsts, taken = list[int | None](), -1
            for word, start in zip(words, starts, strict=False):
                piece = max(bisect.bisect_right(ends, start), taken + 1)
                has_own = bool(word.strip()) and piece < len(ids) and offsets[piece][0] < start + len(word)
                firsts.append(piece if has_own else None)
                taken = piece if has_own else taken
            yield ids, firsts

    def _with_stand_ins(self, record: Record, firsts: Sequence[int | None]) -> tuple[list[int], list[int]]:
        """A word of which the tokenizer keeps nothing, such as a zero-width space, still needs a token for its tag."""
        self._tally.add("with a word that gives no token, and is read as the unknown token", record.row)
        unknown = self.tokenizer.unk_token or "_"
        words = [unknown if first is None else word for word, first in zip(record.content, firsts, strict=True)]
        ids, found = next(self._pieces([words]))
        if None in found:
            raise record.row.error(f"the word {record.content[found.index(None)]!r} gives no token. Remove it.")
        return ids, found

    def _windows(
        self, record: Record, ids: list[int], firsts: list[int], frame: tuple[list[int], list[int]], room: int
    ) -> Iterator[Example]:
        (opening, closing), labels = frame, np.full(len(ids), IGNORED)
        group = xxhash.xxh3_64_intdigest(np.array([*ids, *record.target]).tobytes()) >> 1  # to fit an int64
        bounds = [0, *firsts[1:], len(ids)]
        if len(ids) > room and len(firsts) > 1:
            self._tally.add(f"split into windows of {self.max_length} tokens", record.row)
        if np.diff(bounds).max() > room:
            self._tally.add(self._truncated, record.row)  # one word is longer than a window, and loses its end
        for left, start, stop, right in windows(bounds, room):
            begin = bounds[left] if bounds[right] - bounds[left] <= room else firsts[start]
            span = slice(begin, min(bounds[right], begin + room))
            labels[firsts[start:stop]] = record.target[start:stop]
            yield Example(
                np.array(opening + ids[span] + closing),
                np.pad(labels[span], (len(opening), len(closing)), constant_values=IGNORED),
                extras={GROUP: np.array([group]), FIRST_WORD: np.array([start])},
            )
            labels[span] = IGNORED

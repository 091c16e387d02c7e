"""Turns records into examples, and counts what happened to them on the way."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from truestep.data.example import IGNORED, Example
from truestep.data.readers.table import Row, Tally, excerpt
from truestep.data.text import long_texts
from truestep.data.text.chat import LabelledText
from truestep.data.text.messages import Conversation, stated_weights
from truestep.data.text.prompts import PromptFormat
from truestep.data.text.records import Completion, Record
from truestep.data.text.template import Source, TemplateRefusal
from truestep.data.text.tokens import continuations, end_token, start_ids, tokenize
from truestep.data.text.unknown import UnknownTokens
from truestep.errors import UsageError

BATCH_ROWS = 256
BATCH_CHARACTERS = 1 << 18  # a tokenizer needs some hundred bytes for each character
NO_LABELLED_TOKEN = "with no labelled token, and so no effect"
_ESTIMATED = "so long that only the part to keep was tokenized, and the length is an estimate"


def encode_texts(
    tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int
) -> list[tuple[list[int], list[int] | None, int]]:
    """For each text or pair, its ids, its token types, and its length before truncation."""

    def run(batch: Sequence[tuple[str, ...]], **options: Any) -> list[tuple[list[int], list[int] | None]]:
        encoded = tokenizer(*map(list, zip(*batch, strict=True)), return_attention_mask=False, verbose=False, **options)
        return list(zip(encoded["input_ids"], encoded.get("token_type_ids") or [None] * len(batch), strict=True))

    if not texts:
        return []
    if max_length < (least := tokenizer.num_special_tokens_to_add(pair=len(texts[0]) == 2) + len(texts[0])):
        raise UsageError(f"--max_seq_length {max_length} leaves no room for the text. Give at least {least}.")
    whole = run(texts)
    long = [text for text, (ids, _) in zip(texts, whole, strict=True) if len(ids) > max_length]
    cut = iter(run(long, truncation="longest_first", max_length=max_length) if long else ())
    return [(*(next(cut) if len(ids) > max_length else (ids, types)), len(ids)) for ids, types in whole]


def check_vocabulary(row: Row, largest: int, vocab_size: int | None) -> None:
    if vocab_size and largest >= vocab_size:
        raise row.error(
            f"the token id {largest} is outside the model's vocabulary of {vocab_size:,}. "
            "Use the tokenizer that the model was trained with."
        )


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        max_length: int,
        vocab_size: int | None,
        tally: Tally,
        *,
        use_chat_template: bool | None = False,
        allows_losses: bool = True,
    ) -> None:
        """With `allows_losses`, what the chat template drops of an answer is counted, and not mended or refused."""
        self.tokenizer, self.max_length, self._vocab_size, self._tally = tokenizer, max_length, vocab_size, tally
        self.prompts = PromptFormat(tokenizer, use_chat_template)
        self._allows_losses = allows_losses
        self.unknown = UnknownTokens(tokenizer, self.count)
        self._truncated = f"truncated to {max_length} tokens"
        special = sorted(token for token in tokenizer.all_special_tokens if token)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._last_counted: dict[str, Row] = {}
        self.full_lengths: Counter[int] = Counter()
        self._to_learn = self._cut_off = 0  # tokens
        self.has_conversations = self._adapts_template = self._has_bare_prompts = False
        self._end_tokens: dict[str, None] = {}  # a set in order

    def count(self, what: str, row: Row) -> None:
        """Adds a remark to the tally, once for a row, however many records the row gives."""
        if self._last_counted.get(what) is not row:
            self._tally.add(what, row)
        self._last_counted[what] = row

    @property
    def truncated(self) -> int:
        return self._tally.counts[self._truncated]

    @property
    def supplied_template(self) -> Source | None:
        """The chat template to save with the model, if the tokenizer's own would not write what is trained."""
        if not self.has_conversations:
            return None
        template = self.prompts.chat.template
        return template.adapted if self._adapts_template else template.plain

    @property
    def has_bare_prompts(self) -> bool:
        """Whether a prompt is trained on without the chat template."""
        return self._has_bare_prompts or not (self.prompts.uses_template or self.has_conversations)

    @property
    def end_tokens(self) -> list[int]:
        """The ids of the tokens that end the answers."""
        return self.tokenizer.convert_tokens_to_ids(list(self._end_tokens))

    @property
    def share_cut_off(self) -> float:
        """The share that truncation has cut off: of the labelled tokens, or of a classifier's text."""
        return self._cut_off / max(self._to_learn, 1)

    def notes(self) -> list[str]:
        if not self.has_conversations:
            return []
        chat, notes = self.prompts.chat, []
        if chat.template.plain:
            notes.append("the tokenizer has no chat template, so a plain one is used, and saved with the model.")
        if self._adapts_template:
            needs = ", ".join(sorted(chat.template.needs))
            notes.append(f"the chat template is adapted to these conversations ({needs}), and saved with the model.")
        if not chat.frame.closer:
            what = "the next role's token ends each" if chat.frame.before_question else "the end token follows the last"
            notes.append(f"the chat template does not end its turns, so {what} answer.")
        if chat.end_text:
            notes.append(
                f"Warning: the chat template ends a turn with {chat.end_text!r}, which is not one of the tokenizer's "
                "added tokens. transformers' generate will stop there only if you give it that as stop_strings."
            )
        return notes

    def _batches(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        batch, size = [], 0
        for record in records:
            content = record.content
            if isinstance(content, Conversation):
                content = [message["content"] for message in content.messages]
            elif isinstance(content, Completion):
                content = (content.prompt, content.answer)
            if any(map(self._special.search, content)):
                self.count("with text that spells a special token, and is read as that token", record.row)
            batch.append(record)
            size += sum(map(len, content))
            if len(batch) == BATCH_ROWS or size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _measure(self, record: Record, length: int, share: float = 1, labelled: np.ndarray | None = None) -> None:
        """Counts a row's length and what truncation cuts off. `share` is how much of its text was tokenized."""
        if not length:
            raise record.row.error("the text gives no token. Fill it in, or remove the row.")
        self.full_lengths[round(length / share)] += 1
        unread = round(length / share) - length
        self._to_learn += unread + (length if labelled is None else int(labelled.sum()))
        if length > self.max_length:
            self._cut_off += unread + (
                length - self.max_length if labelled is None else int(labelled[self.max_length :].sum())
            )
            self.count(self._truncated, record.row)
        if share < 1:
            self.count(_ESTIMATED, record.row)

    def _language_example(self, record: Record, ids: Any, labels: Any, share: float = 1) -> Example:
        self._measure(record, len(ids), share, np.asarray(labels) != IGNORED)
        if (np.asarray(labels[1 : self.max_length]) == IGNORED).all():
            self.count(NO_LABELLED_TOKEN, record.row)
        return Example(np.asarray(ids[: self.max_length]), np.asarray(labels[: self.max_length]))

    def texts(self, records: Iterable[Record]) -> Iterator[Example]:
        for batch in self._batches(records):
            texts = [long_texts.clip_texts(self.tokenizer, record.content, self.max_length) for record in batch]
            encoded = encode_texts(self.tokenizer, texts, self.max_length)
            for record, text, (ids, types, length) in zip(batch, texts, encoded, strict=True):
                self._measure(record, length, sum(map(len, text)) / (sum(map(len, record.content)) or 1) or 1)
                check_vocabulary(record.row, max(ids), self._vocab_size)
                self.unknown.see(record.row, ids, " ".join(text))
                yield Example(np.asarray(ids), None, None if types is None else np.asarray(types), record.target)

    def tokens(self, records: Iterable[Record]) -> Iterator[Example]:
        limit = self._vocab_size or len(self.tokenizer)
        typed = None
        for record in records:
            ids, labels, types = record.content.input_ids, record.content.labels, record.content.token_type_ids
            check_vocabulary(record.row, max(ids.max(), 0 if labels is None else labels.max()), limit)
            if labels is not None:
                yield self._language_example(record, ids, labels)
                continue
            if typed not in (None, typed := types is not None) or (typed and not 0 <= types.min() <= types.max() < 256):
                raise record.row.error("token_type_ids must be small numbers, in all rows or in none. Correct them.")
            self._measure(record, len(ids))
            yield Example(ids[: self.max_length], None, types[: self.max_length] if typed else None, record.target)

    def exchanges(self, records: Iterable[Record], *, may_split: bool = False) -> Iterator[Example]:
        """An example for each record. With `may_split`, a conversation gives several where one would lose an answer."""
        for rows in self._batches(Record(each.row, self.prompts.exchange(each.content)) for each in records):
            batch, wholes = zip(
                *(pair for record in rows for pair in self._labelled_parts(record, may_split)), strict=True
            )
            texts = [long_texts.clip_segments(self.tokenizer, whole.segments, self.max_length) for whole in wholes]
            encoded = self.prompts.encode(texts, [isinstance(record.content, Completion) for record in batch])
            for record, whole, text, (ids, labels) in zip(batch, wholes, texts, encoded, strict=True):
                share = long_texts.characters(text) / (long_texts.characters(whole.segments) or 1)
                answers = "".join(segment.text for segment in text if segment.labelled)
                self.unknown.see(record.row, [label for label in labels if label != IGNORED], answers)
                yield self._language_example(record, ids, labels, share)

    def _labelled_parts(self, record: Record, may_split: bool) -> Iterator[tuple[Record, LabelledText]]:
        """An answer that the template shortens once it is not the last is learned in a conversation that it ends."""
        while (labelled := self._labelled(record)).losses and not self._allows_losses:
            whole, (turn, loss) = record.content, max(labelled.losses.items())
            if not may_split or turn == len(whole.messages) - 1:
                raise record.row.error(
                    f"the tokenizer's chat template drops {loss} of turn {turn + 1}, so it would not be learned. "
                    "Give a --chat_template that writes it, or remove it from the data."
                )
            self.count("split into several examples, as the chat template shortens earlier answers", record.row)
            if kept := tuple(each for each in whole.taught if each not in labelled.losses):
                yield from self._labelled_parts(
                    Record(record.row, Conversation(whole.messages, whole.tools, kept)), may_split
                )
            record = Record(record.row, Conversation(whole.messages[: turn + 1], whole.tools, tuple(labelled.losses)))
        for loss in dict.fromkeys(labelled.losses.values()):
            self.count(f"with an answer of which the chat template drops {loss}", record.row)
        yield record, labelled

    def _labelled(self, record: Record) -> LabelledText:
        content = record.content
        try:
            labelled = self.prompts.labelled(content)
        except TemplateRefusal as refusal:
            raise record.row.error(str(refusal)) from None
        if isinstance(content, Conversation):
            self.has_conversations = True
            adapts = self.prompts.chat.template.adapts
            self._adapts_template = self._adapts_template or adapts(content.messages, content.tools)
            self._end_tokens |= dict.fromkeys(self.prompts.chat.end_tokens)
            weights = [each for turn in content.taught for each in stated_weights(content.messages[turn]) if each != 1]
            if weights and not self._allows_losses:
                raise record.row.error(f"a turn has the weight {excerpt(weights[0])}. Use 1 to learn it, or 0 not to.")
        else:
            self._has_bare_prompts = self._has_bare_prompts or not self.prompts.spells_template(content.turns)
            self._end_tokens[end_token(self.tokenizer)] = None
        for remark in labelled.remarks:
            self.count(remark, record.row)
        return labelled

    def documents(self, records: Iterable[Record]) -> Iterator[Example]:
        end_token(self.tokenizer)
        start = start_ids(self.tokenizer)
        for batch in self._batches(records):
            pieces = [long_texts.cut_between_tokens(self.tokenizer, record.content[0]) for record in batch]
            firsts = [next(own) for own in pieces]
            for record, first, ids, rest in zip(batch, firsts, tokenize(self.tokenizer, firsts), pieces, strict=True):
                for number, block in enumerate(self._blocks(itertools.chain([ids], self._after(first, rest)), start)):
                    if number == 1:
                        self.count(f"split into blocks of {self.max_length} tokens", record.row)
                    self.unknown.see(record.row, block.input_ids.tolist(), first)
                    yield block

    def plain_text(self, chunks: Iterable[str]) -> Iterator[Example]:
        end_token(self.tokenizer)
        for block in self._blocks(self._after("", long_texts.cut_between_words(chunks)), start_ids(self.tokenizer)):
            self.unknown.see(None, block.input_ids.tolist())
            yield block

    def _after(self, before: str, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The tokens of each further piece of a text."""
        pairs = itertools.pairwise(itertools.chain([before], pieces))
        batches = iter(lambda: list(itertools.islice(pairs, 4)), [])
        return (ids for batch in batches for ids in continuations(self.tokenizer, batch))

    def _blocks(self, pieces: Iterable[list[int]], start: list[int]) -> Iterator[Example]:
        """Cuts one document into blocks, with its start and end tokens around it."""
        held: list[int] = []
        last = None
        for ids in filter(None, pieces):
            held += ids if last is not None or ids[: len(start)] == start else start + ids
            last = ids[-1]
            whole = len(held) - len(held) % self.max_length
            yield from (self._block(held[at : at + self.max_length]) for at in range(0, whole, self.max_length))
            del held[:whole]
        if last != self.tokenizer.eos_token_id:
            held.append(self.tokenizer.eos_token_id)
        if held:
            yield self._block(held)

    def _block(self, ids: list[int]) -> Example:
        self.full_lengths[len(ids)] += 1
        array = np.asarray(ids)
        return Example(array, array)

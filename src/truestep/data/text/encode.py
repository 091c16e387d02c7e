"""Turns records into examples, and counts what happened to them on the way."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from truestep.data.example import IGNORED, Example
from truestep.data.readers.table import Tally
from truestep.data.text.chat import TemplateRefusal
from truestep.data.text.messages import Conversation
from truestep.data.text.prompts import PromptFormat
from truestep.data.text.records import Completion, Record
from truestep.data.text.tokens import Segment, continuations, end_token, start_ids, tokenize
from truestep.errors import UsageError

BATCH_ROWS = 256
BATCH_CHARACTERS = 1 << 18  # a tokenizer needs some hundred bytes for each character
NO_LABELLED_TOKEN = "with no labelled token, and so no effect"
_WORD_END = re.compile(r".*\w(?= \w)", re.DOTALL)
_LINE_END = re.compile(r".*\S\n(?=\S)", re.DOTALL)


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


class Encoder:
    def __init__(self, tokenizer: Any, max_length: int, vocab_size: int | None, tally: Tally) -> None:
        self._tokenizer, self._max_length, self._vocab_size, self._tally = tokenizer, max_length, vocab_size, tally
        self._prompts = PromptFormat(tokenizer)
        self._truncated = f"truncated to {max_length} tokens"
        special = sorted(token for token in tokenizer.all_special_tokens if token)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self.full_lengths: Counter[int] = Counter()
        self.has_conversations = False

    @property
    def truncated(self) -> int:
        return self._tally.counts[self._truncated]

    @property
    def supplied_template(self) -> str | None:
        return self._prompts.chat.supplied_template if self.has_conversations else None

    def notes(self) -> list[str]:
        notes = []
        if self.supplied_template:
            notes.append("the tokenizer has no chat template, so a plain one is used, and saved with the model.")
        if self.has_conversations and not self._prompts.chat.ends_turns:
            notes.append("the chat template does not end its turns, so the end token follows the last answer.")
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
                self._tally.add("with text that spells a special token, and is read as that token", record.row)
            batch.append(record)
            size += sum(map(len, content))
            if len(batch) == BATCH_ROWS or size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _measure(self, record: Record, length: int) -> None:
        if not length:
            raise record.row.error("the text gives no token. Fill it in, or remove the row.")
        self.full_lengths[length] += 1
        if length > self._max_length:
            self._tally.add(self._truncated, record.row)

    def _language_example(self, record: Record, ids: Any, labels: Any) -> Example:
        self._measure(record, len(ids))
        kept = np.asarray(labels[: self._max_length])
        if (kept[1:] == IGNORED).all():
            self._tally.add(NO_LABELLED_TOKEN, record.row)
        return Example(np.asarray(ids[: self._max_length]), kept)

    def texts(self, records: Iterable[Record]) -> Iterator[Example]:
        for batch in self._batches(records):
            encoded = encode_texts(self._tokenizer, [record.content for record in batch], self._max_length)
            for record, (ids, types, length) in zip(batch, encoded, strict=True):
                self._measure(record, length)
                yield Example(np.asarray(ids), None, None if types is None else np.asarray(types), record.target)

    def tokens(self, records: Iterable[Record]) -> Iterator[Example]:
        limit = self._vocab_size or len(self._tokenizer)
        typed = None
        for record in records:
            ids, labels, types = record.content.input_ids, record.content.labels, record.content.token_type_ids
            if (largest := max(ids.max(), 0 if labels is None else labels.max())) >= limit:
                raise record.row.error(
                    f"the token id {largest} is outside the model's vocabulary of {limit:,}. "
                    "Tokenize the data with this model's tokenizer."
                )
            if labels is not None:
                yield self._language_example(record, ids, labels)
                continue
            if typed not in (None, typed := types is not None) or (typed and not 0 <= types.min() <= types.max() < 256):
                raise record.row.error("token_type_ids must be small numbers, in all rows or in none. Correct them.")
            self._measure(record, len(ids))
            yield Example(ids[: self._max_length], None, types[: self._max_length] if typed else None, record.target)

    def exchanges(self, records: Iterable[Record]) -> Iterator[Example]:
        for batch in self._batches(records):
            texts = []
            for record in batch:
                try:
                    texts.append(self._prompts.segments(record.content))
                except TemplateRefusal as refusal:
                    raise record.row.error(str(refusal)) from None
                if isinstance(record.content, Conversation):
                    self._count_conversation(record, texts[-1])
            encoded = self._prompts.encode(texts, [isinstance(record.content, Completion) for record in batch])
            for record, (ids, labels) in zip(batch, encoded, strict=True):
                yield self._language_example(record, ids, labels)

    def _count_conversation(self, record: Record, segments: list[Segment]) -> None:
        self.has_conversations = True
        conversation = record.content
        if self._prompts.chat.rewrites(conversation):
            self._tally.add("with tool use written as text, as the chat template has none", record.row)
        # Some templates drop the reasoning from earlier answers, or the words beside a tool call.
        written = (segment.text for segment in segments if segment.labelled)
        given = (conversation.messages[turn]["content"] for turn in conversation.taught)
        if any(
            "".join(answer.split()) not in "".join(text.split()) for answer, text in zip(given, written, strict=True)
        ):
            self._tally.add("with an answer that the chat template shortens or rewrites", record.row)

    def documents(self, records: Iterable[Record]) -> Iterator[Example]:
        end_token(self._tokenizer)
        start = start_ids(self._tokenizer)
        for batch in self._batches(records):
            for record, ids in zip(batch, tokenize(self._tokenizer, [r.content[0] for r in batch]), strict=True):
                for number, block in enumerate(self._blocks([ids], start)):
                    if number == 1:
                        self._tally.add(f"split into blocks of {self._max_length} tokens", record.row)
                    yield block

    def plain_text(self, chunks: Iterable[str]) -> Iterator[Example]:
        end_token(self._tokenizer)
        pairs = itertools.pairwise(itertools.chain([""], _cut_between_words(chunks)))
        batches = iter(lambda: list(itertools.islice(pairs, 4)), [])
        pieces = (ids for batch in batches for ids in continuations(self._tokenizer, batch))
        return self._blocks(pieces, start_ids(self._tokenizer))

    def _blocks(self, pieces: Iterable[list[int]], start: list[int]) -> Iterator[Example]:
        """One document between its start and end tokens, in blocks."""
        held: list[int] = []
        last = None
        for ids in filter(None, pieces):
            held += ids if last is not None or ids[: len(start)] == start else start + ids
            last = ids[-1]
            whole = len(held) - len(held) % self._max_length
            yield from (self._block(held[at : at + self._max_length]) for at in range(0, whole, self._max_length))
            del held[:whole]
        if last != self._tokenizer.eos_token_id:
            held.append(self._tokenizer.eos_token_id)
        if held:
            yield self._block(held)

    def _block(self, ids: list[int]) -> Example:
        self.full_lengths[len(ids)] += 1
        array = np.asarray(ids)
        return Example(array, array)


def _cut_between_words(chunks: Iterable[str]) -> Iterator[str]:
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

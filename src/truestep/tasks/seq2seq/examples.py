"""An example is a source's tokens and then its target's, of which only the target's are labelled."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from truestep.data.columns import Schema
from truestep.data.example import GROUP, IGNORED, Example
from truestep.data.text.encode import Encoder, check_vocabulary
from truestep.data.text.records import Record
from truestep.data.text.source_format import SourceFormat
from truestep.data.text.tokens import end_token
from truestep.errors import UsageError

_REFERENCES = "references"  # in `extras`: the row's targets as JSON. Only its first example has them


def split(example: Example) -> tuple[np.ndarray, np.ndarray]:
    """Splits an example into its source's tokens and its target's."""
    assert example.labels is not None
    return example.input_ids[example.labels == IGNORED], example.labels[example.labels != IGNORED]


def references(example: Example) -> list[str]:
    return json.loads(example.extras[_REFERENCES].tobytes())


class PairEncoder(Encoder):
    def source_format(self, prefix: str | None, language: str | None, schema: Schema) -> SourceFormat:
        """A model that was tuned with a prefix keeps it, unless another is given."""
        prefix = SourceFormat.of(self.tokenizer).prefix if prefix is None else prefix
        return SourceFormat(prefix, language, self.max_length, schema.inputs, tuple(schema.extras))

    def pairs(self, records: Iterable[Record], prefix: str, longest: int | None, *, each: bool) -> Iterator[Example]:
        """Tokenizes an example for `each` of a record's reference texts, or else only for the first."""
        tokenizer, longest = self.tokenizer, longest or self.max_length
        end = tokenizer.convert_tokens_to_ids(end_token(tokenizer))
        if longest <= tokenizer.num_special_tokens_to_add():
            raise UsageError(f"--max_target_length {longest} leaves no room for the text. Raise it.")
        own, sources = itertools.tee(dataclasses.replace(one, content=(prefix + one.content[0],)) for one in records)
        for record, source in zip(own, self.texts(sources), strict=True):
            texts = record.target if each else record.target[:1]
            targets = tokenizer(text_target=texts, verbose=False)["input_ids"]
            if max(map(len, targets)) > longest:
                self._tally.add(f"with a target truncated to {longest} tokens (--max_target_length)", record.row)
                targets = tokenizer(text_target=texts, truncation=True, max_length=longest)["input_ids"]
            group = np.array([xxhash.xxh3_64_intdigest(source.input_ids.tobytes()) >> 1])  # to fit an int64
            for number, target in enumerate(targets):
                target = target if end in target[-2:] else [*target[: longest - 1], end]  # mBART's language follows it
                check_vocabulary(record.row, max(target), self._vocab_size)
                self.unknown.see(record.row, target, texts[number], is_target=True)
                stored = json.dumps([] if number else record.target, ensure_ascii=False).encode()
                yield Example(
                    np.append(source.input_ids, target),
                    np.append(np.full(len(source.input_ids), IGNORED), target),
                    extras={GROUP: group, _REFERENCES: np.frombuffer(stored, np.uint8)},
                )

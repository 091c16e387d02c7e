"""A pair as one example: the chosen sequence and then the rejected one, each with the prompt."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from truestep.data.example import IGNORED, Example
from truestep.data.text.encode import Encoder
from truestep.data.text.records import Record

Encode = Callable[[Iterable[Record]], Iterator[Example]]
_FIELDS = ("input_ids", "labels", "token_type_ids")


def joined(sequences: Sequence[Example]) -> Example:
    parts = {name: [getattr(each, name) for each in sequences] for name in _FIELDS}
    fields: dict[str, Any] = {name: np.concatenate(own) for name, own in parts.items() if own[0] is not None}
    fields["images"] = {digest: image for each in sequences for digest, image in each.images.items()}
    return Example(**fields, extras={"ends": np.cumsum([len(each.input_ids) for each in sequences], dtype="<i4")})


def sequences_of(example: Example) -> list[Example]:
    """Splits a joined example into its sequences. Any other example is one sequence."""
    ends = example.extras.get("ends", [len(example.input_ids)])
    fields = {name: values for name in _FIELDS if (values := getattr(example, name)) is not None}
    spans = itertools.starmap(slice, itertools.pairwise([0, *ends]))
    seeds = (xxhash.xxh3_64_intdigest(bytes(index), example.seed) for index in itertools.count())
    parts = ({name: values[span] for name, values in fields.items()} for span in spans)
    return [Example(**own, seed=next(seeds), images=example.images) for own in parts]


def stretched(example: Example, tokens: int) -> Example:
    """For a plan of memory: the example with each of its sequences repeated or cut to that length."""
    names = [name for name in _FIELDS if getattr(example, name) is not None]
    longer: list[Any] = [{name: np.resize(getattr(x, name), tokens) for name in names} for x in sequences_of(example)]
    own = [Example(**fields | {"input_ids": fields["input_ids"].clip(0)}) for fields in longer]  # and without images
    return dataclasses.replace(joined(own) if "ends" in example.extras else own[0], target=example.target)


def answer_length(sequence: Example) -> int:
    return int(np.count_nonzero(sequence.labels[1:] != IGNORED))  # type: ignore[index]


def is_tie(pair: Example) -> bool:
    chosen, rejected = sequences_of(pair)
    return np.array_equal(chosen.input_ids, rejected.input_ids)


def encoded(records: Iterable[Record], encode: Encode) -> Iterator[tuple[Record, list[Example]]]:
    """Yields each record with its tokenized sequences. A record's content has one item for each sequence."""
    ahead, behind = itertools.tee(records)
    sequences = encode(Record(record.row, content) for record in ahead for content in record.content)
    return ((record, list(itertools.islice(sequences, len(record.content)))) for record in behind)


def pair_examples(records: Iterable[Record], encode: Encode, encoder: Encoder) -> Iterator[Example]:
    """Tokenizes the pairs, and leaves out those in which truncation has left nothing to compare."""
    for record, sequences in encoded(records, encode):
        pair, cut = joined(sequences), [each for each in sequences if len(each.input_ids) == encoder.max_length]
        lacks_answer = any(each.labels is not None and not answer_length(each) for each in cut)
        if lacks_answer or (cut and is_tie(pair) and record.content[0] != record.content[1]):
            encoder.count(f"left out, as the answers do not differ within {encoder.max_length:,} tokens", record.row)
        else:
            yield dataclasses.replace(pair, target=record.target)

"""A reward model's rows for `truestep predict`: the reward of an answer, or of both in a pair."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import override

from truestep.data import columns
from truestep.data.columns import Schema
from truestep.data.example import Example
from truestep.data.readers import names
from truestep.data.readers.table import Row, Table, Tally, excerpt, fold
from truestep.data.text.encode import Encoder
from truestep.data.text.messages import role_of
from truestep.data.text.records import Completion, Record, ends_unanswered, read_exchange, read_json_cell, read_texts
from truestep.errors import UsageError
from truestep.inference.predictor import Predictor
from truestep.inference.settings import PredictSettings
from truestep.models.kinds import CLASSIFIER
from truestep.tasks.pairs.rows import PAIRS, holds_pairs, pair_schema, read_pair
from truestep.tasks.pairs.sequences import encoded, joined
from truestep.tasks.pairs.trial import ROUNDING
from truestep.tasks.reward import LABELS, scored_sequences
from truestep.tasks.reward.trial import RewardPath

_SAMPLES = "completions"  # the column of `generate --num_return_sequences`


class RewardPredictor(Predictor):
    model_kind, path_class = CLASSIFIER, RewardPath

    @classmethod
    @override
    def recognises(cls, config: Any) -> bool:
        return super().recognises(config) and config.id2label == LABELS

    @classmethod
    @override
    def recognises_rows(cls, config: Any, table: Table) -> bool:
        """A reward model from elsewhere is a classifier with one output."""
        return CLASSIFIER.describes(config) and config.num_labels == 1 and bool(columns.named(table, [_SAMPLES]))

    def __init__(self, config: Any, table: Table, settings: PredictSettings, notify: Callable[[str], None]) -> None:
        if settings.label_column is not None:
            raise UsageError("A reward model is scored on a chosen and a rejected answer. Drop --label_column.")
        self.schema = _schema(table, settings.text_columns)
        self.columns = ["chosen_reward", "rejected_reward"] if self.schema.kind == PAIRS else ["reward"]
        self._ranks_samples = fold(self.schema.target or "") == _SAMPLES
        self.columns = ["rewards", "chosen", "rejected"] if self._ranks_samples else self.columns

    @override
    def record(self, row: Row, tally: Tally) -> Record:
        if self.schema.kind == PAIRS:
            return Record(row, read_pair(row, self.schema, tally))
        if self.schema.kind == "documents":
            return Record(row, [Completion("", read_texts(row, self.schema.inputs)[0])])
        if self.schema.kind == "conversations" and self.schema.target:
            row = self._with_turns(row)
        if not self._ranks_samples:
            return Record(row, [read_exchange(row, self.schema, tally)])
        samples = read_json_cell(row, column := str(self.schema.target), row.values.get(column))
        if not (isinstance(samples, list) and samples and all(isinstance(sample, str) for sample in samples)):
            raise row.error(f"{excerpt(column)} holds {excerpt(samples)}. Write it as a list of texts.")
        rows = (dataclasses.replace(row, values=row.values | {column: sample}) for sample in samples)
        return Record(row, [read_exchange(own, self.schema, tally) for own in rows], samples)

    def _with_turns(self, row: Row) -> Row:
        """The row with its conversation as a list, less any last answer, which the answer's column replaces."""
        column = self.schema.inputs[0]
        turns = read_json_cell(row, column, row.values.get(column))
        if not isinstance(turns, list) or not turns:
            raise row.error(f"{excerpt(column)} holds {excerpt(turns)}, and no conversation. Fill it in.")
        prompt = turns[:-1] if role_of(turns[-1]) == "assistant" else turns
        return dataclasses.replace(row, values=row.values | {column: prompt})

    @override
    def examples(self, records: Iterable[Record], encoder: Encoder) -> Iterator[Example]:
        return (joined(sequences) for _, sequences in encoded(records, functools.partial(scored_sequences, encoder)))

    @override
    def examples_by_row(self, records: Iterable[Record], encoder: Encoder) -> Iterator[list[Example]]:
        if not self._ranks_samples:
            return super().examples_by_row(records, encoder)
        by_row = encoded(records, functools.partial(scored_sequences, encoder))
        return ([joined([sequence]) for sequence in sequences] for _, sequences in by_row)

    @override
    def read_rows(self, records: Sequence[Record], logits: list[Tensor]) -> Iterator[tuple[list[Any], Any]]:
        if not self._ranks_samples:
            yield from super().read_rows(records, logits)
            return
        for record, rewards in zip(records, logits, strict=True):
            answers = [record.target[int(index)] for index in (rewards.argmax(), rewards.argmin())]
            # The row's own conversation may end in an older answer, so each of these gets the turns before that.
            if isinstance(turns := record.row.values[self.schema.inputs[0]], list):
                answers = [[*turns, {"role": "assistant", "content": answer}] for answer in answers]
            yield [rewards.flatten().tolist(), *answers], 0.0

    @override
    def read(self, logits: Tensor) -> Iterator[tuple[list[Any], float]]:
        return ((rewards, rewards[0] - rewards[-1]) for rewards in logits.tolist())

    @override
    def metrics(self, values: np.ndarray) -> dict[str, float]:
        if self.schema.kind != PAIRS:
            return {}
        return {"accuracy": float(np.mean(values > ROUNDING)), "margin": float(values.mean()), "samples": len(values)}


def _schema(table: Table, texts: tuple[str, ...]) -> Schema:
    """Finds what to score: pairs, a conversation, a prompt and its answer, or one text that holds both."""
    if not texts and (samples := columns.named(table, [_SAMPLES])) and (prompt := columns.choose_prompt(table)):
        return dataclasses.replace(prompt, target=samples)
    if not texts and holds_pairs(table):
        return pair_schema(table)
    if not texts or (len(texts) == 1 and columns.holds_conversations(table, texts[0])):
        prompt, answer = columns.choose_prompt(table, None, texts), columns.named(table, names.COMPLETIONS)
        if prompt and prompt.kind == "conversations" and answer and fold(answer) != "completion":  # generate's column
            # Beside a conversation that has its answer, another column is the right answer, and not the one to score.
            answer = answer if ends_unanswered(table, prompt.inputs[0]) else None
        if prompt and (prompt.kind == "conversations" or answer):
            return dataclasses.replace(prompt, target=answer)
    first, *second = columns.choose_text_columns(table, texts)
    return Schema("completions", (first,), second[0]) if second else Schema("documents", (first,))

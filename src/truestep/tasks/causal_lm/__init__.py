"""Causal language modelling: every token of a text is learned."""

import itertools
from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from truestep.data.columns import Schema, UnclearTask, choose_text_columns, content_columns, token_schema
from truestep.data.example import IGNORED, Example
from truestep.data.readers.table import Table, Tally, listing
from truestep.data.text.encode import Encoder
from truestep.data.text.records import Record, is_blank, read_packed_tokens, read_texts
from truestep.errors import UsageError
from truestep.tasks.base import Certainty, Match, Task
from truestep.tasks.survey import Scan, Survey


class CausalLm(Task):
    name = "causal-lm"
    needs = "--task causal-lm with --text_columns"
    reads_plain_text = True
    shares_prefixes = needs_decoder = True
    trial = "truestep.tasks.causal_lm.trial:LanguageModelTrial"

    @override
    def match(self, table: Table) -> Match:
        if table.documents:
            return Match(Certainty.SURE, "plain text")
        is_bare = len(content_columns(table)) == 1 or token_schema(table, self.data.text_columns)
        return Match(Certainty.FAIR, "one text") if is_bare else Match()

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        if len(self.data.text_columns) > 1:
            raise UsageError(f"{self.name} reads one of --text_columns, not a pair. Give one, or another --task.")
        if tokens := token_schema(table, self.data.text_columns, per_token=True):
            return tokens
        if len(texts := choose_text_columns(table, self.data.text_columns)) > 1:
            raise UnclearTask(f"{table.name}: which of {listing(texts)} is the text? Give --text_columns.")
        return Schema("documents", texts)

    @override
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        for row in table:
            if schema.kind == "tokens":
                yield from read_packed_tokens(row, schema, tally)
            elif is_blank(row, schema.inputs[0]):
                tally.add("skipped for having no text", row)
            else:
                yield Record(row, read_texts(row, schema.inputs))

    @override
    def survey(self, scan: Scan) -> Survey:
        if not scan.table.documents or scan.schema.kind != "documents":
            return super().survey(scan)
        lines = characters = 0
        for document in scan.table.documents:
            chunk = ""
            for chunk in document():
                lines, characters = lines + chunk.count("\n"), characters + len(chunk)
            lines += not chunk.endswith("\n")
        return Survey(lines, list(scan.table.notes), facts={"characters": characters})

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Encoder) -> Iterator[Example]:
        if characters := survey.facts.get("characters"):
            numbered = ((index, chunk) for index, text in enumerate(scan.table.documents) for chunk in text())
            counted = scan.counted("Tokenizing", numbered, characters, lambda pair: len(pair[1]))
            for _, document in itertools.groupby(counted, key=lambda pair: pair[0]):
                yield from encoder.plain_text(chunk for _, chunk in document)
        else:
            yield from (encoder.tokens if scan.schema.kind == "tokens" else encoder.documents)(survey.records())

    @override
    def weight(self, example: Example) -> int:
        return int(np.count_nonzero(example.labels[1:] != IGNORED))  # type: ignore[index]

"""Sequence to sequence: an encoder-decoder, such as T5 or BART, learns to write each source's target."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from typing_extensions import override

from truestep.config.fields import Count, setting
from truestep.data import columns
from truestep.data.columns import Schema, UnclearTask
from truestep.data.example import IGNORED, Example
from truestep.data.readers import names
from truestep.data.readers.table import Table, Tally, excerpt, listing
from truestep.data.text.records import EMPTY_TEXT, Record
from truestep.data.text.source_format import SourceFormat, read_text_list
from truestep.errors import UsageError
from truestep.tasks.base import Certainty, Match, Task
from truestep.tasks.seq2seq import pairs
from truestep.tasks.seq2seq.examples import PairEncoder
from truestep.tasks.seq2seq.languages import set_languages
from truestep.tasks.sft import CompletionSettings
from truestep.tasks.survey import Scan, Survey

_SEVERAL = "with several references"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seq2SeqSettings(CompletionSettings):
    """Sequence to sequence."""

    source_prefix: str | None = setting(None, "Put before each source, such as 'summarize: '. The model keeps it.")
    source_lang: str | None = setting(None, "The source's key in a `translation` column, or its language code.")
    target_lang: str | None = setting(None, "The target's language. `es=spa_Latn` gives a key and a code that differ.")
    join_targets: bool = setting(False, "A list of targets is one text's sentences, and not several references.")
    max_target_length: Count | None = setting(None, "Tokens in a target at most. Default: --max_seq_length.")
    predict_with_generate: bool = setting(False, "Also generate at each evaluation, for ROUGE and BLEU.")
    generation_max_length: Count | None = setting(None, "Its tokens at most. Default: --max_target_length, else 128.")
    generation_num_beams: Count | None = setting(None, "Its beams. Default: the model's own.")

    @override
    def _check(self) -> None:
        for name in ("generation_max_length", "generation_num_beams"):
            if getattr(self, name) and not self.predict_with_generate:
                raise UsageError(f"--{name} needs --predict_with_generate. Give that, or drop it.")
        if (self.source_lang is None) != (self.target_lang is None):
            raise UsageError("--source_lang and --target_lang go together. Give both, or neither.")


class Seq2Seq(Task):
    name = "seq2seq"
    needs = "--prompt_column and --completion_column with an encoder-decoder"
    settings_class = Seq2SeqSettings
    encoder_class = PairEncoder
    keeps_rows_whole = True
    trial = "truestep.tasks.seq2seq.trial:Seq2SeqTrial"

    @override
    def match(self, table: Table) -> Match:
        is_stated, pair = self.settings.prompt_column or self.settings.completion_column, pairs.sure_pair(table)
        if not getattr(self.config, "is_encoder_decoder", False):  # then only if nothing speaks for another task
            is_others = (
                is_stated or self.data.text_columns or columns.named(table, (*names.COMPLETIONS, *names.CONVERSATIONS))
            )
            return Match(Certainty.SURE, "sources and targets") if pair and not is_others else Match()
        schema = None if table.documents else self._find(table)
        if schema is None or any(columns.holds_conversations(table, column) for column in schema.columns):
            return Match()
        target = str(schema.target)
        is_answer = is_stated or schema == pair or target in columns.all_named(table, names.COMPLETIONS)
        # Under any other name, such as `label`, it takes many long texts to tell them from classes.
        has_texts = len(columns.sample(table, target)) > 20 and pairs.holds_free_text(table, target, words=4)
        is_target = is_answer or (has_texts and not pairs.has_other_labels(table, target))
        return Match(Certainty.CERTAIN, "sources and targets") if is_target else Match()

    def _find(self, table: Table) -> Schema | None:
        own = self.settings
        if own.prompt_column and self.data.text_columns:
            raise UsageError("--text_columns and --prompt_column both name the source. Drop one of them.")
        flag, stated = (
            ("prompt_column", [own.prompt_column]) if own.prompt_column else ("text_columns", self.data.text_columns)
        )
        target = own.completion_column and columns.find_column(table, own.completion_column, "completion_column")
        return pairs.find_pair(table, tuple(columns.find_column(table, name, flag) for name in stated), target)

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        schema = like if like and set(like.columns) <= set(table.columns) else self._find(table)
        if schema is None or table.documents:
            raise UnclearTask(
                f"{table.name}: which of {listing(table.columns)} is the source, and which the target? "
                "Give --prompt_column and --completion_column."
            )
        if schema.target is None and self.settings.source_lang is None:
            languages = listing(columns.sample(table, schema.inputs[0])[0])
            raise UnclearTask(f"{table.name} has the languages {languages}. Give --source_lang and --target_lang.")
        if self.config is not None and not self.config.is_encoder_decoder:
            raise UnclearTask(
                f"{table.name}: {self.name} needs an encoder-decoder, such as T5 or BART, and {self.config.model_type} "
                "is none. For a decoder-only model, give --task sft with --prompt_column and --completion_column."
            )
        return schema

    @override
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        own, column = self.settings, schema.target or schema.inputs[0]
        source_format, parses = SourceFormat(language=own.source_lang), table.format in ("csv", "tsv", "xlsx")
        for row in table:
            source = source_format.read(row, schema, tally)
            texts = list(filter(str.strip, read_text_list(row, column, own.target_lang, parses=parses)))
            if not texts:
                tally.add("skipped for having no target", row)
                continue
            if not source.strip():
                tally.add(EMPTY_TEXT, row)
            if len(texts) > 1 and not own.join_targets:
                tally.add(_SEVERAL, row)
            yield Record(row, (source,), [" ".join(texts)] if own.join_targets else texts)

    @override
    def survey(self, scan: Scan) -> Survey:
        survey = super().survey(scan)
        if any(_SEVERAL in note for note in survey.notes):
            use = "each reference is an example" if scan.training else "the loss is the first reference's"
            survey.notes.append(f"{use}. If a list is one target's sentences, give --join_targets.")
        return survey

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Any) -> Iterator[Example]:
        own = self.settings
        has_codes = not self.has_former_defaults and set_languages(encoder.tokenizer, own.source_lang, own.target_lang)
        if own.source_lang and not has_codes and not pairs.holds_languages(scan.table, scan.schema.inputs[0]):
            raise UsageError(
                f"--source_lang needs texts by language, and {excerpt(scan.schema.inputs[0])} has none. Drop it."
            )
        source = encoder.source_format(own.source_prefix, own.source_lang, scan.schema)
        survey.facts = {"source": dataclasses.asdict(source)}
        if source.prefix and own.source_prefix is None and not scan.training_facts:
            survey.notes.append(f"each source gets the model's own prefix, {excerpt(source.prefix)}.")
        positions = getattr(scan.config, "max_position_embeddings", None) or np.inf
        for name in ("max_target_length", "generation_max_length"):
            if (getattr(own, name) or 0) > positions:
                raise UsageError(f"--{name} is more than the model's {positions} positions. Lower it.")
        return encoder.pairs(survey.records(), source.prefix, own.max_target_length, each=scan.training)

    @override
    def weight(self, example: Example) -> int:
        return int(np.count_nonzero(example.labels != IGNORED))

    @override
    def column_flags(self, schema: Schema) -> dict[str, Any]:
        if schema.target is None or schema.extras:  # flags would name less than the columns' own names do
            return {}
        source = {"prompt_column": schema.inputs[0]} if not self.data.text_columns else super().column_flags(schema)
        return source | {"completion_column": schema.target}

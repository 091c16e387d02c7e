"""Classification, with one label or several, and regression, of one text or a pair."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from typing_extensions import override

from truestep.config.fields import setting
from truestep.config.job import DataSettings, TaskSettings
from truestep.data import columns
from truestep.data.columns import Schema, UnclearTask
from truestep.data.example import Example
from truestep.data.readers import names
from truestep.data.readers.table import Table, Tally, excerpt, fold, listing, plural
from truestep.data.text.encode import Encoder
from truestep.data.text.records import Record, read_input
from truestep.errors import UsageError
from truestep.tasks.base import Certainty, Match, Task
from truestep.tasks.classification.doubts import (
    mismatch_of_amounts,
    mismatch_of_joined_labels,
    mismatch_of_placeholders,
    mismatch_of_texts,
    missing_marks,
    placeholder_warnings,
    sure_separator,
)
from truestep.tasks.classification.glue import glue_layout, glue_task
from truestep.tasks.classification.label_sets import LabelColumns, is_list, label_columns, marked_columns
from truestep.tasks.classification.labels import (
    LABEL_SET,
    MULTI_LABEL,
    PROBLEM_TYPE,
    LabelCensus,
    Labels,
    SeveralLabels,
    are_placeholders,
    known_labels,
    label_text,
)
from truestep.tasks.classification.set_survey import survey_sets
from truestep.tasks.survey import Scan, Survey, count_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassificationSettings(TaskSettings):
    """Classification."""

    label_column: str | None = setting(None, "The label's column.")
    regression: bool | None = setting(None, "Are the labels numbers to predict? Default: where one is fractional.")
    multi_label: bool | None = setting(None, "May a row have any number of labels? Default: where rows list several.")
    label_separator: str | None = setting(None, "What stands between the labels in a cell. Default: detected.")
    label_columns: tuple[str, ...] | None = setting(None, "A column of 0 and 1 for each label. Default: detected.")

    @override
    def _check(self) -> None:
        if self.label_separator == "":
            raise UsageError("--label_separator cannot be empty. Give the text between two labels.")
        if self.label_columns and (self.label_column or self.label_separator or len(self.label_columns) < 2):
            raise UsageError("--label_columns takes two or more, and no --label_column or --label_separator with them.")
        if self.asks_for_sets and (self.regression or self.multi_label is False):
            flag = next(name for name in ("multi_label", "label_separator", "label_columns") if getattr(self, name))
            other = "--regression true" if self.regression else "--multi_label false"
            raise UsageError(f"--{flag} is for several classes in a row, and does not go with {other}. Drop one.")

    @property
    def asks_for_sets(self) -> bool:
        return bool(self.multi_label or self.label_separator or self.label_columns)

    @property
    def allows_sets(self) -> bool:
        return not self.regression and self.multi_label is not False


class Classification(Task):
    name = "classification"
    needs = "--text_columns and --label_column to classify"
    settings_class = ClassificationSettings
    surveys_together = keeps_rows_whole = True
    trial = "truestep.tasks.classification.trial:ClassificationTrial"
    predictor = "truestep.tasks.classification.predictor:LabelPredictor"

    @override
    def trial_for(self, facts: Mapping[str, Any]) -> str:
        return "truestep.tasks.classification.multi_label:MultiLabelTrial" if facts.get(MULTI_LABEL) else self.trial

    @classmethod
    @override
    def stated_flags(cls, data: DataSettings, flags: Mapping[str, Any]) -> list[str]:
        return super().stated_flags(data, flags) + ["task_name"] * bool(glue_task(data.task_name))

    @override
    def match(self, table: Table) -> Match:
        texts = self.data.text_columns
        if texts and columns.holds_conversations(table, texts[0]):
            return Match()
        if tokens := columns.token_schema(table, texts):
            is_labelled = tokens.target and not columns.holds_lists(table, tokens.target)
            return Match(Certainty.SURE, "labelled tokens") if is_labelled else Match()
        if label := columns.named(table, names.SURE_LABELS):
            return Match(Certainty.SURE, f"a column {excerpt(label)}")
        if len(texts) > 1 or columns.named(table, names.LABELS) or table.class_names:
            return Match(Certainty.LIKELY, "labels")
        if self._label_by_content(table):
            return Match(Certainty.GUESS, "a column of few values")
        return Match(Certainty.GUESS, "columns of 0 and 1") if self._label_columns(table, None, None) else Match()

    @override
    def schema(self, table: Table, like: Schema | None) -> Schema:
        follows = like if like and like.kind == "texts" else None
        if follows and len(found := columns.all_named(table, map(fold, follows.inputs))) == len(follows.inputs):
            if follows.target and (label := columns.named(table, [fold(follows.target)])):
                return Schema("texts", tuple(found), label)
            if not follows.target and (marked := self._label_columns(table, None, like)):
                return LabelColumns.of(Schema("texts", tuple(found)), marked)
        texts, glue = self.data.text_columns, glue_layout(table, self.data.task_name)
        stated = self.settings.label_column
        label = glue[-1] if glue and stated is None else columns.choose_label_column(table, stated, texts)
        if marked := self._label_columns(table, label, like):
            rest = dataclasses.replace(table, columns=[column for column in table.columns if column not in marked])
            tokens = columns.token_schema(table, texts)
            return LabelColumns.of(
                tokens or Schema("texts", columns.choose_text_columns(table if texts else rest, texts)), marked
            )
        if label and (tokens := columns.token_schema(table, texts)):
            return dataclasses.replace(tokens, target=label)
        if (label := label or self._label_by_content(table, asked=like is not None)) is None:
            raise UnclearTask(
                f"{table.name}: which of {listing(table.columns)} is the label? "
                "Give --label_column, or --label_columns for a column of 0 and 1 for each."
            )
        inputs = tuple(glue[:-1]) if glue and not texts else columns.choose_text_columns(table, texts, label)
        if not (texts or glue or self.has_former_defaults or (follows and len(follows.inputs) == 1)):
            inputs = columns.with_query(table, inputs, label)
        if follows and len(inputs) != len(follows.inputs):
            raise UsageError(
                f"{table.name} has the texts {listing(inputs)}, but training has {listing(follows.inputs)}. "
                "Give both files the same columns."
            )
        return Schema("texts", inputs, label)

    def _label_columns(self, table: Table, label: str | None, like: Schema | None) -> list[str]:
        """The columns of 0 and 1, if each label has one. `label` is the column that would else hold labels."""
        own = self.settings
        if own.label_columns:
            return [columns.find_column(table, name, "label_columns") for name in own.label_columns]
        if like:
            found = columns.all_named(table, map(fold, trained := label_columns(like)))
            if found and len(found) < len(trained):
                absent = [name for name in trained if not columns.named(table, [fold(name)])]
                raise UsageError(f"{table.name} lacks the training data's label {excerpt(absent[0])}. Add that column.")
            return found
        if not own.allows_sets or own.label_column or own.label_separator or (label and not own.multi_label):
            return []
        found, overlap = marked_columns(table)
        return found if len(found) > 1 and label in (None, *found) and (overlap or own.multi_label) else []

    def _label_by_content(self, table: Table, asked: bool = False) -> str | None:
        """Takes the only column beside the text as the label, if this task was asked for or its values repeat."""
        texts = [columns.find_column(table, name, "text_columns") for name in self.data.text_columns]
        others = [column for column in columns.content_columns(table) if column not in texts]
        if texts and len(others) == 1 and (asked or self.is_named or self.settings.asks_for_sets):
            return others[0]
        if len(others) != (1 if texts else 2):
            return None
        # Where cells are lists, it is their items that repeat.
        cells = {column: columns.sample(table, column) for column in others}
        items = {c: [i for cell in v for i in (cell if isinstance(cell, list) else [cell])] for c, v in cells.items()}
        samples = {column: [fold(str(item)) for item in own] for column, own in items.items()}
        repeating = [c for c, v in samples.items() if v and len(set(v)) * 2 <= len(v) and max(map(len, v)) <= 60]
        return repeating[0] if len(repeating) == 1 else None

    @override
    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        assert schema.target is not None
        is_missing, has_key = missing_marks(table, schema.target), Counter[bool]()
        keys: dict[bool, set[str]] = {True: set(), False: set()}  # of the rows with the label's key, and of the others
        for row in table:
            has_key[schema.target in row.values] += 1
            keys[schema.target in row.values].update(row.values)
            label = label_text(row, schema.target, table.class_names.get(schema.target))
            if label is None or (not self.has_former_defaults and is_missing(label)):
                tally.add("skipped for having no label", row)
            else:
                yield Record(row, read_input(row, schema, tally), label)
        instead = sorted(key for key in keys[False] - keys[True] if fold(key) in names.LABELS)
        if (instead or has_key[False] > has_key[True]) and not self.has_former_defaults:
            raise UsageError(
                f"{table.name}: {has_key[False]:,} of {plural(has_key.total(), 'row')} lack the key "
                f"{excerpt(schema.target)}{f', and some have {listing(instead)}' if instead else ''}. "
                "Give all rows the same key, with null where there is no label."
            )

    @override
    def survey(self, scan: Scan) -> Survey:
        try:
            if not self._has_sets(scan):
                return self._survey_labels(scan)
        except SeveralLabels:  # a row past the sampled ones has several labels
            if scan.training_facts is not None or not self.settings.allows_sets:
                raise
        return survey_sets(self, scan, self.settings.label_separator)

    def _survey_labels(self, scan: Scan) -> Survey:
        """The training data decides the labels, from all its rows whatever the limit."""
        census, used = LabelCensus(scan.table.name), Counter[str]()

        def see(number: int, record: Record) -> None:
            census.add(record.target, record.row)
            if number == scan.limit:
                used.update(census.counts)

        survey = count_rows(scan, self.records, see, past_limit=scan.training_facts is None)
        used = used or census.counts.copy()
        for other in scan.others:
            for record in self.records(other.table, other.schema, other.table.new_tally()):
                census.add(record.target, record.row)
        if scan.training_facts is None and self.settings.allows_sets:
            separator = sure_separator(census.counts)
            if separator or self._suits_multi_label_model(scan, census):
                return survey_sets(self, scan, separator)
        labels = Labels.of(scan.training_facts) if scan.training_facts else self._decide(scan, census)
        census.check(labels)
        totals = labels.totals(used)
        in_use = sum(map(bool, totals.values()))
        survey.facts = dataclasses.asdict(labels) | {"decimal_comma": census.decimal_comma}
        survey.shown = {} if scan.training_facts else {"regression": labels.names is None}
        survey.shown["label_counts"] = totals or None
        survey.notes += census.notes
        if in_use < len(totals) and scan.training and len(self.data.train_file or ()) < 2:
            survey.notes.append(f"the rows in use have {in_use:,} of {len(totals):,} labels.")
        if labels.names and len(labels.names) == 1:
            survey.notes.append("every row has the same label, and a classifier needs two.")
        return survey

    def _has_sets(self, scan: Scan) -> bool:
        """Whether rows have several labels, as far as that is known before all of them are read."""
        if scan.training_facts is not None:
            return MULTI_LABEL in scan.training_facts
        if self.settings.asks_for_sets or scan.schema.target is None:
            return True
        return self.settings.allows_sets and any(map(is_list, columns.sample(scan.table, scan.schema.target)))

    def _suits_multi_label_model(self, scan: Scan, census: LabelCensus) -> bool:
        if getattr(scan.config, "problem_type", None) != PROBLEM_TYPE or not (known := known_labels(scan.config)):
            return False
        own = Labels(tuple(known))
        return not scan.training or are_placeholders(known) or all(own.index(t) is not None for t in census.counts)

    def _decide(self, scan: Scan, census: LabelCensus) -> Labels:
        glue, regression = glue_task(self.data.task_name), self.settings.regression
        regression = True if glue and not glue.classes and regression is None else regression
        declared = scan.table.class_names.get(str(scan.schema.target)) or (glue.classes if glue else None)
        known = scan.config and known_labels(scan.config)
        labels = census.decide(regression, declared, known, scan.training)
        # A flag, the data set or the model may already say what the labels are.
        is_settled = regression or declared or (known and (len(known) == 1 or labels.names == tuple(known)))
        if not is_settled:
            joined = mismatch_of_joined_labels(census.counts) if self.settings.multi_label is None else None
            census.notes += self.refuse_unless_named(scan.table, joined or mismatch_of_texts(census.counts))
        if scan.training and not (declared or self.has_former_defaults):
            self._check_doubts(scan, census, labels, is_settled=bool(is_settled) or regression is not None)
        census.notes += [] if declared else placeholder_warnings(census, "To skip such rows, empty it")
        return labels

    def _check_doubts(self, scan: Scan, census: LabelCensus, labels: Labels, *, is_settled: bool) -> None:
        if labels.origin != "the model":
            census.notes += self.refuse_unless_named(scan.table, mismatch_of_placeholders(census.counts))
        if labels.names and not is_settled:
            mismatch = mismatch_of_amounts(census.counts, str(scan.schema.target))
            census.notes += self.refuse_unless_named(scan.table, mismatch)
        is_stated = self.settings.regression or getattr(scan.config, "problem_type", None) == "regression"
        if labels.names is None and census.counts.keys() == {"0", "1"} and not is_stated:
            raise UsageError(
                f"{scan.table.name}: the labels are 0 and 1, and the model has one output, as a cross-encoder has. "
                "Give --regression false to train a new head for two classes, or --regression true to fit that "
                "output by its squared error."
            )

    @override
    def examples(self, scan: Scan, survey: Survey, encoder: Encoder) -> Iterator[Example]:
        labels = Labels.of(survey.facts)
        if labels.names and len(labels.names) < 2:
            raise UsageError(
                f"{scan.table.name}: every row has the label {listing(labels.names)}, and a classifier needs two. "
                "Add the other classes' rows, or check --label_column."
            )

        has_sets = MULTI_LABEL in survey.facts

        def numbered(record: Record) -> Record:
            texts = record.target if has_sets else [record.target]
            targets = [labels.target(text, survey.facts["decimal_comma"]) for text in texts]
            if None in targets:  # the survey saw no such label
                raise record.row.error("the file changed while it was read. Start again once it is complete.")
            return Record(record.row, record.content, np.unique(np.array(targets, "<i4")) if has_sets else targets[0])

        encode = encoder.tokens if scan.schema.kind == "tokens" else encoder.texts
        examples = encode(map(numbered, survey.records()))
        return map(_with_label_set, examples) if has_sets else examples

    @override
    def column_flags(self, schema: Schema) -> dict[str, Any]:
        own = {"label_column": schema.target, "label_columns": label_columns(schema) or None}
        return super().column_flags(schema) | own

    @override
    def shown_target(self, example: Example, facts: Mapping[str, Any]) -> Any:
        if MULTI_LABEL in facts:
            return [facts["names"][index] for index in example.extras[LABEL_SET].tolist()]
        return facts["names"][example.target] if facts["names"] else example.target


def _with_label_set(example: Any) -> Example:
    return dataclasses.replace(example, target=None, extras={LABEL_SET: example.target})

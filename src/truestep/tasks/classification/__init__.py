"""Classification and regression, of one text or a pair."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from truestep.config.fields import setting
from truestep.config.job import TaskSettings
from truestep.data import columns
from truestep.data.columns import Schema, UnclearTask
from truestep.data.example import Example
from truestep.data.readers import names
from truestep.data.readers.table import Table, Tally, excerpt, fold, listing, plural
from truestep.data.text.encode import Encoder
from truestep.data.text.records import Record, read_input
from truestep.errors import UsageError
from truestep.tasks.base import Certainty, Match, Task
from truestep.tasks.classification.doubts import misfit_of_labels, placeholders
from truestep.tasks.classification.glue import glue_layout, glue_task
from truestep.tasks.classification.labels import LabelCensus, Labels, known_labels, label_text
from truestep.tasks.survey import Scan, Survey, count_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassificationSettings(TaskSettings):
    """Classification."""

    label_column: str | None = setting(None, "The label's column.")
    regression: bool | None = setting(None, "Are the labels numbers to predict? Default: where one is fractional.")


class Classification(Task):
    name = "classification"
    needs = "--text_columns and --label_column to classify"
    settings_class = ClassificationSettings
    surveys_together = True
    trial = "truestep.tasks.classification.trial:ClassificationTrial"
    predictor = "truestep.tasks.classification.predictor:LabelPredictor"

    def stated_flags(self) -> list[str]:
        return super().stated_flags() + ["task_name"] * bool(glue_task(self.data.task_name))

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
        return Match(Certainty.GUESS, "a column of few values") if self._label_by_content(table) else Match()

    def schema(self, table: Table, like: Schema | None) -> Schema:
        follows = like if like and like.kind == "texts" else None
        if follows and len(found := columns.all_named(table, map(fold, follows.columns))) == len(follows.columns):
            return Schema("texts", tuple(found[:-1]), found[-1])
        texts, glue = self.data.text_columns, glue_layout(table, self.data.task_name)
        stated = self.settings.label_column
        label = glue[-1] if glue and stated is None else columns.choose_label_column(table, stated, texts)
        if label and (tokens := columns.token_schema(table, texts)):
            return dataclasses.replace(tokens, target=label)
        if (label := label or self._label_by_content(table, asked=like is not None)) is None:
            raise UnclearTask(f"{table.name}: which of {listing(table.columns)} is the label? Give --label_column.")
        inputs = tuple(glue[:-1]) if glue and not texts else columns.choose_text_columns(table, texts, label)
        if follows and len(inputs) != len(follows.inputs):
            raise UsageError(
                f"{table.name} has the texts {listing(inputs)}, but training has {listing(follows.inputs)}. "
                "Give both files the same columns."
            )
        return Schema("texts", inputs, label)

    def _label_by_content(self, table: Table, asked: bool = False) -> str | None:
        """Beside the text, the only other column: if this task was asked for, or its few short values repeat."""
        texts = [columns.find_column(table, name, "text_columns") for name in self.data.text_columns]
        others = [column for column in columns.content_columns(table) if column not in texts]
        if texts and len(others) == 1 and (asked or self.is_named):
            return others[0]
        if len(others) != (1 if texts else 2):
            return None
        samples = {column: [fold(str(value)) for value in columns.sample(table, column)] for column in others}
        repeating = [c for c, v in samples.items() if v and len(set(v)) * 2 <= len(v) and max(map(len, v)) <= 60]
        return repeating[0] if len(repeating) == 1 else None

    def records(self, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
        assert schema.target is not None
        for row in table:
            if (label := label_text(row, schema.target, table.class_names.get(schema.target))) is None:
                tally.add("skipped for having no label", row)
            else:
                yield Record(row, read_input(row, schema, tally), label)

    def survey(self, scan: Scan) -> Survey:
        """The training data decides the labels, from all its rows whatever the limit."""
        census, used, last = LabelCensus(scan.table.name), Counter[str](), list[Record]()

        def see(number: int, record: Record) -> None:
            census.add(record.target, record.row)
            last[:] = [record]
            if number == scan.limit:
                used.update(census.counts)

        survey = count_rows(scan, self.records, see, past_limit=scan.training_facts is None)
        used = used or census.counts.copy()
        for other in scan.others:
            for record in self.records(other.table, other.schema, other.table.new_tally()):
                census.add(record.target, record.row)
        labels = Labels.of(scan.training_facts) if scan.training_facts else self._decide(scan, census)
        census.check(labels)
        counts: Counter[int | None] = Counter()
        for text, count in used.items():
            counts[labels.index(text)] += count
        survey.facts = dataclasses.asdict(labels) | {"decimal_comma": census.decimal_comma}
        survey.shown = {} if scan.training_facts else {"regression": labels.names is None}
        survey.shown["label_counts"] = labels.names and {name: counts[n] for n, name in enumerate(labels.names)}
        survey.notes += census.notes
        if labels.names and len(counts) < len(labels.names) and scan.training and len(self.data.train_file or ()) < 2:
            survey.notes.append(f"the rows in use have {len(counts):,} of {len(labels.names):,} labels.")
        if labels.names and len(labels.names) == 1:
            survey.notes.append("every row has the same label, and a classifier needs two.")
        if labels.names is None and scan.schema.kind == "texts" and fold(last[0].content[0]) in ("total", "sum"):
            survey.notes.append(f"{last[0].row.unit} {last[0].row.line} looks like a total, but is read as an example.")
        return survey

    def _decide(self, scan: Scan, census: LabelCensus) -> Labels:
        glue, regression = glue_task(self.data.task_name), self.settings.regression
        regression = True if glue and not glue.classes and regression is None else regression
        declared = scan.table.class_names.get(str(scan.schema.target)) or (glue.classes if glue else None)
        known = scan.config and known_labels(scan.config)
        labels = census.decide(regression, declared, known, scan.training)
        # A flag, the data set or the model may already say what the labels are.
        is_settled = regression or declared or (known and (len(known) == 1 or labels.names == tuple(known)))
        if not is_settled:
            census.notes += self.refuse_unless_named(scan.table, misfit_of_labels(census.counts))
        census.notes += [
            f"Warning: the label {excerpt(text)} often stands for none, but is learned in "
            f"{plural(census.counts[text], 'row')} (first on {census.place(text)}). To skip such rows, empty it."
            for text in ([] if declared else placeholders(census.counts))
        ]
        return labels

    def examples(self, scan: Scan, survey: Survey, encoder: Encoder) -> Iterator[Example]:
        labels = Labels.of(survey.facts)
        if labels.names and len(labels.names) < 2:
            raise UsageError(
                f"{scan.table.name}: every row has the label {listing(labels.names)}, and a classifier needs two. "
                "Add the other classes' rows, or check --label_column."
            )

        def numbered(record: Record) -> Record:
            if (target := labels.target(record.target, survey.facts["decimal_comma"])) is None:  # the survey saw none
                raise record.row.error("the file changed while it was read. Start again once it is complete.")
            return Record(record.row, record.content, target)

        return (encoder.tokens if scan.schema.kind == "tokens" else encoder.texts)(map(numbered, survey.records()))

    def column_flags(self, schema: Schema) -> dict[str, Any]:
        return super().column_flags(schema) | {"label_column": schema.target}

    def shown_target(self, example: Example, facts: Mapping[str, Any]) -> Any:
        return facts["names"][example.target] if facts["names"] else example.target

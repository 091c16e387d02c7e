"""A toy task, added as CONTRIBUTING.md says: a text's stars, where a row counts as often as it has votes."""

import dataclasses

import numpy as np

from truestep.config.fields import setting
from truestep.config.job import TaskSettings
from truestep.data import columns
from truestep.data.text.records import Record, read_texts
from truestep.tasks.base import Certainty, Match, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class RatingSettings(TaskSettings):
    """Ratings."""

    most_stars: int = setting(5, "The top of the scale.")


class Rating(Task):
    name = "rating"
    needs = "the columns stars and votes to rate"
    settings_class = RatingSettings
    trial = "tests.tasks.rating.model:RatingTrial"
    predictor = "tests.tasks.rating.model:RatingPredictor"

    def match(self, table):
        return Match(Certainty.SURE, "stars") if columns.named(table, ["stars"]) else Match()

    def schema(self, table, like):
        texts = columns.choose_text_columns(table, self.data.text_columns)
        return columns.Schema("texts", texts, columns.named(table, ["stars"]), {"votes": "votes"})

    def records(self, table, schema, tally):
        for row in table:
            yield Record(row, read_texts(row, schema.inputs), int(row.values[schema.target]) / self.settings.most_stars)

    def examples(self, scan, survey, encoder):
        for record in survey.records():
            (example,) = encoder.texts([record])
            yield dataclasses.replace(example, extras={"votes": np.array([int(record.row.values["votes"])])})

    def weight(self, example):
        return int(example.extras["votes"][0])

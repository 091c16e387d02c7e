"""Rows of an anchor, its positive and any hard negatives, or of two texts and a score."""

import itertools
import re
from collections.abc import Iterator, Sequence

from truestep.data import columns
from truestep.data.columns import Schema, UnclearTask
from truestep.data.readers import names
from truestep.data.readers.table import Row, Table, Tally, excerpt, fold, listing
from truestep.data.text.records import is_blank, read_texts
from truestep.errors import UsageError
from truestep.tasks.classification.labels import number_in

ANCHORS = ("anchor", "query", "question")
POSITIVES = ("positive", "pos", "positive_passage", "positive_text")
_NEGATIVE = re.compile(r"(hard[_ ])?neg(ative)?s?([_ ]passage|[_ ]text)?[_ ]?\d*")
_SCORES = ("score", "similarity", "similarity_score", *names.SURE_LABELS)
_LIKENESS = re.compile(r"(.*[_ ])?(score|label|sim|similarity|relatedness|relevance|duplicate|paraphrase)")
_ANSWERS = {"yes": 1.0, "y": 1.0, "no": 0.0, "n": 0.0}


def holds_texts(table: Table, column: str) -> bool:
    return None in map(number_in, columns.sample(table, column))


def choose_columns(table: Table, stated: Sequence[str], score: str | None, *, as_formerly: bool = False) -> Schema:
    is_score_stated = score is not None
    score = score and columns.find_column(table, score, "score_column")
    anchor, positive = columns.named(table, ANCHORS), columns.named(table, POSITIVES)
    content = [column for column in columns.content_columns(table) if column != score]
    if stated:
        texts = [columns.find_column(table, name, "text_columns") for name in stated]
    elif anchor and positive:
        texts = [anchor, positive, *(column for column in table.columns if _NEGATIVE.fullmatch(fold(column)))]
    else:
        known = (found for pair in names.TEXT_PAIRS if len(found := columns.all_named(table, pair)) == 2)
        texts = next(known, []) or [column for column in content if holds_texts(table, column)]
        if len(texts) > 2 and not as_formerly:  # a column of yes and no holds no texts
            texts = [column for column in texts if None in map(_score, columns.sample(table, column))]
        if len(texts) > 2 and table.columns[0] != "0":  # only without a header does the order say which is which
            texts = []
    if len(texts) < 2:
        raise UnclearTask(
            f"{table.name}: which of {listing(table.columns)} are the texts? Give --text_columns: the anchor's, the "
            "positive's, and any negatives'."
        )
    if score is None and len(texts) == 2 and texts != [anchor, positive]:
        numbers = [column for column in content if column not in texts and not holds_texts(table, column)]
        score = columns.named(table, _SCORES) or (numbers[0] if len(numbers) == 1 and numbers[0].isdecimal() else None)
    if not (as_formerly or is_score_stated):
        if not stated:
            texts += [column for column in table.columns if _NEGATIVE.fullmatch(fold(column)) and column not in texts]
        others = [column for column in content if column not in texts]
        score = score or (_column_of_marks(table, others) if len(texts) == 2 else None)
        are_positives = len(texts) > 2 or texts == [anchor, positive]
        if score is None and not (stated and are_positives):
            score = _column_of_scores(table, others, are_positives=are_positives)
        if score is not None:
            _refuse_inference_classes(table, texts[0], score)
    if score is not None and len(texts) > 2:
        raise UsageError(f"{table.name}: a score is for two texts, and there are {len(texts)}. Give --text_columns.")
    return Schema("related texts", tuple(texts), score)


def _column_of_marks(table: Table, others: list[str]) -> str | None:
    """A column that says yes or no of each pair. Without it, the pairs marked no would be learned as positives."""
    marks = [column for column in others if None not in map(_score, columns.sample(table, column))]
    marks = [column for column in marks if _scores_in(table, column) in ({0, 1}, {-1, 1})]
    named = [column for column in marks if fold(column) in (*_SCORES, *names.LABELS)]
    if len(found := named or marks) > 1:
        raise UnclearTask(f"{table.name}: which of {listing(found)} says whether a pair matches? Give --score_column.")
    return next(iter(found), None)


def _scores_in(table: Table, column: str) -> set[float]:
    return {score for row in table if (score := _score(row.values.get(column))) is not None}


def _column_of_scores(table: Table, others: list[str], *, are_positives: bool) -> str | None:
    """Beside a positive, a score may be a grade to learn, a teacher's margin, or only how the pair was found."""
    found = [column for column in others if _LIKENESS.fullmatch(fold(column))]
    if are_positives:
        listed = [column for column in found if any(map(columns.as_list, columns.sample(table, column)))]
        found = [column for column in found if column in listed or len(_scores_in(table, column)) > 1]
    elif len(found) == 1:
        return found[0]
    elif not found:
        found = [c for c in others if not holds_texts(table, c) and any(n % 1 for n in _scores_in(table, c))]
    if not found:
        return None
    without = "name the texts with --text_columns" if are_positives else "remove the column"
    raise UnclearTask(
        f"{table.name}: {listing(found)} may say how alike the texts are. If it is higher for a more alike pair, give "
        f"--score_column and two --text_columns. To learn every pair as a match, {without}."
    )


def _refuse_inference_classes(table: Table, first: str, score: str) -> None:
    """In the usual numbering, entailment is 0 and contradiction 2, which is the opposite of a score."""
    has_three = fold(score) in names.SURE_LABELS and fold(first) not in ANCHORS
    has_three = has_three and _scores_in(table, score) - {-1} == {0, 1, 2}
    is_named = fold(first) == "premise" and fold(score) in names.SURE_LABELS
    if has_three or is_named or "entailment" in table.class_names.get(score, ()):
        raise UnclearTask(
            f"{table.name}: {excerpt(score)} seems to hold classes such as entailment and contradiction, not scores. "
            "Make rows of an anchor, what it entails as `positive`, and what contradicts it as `negative`. "
            f"If a higher number does mean more alike, give --score_column {score}."
        )


def read_rows(row: Row, schema: Schema, tally: Tally, *, only_first: bool) -> Iterator[tuple[list[str], float | None]]:
    """Yields a row's texts and its score, once for each of its positives."""
    present = [column for place, column in enumerate(schema.inputs) if place < 2 or row.values.get(column) is not None]
    cells = [[text for text in _texts_in(row, column) if text.strip()] for column in present]
    for column, own in zip(present[:2], cells, strict=False):
        if not own:
            raise row.error(f"{excerpt(column)} is empty. Fill it in, or remove the row.")
        if len(own) > 1:
            used = "of which the first is used" if only_first else "each of which makes an example"
            tally.add(f"with several texts in {excerpt(column)}, {used}", row)
    score = None
    if schema.target and (is_blank(row, schema.target) or (score := _score(row.values.get(schema.target))) is None):
        found = excerpt(row.values.get(schema.target))
        raise row.error(f"{excerpt(schema.target)} holds {found}. Give a number that is higher for more alike texts.")
    for pair in itertools.islice(itertools.product(*cells[:2]), 1 if only_first else None):
        yield [*pair, *itertools.chain(*cells[2:])], score


def _texts_in(row: Row, column: str) -> list[str]:
    listed = columns.as_list(row.values.get(column))
    if listed is None or not all(isinstance(each, str) for each in listed):
        return list(read_texts(row, (column,)))
    return listed


def _score(value: object) -> float | None:
    return _ANSWERS.get(str(value).strip().lower(), number_in(value))

"""ROUGE and BLEU of generated texts, from 0 to 100."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

ROUGE = ("rouge1", "rouge2", "rougeL")
NAMES = (*ROUGE, "bleu", "gen_len")
NOTE = (
    "ROUGE is the stemmed F-measure against a row's best reference. BLEU is sacreBLEU's, against all. Both go to 100."
)


class Generated(NamedTuple):
    source: str
    text: str
    references: list[str]
    tokens: int


def rouge_by_row(rows: Sequence[Generated]) -> list[dict[str, float]]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(list(ROUGE), use_stemmer=True)
    best = (scorer.score_multi(row.references, row.text) for row in rows)
    return [{name: 100 * float(score.fmeasure) for name, score in own.items()} for own in best]


def text_scores(rows: Sequence[Generated]) -> dict[str, float]:
    from sacrebleu import corpus_bleu

    if not rows:
        return dict.fromkeys(NAMES, 0.0)
    by_row, streams = rouge_by_row(rows), list(itertools.zip_longest(*(row.references for row in rows)))
    return {name: statistics.fmean(own[name] for own in by_row) for name in ROUGE} | {
        "bleu": corpus_bleu([row.text for row in rows], streams, force=True).score,
        "gen_len": statistics.fmean(row.tokens for row in rows),
    }

"""The losses and scores of a set of rows. None depends on the rows' order."""

from collections.abc import Mapping

import scipy.stats
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

Rows = Mapping[str, Tensor]  # anchors, positives and negatives as [rows, width]; scores, where the pairs have them
_CHUNK = 1024  # anchors that are compared at a time, as an evaluation has many


def loss_of(rows: Rows, scale: float) -> Tensor:
    with torch.autocast(rows["anchors"].device.type, enabled=False):  # the scale would magnify 16 bits' rounding
        if "scores" in rows:
            return _cosent(_cosines(rows) * scale, rows["scores"])
        anchors, candidates = normalize(rows["anchors"]), normalize(torch.cat([rows["positives"], rows["negatives"]]))
        own = torch.arange(len(anchors), device=anchors.device)
        chunks = zip(anchors.split(_CHUNK), own.split(_CHUNK), strict=True)
        sums = [cross_entropy(part @ candidates.T * scale, wanted, reduction="sum") for part, wanted in chunks]
        return torch.stack(sums).sum() / len(anchors)


def scores_of(rows: Rows) -> dict[str, float]:
    if "scores" in rows:
        pair = _cosines(rows).numpy(), rows["scores"].numpy()
        pearson = scipy.stats.pearsonr(*pair).statistic if len(pair[0]) > 1 else float("nan")
        return {"spearman": scipy.stats.spearmanr(*pair).statistic, "pearson": pearson}
    # A text that is in several rows is one candidate.
    keys, places = torch.cat([rows["positive_keys"], rows["negative_keys"]]).unique(return_inverse=True)
    vectors = normalize(torch.cat([rows["positives"], rows["negatives"]]))
    candidates = vectors.new_empty(len(keys), vectors.shape[1]).index_copy_(0, places, vectors)
    found = []
    for part, own in zip(rows["anchors"].split(_CHUNK), places[: len(rows["anchors"])].split(_CHUNK), strict=True):
        similarities = part @ candidates.T
        found.append((similarities >= similarities.gather(1, own[:, None])).sum(1))  # a tie counts as a miss
    ranks = torch.cat(found).double()
    recalls = {f"recall_at_{top}": (ranks <= top).double().mean().item() for top in (1, 10)}
    return recalls | {"mrr": (1 / ranks).mean().item()}


def _cosines(rows: Rows) -> Tensor:
    return (normalize(rows["anchors"]) * normalize(rows["positives"])).sum(1)


def _cosent(similarities: Tensor, scores: Tensor) -> Tensor:
    """log(1 + the sum, over any two pairs, of exp(the lower-scored one's similarity - the other's))."""
    scores, order = scores.sort()
    similarities, below = similarities[order], torch.searchsorted(scores, scores)  # how many are scored lower
    terms = (similarities.logcumsumexp(0)[below - 1] - similarities).where(below > 0, -torch.inf)
    return torch.cat([terms, terms.new_zeros(1)]).logsumexp(0)

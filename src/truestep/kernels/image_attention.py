"""Attention for a model such as Gemma 3, in which an image's tokens also see the later ones of that image."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from truestep.kernels.cuda_attention import Rules


class ImageSpans(NamedTuple):
    """Each image among a pass's tokens, with all that it sees. The shorter ones are padded."""

    queries: Tensor  # [images, the longest image], among the pass's own tokens
    keys: Tensor  # [images, the longest context], among the rows, which begin with any open prefix's
    query_positions: Tensor  # in the sequence. These two are -1 for padding
    key_positions: Tensor
    real: Tensor  # where the flattened queries are no padding

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], rows: np.ndarray, computed: np.ndarray) -> Self | None:
        """`rows` has the row of each token of the sequences, and `computed` lists the tokens that the pass computes."""
        spans, first = [], 0
        for ids in sequences:
            edges = np.flatnonzero(np.diff(ids < 0, prepend=False, append=False)).reshape(-1, 2)
            spans += [(first, start, stop) for start, stop in edges.tolist() if first + start in computed]
            first += len(ids)
        if not spans:
            return None
        firsts, starts, stops = np.array(spans).T[:, :, None]
        queries, keys = starts + np.arange((stops - starts).max()), np.arange(stops.max())
        query_rows, key_rows = (rows[firsts + np.minimum(own, stops - 1)] for own in (queries, keys))
        positions = (np.where(own < stops, own, -1) for own in (queries, keys))
        fields = query_rows - rows[computed[0]], key_rows, *positions, np.flatnonzero(queries < stops)
        return cls(*map(torch.from_numpy, fields))


def over_images(causal: Tensor, query: Tensor, key: Tensor, value: Tensor, spans: ImageSpans, rules: Rules) -> Tensor:
    """Replaces the images' tokens in the output of `causal` attention. All are [tokens, heads, width]."""
    q, k, v = (
        tensor.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
        for tensor, index in ((query, spans.queries), (key, spans.keys), (value, spans.keys))
    )
    sees = (spans.key_positions >= 0)[:, None, :]
    if rules.window:
        sees = sees & (spans.query_positions[:, :, None] - spans.key_positions[:, None, :] < rules.window)
    own = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, sees[:, None], rules.dropout, scale=rules.scale, enable_gqa=True
    )
    own = own.transpose(1, 2).flatten(0, 1).index_select(0, spans.real)
    return causal.index_copy(0, spans.queries.flatten().index_select(0, spans.real), own.to(causal.dtype))

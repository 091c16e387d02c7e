"""NEFTune: noise on the embeddings in training. Like dropout's masks, it belongs to the example on every layout."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truestep.checkpoint.engine_state import base_of
from truestep.kernels.dropout import channel_keys, take_keys


@contextlib.contextmanager
def noisy_embeddings(model: Any, alpha: float) -> Iterator[None]:
    """The noise is uniform within `alpha / sqrt(tokens x width)`, where the tokens are the example's own."""
    base, given = base_of(model), dict[str, Any]()

    def note_inputs(body: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        given.update({name: kwargs.get(name) for name in ("cu_seq_lens_q", "attention_mask", "split")})

    def add_noise(embeddings: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        if not embeddings.training or output.dim() != 3:
            return None
        rows, tokens, width = output.shape
        keys, seed = take_keys("neftune", rows * tokens, output.device)
        noise = (keys.view(rows, tokens, 1) * channel_keys(seed, width, output.device)) / 2**31
        return output + (noise * alpha * (_lengths(output, **given) * width).rsqrt()).to(output.dtype)

    with (
        getattr(base, "base_model", base).register_forward_pre_hook(note_inputs, with_kwargs=True),
        base.get_input_embeddings().register_forward_hook(add_noise),
    ):
        yield


def _lengths(
    embedded: Tensor, cu_seq_lens_q: Tensor | None = None, attention_mask: Any = None, split: Any = None
) -> Tensor:
    """The length of each token's example, in a shape that broadcasts to the embeddings'."""
    rows, tokens, _ = embedded.shape
    if cu_seq_lens_q is not None:
        lengths = cu_seq_lens_q.diff()
        by_token = lengths.repeat_interleave(lengths, output_size=len(split.whole) if split else rows * tokens)
        return (split.own(by_token, 0) if split else by_token).view(rows, tokens, 1)
    if isinstance(attention_mask, Tensor) and attention_mask.shape == (rows, tokens):
        return attention_mask.count_nonzero(1).clamp(min=1)[:, None, None]
    return torch.full((), tokens, device=embedded.device)

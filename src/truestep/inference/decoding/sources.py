"""An encoder-decoder's texts, through transformers' `generate`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def padded_sources(sources: Sequence[list[int]], device: torch.device) -> dict[str, Any]:
    """Pads the sources on the right, as BART's family counts positions from the row's start."""
    width = max(map(len, sources))
    ids = [source + source[-1:] * (width - len(source)) for source in sources]
    mask = [[1] * len(source) + [0] * (width - len(source)) for source in sources]
    return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}


def search(
    generate: Callable[..., Any],
    device: torch.device,
    sources: Sequence[list[int]],
    ends: frozenset[int],
    **options: Any,
) -> list[list[int]]:
    """Each source's new tokens, through its first end token: greedily, or by beams."""
    options |= {"do_sample": False, "num_return_sequences": 1, "return_dict_in_generate": False}
    rows = generate(**padded_sources(sources, device), **options)[:, 1:].tolist()
    return [row[: next((place + 1 for place, token in enumerate(row) if token in ends), None)] for row in rows]

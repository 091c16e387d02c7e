"""A call of transformers' `generate`, as requests for the decoder, and back."""

from typing import Any

import torch
from torch import Tensor

from truestep.errors import UsageError
from truestep.inference.decoding.sampling import Request, Sampler, settings_objection, token_set
from truestep.models.positions import position_limit

_DEFAULT_NEW_TOKENS = 20  # transformers'


class GenerateCall:
    def __init__(self, model: Any, ids: Tensor, options: dict[str, Any]) -> None:
        options = dict(options)
        mask, given = options.pop("attention_mask", None), options.pop("generation_config", None)
        settings = model.generation_config.to_diff_dict() | (given.to_diff_dict() if given else {}) | options
        self.settings, self._ids = settings, ids
        self._ends, self._pad = token_set(settings.get("eos_token_id")), settings.get("pad_token_id")
        if mask is None:  # transformers takes the padding token for padding, unless it also ends a row
            mask = ids != (-1 if self._pad is None or self._pad in self._ends else self._pad)
        mask = mask.bool()
        limit = settings.get("max_new_tokens")
        if limit is None:
            limit = settings["max_length"] - ids.shape[1] if settings.get("max_length") else _DEFAULT_NEW_TOKENS
        if limit < 1:
            raise UsageError("`generate` has no room for a new token. Give max_new_tokens above 0.")
        self.requests = [Request(row, ids[row][mask[row]].tolist(), limit) for row in range(len(ids))]
        positions = position_limit(model.config)
        for request in self.requests:
            if not request.prompt:
                raise UsageError(f"Row {request.index} of input_ids is empty. Give it at least one token.")
            if positions and request.length > positions:
                raise UsageError(
                    f"Row {request.index} of input_ids has {request.length:,} tokens, and the model has "
                    f"{positions:,} positions. Shorten it."
                )
        self.capacity = max(request.length for request in self.requests) + limit
        self.objection = settings_objection(settings)
        if not mask[:, -1].all():
            self.objection = "a row is padded on the right"
        elif positions and self.capacity > positions:
            self.objection = "a row may grow past its last position"

    def sampler(self) -> Sampler:
        settings = self.settings
        rules = {name: settings[name] for name in ("repetition_penalty", "min_new_tokens") if settings.get(name)}
        if settings.get("do_sample"):
            defaults = {"temperature": 1.0, "top_p": 1.0}
            rules |= {name: value if settings.get(name) is None else settings[name] for name, value in defaults.items()}
            rules |= {"top_k": settings.get("top_k", 50) or 0, "seed": int(torch.randint(2**62, (), device="cpu"))}
            if rules["temperature"] <= 0:
                raise UsageError("Sampling needs a temperature above 0. For greedy decoding, give do_sample=False.")
        return Sampler(self._ends, **rules)

    def result(self) -> Tensor:
        """The prompts as they were given, then the new tokens, padded as transformers pads them."""
        ends = self.settings.get("eos_token_id")
        pad = self._pad if self._pad is not None or not self._ends else torch.as_tensor(ends).flatten()[0].item()
        width = max(len(request.tokens) for request in self.requests)
        new = [request.tokens + [pad] * (width - len(request.tokens)) for request in self.requests]
        return torch.cat([self._ids, self._ids.new_tensor(new)], dim=1)

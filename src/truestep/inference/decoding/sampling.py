"""A row that is being completed, and the rules for its next token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import logits_process

from truestep.inference.decoding.cache import on_device
from truestep.models.internals import default_generation_settings

# The settings of transformers' `generate` that are followed here, or that do not change its tokens.
_FOLLOWED = frozenset(
    ["max_length", "max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p",
     "repetition_penalty", "bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "cache_implementation",
     "transformers_version", "_from_model_config", "output_attentions", "output_hidden_states"]
)  # fmt: skip


def settings_objection(settings: dict[str, Any]) -> str | None:
    """Names one of `generate`'s settings that only transformers' own loop can follow."""
    neutral = default_generation_settings()
    plain = (str, int, float, list)
    others = [
        name
        for name, value in settings.items()
        if name not in _FOLLOWED and value is not None and not (isinstance(value, plain) and value == neutral.get(name))
    ]
    return f"{others[0]} is set" if others else None


def token_set(ids: Any) -> frozenset[int]:
    """transformers' end tokens are None, a number, a list or a tensor."""
    return frozenset(() if ids is None else torch.as_tensor(ids).flatten().tolist())


@dataclass
class Request:
    index: int  # among the job's rows. With the seed it decides the samples, so batches and ranks do not
    prompt: list[int]
    limit: int  # new tokens at most
    source: Any = None  # whatever the caller needs again, such as the input row
    tokens: list[int] = field(default_factory=list)
    finished: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)


@dataclass(frozen=True)
class Sampler:
    end_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    seed: int = 0
    beams: int = 1  # for an encoder-decoder. With more than one, transformers chooses the tokens
    # Sees a row after each token, with that token's logits, and ends the row by returning true.
    watch: Callable[[Request, Tensor], bool | None] | None = None

    def advance(self, requests: Sequence[Request], logits: Tensor) -> None:
        """Gives each row its next token. `logits` is [rows, vocabulary], and is overwritten."""
        self._discourage(requests, logits)
        tokens = (self._with_noise(requests, logits) if self.temperature else logits).argmax(-1).tolist()
        for request, token, scores in zip(requests, tokens, logits, strict=True):
            request.tokens.append(token)
            request.finished = token in self.end_tokens or len(request.tokens) >= request.limit
            if self.watch and self.watch(request, scores):
                request.finished = True

    def _discourage(self, requests: Sequence[Request], logits: Tensor) -> None:
        """Applies the repetition penalty and `min_new_tokens` to all rows at once, without waiting for a GPU."""
        if self.repetition_penalty != 1:
            longest = max(request.length for request in requests)
            # A row is padded with its own first token, as a token that occurs again is not penalised again.
            seen = np.array([row.prompt[:1] * (longest - row.length) + row.prompt + row.tokens for row in requests])
            penalise = logits_process.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))
            logits.copy_(penalise(on_device(seen, logits.device), logits))
        if any(is_short := [len(request.tokens) < self.min_new_tokens for request in requests]):
            must_go_on = on_device(is_short, logits.device, torch.bool)
            for token in self.end_tokens:
                logits[:, token].masked_fill_(must_go_on, -torch.inf)

    def _with_noise(self, requests: Sequence[Request], logits: Tensor) -> Tensor:
        """The largest score plus Gumbel noise is a sample, and one that rounding all but never changes."""
        scores = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        if self.top_k:
            scores = logits_process.TopKLogitsWarper(self.top_k)(None, scores)
        if self.top_p < 1:
            scores = logits_process.TopPLogitsWarper(self.top_p)(None, scores)
        generator, uniform = torch.Generator(scores.device), torch.empty_like(scores)
        for request, row in zip(requests, uniform, strict=True):
            seeds = np.random.SeedSequence([self.seed, request.index, len(request.tokens)])
            row.uniform_(generator=generator.manual_seed(int(seeds.generate_state(1, np.uint64)[0])))
        return scores - uniform.clamp_(min=1e-30).log_().neg_().log_()

"""A row that is being completed, and the rules for its next token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.generation import logits_process

from truestep.data.example import StoredImage
from truestep.inference.decoding.cache import on_device
from truestep.models.internals import default_generation_settings

_USUAL_NUCLEUS = 1024  # tokens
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


class TokenDraw(NamedTuple):
    log_probability: float  # at the temperature, among the tokens that were not cut off
    floor: float  # tokens with a lower log-probability than this were cut off
    log_mass: float  # the log of the probability that the kept tokens had together
    entropy: float  # before any was cut off


@dataclass
class Request:
    index: int  # among the job's rows. With the seed it decides the samples, so batches and ranks do not
    prompt: list[int]
    limit: int  # new tokens at most
    source: Any = None  # whatever the caller needs again, such as the input row
    tokens: list[int] = field(default_factory=list)
    finished: bool = False
    draws: list[TokenDraw] = field(default_factory=list)  # for each token, if the sampler keeps them
    images: Sequence[StoredImage] = ()  # those in the prompt, in their order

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
    keeps_draws: bool = False
    beams: int = 1  # for an encoder-decoder. With more than one, transformers chooses the tokens
    # Sees a row after each token, with that token's logits, and ends the row by returning true.
    watch: Callable[[Request, Tensor], bool | None] | None = None

    def advance(self, requests: Sequence[Request], logits: Tensor) -> None:
        """Gives each row its next token. `logits` is [rows, vocabulary], and is overwritten."""
        self._discourage(requests, logits)
        tokens = self._draw(requests, logits) if self.temperature else logits.argmax(-1).tolist()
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

    def _draw(self, requests: Sequence[Request], logits: Tensor) -> list[int]:
        """Draws a block of the vocabulary and then a token in it, which needs little noise for a large vocabulary."""
        every = ((logits - logits.amax(-1, keepdim=True)) / self.temperature).log_softmax(-1)
        chances, floors = every.exp(), self._floors(every)
        entropies = -(chances * every).nansum(1) if self.keeps_draws else None
        if floors is not None:
            chances.masked_fill_(every < floors, 0)
        side = math.isqrt(logits.shape[1] - 1) + 1
        blocks = nn.functional.pad(chances, (0, side * side - logits.shape[1])).view(-1, side, side)
        masses, rows = blocks.sum(2), torch.arange(len(requests), device=logits.device)
        seeds = ([self.seed, request.index, len(request.tokens)] for request in requests)
        uniform = np.stack([np.random.default_rng(seed).random((2, side), np.float32) for seed in seeds])
        # The largest chance over an exponential variate is a sample, and one that rounding all but never changes.
        waits = on_device(uniform, logits.device, torch.float32).log_().neg_().clamp_(max=100)
        block = (masses / waits[:, 0]).argmax(1)
        tokens = block * side + (blocks[rows, block] / waits[:, 1]).argmax(1)
        if entropies is not None:
            kept = torch.zeros_like(entropies) if floors is None else masses.sum(1).log()
            floors = torch.full_like(entropies, -torch.inf) if floors is None else floors[:, 0]
            draws = torch.stack([every[rows, tokens] - kept, floors, kept, entropies], 1)
            for request, figures in zip(requests, draws.tolist(), strict=True):
                request.draws.append(TokenDraw(*figures))
        return tokens.tolist()

    def _floors(self, every: Tensor) -> Tensor | None:
        """For `top_k` and `top_p`: the log-probability between the last kept token and the next, as [rows, 1]."""
        if not self.top_k and self.top_p >= 1:
            return None
        for most in (min((self.top_k or _USUAL_NUCLEUS) + 1, every.shape[1]), every.shape[1]):
            best = every.topk(most).values
            chances = best[:, : self.top_k].softmax(1) if self.top_k else best.exp()
            is_kept = chances.cumsum(1) - chances < (self.top_p if self.top_p < 1 else math.inf)
            if self.top_k or not is_kept[:, -1].any():  # only a wide nucleus needs the whole vocabulary sorted
                break
        kept = is_kept.sum(1, keepdim=True).clamp(min=1)
        edge = nn.functional.pad(best, (0, 1), value=-math.inf).gather(1, torch.cat([kept - 1, kept], 1))
        return edge.mean(1, keepdim=True)

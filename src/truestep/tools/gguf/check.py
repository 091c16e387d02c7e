"""Runs a GGUF file in llama.cpp's server, and compares what it reads and writes with the trained model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from truestep.data.readers.table import excerpt
from truestep.data.text.frame import shared_start
from truestep.errors import TruestepError
from truestep.tools.gguf.llama_cpp import Server
from truestep.tools.gguf.prompts import CheckedPrompt

NEW_TOKENS = 48
_LIKELIEST = 20  # tokens whose probabilities the server gives
_MOST_RETOKENIZED = 0.25  # llama.cpp's tokenizers differ on some rare texts, and a wrong one differs on most
_MOST_DIVERGENCE = 0.02  # nats a token. Without quantizing, rounding gives far less, and a wrong conversion far more


class CheckFailed(TruestepError):
    pass


class Served(NamedTuple):
    """llama.cpp's greedy answer to a prompt."""

    reads_alike: bool  # it makes the same tokens of the request
    tokens: list[int]
    likeliest: list[dict[int, float]]  # for each of them, by token: the log-probabilities
    stops: bool


@dataclasses.dataclass(frozen=True)
class Agreement:
    prompts: int
    with_tools: int
    same_prompt_tokens: int  # this and the next three count prompts
    same_stop: int
    same_answers: int
    stopped: int  # within NEW_TOKENS
    tokens: int
    same_next_token: float  # the share of those
    mean_divergence: float  # Kullback-Leibler, from the trained model, in nats a token
    largest_divergence: float


def serve(
    server: Server, prompts: Sequence[CheckedPrompt], tokenizer: Any, ends: Sequence[int], *, is_sample: bool
) -> list[Served]:
    """Fails on a wrong template, and on an end token at which llama.cpp would go on."""
    reads_alike = [_reads_alike(server, prompt, tokenizer) for prompt in prompts]
    if not is_sample and reads_alike.count(False) > _MOST_RETOKENIZED * len(prompts):
        ours = prompts[reads_alike.index(False)].ids
        theirs = _tokens_of(server, prompts[reads_alike.index(False)])[1]
        at = next((at for at, (a, b) in enumerate(zip(theirs, ours, strict=False)) if a != b), len(ours) - 1)
        shown = [tokenizer.convert_ids_to_tokens(each[at : at + 3]) for each in (theirs, ours)]
        raise CheckFailed(
            f"llama.cpp makes other tokens of the same text in {reads_alike.count(False)} of the prompts, such as "
            f"{shown[0]} for {shown[1]}"
        )
    greedy = {"temperature": 0, "repeat_penalty": 1.0, "return_tokens": True}
    for end in ends:
        forced = server.ask("/completion", prompt=prompts[0].ids, n_predict=2, logit_bias=[[end, 1000]], **greedy)
        if forced["stop_type"] != "eos":
            raise CheckFailed(f"llama.cpp does not stop at {tokenizer.decode([end])}, which ends the model's answers")
    if chat := next((each.request for each in prompts if "tools" in each.request), None):
        server.ask("/v1/chat/completions", **chat, max_tokens=1)  # which also builds the grammar of the calls
    served = []
    for prompt, is_alike in zip(prompts, reads_alike, strict=True):
        own = server.ask("/completion", prompt=prompt.ids, n_predict=NEW_TOKENS, n_probs=_LIKELIEST, **greedy)
        likeliest = _by_token(own["tokens"], own.get("completion_probabilities", []))
        served.append(Served(is_alike, own["tokens"], likeliest, own["stop_type"] == "eos"))
    return served


def _by_token(tokens: list[int], entries: list[Any]) -> list[dict[int, float]]:
    """The server gives no entry for a token that ends inside a character."""
    waiting, found = entries[::-1], []
    for token in tokens:
        own = waiting.pop()["top_logprobs"] if waiting and waiting[-1]["id"] == token else []
        found.append({each["id"]: each["logprob"] for each in own})
    return found


def _tokens_of(server: Server, prompt: CheckedPrompt) -> tuple[str, list[int]]:
    text = prompt.request.get("prompt") or server.ask("/apply-template", **prompt.request)["prompt"]
    return text, server.ask("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]


def _reads_alike(server: Server, prompt: CheckedPrompt, tokenizer: Any) -> bool:
    text, tokens = _tokens_of(server, prompt)
    if tokens == prompt.ids:
        return True
    theirs, ours = (each.removeprefix(tokenizer.bos_token or "").lstrip(" ") for each in (text, prompt.text))
    if theirs != ours:
        at = max(len(shared_start(theirs, ours)) - 20, 0)
        raise CheckFailed(
            f"in llama.cpp the chat template writes {excerpt(theirs[at:], 100)}, where in transformers it writes "
            f"{excerpt(ours[at:], 100)}"
        )
    return False


@torch.no_grad()
def agreement(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[CheckedPrompt],
    served: Sequence[Served],
    ends: set[int],
    *,
    is_exact: bool,
) -> Agreement:
    """The trained model reads llama.cpp's answers, so that the two are compared after the same tokens throughout."""
    matches, divergences, same_stop = list[list[bool]](), list[float](), 0
    for prompt, own in zip(prompts, served, strict=True):
        ids = torch.tensor([prompt.ids + own.tokens[:-1]], device=model.device)
        logits = model(input_ids=ids, logits_to_keep=len(own.tokens), use_cache=False).logits[0, -len(own.tokens) :]
        every = logits.double().log_softmax(-1).cpu()
        matches.append((every.argmax(-1) == torch.tensor(own.tokens)).tolist())
        divergences += [_divergence(ours, theirs) for ours, theirs in zip(every, own.likeliest, strict=True) if theirs]
        if passed := [token for token in own.tokens[: -1 if own.stops else None] if token in ends]:
            raise CheckFailed(f"llama.cpp goes on after {tokenizer.decode(passed[:1])!r}, where the model stops")
        same_stop += own.stops == (own.tokens[-1] in ends)
        if own.stops and own.tokens[-1] not in {*ends, *tokenizer.added_tokens_decoder}:
            raise CheckFailed(f"llama.cpp stops at {tokenizer.decode(own.tokens[-1:])!r}, where the model goes on")
    mean = math.fsum(divergences) / max(len(divergences), 1)
    if is_exact and not mean <= _MOST_DIVERGENCE:
        raise CheckFailed(f"before any quantizing, its predictions diverge from the model's by {mean:.3g} nats a token")
    return Agreement(
        prompts=len(prompts),
        with_tools=sum("tools" in each.request for each in prompts),
        same_prompt_tokens=sum(each.reads_alike for each in served),
        same_stop=same_stop,
        same_answers=sum(map(all, matches)),
        stopped=sum(each.stops for each in served),
        tokens=sum(map(len, matches)),
        same_next_token=sum(map(sum, matches)) / sum(map(len, matches)),
        mean_divergence=mean,
        largest_divergence=max(divergences, default=0.0),
    )


def _divergence(ours: torch.Tensor, theirs: dict[int, float]) -> float:
    """Over llama.cpp's likeliest tokens, with all others as one more."""
    listed = ours[list(theirs)].exp(), torch.tensor(list(theirs.values()), dtype=torch.float64).exp()
    p, q = (torch.cat([own, 1 - own.sum(0, keepdim=True)]).clamp(min=1e-7) for own in listed)
    return max(float((p * (p / q).log()).sum()), 0.0)

"""A script's collator, whose random draws follow the seed and the place in the run."""

import pickle
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from truestep.data.batching.seeds import seed_generators
from truestep.errors import UsageError
from truestep.hf import batches


class Collator:
    def __init__(self, collate: Callable[[list[Any]], Any], seed: int, *, has_decoder: bool) -> None:
        self._collate, self._seed, self._has_decoder = collate, seed, has_decoder
        self.is_random = False  # as far as the start-up check has seen

    def __call__(self, examples: list[Any], purpose: str, *place: int, remakes: bool = True) -> Any:
        seed_generators(self._seed, "collate", purpose, *place)
        for generator in (own := self._own_generators()):
            _reseed(generator, random.getrandbits(32))
        before = _global_states() if purpose == "check" else None
        batch = self._collate(examples)
        if remakes and self._own_generators() != own:  # a collator may make its generators in its first call
            return self(examples, purpose, *place, remakes=False)
        if before is not None:
            self.is_random |= bool(own) or before != _global_states()
        if not isinstance(batch, Mapping):
            raise UsageError(f"The data collator returned {type(batch).__name__}. Return a dict of the model's inputs.")
        return batch

    def trimmed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return batches.trimmed(inputs, has_decoder=self._has_decoder)

    def _own_generators(self) -> list[Any]:
        collator = getattr(self._collate, "data_collator", self._collate)  # unwraps the column remover
        kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
        return [each for each in getattr(collator, "__dict__", {}).values() if isinstance(each, kinds)]


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _global_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

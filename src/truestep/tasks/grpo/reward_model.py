"""A reward model, as a reward function. It reads an exchange as `--task reward` and `truestep predict` do."""

from typing import Any

import torch

from truestep.compile.compiler import Compiler
from truestep.config.layout import Layout
from truestep.data.readers.table import Row, Tally
from truestep.data.text.encode import Encoder
from truestep.data.text.messages import Conversation
from truestep.data.text.records import Completion, Record
from truestep.errors import UsageError
from truestep.inference.loading import open_model
from truestep.inference.text import scores_turns
from truestep.loop.state import LoopState
from truestep.models.forward.check import Check
from truestep.models.forward.probe import choose_path, outputs_of
from truestep.models.kinds import CLASSIFIER
from truestep.models.loading import vocabulary_size
from truestep.models.positions import longest_readable
from truestep.tasks.reward import LABELS, scored_sequences
from truestep.tasks.reward.trial import RewardPath
from truestep.tasks.trial import set_padding


class RewardModel:
    def __init__(self, name: str, state: LoopState) -> None:
        device, trust = state.ranks.device, state.description.get("model", {}).get("trust_remote_code", False)
        with open_model(name, trust, state.notice) as source:
            config, tokenizer = source.config, source.tokenizer()
            if (source.kind != CLASSIFIER and not CLASSIFIER.describes(config)) or config.num_labels != 1:
                raise UsageError(f"--reward_funcs {name} is no model with one score. Train one with --task reward.")
            set_padding(config, tokenizer)
            model = source.model(None, device, CLASSIFIER).to(device).eval()
        limit, as_turns = longest_readable(config, tokenizer), scores_turns(tokenizer, is_own=config.id2label == LABELS)
        self._name, self._path = name, RewardPath(model, limit)
        self._encoder = Encoder(tokenizer, limit, vocabulary_size(config), Tally(), use_chat_template=as_turns)
        eager = Compiler(Layout(compile="off"), device, state.notice)
        self._check = Check(model, eager, device, model.dtype, state.notice)
        choose_path(self._path, self._check, packing=True)

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        exchanges, truncated = map(_exchange, prompts, completions), self._encoder.truncated
        records = (Record(Row({}, self._name, number, "completion"), each) for number, each in enumerate(exchanges))
        examples = list(scored_sequences(self._encoder, records))
        if self._encoder.truncated > truncated:
            raise ValueError(f"it reads {self._encoder.max_length:,} tokens, and would not see the completion's end")
        with torch.no_grad():
            return outputs_of(self._path, self._path.collate(examples), self._check)[:, 0].tolist()


def _exchange(prompt: Any, completion: Any) -> Completion | Conversation:
    if isinstance(prompt, str):
        return Completion(prompt, completion, turns=[{"role": "user", "content": prompt}])
    return Conversation(prompt + completion, None, (len(prompt) + len(completion) - 1,))

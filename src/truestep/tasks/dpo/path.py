"""A language model's log-probability of each whole answer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.example import Example
from truestep.models.forward.next_token import NextTokenPath
from truestep.tasks.pairs.sequences import answer_length, sequences_of


class AnswerPath(NextTokenPath):
    @override
    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        sequences = [sequence for example in examples for sequence in sequences_of(example)]
        lengths = torch.tensor(list(map(answer_length, sequences)))
        answers = {"answer_lengths": lengths.view(len(examples), -1), "answer_of": torch.repeat_interleave(lengths)}
        return super().collate(sequences) | answers

    def answers(self, batch: dict[str, Any]) -> Tensor:
        """Each answer's log-probability, as [examples, answers]. In fp64, as a loss takes small differences of them."""
        by_token, lengths = self.log_probabilities(batch).double(), batch["answer_lengths"]
        return by_token.new_zeros(lengths.numel()).index_add(0, batch["answer_of"], by_token).view_as(lengths)


def own_answers(logits_of: Callable[[Example], Tensor], example: Example) -> Tensor:
    """For `verify`: the log-probabilities of an example's answers from a model's own logits, as [1, answers]."""

    def answer(sequence: Example) -> Tensor:
        logits = logits_of(sequence)[:-1]
        labels = logits.new_tensor(sequence.labels[1:]).long()  # type: ignore[index]
        return -nn.functional.cross_entropy(logits, labels, reduction="none").double().sum()

    return torch.stack(list(map(answer, sequences_of(example))))[None]

"""Rows whose tokens form random trees."""

import random

from tests.support.models import WORDS


def tree_sequences(count, seed, longest=200):
    """Each branches off an earlier one, is its twin or its start, or shares nothing."""
    draw, sequences = random.Random(seed), []

    def tokens(*lengths):
        return [draw.randrange(4, 97) for _ in range(draw.choice(lengths))]

    for _ in range(count):
        parent = draw.choice(sequences) if sequences else tokens(70)
        kind = draw.choice(["branch"] * 4 + ["goes on", "goes on", "twin", "start", "alone"])
        cut = draw.choice([31, 32, 33, 40, draw.randrange(2, len(parent) + 1)])
        made = {
            "branch": parent[:cut] + tokens(1, 5, 40),
            "goes on": parent + tokens(1, 36),
            "twin": parent,
            "start": parent[:cut],
            "alone": tokens(2, 20, 50),
        }
        sequences.append(made[kind][:longest])
    return sequences


def tree_rows(count, seed=0, system_prompt=()):
    """With labels anywhere, so that rows differ in them within what they share."""
    draw = random.Random(seed)
    return [
        {"input_ids": ids, "labels": [token if draw.random() < rate else -100 for token in ids]}
        for own in tree_sequences(count, seed)
        for ids in [[*system_prompt, *own]]
        for rate in [draw.choice([0.1, 0.5, 1])]
    ]


def tree_pairs(count, seed=0):
    draw = random.Random(seed)

    def text(ids):
        return " ".join(WORDS[token - 4] for token in ids)

    def answer(start):
        return text(start + [draw.randrange(4, 97) for _ in range(draw.choice([1, 4, 12]))])

    starts = ([draw.randrange(4, 7) for _ in range(draw.choice([0, 0, 3]))] for _ in range(count))
    return [
        {"prompt": text(ids), "chosen": answer(start), "rejected": answer(start)}
        for ids, start in zip(tree_sequences(count, seed), starts, strict=True)
    ]

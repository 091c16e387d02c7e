"""Plans for windows that share prefixes."""

import cProfile
import pstats
import random

import numpy as np
import pytest

from tests.support.trees import tree_sequences
from truestep.data.batching.plan import Limits
from truestep.data.batching.tree import Tree
from truestep.data.batching.tree_plan import plan_tree
from truestep.data.batching.window import Role
from truestep.data.example import Example


def planned(sequences, ranks=1, lockstep=False, **limits):
    return plan_tree(
        [Example(np.array(ids)) for ids in sequences], ranks, Limits(**limits), lockstep=lockstep, trains=True
    )


def computed(sequences, passes):
    opened = sum(each.stop - each.start for each in passes if each.role == Role.OPENS)
    packs = (each for each in passes if each.role == Role.EXAMPLES)
    return opened + sum(Tree.of([np.array(sequences[n]) for n in each.positions], each.start).tokens for each in packs)


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("seed", range(60))
def test_a_plan_has_each_example_once_within_the_limits_and_under_its_own_prefixes(seed):
    draw = random.Random(seed)
    sequences, ranks = tree_sequences(draw.choice([9, 20, 60]), seed), draw.choice([1, 2, 3, 16])
    sequences += [[5] * 40] * 2  # so that there is something to share
    limits = {"examples": draw.choice([None, 1, 3]), "tokens": draw.choice([None, 40, 150, 1000])}
    plans, seen = planned(sequences, ranks, lockstep := seed % 2, **limits), []
    for passes in plans:
        opened = []
        for each in filter(lambda each: each.positions, passes):
            if each.role == Role.CLOSES:
                assert len(opened.pop()) == each.stop
            above = opened[-1] if opened else []
            assert each.start == len(above)
            assert all(sequences[n][:-1][: each.start] == above for n in each.positions)
            if each.role == Role.OPENS:
                opened.append(sequences[each.positions[0]][: each.stop])
            elif each.role == Role.EXAMPLES:
                seen += each.positions
                assert len(each.positions) <= (limits["examples"] or 99)
                assert len(each.positions) == 1 or computed(sequences, [each]) <= (limits["tokens"] or np.inf)
        assert not opened and passes[-1].role != Role.OPENS
    assert sorted(seen) == list(range(len(sequences)))
    assert not lockstep or len({tuple(each.role == Role.OPENS for each in passes) for passes in plans}) == 1


@pytest.mark.parametrize("limits", [{}, {"tokens": 100}, {"examples": 1}], ids=str)
def test_a_system_prompt_and_each_history_are_computed_once(limits):
    sequences = [[1] * 500 + [2 + history] * 200 + [9 + answer] * 60 for answer in range(2) for history in range(3)]
    assert computed(sequences, planned(sequences, **limits)[0]) == 500 + 3 * 200 + 6 * 60


def test_ranks_get_whole_subtrees_unless_dividing_one_pays():
    sequences = [[1 + prompt] * 500 + [9 + answer] * 50 for answer in range(4) for prompt in range(2)]
    assert [computed(sequences, passes) for passes in planned(sequences, 2)] == [700, 700]
    assert [computed(sequences, passes) for passes in planned(sequences, 4)] == [600] * 4


def test_a_start_of_fewer_than_16_tokens_is_not_shared():
    assert planned([[1] * 15 + [n, n] for n in range(2, 6)]) is None
    assert planned([[1] * 16 + [n, n] for n in range(2, 6)]) is not None


def test_the_work_of_planning_grows_with_the_rows_and_not_with_their_square():
    def calls(rows):
        with cProfile.Profile() as profile:
            planned([[5] * 40 + [row] * (10 + row % 50) for row in range(rows)], ranks=2, tokens=150)
        return pstats.Stats(profile).total_calls

    assert calls(800) < 5 * calls(200)

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep.data.batching.order import Order
from truestep.data.batching.plan import Limits, plan

limits = st.builds(
    Limits, st.none() | st.integers(1, 9), st.none() | st.integers(1, 300), st.integers(1, 5), st.booleans()
)


@pytest.mark.quick
@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.integers(1, 200), max_size=40), st.integers(1, 5), limits, st.booleans())
def test_a_plan_holds_each_example_once_within_the_limits(lengths, ranks, limits, lockstep):
    shares = plan(lengths, ranks, limits, lockstep=lockstep)
    assert sorted(position for share in shares for part in share for position in part) == list(range(len(lengths)))
    assert len(shares) == ranks
    assert not lockstep or len({len(share) for share in shares}) == 1
    for share in shares:
        assert len(share) >= max(1, min(limits.min_parts, sum(map(len, share))))
        for part in filter(lambda part: len(part) > 1, share):
            sizes = [lengths[position] for position in part]
            assert len(part) <= (limits.examples or len(part))
            assert (max(sizes) * len(part) if limits.padded else sum(sizes)) <= (limits.tokens or 10**9)


def test_ranks_are_balanced_by_tokens():
    lengths = [100, 10, 10, 10, 10, 10, 10, 10, 10, 10, 10]
    shares = plan(lengths, 2, Limits(), lockstep=False)
    assert [sum(lengths[position] for position in share[0]) for share in shares] == [100, 100]


def test_an_epoch_holds_each_example_once_and_the_next_has_another_order():
    order = Order(examples=10, batch_size=4, seed=1, shuffle=True)
    first, second = ([order.window(step) for step in steps] for steps in ((1, 2, 3), (4, 5, 6)))
    assert [(epoch, len(rows)) for epoch, rows in first + second] == [(0, 4), (0, 4), (0, 2), (1, 4), (1, 4), (1, 2)]
    rows = [[row for _, window in epoch for row in window] for epoch in (first, second)]
    assert sorted(rows[0]) == sorted(rows[1]) == list(range(10))
    assert rows[0] != rows[1]

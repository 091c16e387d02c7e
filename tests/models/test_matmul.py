"""truestep's own fp32 matmul. It builds for any CPU, so these tests run also where training would not use it."""

import random

import pytest
import torch

from truestep.kernels import matmul
from truestep.kernels.matmul import own_matmuls


@pytest.fixture
def calls(monkeypatch):
    """A list that grows with each product that the kernel takes. It takes the smallest too."""
    taken, suit = [], matmul._suit
    monkeypatch.setattr(matmul, "_LEAST_SIDE", 1)
    monkeypatch.setattr(matmul, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(matmul, "_suit", lambda *given: suit(*given) and not taken.append(given[0]))
    return taken


def laid_out(draw, rows, columns):
    return draw.choice(
        [
            lambda: torch.randn(rows, columns),
            lambda: torch.randn(columns, rows).T,
            lambda: torch.randn(rows, columns + 3)[:, 1:-2],
            lambda: torch.randn(2 * columns, 3 * rows).T[::3, ::2],
            lambda: torch.randn(1, columns).expand(rows, columns),
        ]
    )()


@pytest.mark.quick
def test_every_shape_and_stride_equals_fp64(calls):
    draw, sizes = random.Random(0), [1, 7, 16, 17, 33, 48, 97, 200, 385, 800]
    torch.manual_seed(0)
    for _ in range(60):
        rows, depth, columns = draw.choices(sizes, k=3)
        left, right, bias = laid_out(draw, rows, depth), laid_out(draw, depth, columns), torch.randn(columns)
        total, framed = torch.randn(rows, columns), torch.full((rows + 2, columns), torch.nan)
        product = left.double() @ right.double()
        expected = [product, product + bias, product + total, product, product + total]
        with own_matmuls(pytest.fail):
            found = [left @ right, torch.addmm(bias, left, right), torch.addmm(total, left, right, out=total.clone())]
            found += [torch.mm(left, right, out=framed[1:-1]), total.addmm_(left, right)]
        for own, theirs in zip(found, expected, strict=True):
            torch.testing.assert_close(own.double(), theirs, atol=2e-5 * depth**0.5, rtol=0)
        assert framed[[0, -1]].isnan().all()
    assert len(calls) == 300


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(calls):
    left, right, threads = torch.randn(150, 500), torch.randn(130, 500).T, torch.get_num_threads()
    with own_matmuls(pytest.fail):
        whole = left @ right
        try:
            for count in (2, 3, 4, 7):
                torch.set_num_threads(count)
                assert torch.equal(left @ right, whole) and torch.equal(left[5:30] @ right, whole[5:30])
        finally:
            torch.set_num_threads(threads)


def test_other_products_are_left_to_torch_and_all_are_afterwards(calls):
    square, column = torch.randn(20, 20), torch.randn(20, 1)
    others = [
        lambda: square.double() @ square.double(),
        lambda: torch.addmm(square, square, square, beta=0.5),
        lambda: torch.addmm(square, square, square, alpha=2),
        lambda: torch.addmm(column, square, square),
        lambda: torch.addmm(square.T, square, square),
        lambda: torch.mm(square, square, out=torch.empty(0)),
        lambda: torch.mm(square, square, out=torch.empty(20, 20).T),
        lambda: square[:, :0] @ square[:0],
    ]
    with own_matmuls(pytest.fail):
        found = [each() for each in others]
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            square @ column.T
    assert all(torch.equal(own, each()) for own, each in zip(found, others, strict=True))
    assert (square @ square).isfinite().all() and not calls


def test_a_missing_compiler_is_announced_once(calls, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(matmul, "load_kernel", matmul.load_kernel.__wrapped__)
    notices, ones = [], torch.ones(3, 3)
    with own_matmuls(notices.append):
        assert (ones @ ones @ ones == 9).all()
    assert len(notices) == 1 and "C++ compiler" in notices[0]

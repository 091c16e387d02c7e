"""The CPU's kernel for a decoding step's linear layers."""

import itertools

import pytest
import torch
from torch import nn

from truestep.kernels import few_rows


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_every_tile_shape_equals_torch(bias):
    for rows, columns, depth in itertools.product([1, 2, 3, 4, 7, 64, 65], [1, 3, 50], [8, 72, 80]):
        layer, strided = nn.Linear(depth, columns, bias), torch.randn(1, depth, rows).mT
        expected = layer(strided)
        with few_rows.few_rows_kernel(layer, pytest.fail):
            assert type(layer) is not nn.Linear
            torch.testing.assert_close(layer(strided), expected)
        assert type(layer) is nn.Linear


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_one_compiled_row_equals_torch(bias):
    layer, row = nn.Linear(72, 50, bias), torch.randn(1, 1, 72)
    expected = layer(row)
    with few_rows.few_rows_kernel(layer, pytest.fail):
        torch.testing.assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(row), expected)


def test_layers_that_it_cannot_read_are_left_alone():
    transposed = nn.Linear(8, 8)
    transposed.weight.data = transposed.weight.data.T
    layers = nn.ModuleList([nn.Linear(7, 4), nn.Linear(8, 4).bfloat16(), transposed])
    with few_rows.few_rows_kernel(layers, pytest.fail):
        assert {type(layer) for layer in layers} == {nn.Linear}


def test_a_missing_compiler_is_announced(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(few_rows, "_kernel", few_rows._kernel.__wrapped__)
    monkeypatch.setattr(few_rows, "load_kernel", few_rows.load_kernel.__wrapped__)
    notices = []
    with few_rows.few_rows_kernel(layer := nn.Linear(8, 8), notices.append):
        assert type(layer) is nn.Linear and "C++ compiler" in notices[0]

"""Every kernel for a pack, against dense masked attention in plain PyTorch."""

import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.reference import with_gradients
from tests.support.trees import tree_sequences
from truestep.data.batching.tree import Tree
from truestep.kernels import cuda_attention, segment_attention, tree_attention
from truestep.kernels.cuda_attention import Rules, lay_in_rows
from truestep.kernels.open_prefixes import OpenPrefixes
from truestep.kernels.tree_attention import TreeIndex
from truestep.models.forward import attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTHS = [5, 1, 12, 7, 6, 9]
# A GPU's way runs on a CPU too, where it takes no kernel of CUDA's.
ways = pytest.mark.parametrize("gpu_way", [True] if DEVICE == "cuda" else [True, False])
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}


def dense(query, key, value, rules, lengths=LENGTHS):
    query, key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (query, key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * rules.scale
    scores = rules.softcap * (scores / rules.softcap).tanh() if rules.softcap else scores
    owner, place = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)), torch.arange(len(query))
    distance = place[:, None] - place
    visible = (
        (owner[:, None] == owner) & (distance.abs() < (rules.window or 999)) & ((distance >= 0) | (not rules.causal))
    )
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible.to(query.device), -torch.inf).softmax(-1), value)


def bounds_of(lengths, device=DEVICE):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def packed(inputs, rules, gpu_way=True, lengths=LENGTHS, native=False, tree=None):
    device = inputs[0].device
    return attention.packed_attention(
        types.SimpleNamespace(prefix_layer=torch.tensor([0])),
        *(tensor.transpose(0, 1)[None] for tensor in inputs),
        None,
        rules.dropout,
        rules.scale,
        cu_seq_lens_q=bounds_of(lengths, device),
        max_length_q=max(lengths),
        attention_rows=lay_in_rows(lengths).to(device) if gpu_way else None,
        native_attention=native,
        tree=tree,
        is_causal=rules.causal,
        sliding_window=rules.window,
        softcap=rules.softcap,
    )[0][0]


def heads(shared=2, width=8, dtype=torch.float32, tokens=sum(LENGTHS), device=DEVICE):  # noqa: B008
    torch.manual_seed(0)
    return [torch.randn(tokens, n, width, device=device, dtype=dtype, requires_grad=True) for n in (4, shared, shared)]


def assert_close(found, expected, inputs, dtype):
    tolerance = TOLERANCES[dtype]
    results = (with_gradients(output.float(), inputs) for output in (found, expected))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.quick(cases=1)
@pytest.mark.gpu
@ways
@pytest.mark.parametrize(("shared", "width"), [(4, 8), (2, 64), (1, 256)])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("extra", [{}, {"window": 4}, {"softcap": 1.5}, {"window": 4, "softcap": 1.5}], ids=str)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_pack_equals_dense_masked_attention(gpu_way, shared, width, causal, extra, dtype):
    inputs, rules = heads(shared, width, dtype), Rules(width**-0.5, causal, **extra)
    assert_close(packed(inputs, rules, gpu_way), dense(*inputs, rules), inputs, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_any_lengths_fold_into_rows(seed):
    generator = random.Random(seed)
    lengths = [generator.choice([1, 2, 5, 16, 17]) for _ in range(1 + seed // 2)]
    inputs, rules = heads(tokens=sum(lengths)), Rules(0.4, causal=seed % 2 == 0)
    assert_close(packed(inputs, rules, lengths=lengths), dense(*inputs, rules, lengths), inputs, torch.float32)
    assert lay_in_rows(lengths).numel() < 2 * sum(lengths) + max(lengths)


@pytest.mark.gpu
@ways
@pytest.mark.parametrize("extra", [{"causal": False}, {"causal": True}, {"causal": True, "softcap": 9.0}], ids=str)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_dropout_drops_at_its_rate_and_the_gradient_has_the_same_mask(gpu_way, extra, dtype):
    (query, key, _), rules = heads(2, 64, dtype), Rules(0.05, dropout=0.25, **extra)
    value = torch.eye(len(query), 64).to(query)[:, None].repeat(1, 2, 1)  # so the output is the weights themselves
    dropped, whole = packed([query, key, value], rules, gpu_way), dense(query, key, value, rules)
    assert (dropped[whole > 0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
    assert_close(dropped, whole * (dropped != 0) / 0.75, [query, key], dtype)


@pytest.mark.gpu
@ways
@pytest.mark.parametrize("extra", [{}, {"window": 20}, {"softcap": 1.5}], ids=str)
@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(TOLERANCES)), ids=str)
def test_a_tree_equals_dense_attention_on_its_sequences(gpu_way, extra, seed, dtype):
    tree, rules = Tree.of(list(map(np.array, tree_sequences(9, seed)))), Rules(0.125, True, **extra)
    inputs, index = heads(2, 64, dtype, tree.tokens), TreeIndex.of(tree).to(DEVICE)
    expected = dense(*(each.float()[index.rows] for each in inputs), rules, tree.lengths)[index.computed]
    (none_open := OpenPrefixes()).attach(index.span)
    assert_close(packed(inputs, rules, gpu_way, tree.lengths, tree=index), expected, inputs, dtype)
    assert not none_open


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "truestep":  # to look inside the operator
            with self:
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        result = function(*args, **kwargs or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.fixture
def short_spans(monkeypatch):
    for module in (segment_attention, tree_attention):
        monkeypatch.setattr(module, "SPAN", 5)
    monkeypatch.setattr(cuda_attention, "_LONGEST_MASK", 8)


@pytest.mark.gpu
@ways
@pytest.mark.parametrize("kind", ["causal", "both ways", "tree"])
@pytest.mark.parametrize("extra", [{"window": 7}, {"softcap": 1.5}, {"window": 3, "softcap": 1.5}], ids=str)
def test_long_examples_go_in_spans_and_make_no_square_tensor(short_spans, gpu_way, kind, extra):
    tree, rules = (
        Tree.of([np.r_[np.arange(150), 200 + n * np.arange(60)] for n in (1, 2)]),
        Rules(0.4, kind != "both ways", **extra),
    )
    index = TreeIndex.of(tree).to(DEVICE) if kind == "tree" else None
    inputs = heads(tokens=tree.tokens if index else sum(tree.lengths))
    if index:
        (none_open := OpenPrefixes()).attach(index.span)
        expected = dense(*(each[index.rows] for each in inputs), rules, tree.lengths)[index.computed]
        assert not none_open
    else:
        expected = dense(*inputs, rules, tree.lengths)
    assert_close(packed(inputs, rules, gpu_way, tree.lengths, tree=index), expected, inputs, torch.float32)
    if DEVICE == "cpu":
        with Largest() as largest:
            packed(inputs, rules, gpu_way, tree.lengths, tree=index).sum().backward()
        assert 0 < largest.elements < 150**2


def test_a_lone_example_needs_no_mask_on_a_gpu():
    with Largest() as largest:
        packed(heads(tokens=200, device="cpu"), Rules(0.4, causal=True), lengths=[200])
    assert 0 < largest.elements < 200**2


def test_flash_attention_gets_a_trees_own_queries_and_compiles_once():
    """On tensors without values."""
    torch.compiler.reset()
    compiled = torch.compile(cuda_attention.flash, backend="aot_eager", dynamic=True, fullgraph=True)
    for turn in range(2):
        tree = Tree.of(list(map(np.array, tree_sequences(6 + turn, turn))))
        index, (query, *_) = TreeIndex.of(tree).to("meta"), heads(2, 64, torch.bfloat16, tree.tokens, "meta")
        inputs = [query, *heads(2, 64, torch.bfloat16, sum(tree.lengths), "meta")[1:]]
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            output = compiled(*inputs, bounds_of(tree.lengths, "meta"), 999, Rules(0.1, True), index.bounds)
        assert [each.shape for each in with_gradients(output, inputs)] == [each.shape for each in [query, *inputs]]


@pytest.mark.parametrize("rules", [Rules(0.4, True), Rules(0.4, False), Rules(0.4, True, 130), Rules(0.4, False, 9)])
def test_flexs_blocks_are_those_that_torch_would_find(rules):
    lengths = [3, 125, 400, 1, 127, 260]
    ours = cuda_attention.block_mask(bounds_of(lengths, "cpu"), sum(lengths), rules)
    theirs = create_block_mask(ours.mask_mod, 1, 1, sum(lengths), sum(lengths), device="cpu")
    assert torch.equal(ours.to_dense(), theirs.to_dense())


@pytest.mark.gpu
@pytest.mark.parametrize("window", [0, 50])
def test_flex_equals_dense_masked_attention(monkeypatch, window):
    torch.compiler.reset()
    rules, dtype = Rules(0.125, True, window, softcap=1.5), torch.bfloat16 if DEVICE == "cuda" else torch.float32
    if DEVICE == "cpu":  # where Inductor has no backward pass for it, so it is traced and then run unfused
        traced = torch.compile(cuda_attention._flex, backend="aot_eager", dynamic=True, fullgraph=True)
        monkeypatch.setattr(cuda_attention, "_compiled_flex", lambda: traced)
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    assert cuda_attention.flex_builds(64, dtype, torch.device(DEVICE))
    for lengths in ([3, 125, 200, 1], [400, 300, 9], [40, 9]):
        inputs = heads(2, 64, dtype, sum(lengths))
        assert_close(packed(inputs, rules, lengths=lengths, native=True), dense(*inputs, rules, lengths), inputs, dtype)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.name())
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("gpu", "dtype", "width", "extra", "kernel"),
    [
        (90, torch.bfloat16, 64, {}, "varlen_attn"),
        (90, torch.bfloat16, 256, {"window": 4}, "varlen_attn"),
        (86, torch.float16, 256, {}, "varlen_attn"),
        (90, torch.bfloat16, 64, {"dropout": 0.1}, "_flash_attention_forward"),
        (90, torch.bfloat16, 64, {"causal": False}, "_flash_attention_forward"),  # `varlen_attn` would take cuDNN
        (86, torch.bfloat16, 256, {"dropout": 0.1}, "searchsorted"),
        (90, torch.float32, 64, {"dropout": 0.1}, "searchsorted"),
        (90, torch.float32, 128, {"window": 4}, "searchsorted"),
        (90, torch.bfloat16, 256, {"softcap": 50.0}, "searchsorted"),
        (0, torch.float16, 64, {}, "searchsorted"),
    ],
)
def test_which_kernel_a_gpu_takes_and_that_none_loops_or_waits(monkeypatch, gpu, dtype, width, extra, kernel):
    """On tensors without values, where reading one raises."""
    monkeypatch.setattr(cuda_attention, "_flash_capability", lambda _: gpu)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # which knows no meta device
    counts = []
    for lengths in (LENGTHS, LENGTHS * 5):
        inputs = heads(2, width, dtype, sum(lengths), "meta")
        with Calls() as calls:
            results = with_gradients(packed(inputs, Rules(0.1, True)._replace(**extra), lengths=lengths), inputs)
        assert [result.shape for result in results] == [tensor.shape for tensor in [inputs[0], *inputs]]
        assert any(kernel in name for name in calls.names), calls.names
        counts.append(len(calls.names))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("extra", [{}, {"window": 4}, {"dropout": 0.1}, {"softcap": 9.0}], ids=str)
@pytest.mark.parametrize("kernel", ["flash", "in_rows"])
def test_a_gpus_kernels_compile_once_for_all_packs(kernel, extra):
    torch.compiler.reset()
    compiled = torch.compile(getattr(cuda_attention, kernel), backend="aot_eager", dynamic=True, fullgraph=True)
    for turn, lengths in enumerate([LENGTHS, [30, 19, 2, 14, 14, 25, 11]]):
        inputs = heads(2, 64, torch.bfloat16, sum(lengths), "meta")
        places = (bounds_of(lengths, "meta"), 99) if kernel == "flash" else (lay_in_rows(lengths).to("meta"),)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = with_gradients(compiled(*inputs, *places, Rules(0.1, True, **extra)), inputs)
        assert [result.shape for result in results] == [tensor.shape for tensor in [inputs[0], *inputs]]

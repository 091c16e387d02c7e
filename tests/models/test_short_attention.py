"""The CPU's own attention kernel, against plain PyTorch in fp64."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from truestep import Layout
from truestep.compile.compiler import Compiler
from truestep.data.example import Example
from truestep.kernels import build, short_attention
from truestep.kernels.segment_attention import segment_attention
from truestep.models.forward.check import Check
from truestep.models.forward.pooled import PooledPath

LENGTHS = [1, 2, 7, 16, 17, 45]  # every remainder of a tile, and blocks that are whole, short and several


def bounds_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def dense_weights(query, key, lengths, *, causal, window=0):
    """[heads, tokens, tokens]"""
    owner, place = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)), torch.arange(sum(lengths))
    distance = place[:, None] - place
    visible = (owner[:, None] == owner) & (distance.abs() < (window or 999)) & ((distance >= 0) | (not causal))
    scores = torch.einsum("qhd,khd->hqk", query.double(), each_head(key, query)) * 0.3
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


def each_head(shared, query):
    return shared.double().repeat_interleave(query.shape[1] // shared.shape[1], 1)


def mixed(weights, value, query):
    return torch.einsum("hqk,khd->qhd", weights, each_head(value, query)).float()


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad(output, inputs, weights)]


def by_kernel(query, key, value, lengths, **rules):
    assert short_attention.is_built()
    assert short_attention.suits(query, key, value, bounds_of(lengths))
    return segment_attention(query, key, value, bounds_of(lengths), scale=0.3, native=True, **rules)


def heads(width, shared=2, tokens=sum(LENGTHS)):  # noqa: B008
    torch.manual_seed(0)
    return [torch.randn(tokens, count, width, requires_grad=True) for count in (4, shared, shared)]


@pytest.mark.parametrize(("width", "shared"), [(8, 4), (24, 2), (64, 1)])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [0, 1, 5, 20])
def test_it_equals_dense_masked_attention(width, shared, causal, window):
    inputs = query, key, value = heads(width, shared)
    found = by_kernel(*inputs, LENGTHS, causal=causal, window=window)
    expected = mixed(dense_weights(query, key, LENGTHS, causal=causal, window=window), value, query)
    torch.testing.assert_close(with_gradients(found, inputs), with_gradients(expected, inputs))


def test_it_reads_any_strides():
    inputs = query, key, value = heads(16)
    strided = (
        query.transpose(0, 1).contiguous().transpose(0, 1),
        key.mT.contiguous().mT,
        value.repeat(1, 1, 2)[..., 16:],
    )
    found, expected = (by_kernel(*tensors, LENGTHS, causal=True) for tensors in (strided, inputs))
    torch.testing.assert_close(with_gradients(found, inputs), with_gradients(expected, inputs), rtol=0, atol=0)


def test_far_apart_scores_stay_finite_and_a_nan_is_not_hidden():
    query, key, value = (tensor.detach() for tensor in heads(8))
    query, key = (30 * query).round(), (30 * key).round()
    expected = mixed(dense_weights(query, key, LENGTHS, causal=False), value, query)
    torch.testing.assert_close(by_kernel(query, key, value, LENGTHS, causal=False), expected, rtol=0, atol=1e-3)
    key[4, 0, 0] = torch.nan
    spoiled = by_kernel(query, key, value, LENGTHS, causal=False).isnan().any(-1)
    assert spoiled.nonzero().tolist() == [[token, head] for token in range(3, 10) for head in (0, 1)]


@pytest.mark.parametrize("causal", [True, False])
def test_dropout_drops_at_its_rate_with_the_matching_gradient_on_any_threads(causal):
    lengths = [36, 36, 56]
    inputs = query, key, value = heads(128, tokens=128)

    def dropped(value, seed=5):
        torch.manual_seed(seed)
        return by_kernel(query * 0.3, key, value, lengths, causal=causal, dropout=0.25)

    identity = torch.eye(128)[:, None].repeat(1, 2, 1)  # with it, the output is the weights themselves
    kept, whole = dropped(identity).transpose(0, 1) != 0, dense_weights(query * 0.3, key, lengths, causal=causal)
    assert kept[whole > 0].float().mean() == pytest.approx(0.75, abs=0.015)
    expected = mixed(whole * kept / 0.75, value, query)
    torch.testing.assert_close(with_gradients(dropped(value), inputs), with_gradients(expected, inputs))
    # Heads, examples, neighbours, blocks and seeds draw independently: two draws agree in 0.75^2 + 0.25^2 of cases.
    last = kept[:, -16:, -56:-16]
    pairs = [(last[:2], last[2:]), (kept[:, 20:36, :20], kept[:, 56:72, 36:56]), (last[:, 1:], last[:, :-1])]
    pairs += [(last[..., 1:], last[..., :-1]), (last[..., :24], kept[:, -32:-16, -56:-32])]
    pairs += [(last, (dropped(identity, seed=6).transpose(0, 1) != 0)[:, -16:, -56:-16])]
    assert [(a == b).float().mean() for a, b in pairs] == pytest.approx([0.625] * len(pairs), abs=0.05)
    alone, threads = with_gradients(dropped(value), inputs), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        torch.testing.assert_close(with_gradients(dropped(value), inputs), alone, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(("width", "lengths"), [(12, [3, 4]), (8, [513, 2])])
def test_what_does_not_suit_it_goes_to_torch(width, lengths):
    inputs = query, key, value = heads(width, tokens=sum(lengths))
    assert not short_attention.suits(*inputs, bounds_of(lengths))
    found = segment_attention(*inputs, bounds_of(lengths), scale=0.3, causal=True, native=True)
    expected = mixed(dense_weights(query, key, lengths, causal=True), value, query)
    torch.testing.assert_close(with_gradients(found, inputs), with_gradients(expected, inputs))


@pytest.mark.parametrize(("compile", "is_used"), [("auto", True), ("off", False), ("aot_eager", False)])
def test_a_model_uses_it_where_the_run_may_compile(tiny_model, monkeypatch, compile, is_used):
    model, calls, run = transformers.AutoModel.from_pretrained(tiny_model("llama")), [], short_attention.run
    monkeypatch.setattr(short_attention, "run", lambda *args, **rules: calls.append(run(*args, **rules)))
    ids, cpu = np.arange(5, 12), torch.device("cpu")
    expected, path = model(torch.tensor(ids)[None])[0], PooledPath(model, 64)
    path.switch("own", packed=True)
    path.fit_kernels(Check(model, Compiler(Layout(compile=compile), cpu, pytest.fail), cpu, torch.float32, pytest.fail))
    torch.testing.assert_close(model(**path.collate([Example(ids, ids)])["inputs"], use_cache=False)[0], expected)
    assert len(calls) == model.config.num_hidden_layers * is_used


def test_a_compiler_that_cannot_build_it_is_announced(tiny_model, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setattr(short_attention, "load_kernel", build.load_kernel.__wrapped__)
    path, cpu = PooledPath(transformers.AutoModel.from_pretrained(tiny_model("llama")), 64), torch.device("cpu")
    path.switch("own", packed=True)
    notices = []
    path.fit_kernels(Check(path.model, Compiler(Layout(), cpu, pytest.fail), cpu, torch.float32, notices.append))
    (notice,) = notices
    assert "C++ compiler" in notice
    assert not path.shape.native_attention


def test_a_kernel_is_cached_by_its_source_and_built_also_without_a_usable_cache(tmp_path, monkeypatch):
    def answer(number):
        (tmp_path / "answer.cpp").write_text(f'extern "C" int answer() {{ return {number}; }}')
        return build.load_kernel.__wrapped__(tmp_path / "answer.cpp").answer()

    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    assert [answer(1), answer(2), answer(1)] == [1, 2, 1]
    assert len(list((tmp_path / "cache/compile/kernels").iterdir())) == 2
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "answer.cpp"))  # a file, so nothing can be made in it
    assert answer(3) == 3

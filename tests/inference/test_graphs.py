"""Decoding with CUDA graphs. On a CPU, a stand-in records the operators, and replays them without Python."""

import collections
import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import truestep
from tests.inference.test_engine import load, prompts
from tests.support.ranks import ON_CUDA
from truestep.engines.device_traits import TRAITS
from truestep.inference.decoding import cache, graphs
from truestep.inference.decoding.sampling import Request, Sampler

pytestmark = pytest.mark.gpu


class Operators(TorchDispatchMode):
    """Gives `see` each operator with its arguments and its result."""

    def __init__(self, see):
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "truestep":  # a graph holds the kernels inside it
            with self:
                return cache._attend(*args)
        result = function(*args, **kwargs or {})
        self.see(function, args, kwargs or {}, result)
        return result


class CpuGraph(list):
    def replay(self):
        for function, args, kwargs, stored in self:
            for old, new in zip(tree_leaves(stored), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def refusing_to_wait():
    def see(function, *_):
        if function.name() in ("aten::_local_scalar_dense", "aten::nonzero"):
            raise RuntimeError("called a synchronizing CUDA operation")

    with Operators(see):
        yield


@pytest.fixture
def counts(monkeypatch):
    """Of recordings and replays."""
    counts = collections.Counter()
    if not torch.cuda.is_available():
        monkeypatch.setitem(TRAITS, "cpu", TRAITS["cuda"])
        monkeypatch.setattr(torch.cuda, "CUDAGraph", CpuGraph)
        monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_, **__: Operators(lambda *call: graph.append(call)))
        monkeypatch.setattr("truestep.inference.decoding.graphs._stream_of", lambda _: None)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        monkeypatch.setattr("truestep.inference.decoding.graphs._host_waits_refused", refusing_to_wait)
        monkeypatch.setattr("truestep.kernels.few_rows._kernel", lambda: None)
    for owner, name in ((torch.cuda, "graph"), (torch.cuda.CUDAGraph, "replay")):

        def counted(*args, name=name, call=getattr(owner, name), **kwargs):  # noqa: B008
            counts[name] += 1
            return call(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)
    monkeypatch.setattr(cache, "_SHORTEST_REACH", 32)
    return counts


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_neox"])
def test_replayed_steps_equal_transformers_as_rows_end_and_keys_grow(tiny_model, counts, name):
    engine = truestep.init_inference(tiny_model(name))
    if engine.device.type == "cuda" and name == "llama":
        engine.compile()
    reference, inputs = load(tiny_model(name)).to(engine.device), prompts([3, 11, 7, 2, 20], engine.device)
    options = {"max_new_tokens": 60, "eos_token_id": -1}
    free = reference.generate(**inputs, **options)
    options["eos_token_id"] = free[1, 29].item()
    assert torch.equal(engine.generate(**inputs, **options), reference.generate(**inputs, **options))
    assert 3 <= counts["graph"] <= 6  # keys of 32, 64 and all
    assert counts["replay"] >= 45


def test_the_penalty_and_the_least_length_take_all_rows_at_once_and_do_not_wait():
    device, calls = "cuda" if ON_CUDA else "cpu", []
    sampler = Sampler(frozenset([1, 2]), repetition_penalty=2.0, min_new_tokens=1)
    for copies in (1, 5):
        requests = [Request(0, [3], 9), Request(1, [0, 4], 9, tokens=[4, 1])] * copies
        logits = torch.tensor([[-8.0, 2, 3, 4, 6]] * len(requests), device=device)
        calls.append([])
        with graphs._host_waits_refused() if ON_CUDA else Operators(lambda function, *_: calls[-1].append(function)):
            sampler._discourage(requests, logits)
        assert logits.tolist() == [[-8, -torch.inf, -torch.inf, 2, 6], [-16, 1, 3, 4, 3]] * copies
    assert calls[0] == calls[1]


def test_a_model_that_waits_for_the_device_is_not_recorded(tiny_model, counts, capsys):
    model = load(tiny_model("llama"))
    model.model.norm.register_forward_hook(lambda _, __, output: output * (output.sum().item() != 1e9))
    engine = truestep.init_inference(model)
    inputs = prompts([4, 9], engine.device)
    assert torch.equal(engine.generate(**inputs, max_new_tokens=9), model.generate(**inputs, max_new_tokens=9))
    assert not counts["graph"]
    assert capsys.readouterr().err.count("Decoding without CUDA graphs") == 1

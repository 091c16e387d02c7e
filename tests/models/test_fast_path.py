"""Packs, the chunked head and the start-up check, against transformers and plain PyTorch."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from tests.support.ranks import run_ranks
from tests.support.reference import with_gradients
from truestep import Layout
from truestep.compile.compiler import Compiler
from truestep.data.example import Example
from truestep.errors import UsageError
from truestep.kernels import lm_head
from truestep.models.forward.check import Check, tolerance
from truestep.models.forward.dropout import ExampleDropout
from truestep.models.forward.next_token import NextTokenPath
from truestep.models.forward.probe import choose_path
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.models.loading import load_config, load_model

pytestmark = pytest.mark.quick


def test_dropout_of_unknown_rows_keeps_the_mean_and_follows_torchs_seed():
    dropout, ones = ExampleDropout(0.1), torch.ones(200_000)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)
    assert not torch.equal(first, second)
    assert [first.mean(), (first == 0).float().mean()] == pytest.approx([1, 0.1], abs=3e-3)
    assert torch.equal(dropout.eval()(ones), ones)


@pytest.mark.parametrize("rule", [lm_head.LogitRule(), lm_head.LogitRule(0.5, 1.5)])
@pytest.mark.parametrize("tokens", [0, 11])
def test_the_chunked_head_equals_cross_entropy_on_full_logits(monkeypatch, rule, tokens):
    monkeypatch.setitem(lm_head._CHUNK_LOGITS, "cpu", 4 * 13)
    torch.manual_seed(0)
    head, hidden, targets = (
        lm_head.ChunkedHead(5, 13),
        torch.randn(tokens, 5, requires_grad=True),
        torch.randint(13, (tokens,)),
    )
    logits = head(hidden) * rule.scale
    expected = cross_entropy(1.5 * (logits / 1.5).tanh() if rule.softcap else logits, targets, reduction="sum")
    inputs = [hidden, head.weight, head.bias]
    torch.testing.assert_close(with_gradients(head(hidden, targets, rule), inputs), with_gradients(expected, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [lm_head.LogitRule(), lm_head.LogitRule(0.5, 1.5, smoothing=0.1)])
def test_the_compiled_head_equals_it_too_with_one_graph_for_all_lengths(monkeypatch, rule):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    monkeypatch.setitem(lm_head._CHUNK_LOGITS, device.type, 16 * 200)
    monkeypatch.setattr(lm_head, "_LEAST_COMPILED", 0)
    compiler = Compiler(Layout(compile="inductor" if device.type == "cuda" else "aot_eager"), device, print)
    torch.manual_seed(0)
    head = lm_head.ChunkedHead(8, 200, device=device)
    for tokens in (45, 23):
        hidden = torch.randn(tokens, 8, device=device, requires_grad=True)
        targets, inputs = torch.randint(200, (tokens,), device=device), [hidden, head.weight, head.bias]
        logits = head(hidden) * rule.scale
        logits = 1.5 * (logits / 1.5).tanh() if rule.softcap else logits
        expected = cross_entropy(logits, targets, reduction="sum", label_smoothing=rule.smoothing)
        with torch.autocast(device.type, torch.bfloat16):
            loss = head(hidden, targets, dataclasses.replace(rule, compiler=compiler))
        for found, right in zip(with_gradients(loss, inputs), with_gradients(expected, inputs), strict=True):
            assert (found - right).norm() <= 1e-2 * right.norm()
    compiler.close()
    assert (compiler.report()["graphs"], compiler.report()["graph_breaks"]) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-3, 1, 300])
def test_the_heads_fp16_gradient_neither_overflows_nor_vanishes(size):
    """At the largest size the summed gradient is beyond fp16, and the mean is well inside it."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    head, targets = lm_head.ChunkedHead(8, 50, device=device), torch.zeros(600, dtype=torch.long, device=device)
    head.weight.data /= max(size, 1)
    hidden = (size * (1 + torch.rand(600, 8, device=device))).requires_grad_()
    expected = torch.autograd.grad(cross_entropy(head(hidden), targets), [hidden, head.weight])
    with torch.autocast(device, torch.float16):
        loss = head(hidden, targets, lm_head.LogitRule()) / 600
    for found, right in zip(torch.autograd.grad(loss, [hidden, head.weight]), expected, strict=True):
        assert (found - right).norm() <= 2e-3 * right.norm()


def tolerance_after(statement):
    exec(statement)
    return tolerance(torch.float32, torch.device("cuda"))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("", 1e-4),
        ("torch.backends.fp32_precision = 'tf32'", 1e-2),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", 1e-2),
        ("torch.backends.cuda.matmul.allow_tf32 = True", 1e-2),
        ("torch.set_float32_matmul_precision('high')", 1e-2),
    ],
)
def test_the_check_knows_of_tf32_however_it_was_set(statement, expected):
    assert run_ranks(1, tolerance_after, statement) == [expected]


def test_sdpa_is_refused_where_it_would_drop_a_soft_cap(tiny_model):
    name = str(tiny_model("gemma2"))
    assert load_model(name, load_config(name), LANGUAGE_MODEL)[0].config._attn_implementation == "eager"
    with pytest.raises(UsageError, match="soft cap"):
        load_model(name, load_config(name), LANGUAGE_MODEL, attention="sdpa")


def fastest_path(model, max_length=64):
    path, cpu, notices = NextTokenPath(model.eval(), max_length), torch.device("cpu"), []
    compiler = Compiler(Layout(compile="off"), cpu, print)
    choose_path(path, Check(model, compiler, cpu, torch.float32, notices.append), packing=True)
    return path, notices


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_packed_example_sees_nothing_of_its_neighbour(tiny_model, implementation, use_cache):
    options = {"attn_implementation": implementation, "use_cache": use_cache}
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama"), **options)
    b = np.arange(20, 27)
    alone = model(torch.tensor(b)[None]).logits[0, :-1]
    path, _ = fastest_path(model)
    for a in (np.arange(5, 9), np.arange(50, 54)):
        batch = path.collate([Example(a, a), Example(b, b)])
        assert batch["inputs"]["input_ids"].shape == (1, 11)
        assert batch["targets"].tolist() == [*a[1:], *b[1:]]  # A's last token does not predict B's first
        torch.testing.assert_close(path.logits(batch)[3:], alone)


def test_a_window_that_only_the_mask_knows_is_caught(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("mistral", sliding_window=40))
    for layer in model.model.layers:  # the attention function is no longer told of it
        layer.self_attn.config = type("Config", (), {"__getattr__": without_window(model.config)})()
    assert fastest_path(model, max_length=39)[0].shape.packed
    model.set_attn_implementation("sdpa")
    path, notices = fastest_path(model, max_length=64)
    assert not path.shape.packed
    assert notices[0].startswith("Not packing")


def without_window(config):
    return lambda self, name: None if name == "sliding_window" else getattr(config, name)


def test_an_unknown_soft_cap_is_caught_though_the_logits_are_small(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama"))
    model.register_forward_hook(lambda _, __, output: type(output)(logits=200 * (output.logits / 200).tanh()))
    path, notices = fastest_path(model)
    assert (path.shortcut, path.shape.packed) == ("own", True)
    assert "full logits" in notices[0]

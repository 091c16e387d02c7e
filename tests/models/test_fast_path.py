"""Packed attention, the chunked head and the start-up check, against transformers and plain PyTorch."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from truestep.data.example import Example
from truestep.models import attention, cuda_attention, lm_head
from truestep.models.dropout import CpuDropout
from truestep.models.paths import Path
from truestep.models.probe import choose_path
from truestep.models.segment_attention import segment_attention

LENGTHS = [5, 1, 12]
BOUNDS = torch.tensor([0, 5, 6, 18], dtype=torch.int32)


def dense_attention(query, key, value, *, causal, window=0, softcap=0.0):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.4
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    owner, place = torch.arange(3).repeat_interleave(torch.tensor(LENGTHS)), torch.arange(18)
    distance = place[:, None] - place
    visible = (owner[:, None] == owner) & (distance.abs() < (window or 99)) & ((distance >= 0) | (not causal))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible.to(query.device), -torch.inf).softmax(-1), value)


def heads(shared, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(18, count, 8, device=device, dtype=dtype, requires_grad=True) for count in (4, shared, shared)]


def with_gradients(output, inputs):
    weights = torch.linspace(-1, 1, output.numel(), device=output.device).view_as(output)
    return [output, *torch.autograd.grad((output * weights).sum(), inputs)]


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [4, 2])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("rules", [{}, {"window": 4}, {"softcap": 1.5}, {"window": 4, "softcap": 1.5}], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
def test_packed_attention_equals_dense_masked_attention(shared, causal, rules, dtype, tolerance):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = heads(shared, device, dtype)
    found, _ = attention.packed_attention(
        None,
        *(tensor.transpose(0, 1)[None] for tensor in inputs),
        None,
        scaling=0.4,
        cu_seq_lens_q=BOUNDS.to(device),
        max_length_q=12,
        is_causal=causal,
        sliding_window=rules.get("window"),
        softcap=rules.get("softcap"),
    )
    expected = dense_attention(*(tensor.float() for tensor in inputs), causal=causal, **rules)
    torch.testing.assert_close(
        with_gradients(found[0].float(), inputs), with_gradients(expected, inputs), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("kernel", [cuda_attention.flash_varlen, cuda_attention.efficient_varlen])
def test_the_cuda_kernels_are_called_as_their_schemas_ask(kernel):
    """Shapes only, compiled, forward and backward. The values are checked on a GPU, by the test above."""
    inputs = heads(2, "meta", torch.bfloat16)
    output = torch.compile(kernel, backend="aot_eager", fullgraph=True)(
        *inputs, BOUNDS.to("meta"), 12, 0.4, True, 0, 0.1
    )
    assert [tensor.shape for tensor in with_gradients(output, inputs)] == [tensor.shape for tensor in [output, *inputs]]
    assert output.shape == (18, 4, 8)


def test_attention_dropout_drops_at_its_rate_and_has_the_matching_gradient():
    query, key, _ = heads(2)
    value = torch.eye(18)[:, None].repeat(1, 2, 1).requires_grad_()  # so the output is the weights themselves
    dropped = segment_attention(query, key, value, BOUNDS, scale=0.4, causal=False, dropout=0.25)
    whole = dense_attention(query, key, value, causal=False)
    assert (dropped[whole > 0] == 0).float().mean() == pytest.approx(0.25, abs=0.05)
    expected = whole * (dropped != 0) / 0.75
    torch.testing.assert_close(with_gradients(dropped, [query, key]), with_gradients(expected, [query, key]))


def test_cpu_dropout_keeps_the_mean_and_follows_torchs_seed():
    dropout, ones = CpuDropout(0.1), torch.ones(200_000)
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


def fastest_path(model, max_length=64):
    path = Path(model.eval(), 0, max_length)
    with torch.no_grad():
        notices = choose_path(
            path, lambda run: run(), torch.device("cpu"), torch.float32, classifier=False, packing=True
        )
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
        torch.testing.assert_close(path.token_logits(batch)[3:], alone)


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
    assert (path.head, path.shape.packed) == ("own", True)
    assert "full logits" in notices[0]

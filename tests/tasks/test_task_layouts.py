"""Tagging and sequence to sequence on each engine, against the plain PyTorch reference."""

import functools
import types

import pytest
import safetensors.torch
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.jobs import flags
from tests.support.ranks import ON_CUDA, run_ranks
from tests.support.reference import with_gradients
from tests.support.words import PAIRED, ZERO3, assert_exact, job, load, pairs, save_model, sentences
from truestep.cli.verify import build_parser
from truestep.config.resolve import resolve_job
from truestep.engines.hardware import to_device
from truestep.tasks.seq2seq.attention import fold, folded_attention
from truestep.tools import worker
from truestep.tools.verify.compare import verify
from truestep.tools.verify.plan import make_plan

pytestmark = pytest.mark.gpu

FEW, CUT, PADDED = {"per_device_train_batch_size": 2}, {"micro_batch_tokens": 60}, {"packing": False, "packed": False}
RECOMPUTED = {"gradient_checkpointing": True}
CASES = {
    "bert-ddp-compiled": {"ranks": 2, "compile": "eager", **CUT},
    "bert-zero3-then-zero1": {"ranks": 2, **ZERO3, **FEW, **RECOMPUTED, "resumed_on": {"zero_stage": 1}},
    "bert-fsdp-lora": {"ranks": 2, "engine": "fsdp", "lora_r": 2},
    "roberta-zero2-padded": {"ranks": 3, "zero_stage": 2, **PADDED},
    "distilbert-lora": {"lora_r": 2},
    "llama-offload": {"zero_stage": 2, "offload_optimizer_device": "cpu"},
    "mpnet-unpackable": {"packed": False},
    "t5-compiled": {"compile": "eager"},
    "t5-zero3-then-torch": {"ranks": 2, **ZERO3, **CUT, **RECOMPUTED, "resumed_on": {}},
    "t5-fsdp-padded": {"ranks": 2, "engine": "fsdp", **PADDED},
    "t5-zero3-lora": {"ranks": 2, **ZERO3, "lora_r": 2},
    "bart-fsdp-then-zero1": {"ranks": 2, "engine": "fsdp", **FEW, **RECOMPUTED, "resumed_on": {"zero_stage": 1}},
    "bart-zero2-lora-padded": {"ranks": 2, "zero_stage": 2, "lora_r": 2, **PADDED},
    "mbart-ddp": {"ranks": 3},
    "marian-zero0": {"zero_stage": 0},
    "umt5-unpackable": {"packed": False},
}


def model_and_rows(tmp_path, architecture, **changes):
    if architecture in PAIRED:
        return save_model(tmp_path / "model", architecture, **changes), pairs
    tags = ["ADJ", "NOUN", "VERB"]  # whose scores need no extra
    folder = save_model(tmp_path / "model", architecture, id2label=dict(enumerate(tags)), **changes)
    return folder, functools.partial(sentences, tags=tags)


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("case", CASES)
def test_each_layout_takes_the_references_steps(tmp_path, case):
    assert_exact(tmp_path, *model_and_rows(tmp_path, case.partition("-")[0]), **CASES[case])


@pytest.mark.parametrize("architecture", ["bert", "t5", "bart"])
def test_verify_agrees_with_dropout(tmp_path, capsys, architecture):
    folder, make = model_and_rows(tmp_path, architecture, dropout=0.1)
    settings = job(tmp_path, folder, make(15), make(5, seed=1), max_steps=2, compile="off", mixed_precision="no")
    resolved = resolve_job(build_parser().parse(flags(**settings))[0], None)
    rows, cause = verify(
        make_plan(resolved, None, tmp_path), lambda n, *rest: run_ranks(n, worker.call, *rest)[0], print
    )
    assert cause is None and all(row.agrees for row in rows)
    assert ("switched off" in capsys.readouterr().out) == ON_CUDA


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("kind", ["encoder", "decoder", "cross"])
@pytest.mark.parametrize("dropout", [0.0, 1e-9])  # which takes another kernel, and drops nothing
def test_folded_attention_is_each_examples_own(dtype, tolerance, kind, dropout):
    sources, targets, device = [3, 9, 1, 4, 4, 8], [5, 1, 2, 7, 6, 3], torch.device("cuda" if ON_CUDA else "cpu")
    asking, asked = (sources if kind == "encoder" else targets), (targets if kind == "decoder" else sources)
    torch.manual_seed(0)
    inputs = [torch.randn(1, 2, sum(own), 8, device=device, requires_grad=True) for own in (asking, asked, asked)]
    folds = dict(zip(["source_fold", "target_fold"], to_device(fold(sources, targets), device), strict=True))
    folds["target_fold"] = None if kind == "encoder" else folds["target_fold"]
    module = types.SimpleNamespace(is_causal=kind == "decoder")
    found, _ = folded_attention(module, *(each.to(dtype) for each in inputs), None, dropout, **folds)
    alone = zip(*(each.split(own, 2) for each, own in zip(inputs, (asking, asked, asked), strict=True)), strict=True)
    expected = torch.cat([scaled_dot_product_attention(*own, is_causal=module.is_causal) for own in alone], 2)
    results = (with_gradients(output, inputs) for output in (found.float(), expected.transpose(1, 2).contiguous()))
    for own, theirs in zip(*results, strict=True):
        torch.testing.assert_close(own, theirs, atol=tolerance, rtol=0)


def test_a_t5_with_a_head_of_its_own_keeps_it_under_zero_3(tmp_path):
    """As Flan-T5 has."""
    folder = save_model(tmp_path / "model", "t5", tie_word_embeddings=False, feed_forward_proj="gated-gelu")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = torch.randn_like(weights["shared.weight"]) / 5
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert torch.equal(load(folder).lm_head.weight, weights["lm_head.weight"])
    assert_exact(tmp_path, folder, pairs, ranks=2, **ZERO3)

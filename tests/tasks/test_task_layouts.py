"""Tagging and sequence to sequence on each engine, against the plain PyTorch reference."""

import pytest
import safetensors.torch
import torch

from tests.support.words import ZERO3, assert_exact, load, pairs, save_model, sentences

pytestmark = pytest.mark.gpu

FEW, CUT, PADDED = {"per_device_train_batch_size": 2}, {"micro_batch_tokens": 60}, {"packing": False, "packed": False}
RECOMPUTED = {"gradient_checkpointing": True}
CASES = {
    "bert-ddp-compiled": {"ranks": 2, "compile": "aot_eager", **CUT},
    "bert-zero3-then-zero1": {"ranks": 2, **ZERO3, **FEW, **RECOMPUTED, "resumed_on": {"zero_stage": 1}},
    "bert-fsdp-lora": {"ranks": 2, "engine": "fsdp", "lora_r": 2},
    "roberta-zero2-padded": {"ranks": 3, "zero_stage": 2, **PADDED},
    "distilbert-lora": {"lora_r": 2},
    "llama-zero0": {"zero_stage": 0},
    "mpnet-unpackable": {"packed": False},
    "t5-compiled": {"compile": "eager"},
    "t5-zero3-then-torch": {"ranks": 2, **ZERO3, **CUT, **RECOMPUTED, "resumed_on": {}},
    "t5-fsdp-padded": {"ranks": 2, "engine": "fsdp", **PADDED},
    "t5-zero3-lora": {"ranks": 2, **ZERO3, "lora_r": 2},
    "bart-fsdp-then-zero1": {"ranks": 2, "engine": "fsdp", **FEW, **RECOMPUTED, "resumed_on": {"zero_stage": 1}},
    "bart-zero2-lora-padded": {"ranks": 2, "zero_stage": 2, "lora_r": 2, **PADDED},
    "mbart-ddp": {"ranks": 3},
    "marian-whole": {},
    "umt5-unpackable": {"packed": False},
}


@pytest.mark.parametrize("case", CASES)
def test_each_layout_takes_the_references_steps(tmp_path, case):
    folder = save_model(tmp_path / "model", case.partition("-")[0])
    assert_exact(tmp_path, folder, pairs if load(folder).config.is_encoder_decoder else sentences, **CASES[case])


def test_a_t5_with_a_head_of_its_own_keeps_it_under_zero_3(tmp_path):
    """As Flan-T5 has."""
    folder = save_model(tmp_path / "model", "t5", tie_word_embeddings=False, feed_forward_proj="gated-gelu")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = torch.randn_like(weights["shared.weight"]) / 5
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert torch.equal(load(folder).lm_head.weight, weights["lm_head.weight"])
    assert_exact(tmp_path, folder, pairs, ranks=2, **ZERO3)

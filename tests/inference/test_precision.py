"""The type that a model computes in by default."""

import peft
import pytest
import torch
import transformers

import truestep
from tests.support.jobs import train
from tests.support.models import token_rows, write_rows
from tests.support.ranks import ON_CUDA, run_ranks
from truestep.cli.main import main
from truestep.inference.loading import open_model

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("precision")
    job = {"model_name_or_path": tiny_model("llama"), "train_file": write_rows(folder / "rows.jsonl", token_rows(2))}
    train(**job, output_dir=folder / "run", max_steps=1, mixed_precision="bf16")
    return folder / "run"


def loaded(folder, dtype=None, device=GPU):
    """A model stays on the CPU until it is placed, so the choice needs no GPU."""
    notices = []
    with open_model(str(folder), False, notices.append) as source:
        model = source.model(dtype, device)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    return model.dtype, " ".join(notices)


@pytest.mark.quick
def test_a_gpu_gets_the_runs_precision_from_wherever_its_model_is(run, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    exported = tmp_path / "exported"
    assert main(["export", str(run), "--output_dir", str(exported)]) == 0
    for folder in (run, run / "checkpoint-1", exported):
        dtype, notices = loaded(folder)
        assert dtype == torch.bfloat16 and "computes in bf16" in notices
    assert loaded(run, device=CPU) == loaded(run, torch.float32) == loaded(tiny_model("llama")) == (torch.float32, "")
    (exported / "README.md").write_text("---\n[not yaml\n---\n")
    assert loaded(exported) == (torch.float32, "")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    dtype, notices = loaded(run)
    assert dtype == torch.float32 and "this GPU lacks" in notices


def test_an_adapter_in_16_bits_keeps_its_positions_exact(tmp_path, tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama"))
    peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    assert loaded(tmp_path, torch.bfloat16)[0] == torch.bfloat16


def type_of_logits(folder):
    return truestep.init_inference(folder)(torch.tensor([[4, 5]])).logits.dtype


@pytest.mark.gpu
def test_the_engine_computes_in_it(run):
    assert run_ranks(1, type_of_logits, run) == [torch.bfloat16 if ON_CUDA else torch.float32]

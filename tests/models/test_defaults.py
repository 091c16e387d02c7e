"""Without an option, a model is trained, scored and exported rightly, or the run is refused."""

import peft
import pytest
import torch
import transformers

import truestep
from tests.support.jobs import read_json, train
from tests.support.models import token_rows, write_rows
from tests.support.ranks import run_ranks
from truestep.cli.main import main

IDS = torch.arange(4, 20)[None]


def logits_of(model):
    with torch.no_grad():
        return model(IDS).logits


def served_logits(run):
    return logits_of(truestep.init_inference(run, dtype="float32"))


@pytest.mark.parametrize(
    ("architecture", "precision", "kind"), [("llama", "no", "nf4"), ("gpt2", "bf16", "nf4"), ("llama", "no", "fp4")]
)
def test_a_merge_after_qlora_is_the_model_that_was_trained(tmp_path, tiny_model, architecture, precision, kind):
    wide = {"n_embd": 64, "n_head": 4} if architecture == "gpt2" else {"hidden_size": 192, "intermediate_size": 64}
    base, run, dtype = (
        tiny_model(architecture, **wide),
        tmp_path / "run",
        {"no": torch.float32, "bf16": torch.bfloat16}[precision],
    )
    job = {"train_file": write_rows(tmp_path / "rows.jsonl", token_rows(4)), "lora_r": 2, "learning_rate": 0.02}
    train(**job, model_name_or_path=base, load_in_4bit=True, mixed_precision=precision, max_steps=2, output_dir=run)
    for file in run.rglob("base_config.json") if kind != "nf4" else ():  # as a script's own quantization leaves it
        file.write_text(file.read_text().replace("nf4", kind))
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=bits, dtype=dtype, device_map="cpu"
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel rounds to bf16
    for parameter in model.parameters():
        if hasattr(parameter, "quant_state"):
            parameter.quant_state.dtype = torch.float32
        else:
            parameter.data = parameter.data.float()
    expected = logits_of(peft.PeftModel.from_pretrained(model, run))
    if kind == "nf4":
        assert run_ranks(1, main, ["export", str(run), "--merge", "--output_dir", str(tmp_path / "merged")]) == [0]
        merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
        torch.testing.assert_close(logits_of(merged), expected, atol=1e-4 if precision == "no" else 0.04, rtol=0)
        assert "quantization_config" not in read_json(tmp_path / "merged/config.json")
    torch.testing.assert_close(run_ranks(1, served_logits, run)[0], expected, atol=1e-4, rtol=0)

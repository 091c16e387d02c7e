"""Loading a rank's own rows, and merging from the disk, against transformers and peft."""

import math

import peft
import pytest
import torch
import transformers

from tests.support.reference import assert_same_weights, load
from truestep.models import loading
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.tools.export import merge_adapter


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("architecture", ["llama", "mixtral", "gpt2"])
def test_a_rank_holds_its_own_rows_and_no_others(tiny_model, architecture):
    folder = str(tiny_model(architecture))
    whole = dict(load(folder, classifier=False).named_parameters())
    for rank in range(4):
        model, new = loading.load_model(folder, loading.load_config(folder), LANGUAGE_MODEL, own_rows=(rank, 4))
        assert not new and dict(model.named_parameters()).keys() == whole.keys()
        for name, parameter in model.named_parameters():
            expected, rows = whole[name].detach().clone(), math.ceil(len(parameter) / 4)
            if parameter.dim() > 1:
                expected[: rank * rows] = expected[(rank + 1) * rows :] = 0
            assert torch.equal(parameter, expected), name
    assert_same_weights(dict(load(folder, classifier=False).named_parameters()), whole, tolerance=0)


@pytest.mark.parametrize(("architecture", "options"), [("llama", {"use_dora": True}), ("mixtral", {}), ("gpt2", {})])
def test_a_merge_from_the_disk_is_pefts_own(tmp_path, tiny_model, monkeypatch, architecture, options):
    monkeypatch.setattr("truestep.models.large.streaming._SEGMENT_BYTES", 2**14)
    monkeypatch.setattr("truestep.checkpoint.export.SHARD_BYTES", 2**14)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False, **options
    )
    model = peft.get_peft_model(load(tiny_model(architecture), classifier=False), config)
    model.save_pretrained(tmp_path / "adapter")
    merge_adapter(tmp_path / "adapter", tmp_path / "merged", torch.float32, False, print)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same_weights(merged.state_dict(), model.merge_and_unload().state_dict(), tolerance=1e-6)
    assert (tmp_path / "merged/model.safetensors.index.json").exists()

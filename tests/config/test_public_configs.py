"""Each public DeepSpeed config trains a tiny model on two ranks, or is refused with its reason."""

import math
import os
from pathlib import Path

import pytest

from tests.support.jobs import read_steps, try_train
from tests.support.models import token_rows, write_rows

SHARED = Path(os.environ.get("TRUESTEP_SHARED", Path(__file__).parents[3] / "shared")).absolute()
CONFIGS = sorted(SHARED.glob("configs/deepspeed/*.json"))
REFUSED = {
    "lamb_config_seq128": "sparse_attention in {} cannot be used: DeepSpeed has removed it",
    "onebitadam": "optimizer.type in {} is OnebitAdam, which DeepSpeed has removed",
    "nvme_aio": "needs a drive that this machine lacks",
}


@pytest.mark.skipif(not CONFIGS, reason="needs the shared folder")
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_it_trains_or_says_why_not(config, tiny_model, tmp_path):
    code, output = try_train(
        2,
        model_name_or_path=tiny_model("llama", num_hidden_layers=1),
        train_file=write_rows(tmp_path / "rows.jsonl", token_rows(6, longest=20)),
        output_dir=tmp_path / "run",
        deepspeed=config,
        max_steps=4,
        mixed_precision=None,
        compile=None,
    )
    if reason := next((reason for name, reason in REFUSED.items() if name in config.name), None):
        assert code == 2 and reason.format(config.name) in output
        return
    assert code == 0, output[-6000:]
    steps = read_steps(tmp_path / "run")
    assert len(steps) == 4
    assert all(math.isfinite(step["loss"]) and step["grad_norm"] > 0 for step in steps)
    assert steps[-1]["learning_rate"] > 0

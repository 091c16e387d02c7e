"""What `train` gives back."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from truestep.checkpoint.files import read_json_lines
from truestep.config.job import Job, TokenizerSettings
from truestep.loop.record.own_files import METRICS
from truestep.models import loading
from truestep.models.kinds import kind_of
from truestep.models.starting_point import starting_point


@dataclasses.dataclass(frozen=True)
class TrainResult:
    model: Any = dataclasses.field(repr=False)  # of transformers or PEFT, on the CPU and in evaluation mode
    tokenizer: Any = dataclasses.field(repr=False)
    metrics: dict[str, Any]
    output_dir: Path


def result_of(job: Job, summary: Mapping[str, Any], given_model: Any) -> TrainResult:
    """The model is read from the run's folder, so it has nothing of the engine, and is the same on every layout."""
    folder = Path(summary["output_dir"])
    metrics = {
        name: math.nan if x is None else x for name, x in summary.items() if name not in ("output_dir", "notices")
    }
    if not job.run.do_train:
        start = starting_point(job.model, job.loaded, job.tokenizer)
        return TrainResult(_load(start, job) if given_model is None else given_model, start.tokenizer, metrics, folder)
    losses = [line["loss"] for line in read_json_lines(folder / METRICS) if line.get("loss") is not None]
    metrics |= {"train_loss": statistics.fmean(losses)} if losses else {}
    trust = job.model.trust_remote_code
    start = starting_point(TokenizerSettings(model_name_or_path=str(folder), trust_remote_code=trust))
    return TrainResult(_load(start, job), start.tokenizer, metrics, folder)


def _load(start: Any, job: Job) -> Any:
    config, adapter = start.config, start.adapter
    options: dict[str, Any] = {"trust_remote_code": job.model.trust_remote_code, "revision": start.revision}
    dtype = (config.dtype or torch.float32) if job.model.dtype == "auto" else getattr(torch, job.model.dtype)
    if kind := adapter.kind if adapter else kind_of(config):
        model, _ = loading.load_model(start.name, config, kind, dtype=dtype, **options)
    else:
        own_class = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        model = own_class.from_pretrained(start.name, dtype=dtype, **options)
    return (adapter.on(model) if adapter else model).eval()

"""The benchmarks' search for a peer's fastest way."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers

from benchmarks import search


@pytest.mark.quick
def test_a_host_that_slows_down_does_not_favour_the_first_way(monkeypatch):
    clock, costs = SimpleNamespace(now=0.0), {"micro=1": (8, 0.5), "micro=2": (4, 0.8), "micro=4": (2, 1.5)}

    def work(seconds):
        clock.now += seconds * (1 + clock.now / 10)

    def calls_of(way, _):
        calls, seconds = costs[way[0]]
        return [partial(work, seconds)] * calls

    monkeypatch.setattr(search, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    assert search.fastest(list(costs), calls_of)["best"] == "micro=4"


def test_every_way_that_the_search_tries_takes_the_same_step(tiny_model, tmp_path):
    rows = [{"input_ids": list(range(5, 5 + n)), "labels": [-100, *range(6, 5 + n)]} for n in (9, 3, 14, 4)]

    def padded(rows):
        def column(name, filler):
            return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)

        return {"input_ids": column("input_ids", 0), "labels": column("labels", -100)}

    def step(way, report=None):
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama"), use_cache=False)
        micro = search.micro_rows(way, len(rows))
        sizes = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": len(rows) // micro}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no", **sizes)
        peer = search.as_peer(
            transformers.Trainer, way, report, batch=len(rows), length=lambda row: len(row["input_ids"]),
            flat=lambda _: transformers.DataCollatorWithFlattening(),
        )  # fmt: skip
        (trainer := peer(model, arguments, padded, rows)).train()
        return float(trainer.pop_loss())

    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "SECONDS", 1e-9)  # one round
        step(["search"], lambda _, **result: found.update(result))
    assert len(found["trials"]) == 6  # micro-batches of 1, 2 and 4 rows, padded and flat
    assert [step(way.split(":")) for way in found["trials"]] == pytest.approx([step([])] * 6, rel=1e-5)

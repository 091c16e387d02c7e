"""One trainer on one job, which takes its steps when training.py says so: contenders.py JOB NAME FOLDER."""

import json
import os
import resource
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from jobs import JOBS, MNIST, length
from search import as_peer, micro_rows

STEPS = 100_000  # never reached; a long run, so that `--compile auto` tries


class Turns:
    """Called after each step. Between turns it blocks, and uses no CPU."""

    def __init__(self, folder):
        self.folder, self.left, self.is_chief = folder, 0, os.environ.get("RANK", "0") == "0"

    def __call__(self, loss, **counts):
        self.left -= 1
        if self.left > 0:
            return
        peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
        loss = torch.tensor(float(loss))
        if dist.is_initialized():
            dist.all_reduce(peak, dist.ReduceOp.MAX)
            dist.all_reduce(loss.div_(dist.get_world_size()))  # a peer gives each rank's own
        steps = torch.tensor(0)
        if self.is_chief:
            (self.folder / "done").write_text(json.dumps({"loss": float(loss), "peak_bytes": int(peak)} | counts))
            with (self.folder / "go").open("rb", buffering=0) as go:
                steps.fill_(go.read(1)[0])
        if dist.is_initialized():
            dist.broadcast(steps, 0)
        self.left = int(steps)
        if not self.left:
            os._exit(0)


def truesteps_steps(flags, options, folder, ranks=None):
    """Each step's metrics. `options` are a contender's: how to compile, and more flags."""
    from truestep.cli.train import build_parser
    from truestep.config.resolve import resolve_job
    from truestep.jobs.run import build_trial, open_job_context
    from truestep.loop.trainer import Trainer

    flags = [*flags, "--shuffle", "false", "--max_steps", STEPS, "--mixed_precision", "no", "--use_cpu"]
    flags += ["--output_dir", folder / "run", "--compile", options[0], *(f"--{option}" for option in options[1:])]
    resolved = resolve_job(build_parser().parse(list(map(str, flags)))[0], ranks)
    with open_job_context(resolved, stream=sys.stdout) as context:
        yield from Trainer(build_trial(resolved, context), context).steps()


def truestep(job, options, folder, turns):
    if not (data := job.data.flags):
        data = [folder / f"rows-{os.getpid()}.jsonl"]
        rows = job.rows(transformers.AutoTokenizer.from_pretrained(job.model))
        data[0].write_text("".join(json.dumps(row) + "\n" for row in rows))
    if "no_dropout" in options:  # of a BERT
        job.save_copy(folder / "model", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        job, options = replace(job, model=folder / "model"), [n for n in options if n != "no_dropout"]
    flags = ["--model_name_or_path", job.model, "--train_file", *data, "--global_batch_size", job.batch]
    flags += ["--max_seq_length", 8192] if job.layers else []
    flags += ["--zero_stage", 3] if job.zero3_ranks else []
    counts = Counter()
    for step, metrics in enumerate(truesteps_steps(flags, options, folder, job.zero3_ranks or None)):
        counts.update({name: metrics[name] for name in ("tokens", "computed_tokens") if step})
        turns(metrics["loss"], **counts)


def load(job):
    auto, head = getattr(transformers, job.data.auto_class), {"num_labels": job.data.labels} if job.data.labels else {}
    transformers.set_seed(42)
    model = auto.from_pretrained(job.model, dtype=torch.float32, ignore_mismatched_sizes=True, **head).train()
    model.config.use_cache = False  # also what lets transformers keep flattened examples apart
    return model


def batches(job, options):
    if job.data is MNIST:
        return job.rows(None), transformers.default_data_collator
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    padding = getattr(transformers, job.data.collator)
    return job.rows(tokenizer), transformers.DataCollatorWithFlattening() if "flat" in options else padding(tokenizer)


def arguments_of(job, options, folder):
    zero3 = {
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 2**24, "stage3_prefetch_bucket_size": 2**24},
        **dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"),
    }
    if job.zero3_ranks:
        start_deepspeed()
    micro = micro_rows(options, job.batch)
    return {
        "output_dir": str(folder / "run"),
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": micro_rows([], job.batch) // micro,
        "max_steps": STEPS,
        "learning_rate": 5e-5,
        "optim": "adamw_torch_fused",
        "train_sampling_strategy": "sequential",
        "torch_compile": "compile" in options,
        "gradient_checkpointing": "checkpointing" in options,
        "deepspeed": zero3 if job.zero3_ranks else None,
        "ddp_backend": "gloo" if job.zero3_ranks else None,
        "logging_steps": STEPS,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }


def train_peer(library, job, options, turns, flat, **given):
    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            turns(built.pop_loss())

    flat = flat if job.is_causal else None
    peer = as_peer(library, options, turns, batch=job.batch, length=length, flat=flat, trial_rows=job.most_rows)
    built = peer(load(job), **given, callbacks=[AfterStep()])
    built.train()


def trainer(job, options, folder, turns):
    arguments, (rows, collate) = transformers.TrainingArguments(**arguments_of(job, options, folder)), batches(job, [])
    given = {"args": arguments, "data_collator": collate, "train_dataset": rows}
    train_peer(transformers.Trainer, job, options, turns, lambda _: transformers.DataCollatorWithFlattening(), **given)


def for_sft_trainer(job, options, folder, **changes):
    import datasets
    import peft
    from trl import SFTConfig

    arguments = SFTConfig(**arguments_of(job, options, folder) | changes, bf16=False, use_cpu=True, max_length=None)
    given = {"args": arguments, "train_dataset": datasets.Dataset.from_list(batches(job, [])[0])}
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    return given | {"peft_config": lora if "lora" in options else None}


def trl(job, options, folder, turns):
    from trl import SFTTrainer

    given = for_sft_trainer(job, options, folder)
    train_peer(SFTTrainer, job, options, turns, partial(replace, padding_free=True), **given)


def after_each_log(turns):
    class AfterStep(transformers.TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            turns(logs["loss"])

    return [AfterStep()]


def script(job, options, folder, turns):
    """The script for TRL, with truestep's import."""
    from truestep.trl import SFTTrainer

    given = for_sft_trainer(job, options, folder, logging_steps=1)
    SFTTrainer(load(job), **given, callbacks=after_each_log(turns)).train()


def hf(job, options, folder, turns):
    """A plain script for Trainer, with truestep's import."""
    from truestep.hf import Trainer

    arguments = transformers.TrainingArguments(**arguments_of(job, options, folder) | {"logging_steps": 1})
    rows, collate = batches(job, options)
    Trainer(load(job), arguments, collate, rows, callbacks=after_each_log(turns)).train()


def lightning(job, options, folder, turns):
    import lightning as lit

    class Module(lit.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = load(job)

        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, outputs, *args):
            turns(outputs["loss"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 5e-5, weight_decay=0, fused=True)

        def on_before_optimizer_step(self, optimizer):  # Lightning's own clipping refuses a fused optimizer
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    rows, collate = batches(job, options)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loader = torch.utils.data.DataLoader(rows, job.batch, collate_fn=collate)
    lit.Trainer(accelerator="cpu", max_steps=STEPS, **quiet).fit(Module(), loader)


def start_deepspeed():
    import deepspeed

    if "RANK" not in os.environ:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it serves all-reduce, which ZeRO-3 hardly uses
    deepspeed.init_distributed(auto_mpi_discovery=False)
    return deepspeed


def deepspeed(job, options, folder, turns):
    library, ranks, model = start_deepspeed(), job.zero3_ranks or 1, load(job)
    config = {"train_batch_size": job.batch, "gradient_clipping": 1.0}
    config["zero_optimization"] = {"stage": 3 if job.zero3_ranks else 0, "reduce_bucket_size": 2**24}
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0, fused=True)
    engine, *_ = library.initialize(model=model, optimizer=optimizer, config=config)
    rows, collate = batches(job, options)
    size = job.batch // ranks
    for start in range(dist.get_rank() * size, len(rows), job.batch):
        loss = engine(**collate(rows[start : start + size])).loss
        engine.backward(loss)
        engine.step()
        turns(loss.detach())


if __name__ == "__main__":
    name, *chosen = sys.argv[2].split(":")
    run = {each.__name__: each for each in (truestep, hf, script, trainer, trl, lightning, deepspeed)}[name]
    job, own = JOBS[sys.argv[1]], Path(sys.argv[3])
    run(replace(job, model=str(own.parent / "model")) if job.layers else job, chosen, own, Turns(own))

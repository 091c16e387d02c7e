"""One trainer for preference.py, which takes its steps when that says so: preference_contenders.py JOB NAME FOLDER."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers
from contenders import STEPS, Turns, truesteps_steps
from preference_jobs import MODELS, TRL_OPTIONS, for_trl
from search import as_peer, micro_rows

RATE = 5e-6


def timed(function, found):
    def run(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        found["reference_seconds"] += time.perf_counter() - started
        return result

    return run


def truestep(model, job, options, folder, found, after_step):
    from truestep.config.cache import cache_dir
    from truestep.tasks.dpo.trial import DpoTrial

    # A cache without the reference's log-probabilities, and with any compiled code.
    (compiled := cache_dir("compile")).mkdir(parents=True, exist_ok=True)
    (folder / "compile").symlink_to(compiled)
    os.environ["TRUESTEP_CACHE"] = str(folder)
    DpoTrial._precompute_for_run = timed(DpoTrial._precompute_for_run, found)
    flags = ["--model_name_or_path", model, "--train_file", folder.parent / "rows.json"]
    flags += ["--global_batch_size", job["batch"], "--max_seq_length", job["max_length"], "--learning_rate", RATE]
    for metrics in truesteps_steps(flags, options, folder):
        found.setdefault("computed_tokens", []).append(metrics["computed_tokens"])
        after_step(metrics["loss"], metrics["tokens"])


def length(pair):
    return len(pair["prompt_ids"]) + max(len(pair["chosen_ids"]), len(pair["rejected_ids"]))


def for_dpo_trainer(job, options, folder):
    from trl import DPOConfig

    micro = micro_rows(options, job["batch"])
    arguments = DPOConfig(
        str(folder / "run"),
        model_init_kwargs={"dtype": torch.float32},
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=job["batch"] // micro,
        max_length=job["max_length"],
        learning_rate=RATE,
        max_steps=STEPS,
        logging_steps=1,
        precompute_ref_log_probs="precompute" in options,
        torch_compile="compile" in options,
        **TRL_OPTIONS | {"gradient_checkpointing": "checkpointing" in options},
    )
    return arguments, for_trl(json.loads((folder.parent / "rows.json").read_text()))


def script(model, job, options, folder, found, after_step):
    from truestep.tasks.dpo.trial import DpoTrial
    from truestep.trl import DPOTrainer

    class AfterStep(transformers.TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            after_step(logs["loss"], logs["num_tokens"] - sum(found["tokens"]))

    DpoTrial._precompute_for_run = timed(DpoTrial._precompute_for_run, found)
    arguments, rows = for_dpo_trainer(job, options, folder)
    DPOTrainer(model, args=arguments, train_dataset=rows, callbacks=[AfterStep()]).train()


def trl(model, job, options, folder, found, after_step):
    from trl import DPOTrainer

    class Counting(DPOTrainer):
        tokens = 0
        _precompute_ref_logps = timed(DPOTrainer._precompute_ref_logps, found)

        def training_step(self, model, inputs, *args):
            self.tokens += int(inputs["attention_mask"].sum())
            return super().training_step(model, inputs, *args)

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            after_step(built.pop_loss(), vars(built).pop("tokens"))

    arguments, rows = for_dpo_trainer(job, options, folder)
    peer = as_peer(Counting, options, Turns(folder), batch=job["batch"], length=length, trial_rows=min(job["batch"], 8))
    built = peer(model, args=arguments, train_dataset=rows, callbacks=[AfterStep()])
    built.train()


def main():
    (name, *options), folder = sys.argv[2].split(":"), Path(sys.argv[3])
    turns, found = Turns(folder), {"reference_seconds": 0.0, "tokens": []}

    def after_step(loss, tokens):
        found["tokens"].append(tokens)
        (folder / "found.json").write_text(json.dumps(found))
        turns(loss)

    job = json.loads((folder.parent / "job.json").read_text())
    {"truestep": truestep, "trl": trl, "script": script}[name](
        MODELS[sys.argv[1]], job, options, folder, found, after_step
    )


if __name__ == "__main__":
    main()

"""One trainer for rollouts.py, which takes its steps when that says so: rollout_contenders.py JOB NAME FOLDER."""

import functools
import json
import sys
from pathlib import Path

import transformers
from contenders import STEPS, Turns, truesteps_steps
from preference_jobs import TRL_OPTIONS
from rollouts import MODEL, TEACHER
from search import micro_rows


def mean_id(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


def truestep(distills, job, options, folder, turns):
    from truestep.tasks.rollouts import drawing

    drawing.Sampler = functools.partial(drawing.Sampler, min_new_tokens=job["length"])
    flags = ["--model_name_or_path", MODEL, "--train_file", folder.parent / "rows.json"]
    flags += ["--global_batch_size", job["batch"], "--max_completion_length", job["length"]]
    flags += ["--teacher_model_name_or_path", TEACHER] if distills else ["--reward_funcs", "__main__.mean_id"]
    for metrics in truesteps_steps(flags, options, folder):
        print({name: round(value, 2) for name, value in metrics.items() if name.endswith(("seconds", "tokens"))})
        turns(metrics["loss"])


def trl(distills, job, options, folder, turns):
    import datasets
    import trl

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            turns(0)

    completions, in_fp32 = job["batch"] * (1 if distills else 8), {"dtype": "float32"}
    micro = micro_rows(options, completions)
    settings = TRL_OPTIONS | {
        "model_init_kwargs": in_fp32,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": completions // micro,
        "gradient_checkpointing": "checkpointing" in options,
        "max_completion_length": job["length"],
        "generation_kwargs": {"min_new_tokens": job["length"]},
        "cache_implementation": "static" if "static" in options else None,
        "shuffle_dataset": False,
        "max_steps": STEPS,
    }
    settings |= {"use_transformers_continuous_batching": True} if "continuous" in options else {}
    rows = datasets.Dataset.from_list(json.loads((folder.parent / "rows.json").read_text()))
    given = {"train_dataset": rows, "callbacks": [AfterStep()]}
    if distills:
        arguments = trl.DistillationConfig(str(folder / "run"), teacher_model_init_kwargs=in_fp32, **settings)
        trl.DistillationTrainer(MODEL, teacher_model=TEACHER, args=arguments, **given).train()
    else:
        trl.GRPOTrainer(MODEL, mean_id, trl.GRPOConfig(str(folder / "run"), **settings), **given).train()


if __name__ == "__main__":
    (name, *chosen), own = sys.argv[2].split(":"), Path(sys.argv[3])
    stated = json.loads((own.parent / "job.json").read_text())
    {"truestep": truestep, "trl": trl}[name](sys.argv[1] == "distill", stated, chosen, own, Turns(own))

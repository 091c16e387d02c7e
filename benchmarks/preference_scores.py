"""A short run on the Alpaca pairs, by truestep or by TRL: the first ones in order, and scores on the last 100."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from preference_jobs import FILES, MODELS, TRL_OPTIONS, for_trl, read_rows

EVALUATED, BATCH, SCORER = 100, 8, "distilbert/distilgpt2"
TRAINED, RATES = {"dpo": 240, "reward": 120}, {"dpo": 5e-6, "reward": 5e-5}


def start(task, seed, folder):
    """Both trainers get the same new head."""
    if task == "dpo":
        return MODELS["alpaca"]
    transformers.set_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SCORER, num_labels=1)
    for part in (model, transformers.AutoTokenizer.from_pretrained(SCORER)):
        part.save_pretrained(folder / "start")
    return str(folder / "start")


def with_trl(task, seed, folder):
    import trl

    trainer, config = (trl.DPOTrainer, trl.DPOConfig) if task == "dpo" else (trl.RewardTrainer, trl.RewardConfig)
    options = {"learning_rate": RATES[task], "num_train_epochs": 1, "seed": seed, "max_length": 1024}
    options |= {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": 4}
    arguments = config(str(folder), model_init_kwargs={"dtype": torch.float32}, **options | TRL_OPTIONS)
    rows = read_rows("alpaca")
    data = {"train_dataset": for_trl(rows[: TRAINED[task]]), "eval_dataset": for_trl(rows[-EVALUATED:])}
    built = trainer(start(task, seed, folder), args=arguments, **data)
    built.train()
    built.evaluate()
    print(built.state.log_history[-1])


def with_truestep(task, seed, folder):
    (validation := folder / "validation.json").write_text(json.dumps(read_rows("alpaca")[-EVALUATED:]))
    flags = ["--task", task, "--model_name_or_path", start(task, seed, folder), "--output_dir", folder / "run"]
    flags += ["--train_file", FILES["alpaca"], "--max_train_samples", TRAINED[task]]
    flags += ["--validation_file", validation]
    flags += ["--learning_rate", RATES[task], "--num_train_epochs", 1, "--global_batch_size", BATCH]
    flags += ["--seed", seed, "--shuffle", "false", "--mixed_precision", "no"]
    subprocess.run([sys.executable, "-m", "truestep", "train", *map(str, flags)], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=RATES)
    parser.add_argument("trainer", choices=["truestep", "trl"])
    parser.add_argument("--seed", type=int, default=42)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        {"truestep": with_truestep, "trl": with_trl}[given.trainer](given.task, given.seed, Path(root))

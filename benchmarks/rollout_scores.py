"""examples/grpo on truestep and on TRL's GRPOTrainer, with one recipe: the held-out reward as training goes on."""

import argparse
import json
import os
import runpy
import tempfile
import time
from pathlib import Path

import yaml
from preference_jobs import TRL_OPTIONS

EXAMPLE = Path(__file__).parents[1] / "examples/grpo"
SUMS, RECIPE = runpy.run_path(str(EXAMPLE / "sums.py")), yaml.safe_load((EXAMPLE / "recipe.yaml").read_text())


def truestep(folder):
    import truestep

    data, flags = SUMS["splits"](), {name: value for name, value in RECIPE.items() if not name.endswith("_file")}
    flags |= {"output_dir": folder, "reward_funcs": SUMS["correct"], "report_to": "none"}
    truestep.train(train_data=data["train"], eval_data=data["test"], **flags)
    return list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))


def trl(folder):
    import datasets
    import torch
    from trl import GRPOConfig, GRPOTrainer

    others = ("model_name_or_path", "train_file", "validation_file", "output_dir", "reward_funcs", "global_batch_size")
    options = {name: value for name, value in RECIPE.items() if name not in others} | TRL_OPTIONS
    options |= {"per_device_train_batch_size": RECIPE["num_generations"], "per_device_eval_batch_size": 32}
    options |= {"gradient_accumulation_steps": RECIPE["global_batch_size"], "eval_strategy": "steps"}
    arguments = GRPOConfig(folder, model_init_kwargs={"dtype": torch.float32}, **options)
    data = map(datasets.Dataset.from_list, SUMS["splits"]().values())
    (trainer := GRPOTrainer(RECIPE["model_name_or_path"], SUMS["correct"], arguments, *data)).train()
    return trainer.state.log_history


def main():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", default=["truestep", "trl"])
    for name in parser.parse_args().trainers:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            lines = {"truestep": truestep, "trl": trl}[name](folder)
        held_out = {line["step"]: round(line["eval_reward"], 2) for line in lines if "eval_reward" in line}
        rewards = [round(line["reward"], 2) for line in lines if "reward" in line]
        print(f"{name}: {time.perf_counter() - started:.0f} s. Held out, by step: {held_out}. In training: {rewards}")


if __name__ == "__main__":
    main()

"""Draws docs/layouts.png: the loss of BERT on MRPC, with its default dropout, on three layouts."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from jobs import MRPC

LAYOUTS = {
    "1 process, padded": "--packing false --compile off",
    "DDP x 2, accumulation 2": "--num_processes 2 --gradient_accumulation_steps 2 --compile off",
    "ZeRO-3 x 2, compiled": "--num_processes 2 --zero_stage 3 --compile inductor",
}
RECIPE = "--model_name_or_path bert-base-cased --global_batch_size 8 --max_steps 50 --learning_rate 2e-5"


def losses(layout):
    with tempfile.TemporaryDirectory() as run:
        flags = [*f"{RECIPE} {layout} --use_cpu --output_dir {run} --train_file".split(), *map(str, MRPC.flags)]
        subprocess.run([sys.executable, "-m", "truestep", "train", *flags], check=True, stdout=subprocess.DEVNULL)
        return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def main():
    curves = np.array(list(map(losses, LAYOUTS.values())))
    steps, gap = np.arange(curves.shape[1]) + 1, np.abs(curves / curves[0] - 1).max()
    print(f"Largest relative difference: {gap:.1e}")
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for index, (label, marker) in enumerate(zip(LAYOUTS, "os^", strict=True)):
        axes.plot(steps, curves[index], marker=marker, markevery=(index, 3), linewidth=1, markersize=5, label=label)
    axes.set(xlabel="step", ylabel="loss", title=f"BERT on MRPC, with dropout. Largest relative difference: {gap:.0e}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=len(LAYOUTS))
    figure.savefig(Path(__file__).parents[1] / "docs/layouts.png", dpi=110)


if __name__ == "__main__":
    main()

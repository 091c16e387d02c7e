"""What a checkpoint of SmolLM2-135M costs the training loop, in truestep and in Hugging Face Trainer.

Each trainer repeats one short batch and saves after every fifth step. A save's cost is how much longer the loop takes
from the end of that step to the end of the second step after it, than over two steps with no save before them.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from jobs import SMOL

SAVES, PERIOD, TOKENS = 4, 5, 256
STEPS = PERIOD * (SAVES + 1)
ROW = {"input_ids": list(range(100, 100 + TOKENS)), "labels": list(range(100, 100 + TOKENS))}


class Meter:
    """When each step ends, and the process's memory, sampled every 5 ms."""

    def __init__(self):
        self.ends, self.peaks = [], [0]
        threading.Thread(target=self.sample, daemon=True).start()

    def sample(self):
        process = psutil.Process()
        while True:
            self.peaks[-1] = max(self.peaks[-1], process.memory_info().rss)
            time.sleep(0.005)

    def step(self):
        self.ends.append(time.perf_counter())
        self.peaks.append(0)

    def figures(self, pauses):
        saves = [PERIOD * count - 1 for count in range(1, SAVES + 1)]
        costs = [(self.ends[at + 2] - self.ends[at]) - (self.ends[at] - self.ends[at - 2]) for at in saves]
        added = [max(self.peaks[at + 1 : at + 3]) - max(self.peaks[at - 1 : at + 1]) for at in saves]
        return [statistics.median(values) for values in (pauses[:SAVES], costs, added)]


def truestep(folder):
    from truestep import Batch, Trainer
    from truestep.cli.train import build_parser
    from truestep.config.resolve import resolve_job
    from truestep.jobs.run import build_trial, open_job_context
    from truestep.loop.context import state_of

    (folder / "rows.jsonl").write_text(json.dumps(ROW) + "\n")
    flags = f"--model_name_or_path {SMOL} --train_file {folder}/rows.jsonl --output_dir {folder}/run --compile off"
    job, meter, pauses = resolve_job(build_parser().parse([*flags.split(), "--max_steps", "99"])[0], None), Meter(), []
    with open_job_context(job) as context:
        for metrics in Trainer(build_trial(job, context), context).steps(checkpoint_period=Batch(PERIOD)):
            meter.step()
            if metrics["step"] == 1:  # also count the time that an optimizer step waits for a save to read its tensors
                wait = state_of(context).runtime.before_weights_change
                state_of(context).runtime.before_weights_change = timed(wait, waits := [])
            if metrics["step"] % PERIOD == 1 and metrics["step"] > 1:
                pauses.append(meter.ends[-1] - meter.ends[-2] - metrics["seconds"] + waits[-1])
            if metrics["step"] == STEPS - 2:
                break
    return meter.figures(pauses)


def timed(function, seconds):
    def call(*args, **kwargs):
        started = time.perf_counter()
        function(*args, **kwargs)
        seconds.append(time.perf_counter() - started)

    return call


def trainer(folder):
    import torch
    import transformers

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            meter.step()

    meter, pauses = Meter(), []
    options = {"max_steps": STEPS - 2, "save_steps": PERIOD, "optim": "adamw_torch_fused", "disable_tqdm": True}
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    arguments = transformers.TrainingArguments(str(folder), report_to="none", **options)
    built = transformers.Trainer(model, arguments, train_dataset=[ROW], callbacks=[AfterStep()])
    built._save_checkpoint = timed(built._save_checkpoint, pauses)
    built.train()
    return meter.figures(pauses)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        with tempfile.TemporaryDirectory(dir=".") as name:
            print(json.dumps({"truestep": truestep, "trainer": trainer}[sys.argv[1]](Path(name))))
    else:
        print("| | Pause (s) | All time lost (s) | Memory added (MB) |\n|---|---|---|---|")
        for name in ("trainer", "truestep"):
            output = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True, check=True).stdout
            pause, cost, memory = json.loads(output.splitlines()[-1])
            print(f"| {name} | {pause:.3f} | {cost:.2f} | {memory / 1e6:.0f} |")

"""What lean training costs in loss: SmolLM2-135M on GSM8K, with and without master weights and 8-bit moments."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from jobs import DATA, SMOL

LEAN = ["--bf16", "--master_weights", "false", "--optim", "adamw_8bit"]
HELD_OUT = 64


def save_model(folder, layers):
    """Returns bf16's spacing at the median weight."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=layers, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    median = torch.cat([each.detach().flatten()[::101] for each in model.parameters()]).abs().median()
    return (median.nextafter(median + 1) - median).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), (DATA / "gsm8k/test.jsonl").read_text("utf-8").splitlines(keepends=True)
        (folder / "eval.jsonl").write_text("".join(rows[:HELD_OUT]), "utf-8")
        (folder / "train.jsonl").write_text("".join(rows[HELD_OUT:]), "utf-8")
        spacing = save_model(folder / "model", options.layers)

        def eval_loss(*flags):
            command = [sys.executable, "-m", "truestep", "train", "--model_name_or_path", "model", "--compile", "off"]
            command += ["--train_file", "train.jsonl", "--validation_file", "eval.jsonl", "--report_to", "none"]
            command += ["--max_steps", str(options.steps), "--output_dir", (output := tempfile.mkdtemp(dir=folder))]
            subprocess.run([*command, *flags], cwd=folder, check=True, stdout=subprocess.DEVNULL)
            return json.loads(Path(output, "eval_results.json").read_text())["eval_loss"]

        start = eval_loss("--do_train", "false")
        print(f"At the start: {start:.4f}. bf16's spacing at the median weight: {spacing:.2e}", flush=True)
        # Adam moves a weight by at most about the rate.
        for title, rate in (
            ("The default rate", []),
            ("A tenth of the spacing", ["--learning_rate", f"{spacing / 10}"]),
        ):
            plain, lean = eval_loss(*rate), eval_loss(*rate, *LEAN)
            ratios = f"ends at {lean / plain:.4f} of it, and falls {(start - lean) / (start - plain):.4f} as far"
            print(f"{title}: fp32 {plain:.4f}. Lean {lean:.4f}, which {ratios}", flush=True)


if __name__ == "__main__":
    main()

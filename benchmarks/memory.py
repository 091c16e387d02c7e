"""A rank's peak memory: `truestep plan` against the run, its time for 70B, and loading and merging a 1B model."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jobs import DATA, SMOL

from truestep.launch.internals import NO_MALLOC_CACHES

TRUESTEP = [sys.executable, "-m", "truestep"]
GSM8K = f"--train_file {DATA}/gsm8k/test.jsonl"
JOB = f"--model_name_or_path {SMOL} {GSM8K} --max_seq_length 128 --micro_batch_tokens 128 --max_steps 3 --compile off"
OFFLOAD = "--offload_optimizer_device cpu"
CASES = {  # the ranks, and the flags
    "Lean": (1, "--master_weights false --optim adamw_8bit"),
    "QLoRA": (1, "--lora_r 16 --load_in_4bit"),
    "DDP": (2, ""),
    "FSDP": (2, "--engine fsdp"),
    "ZeRO-1": (2, "--zero_stage 1"),
    "ZeRO-2": (2, "--zero_stage 2"),
    "ZeRO-3": (2, "--zero_stage 3"),
    "ZeRO-2, offload": (2, f"--zero_stage 2 {OFFLOAD}"),
    "ZeRO-3, offload": (2, f"--zero_stage 3 {OFFLOAD} --offload_param_device cpu"),
}
PARTS = ("weights", "gradients", "optimizer_state", "activations", "other", "peak")
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 49152}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}


def run(*words):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True).stdout


def plan(options):
    print("| Planned / measured, MB | Weights | Gradients | State | Activations, buffers | The rest | Peak | Ratio |")
    print("|---" * 8 + "|")
    for name in options.cases:
        ranks, own = CASES[name]
        rows = f"--global_batch_size {2 * ranks} --max_train_samples {2 * ranks}"
        flags = f"{JOB} {rows} --bf16 --use_cpu --num_processes {ranks} {own}".split()
        planned, measured = json.loads(run(*TRUESTEP, "plan", *flags, "--json")), measure(flags, ranks)
        cells = [f"{planned[f'{part}_bytes'] / 1e6:,.0f} / {measured[part] / 1e6:,.0f}" for part in PARTS]
        print(f"| {name} | {' | '.join(cells)} | {planned['peak_bytes'] / measured['peak']:.2f} |", flush=True)
        each = sum(measured[part] for part in PARTS[:3]) / planned["parameters"]
        print(f"{name}: a rank's weights, gradients and state take {each:.2f} bytes a parameter.", file=sys.stderr)


def measure(flags, ranks):
    """With glibc set up as the command sets it up."""
    launcher = [*TRUESTEP, "launch", "--num_processes", ranks, "--cpu"] if ranks > 1 else [sys.executable]
    script = ["env", f"GLIBC_TUNABLES={NO_MALLOC_CACHES}", *launcher, Path(__file__).with_name("memory_parts.py")]
    with tempfile.TemporaryDirectory() as folder:
        output = run(*script, *flags, "--report_to", "none", "--output_dir", folder)
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def wait(options):
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig(**LLAMA_70B).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
        for layout in options.layouts or ("--num_processes 16", "--num_processes 1"):
            flags = f"--model_name_or_path {folder} {GSM8K} --global_batch_size 64 --device_memory 80GB {layout}"
            started = time.perf_counter()
            print(run(*TRUESTEP, "plan", *flags.split()), f"{layout}: {time.perf_counter() - started:.0f} s.", sep="")


def large(options):
    import torch
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_1B)).bfloat16()
        model.to_empty(device="cpu").tie_weights()
        for parameter in model.parameters():
            parameter.data[:] = 0.02 * torch.randn(parameter.shape[-1])
        model.save_pretrained(f"{folder}/model")
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(f"{folder}/model")
        print(f"{model.num_parameters():,} parameters: {4 * model.num_parameters() / 1e9:.2f} GB in fp32.")
        del model
        print(run(*TRUESTEP, "launch", "--num_processes", 4, "--cpu", __file__, "rank", "--folder", folder), end="")
        print(run(sys.executable, __file__, "merge", "--folder", folder), end="")


def peak_from_now():
    """Gives a function that puts the peak since this call into words."""
    import peft  # noqa: F401  # so that it counts as idle

    idle = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak

    def describe():
        peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
        return f"{(1024 * int(peak.split()[1]) - idle) / 1e9:.2f} GB above an idle {idle / 1e9:.2f}"

    return describe


def rank(options):
    """A job up to its first step."""
    from truestep.cli.train import build_parser
    from truestep.config.resolve import resolve_job
    from truestep.jobs.run import build_trial, open_job_context
    from truestep.tasks.trial import ModelTrial

    flags = f"--model_name_or_path {options.folder}/model {GSM8K} --engine fsdp --compile off --max_train_samples 8"
    job = resolve_job(build_parser().parse([*flags.split(), "--output_dir", f"{options.folder}/run"])[0], 4)
    with open_job_context(job) as context:
        peak, peaks = peak_from_now(), []
        # The first hook after sharding. The memory estimate's trial calls it too, earlier.
        ModelTrial.choose_dropout = lambda *_: peaks.append(peak())
        build_trial(job, context)
        print(f"Rank {context.distributed.rank}, sharded: {peaks[-1]}. After the start-up check: {peak()}.\n", end="")


def merge(options):
    import peft
    import torch
    import transformers

    from truestep.tools.export import merge_adapter

    model = transformers.AutoModelForCausalLM.from_pretrained(f"{options.folder}/model")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    peft.get_peft_model(model, config).save_pretrained(adapter := Path(options.folder, "adapter"))
    del model
    peak = peak_from_now()
    merge_adapter(adapter, adapter.with_name("merged"), torch.float32, False, print)
    print(f"Merging: {peak()}.")


if __name__ == "__main__":
    parts = {"plan": plan, "wait": wait, "large": large, "rank": rank, "merge": merge}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, help="plan, wait, or large, which starts the other two.")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES), help="For plan: only these rows.")
    parser.add_argument("--layouts", nargs="*", help="For wait: flags in place of its own, each as one word.")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    parts[options.part](options)

"""truestep against transformers on one GPU, in bf16, with random weights. scripts/gpu_check.py runs this.

Each contender has a process to itself, one after another, and all get the same batches.
"""

import contextlib
import importlib.metadata
import importlib.util
import json
import platform
import shutil
import sys
import time
import warnings

import numpy as np
import torch

from tests.support.ranks import run_ranks, try_ranks

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "tie_word_embeddings": True}
LLAMA_1B |= {"max_position_embeddings": 4096}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 97}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
# Examples a step, and the median and the longest of their lengths.
BATCHES = {"llama": (16, 350, 1024), "bert": (64, 80, 512), "agent": (8, 200, 600)}
SYSTEM_PROMPT = 2000  # tokens before each of the agent's rows
LORA_RANK = 16
TARGETS = {"speed": 1.5, "memory": 0.6, "bandwidth": 0.6}
# Those that compile come last, in case the time runs out. Trainer cannot flatten a classifier's batch.
# lean: no master weights, and 8-bit AdamW. Trainer keeps the bf16 weights that it loads, unless it says fp32. Padded,
# it takes torch's own choice of attention, unless it says no_cudnn. micro: the rows of a micro-batch.
CONTENDERS = {
    "llama": "truestep truestep:lean trainer trainer:flat trainer:flat:fp32 truestep:compile truestep:lean:compile "
    "trainer:no_cudnn trainer:flat:micro=4 trainer:flat:compile",
    "8b": "truestep:lean trainer:flat:micro=2 trainer:flat:8bit:micro=4 truestep:lean:compile",
    "lora": "truestep trainer trainer:flat truestep:compile trainer:flat:compile",
    "bert": "truestep trainer:fp32 trainer:fp32:no_cudnn truestep:compile trainer:fp32:no_cudnn:compile",
    "agent": "truestep truestep:unshared trainer:flat:micro=2 truestep:compile",
    "decoding": "truestep generate truestep:compile generate:compile",
}
CONTENDERS = {name: contenders.split() for name, contenders in CONTENDERS.items()}
LIMIT_SECONDS = 240  # for one contender


def describe_machine():
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "deepspeed", "peft")}
    return {"python": platform.python_version(), **versions} | run_ranks(1, _gpus)[0]


def _gpus():
    return {"gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]}


def compare(name, folder, small, seconds, log, earlier):
    """Yields names and figures: the machine's peaks, the contenders that `earlier` lacks, and last the verdicts."""
    deadline, job = time.monotonic() + seconds, Job(name, folder, small)
    rows = {contender: earlier[contender] for contender in CONTENDERS[name] if contender in earlier}
    yield "peaks", (peaks := run_ranks(1, job.prepare)[0])
    for contender in (each for each in CONTENDERS[name] if each not in earlier):
        if (left := min(deadline - time.monotonic(), LIMIT_SECONDS)) < 20:
            break
        started = time.monotonic()
        (outcome,) = try_ranks(1, measure, job, contender, peaks, timeout=left, as_launcher=True)
        print(f"=== {contender}, {time.monotonic() - started:.0f} s\n{outcome.output}", file=log)
        shutil.rmtree(folder / "run", ignore_errors=True)
        if not outcome.value and time.monotonic() > deadline:  # the next call takes it up again
            break
        cause = repr(outcome.error)[:300] if outcome.error else f"ended with {outcome.exit_code}, or out of time"
        rows[contender] = outcome.value or {"error": cause}
        yield contender, rows[contender]
    for title, is_lean in (("verdict", False), ("verdict, lean", True)):
        ours = {key: row for key, row in rows.items() if key.startswith("truestep") and ("lean" in key) == is_lean}
        if found := verdict(name, ours, {key: row for key, row in rows.items() if not key.startswith("truestep")}):
            yield title, found


def has_failed(figures):
    """One of truestep's contenders, or every peer."""
    has_verdict = any(name.startswith("verdict") for name in figures)
    return not has_verdict or any("error" in row for name, row in figures.items() if name.startswith("truestep"))


def verdict(name, ours, theirs):
    """The fastest of each side so far."""
    speeds = [
        {key: row["tokens_per_second"] for key, row in side.items() if "error" not in row} for side in (ours, theirs)
    ]
    if not all(speeds):
        return None
    best, peer = (max(side, key=side.get) for side in speeds)
    missing = sum(not each.startswith("truestep") and each not in speeds[1] for each in CONTENDERS[name])
    found = {"of": best, "against": peer, "peers_without_figures": missing, "speed": speeds[0][best] / speeds[1][peer]}
    if name == "decoding":
        return found | {"meets_target": ours[best]["share_of_bandwidth"] >= TARGETS["bandwidth"]}
    found["memory"] = ours[best]["peak_gb"] / theirs[peer]["peak_gb"]
    is_met = found["speed"] >= TARGETS["speed"] and found["memory"] <= TARGETS["memory"]
    return found | {"meets_target": "unknown" if is_met and missing else is_met}


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def best_seconds(work, repeats):
    spans = []
    for _ in range(repeats):
        started = now()
        work()
        spans.append(now() - started)
    return min(spans)


class Job:
    def __init__(self, name, folder, small):
        self.name, self.folder, self.small, self.model = name, folder, small, str(folder / "model")
        self.warm_up, self.timed = (2, 2) if small else (4, 8) if name == "8b" else (8, 24)
        self.backend = "eager" if small else "inductor"
        self.batch, median, longest = (4, 9, 30) if small else BATCHES.get(name, BATCHES["llama"])
        generator = np.random.default_rng(0)
        lengths = generator.lognormal(np.log(median), 0.6, self.batch * (self.warm_up + self.timed + 8))
        self.shared = 0 if name != "agent" else 40 if small else SYSTEM_PROMPT
        self.lengths = (lengths.clip(4, longest).astype(int) + self.shared).tolist()

    @property
    def device(self):
        return "cuda" if torch.cuda.is_available() else "cpu"

    def config(self):
        import transformers

        sizes = TINY if self.small else {"bert": {}, "8b": LLAMA_8B}.get(self.name, LLAMA_1B)
        ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
        return transformers.AutoConfig.for_model("bert" if self.name == "bert" else "llama", **sizes, **ids)

    def auto(self):
        import transformers

        is_classifier = self.name == "bert"
        return transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModelForCausalLM

    def rows(self):
        """A classifier's texts get two special tokens. A language model learns the last 60% of a row's own."""
        generator, vocabulary = np.random.default_rng(1), self.config().vocab_size
        start = generator.integers(4, vocabulary, self.shared).tolist()
        for index, length in enumerate(self.lengths):
            if self.name == "bert":
                yield {"text": " ".join(f"w{n}" for n in generator.integers(93, size=length - 2)), "label": index % 2}
            else:
                own = generator.integers(4, vocabulary, length - self.shared).tolist()
                ids, prompt = start + own, self.shared + int(0.4 * len(own))
                yield {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}

    def operations_a_token(self):
        """Of the matmuls that the job needs, whoever runs it. Attention's own are left out."""
        config = self.config()
        width, inner = config.hidden_size, config.intermediate_size
        if self.name == "bert":
            return 6 * config.num_hidden_layers * (4 * width**2 + 2 * width * inner)
        attention = 2 * width * config.head_dim * (config.num_attention_heads + config.num_key_value_heads)
        weights = config.num_hidden_layers * (attention + 3 * width * inner) + 0.6 * width * config.vocab_size
        return (4 if self.name == "lora" else 6) * weights

    def prepare(self):
        """Writes the model and the rows, and measures what the device can do."""
        from tests.support.models import make_tokenizer

        torch.manual_seed(0)
        with torch.device(self.device):
            self.auto().from_config(self.config(), dtype=torch.bfloat16).save_pretrained(self.model)
        make_tokenizer(encoder=self.name == "bert").save_pretrained(self.model)
        (self.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self.rows()))
        size = 64 if self.small else 8192
        matrix = torch.randn(size, size, device=self.device, dtype=torch.bfloat16)
        block = matrix.repeat(16, 1)
        return {
            "matmul_teraflops": 2 * size**3 / best_seconds(lambda: matrix @ matrix, 10) / 1e12,
            "bandwidth_gb_per_second": 2 * block.nbytes / best_seconds(block.clone, 10) / 1e9,
        }


class Done(Exception):
    pass


class Meter:
    """Called after each step. Steps warm up, are timed, have their waits counted, and then hold a save."""

    def __init__(self, job, saves):
        self.job, self.step, self.figures, self.saves = job, 0, {}, saves
        self.timed_until = job.warm_up + job.timed
        self.save_step = self.timed_until + 3
        self._watch = contextlib.ExitStack()

    def __call__(self, loss):
        self.step += 1
        job, on_gpu = self.job, self.job.device == "cuda"
        if self.step == job.warm_up:
            self.started = now()
        elif self.step == self.timed_until:
            self.seconds = now() - self.started
            tokens = sum(job.lengths[job.warm_up * job.batch : self.step * job.batch])
            self.figures |= {"tokens_per_second": tokens / self.seconds, "peak_gb": peak_gb(), "loss": float(loss)}
            self._waits = self._watch.enter_context(warnings.catch_warnings(record=True, action="always"))
            if on_gpu:
                torch.cuda.set_sync_debug_mode("warn")
                self._watch.callback(torch.cuda.set_sync_debug_mode, "default")
        elif self.step == self.timed_until + 2:
            self._watch.close()
            waits = sum("called a synchronizing" in str(warning.message) for warning in self._waits)
            self.figures["host_syncs_a_step"] = waits / 2 if on_gpu else None
            if not self.saves:
                raise Done
        elif self.step == self.save_step:
            self.started = now()
        elif self.step == self.save_step + 3:  # a save in the background may hold up the steps after it
            self.figures["first_save_pause_seconds"] = now() - self.started - 3 * self.seconds / job.timed
            raise Done


def peak_gb():
    import resource

    on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_cpu) / 1e9


def measure(job, contender, peaks):
    name, *options = contender.split(":")
    if "no_cudnn" in options or name == "generate":  # whose attention makes a plan for each new shape
        torch.backends.cuda.enable_cudnn_sdp(False)
    if job.name == "decoding":
        return decode(job, name, options, peaks)
    meter = Meter(job, saves=not options)
    with contextlib.suppress(Done):
        {"truestep": train_with_truestep, "trainer": train_with_trainer}[name](job, options, meter)
    if "planned_gb" in meter.figures:
        meter.figures["planned_over_measured"] = meter.figures.pop("planned_gb") / meter.figures["peak_gb"]
    if job.shared:  # the contenders do different amounts of work
        return meter.figures
    teraflops = meter.figures["tokens_per_second"] * job.operations_a_token() / 1e12
    return meter.figures | {"share_of_matmul_peak": teraflops / peaks["matmul_teraflops"]}


def train_with_truestep(job, options, meter):
    from truestep.cli.train import build_parser
    from truestep.config.resolve import resolve_job
    from truestep.config.units import Batch
    from truestep.jobs.memory.estimate import CUDA_CONTEXT
    from truestep.jobs.run import build_trial, open_job_context
    from truestep.loop.record.display import Display
    from truestep.loop.trainer import Trainer
    from truestep.tools.plan import plan

    flags = ["--model_name_or_path", job.model, "--train_file", job.folder / "rows.jsonl", "--shuffle", "false"]
    flags += ["--global_batch_size", job.batch, "--max_steps", 1000, "--output_dir", job.folder / "run", "--bf16"]
    flags += ["--compile", job.backend if "compile" in options else "off", "--report_to", "none"]
    flags += ["--share_prefixes", "unshared" not in options, "--max_seq_length", max(job.lengths)]
    flags += ["--lora_r", LORA_RANK] if job.name == "lora" else []
    flags += ["--master_weights", "false", "--optim", "adamw_8bit"] if "lean" in options else []
    resolved = resolve_job(build_parser().parse(list(map(str, flags)))[0], None)
    if options in ([], ["lean"]):  # torch's count of a GPU's memory leaves the context out
        planned = plan(resolved, None, None, Display(None), on_cpu=False)["peak_bytes"]
        meter.figures["planned_gb"] = (planned - CUDA_CONTEXT * (job.device == "cuda")) / 1e9
    with open_job_context(resolved, stream=sys.stdout) as context:
        steps = Trainer(build_trial(resolved, context), context).steps(checkpoint_period=Batch(meter.save_step))
        with contextlib.closing(steps):
            for metrics in steps:
                meter(metrics["loss"])


def flash_for_trainer(module, query, key, value, attention_mask, *, scaling, cu_seq_lens_q, max_length_q, **_):
    """Where flash-attn is not installed, Trainer gets torch's copy of the same kernel, which is also truestep's."""
    from truestep.kernels.cuda_attention import Rules, flash

    heads = (each[0].transpose(0, 1).to(torch.bfloat16) for each in (query, key, value))  # [tokens, heads, width]
    return flash(*heads, cu_seq_lens_q, max_length_q, Rules(scaling, causal=True))[None], None


def train_with_trainer(job, options, meter):
    import peft
    import transformers

    class Stepped(transformers.Trainer):
        loss = 0.0

        def training_step(self, *args, **kwargs):
            self.loss += (loss := super().training_step(*args, **kwargs))
            return loss

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            meter(vars(trainer).pop("loss"))

    attention = "sdpa"
    if "flat" in options and job.device == "cuda":
        transformers.AttentionInterface.register("varlen", flash_for_trainer)
        attention = "flash_attention_2" if importlib.util.find_spec("flash_attn") else "varlen"
    dtype = torch.float32 if "fp32" in options else torch.bfloat16
    model = job.auto().from_pretrained(job.model, dtype=dtype, attn_implementation=attention)
    model.config.use_cache = False  # also what lets transformers keep flattened examples apart
    if job.name == "lora":
        adapter = {"r": LORA_RANK, "lora_alpha": 2 * LORA_RANK, "target_modules": "all-linear"}
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **adapter))
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(job.model), list(job.rows())
    if job.name == "bert":
        rows = [{**tokenizer(row["text"]), "label": row["label"]} for row in rows]
    padding = transformers.DataCollatorWithPadding if job.name == "bert" else transformers.DataCollatorForSeq2Seq
    flattening = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=attention != "sdpa")
    collate = flattening if "flat" in options else padding(tokenizer, pad_to_multiple_of=8)
    parts = job.batch // next((int(each[6:]) for each in options if each.startswith("micro=")), job.batch)
    arguments = transformers.TrainingArguments(
        str(job.folder / "run"),
        per_device_train_batch_size=job.batch // parts,
        gradient_accumulation_steps=parts,
        max_steps=1000,
        bf16=True,
        use_cpu=job.device == "cpu",
        optim="adamw_bnb_8bit" if "8bit" in options else "adamw_torch_fused",
        train_sampling_strategy="sequential",
        torch_compile_backend=job.backend if "compile" in options else None,
        dataloader_num_workers=2 * (job.device == "cuda"),
        dataloader_multiprocessing_context="fork" if job.device == "cuda" else None,
        logging_nan_inf_filter=False,  # which waits for the device in every step
        save_steps=meter.save_step,
        report_to="none",
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)
    trainer = Stepped(model, arguments, collate, rows, callbacks=[AfterStep()])
    trainer.train()


def decode(job, name, options, peaks):
    """Speeds are of whole calls, with the recording of graphs. The share of the bandwidth is of a late token alone."""
    import truestep

    model = job.auto().from_pretrained(job.model, dtype=torch.bfloat16).to(job.device)
    prompt, new = (6, 5) if job.small else (128, 256)
    settings = {}
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    if name == "truestep":
        model = truestep.init_inference(model)
        if options:
            model.compile(job.backend)
    elif options:  # with this cache, transformers compiles its step and records CUDA graphs
        settings["cache_implementation"] = "static"

    def seconds(rows, tokens):
        ids = torch.randint(4, 97, (rows, prompt), generator=torch.Generator().manual_seed(0)).to(job.device)
        limits = {"max_new_tokens": tokens, "min_new_tokens": tokens, "attention_mask": torch.ones_like(ids)}
        return best_seconds(lambda: model.generate(ids, do_sample=False, **limits, **settings), 3)

    whole = seconds(1, new)
    a_token = (whole - seconds(1, 3 * new // 4)) / (new - 3 * new // 4)
    return {
        "tokens_per_second": new / whole,
        "at_batch_32": 32 * new / seconds(32, new),
        "share_of_bandwidth": weight_bytes / a_token / 1e9 / peaks["bandwidth_gb_per_second"],
        "peak_gb": peak_gb(),
    }

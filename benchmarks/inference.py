"""`truestep generate` and `predict` in turn with transformers and DeepSpeed, in fp32 on the CPU.

    python benchmarks/inference.py [--rounds 3]

Every contender goes from texts to texts or labels, and must give the same ones. Loading and compiling are not timed.
The peers get their rows sorted by length, which spares them most of their padding.
"""

import argparse
import csv
import json
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import deepspeed
import torch
import transformers

import truestep
from truestep.config.cache import cache_dir
from truestep.engines.zero.startup import start_deepspeed
from truestep.inference.generate import generate
from truestep.inference.predict import predict
from truestep.inference.settings import EngineSettings, FileSettings, GenerateSettings, PredictSettings
from truestep.tasks.registry import predictor_for

DATA = Path(os.environ.get("TRUESTEP_SHARED", "../shared")) / "data"
LANGUAGE_MODEL, ENCODER = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS, NEW_TOKENS, BATCH = 16, 48, 8
PEER_BATCH = 32  # for prediction


def peer(function, texts, tokenizer, *, sort=True):
    """A contender is a function that gives its seconds, and an answer for each text."""

    def run():
        started, order = time.perf_counter(), range(len(texts))
        if sort:
            lengths = list(map(len, tokenizer(texts)["input_ids"]))
            order = sorted(order, key=lambda index: -lengths[index])
        with torch.inference_mode():
            answers = dict(zip(order, function([texts[index] for index in order]), strict=True))
        return time.perf_counter() - started, [answers[index] for index in range(len(texts))]

    return run


def command(function, model, backend, rows, column):
    def run():
        output = rows.with_name("output.jsonl")
        output.unlink(missing_ok=True)
        engine = EngineSettings(model_name_or_path=model, compile=backend)
        summary = function(engine, FileSettings(input_file=rows, output_file=output))
        return summary["seconds"], [json.loads(line)[column] for line in output.read_text().splitlines()]

    return run


def write_rows(path, column, texts):
    path.write_text("".join(json.dumps({column: text}) + "\n" for text in texts))
    return path


def with_deepspeed(model):
    engine = deepspeed.init_inference(model, dtype=torch.float32)
    engine.compile(compile_kwargs={"dynamic": True})
    return engine


def generation(folder):
    """The contenders, and how much work their answers are."""
    lines = (DATA / "gsm8k/test.jsonl").read_text().splitlines()[:QUESTIONS]
    texts = [json.loads(line)["question"] + "\n" for line in lines]
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    auto = transformers.AutoModelForCausalLM
    model, other, paged = (auto.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32) for _ in range(3))
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    config = transformers.CompileConfig(fullgraph=True, dynamic=False, mode=None, options={"freezing": True})
    config._compile_all_devices = True  # by itself, transformers compiles only for a GPU
    capacity = max(map(len, tokenizer(texts)["input_ids"])) + NEW_TOKENS
    static = {"cache_implementation": "static", "compile_config": config, "max_cache_len": capacity}
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, batch_size=BATCH)

    def by_generate(model, **options):
        def complete(texts):
            for start in range(0, len(texts), BATCH):
                inputs = tokenizer(texts[start : start + BATCH], return_tensors="pt", padding=True)
                tokens = model.generate(**inputs, **greedy, **options)[:, inputs["input_ids"].shape[1] :]
                yield from tokenizer.batch_decode(tokens, skip_special_tokens=True)

        return peer(complete, texts, tokenizer)

    def by_pipeline(**options):
        options |= greedy | {"return_full_text": False, "clean_up_tokenization_spaces": False}
        return peer(lambda texts: [row[0]["generated_text"] for row in pipeline(texts, **options)], texts, tokenizer)

    def by_batching(texts):
        sizes = transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=8 * BATCH, max_batch_tokens=256, max_requests_per_batch=BATCH
        )
        settings = transformers.GenerationConfig(**greedy, eos_token_id=tokenizer.eos_token_id)
        results = paged.generate_batch(tokenizer(texts)["input_ids"], settings, sizes).values()
        return tokenizer.batch_decode([each.generated_tokens for each in results], skip_special_tokens=True)

    def own(engine, files):
        return generate(engine, files, GenerateSettings(max_new_tokens=NEW_TOKENS, batch_size=BATCH), None, sys.stderr)

    rows = write_rows(folder / "questions.jsonl", "prompt", texts)
    contenders = {
        "generate": by_generate(model),
        "pipeline": by_pipeline(),
        "generate_batch": peer(by_batching, texts, tokenizer),
        "generate, static cache, compiled": by_generate(model, **static),
        "pipeline, static cache, compiled": by_pipeline(**static),
        "deepspeed.init_inference().compile()": by_generate(with_deepspeed(other)),
        "truestep generate": command(own, LANGUAGE_MODEL, "off", rows, "completion"),
        "truestep generate, compiled": command(own, LANGUAGE_MODEL, "inductor", rows, "completion"),
    }
    return contenders, lambda answers: sum(map(len, tokenizer(answers)["input_ids"]))


def prediction(folder):
    with (DATA / "banking77/test.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    texts, names = [row["text"] for row in table[::3]], sorted({row["category"] for row in table})
    tokenizer, classifier = transformers.AutoTokenizer.from_pretrained(ENCODER), folder / "classifier"
    torch.manual_seed(0)  # an untrained head is as fast as a trained one
    auto = transformers.AutoModelForSequenceClassification
    auto.from_pretrained(ENCODER, id2label=dict(enumerate(names))).save_pretrained(classifier)
    tokenizer.save_pretrained(classifier)
    model, compiled, other = (auto.from_pretrained(classifier) for _ in range(3))
    compiled.compile(dynamic=True, options={"freezing": True})

    def by_pipeline(model, **options):
        pipeline = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, batch_size=PEER_BATCH)
        return peer(lambda texts: [row["label"] for row in pipeline(texts)], texts, tokenizer, **options)

    def by_call(model):
        def classify(texts):
            for start in range(0, len(texts), PEER_BATCH):
                logits = model(**tokenizer(texts[start : start + PEER_BATCH], return_tensors="pt", padding=True)).logits
                yield from (names[index] for index in logits.argmax(-1))

        return peer(classify, texts, tokenizer)

    def own(engine, files):
        return predict(engine, files, PredictSettings(), predictor_for, sys.stderr)

    rows = write_rows(folder / "texts.jsonl", "text", texts)
    contenders = {
        "pipeline": by_pipeline(model),
        "pipeline, rows in the file's order": by_pipeline(model, sort=False),
        "pipeline, compiled": by_pipeline(compiled),
        "deepspeed.init_inference().compile()": by_call(with_deepspeed(other)),
        "truestep predict": command(own, classifier, "off", rows, "prediction"),
        "truestep predict, compiled": command(own, classifier, "inductor", rows, "prediction"),
    }
    return contenders, len


def race(contenders, count, unit, rounds):
    """Each contender has run once before."""
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            results[name].append(run())
    reference = next(iter(results.values()))[0][1]
    rates = {name: sorted(count(answers) / seconds for seconds, answers in runs) for name, runs in results.items()}
    best = max(statistics.median(rate) for name, rate in rates.items() if not name.startswith("truestep"))
    print(f"\n| | {unit}/s | Range | Against the fastest peer | Same answers |\n|---|---|---|---|---|")
    for name, rate in rates.items():
        same = sum(found == expected for found, expected in zip(results[name][-1][1], reference, strict=True))
        median, spread = statistics.median(rate), f"{rate[0]:.0f}-{rate[-1]:.0f}"
        print(f"| {name} | {median:.1f} | {spread} | {median / best:.2f}x | {same}/{len(reference)} |", flush=True)


def bandwidth_share(rounds):
    """At batch 1 a token cannot come sooner than all weights can be read."""
    engine = truestep.init_inference(LANGUAGE_MODEL)
    engine.compile()
    weights, ids = torch.cat([weight.detach().flatten() for weight in engine.parameters()]), torch.tensor([[504]])

    def seconds(function):
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    steps, reads = [], []
    for _ in range(rounds + 1):
        steps.append(seconds(lambda: engine.generate(ids, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)))
        reads += [seconds(read) for read in (weights.sum, weights.amax) * 3]
    step, read = statistics.median(steps[1:]) / NEW_TOKENS, min(reads)
    speed = f"{weights.nbytes / read / 1e9:.1f} GB/s"
    print(f"\nBatch 1: {step * 1e3:.1f} ms a token. The weights take {read * 1e3:.1f} ms ({speed}): {read / step:.0%}.")


def set_up():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_dir("compile") / "peers")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    start_deepspeed()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="A pattern for the contenders' names, or `bandwidth`.")
    options = parser.parse_args()
    set_up()
    with tempfile.TemporaryDirectory() as folder:
        for task, unit in ((generation, "tokens"), (prediction, "rows")) if options.only != "bandwidth" else ():
            contenders, count = task(Path(folder))
            contenders = {name: run for name, run in contenders.items() if re.search(options.only, name)}
            for run in contenders.values():
                run()
            if contenders:
                race(contenders, count, unit, options.rounds)
    bandwidth_share(options.rounds)


if __name__ == "__main__":
    main()

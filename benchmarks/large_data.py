"""Time and peak resident memory of preparing large files: python benchmarks/large_data.py [--megabytes 100 1000].

Each measurement is a fresh process. The tokenizer splits on spaces, so that the figures are truestep's own
reading, checking and writing; a real tokenizer adds time in proportion to the text, and a constant of memory.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

from truestep.config.job import DataSettings
from truestep.jobs.prepare import SplitBuilder
from truestep.tasks.registry import Candidates

WORDS = [f"word{number:04}" for number in range(5000)]


class WordTokenizer:
    eos_token, eos_token_id, all_special_tokens = "</s>", 0, ("</s>",)

    def __init__(self) -> None:
        self.vocabulary = {word: index for index, word in enumerate([self.eos_token, *WORDS])}

    def get_vocab(self) -> dict[str, int]:
        return self.vocabulary

    def __call__(self, texts: str | list[str], **options: object) -> dict[str, list]:
        if isinstance(texts, str):
            return {"input_ids": [self.vocabulary.get(word, 1) for word in texts.split()]}
        return {"input_ids": [self(text)["input_ids"] for text in texts]}


def write_rows(path: Path, megabytes: int) -> None:
    generator = random.Random(0)
    texts = [" ".join(generator.choices(WORDS, k=generator.randint(20, 400))) for _ in range(500)]
    lines = [json.dumps({"text": text}) if path.suffix == ".jsonl" else text for text in texts]
    block = ("\n".join(lines) + "\n").encode()
    with path.open("wb") as file:
        for _ in range(round(megabytes * 1e6 / len(block))):
            file.write(block)


def measure(path: str) -> dict[str, float]:
    start = time.perf_counter()
    config = types.SimpleNamespace(get_text_config=lambda: None, architectures=None, id2label=None)
    data = SplitBuilder(Candidates(DataSettings(train_file=path), {}), WordTokenizer(), config, 1024).prepare()
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": seconds, "peak": peak / 1e6, "tokens": data.train.total_tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--formats", nargs="+", choices=["jsonl", "txt"], default=["jsonl", "txt"])
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
        return
    print("| File | Tokens | First run | Peak memory | From the cache |\n|---|---|---|---|---|")
    for form in options.formats:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"rows.{form}")
                write_rows(path, megabytes)
                command = [sys.executable, __file__, "--measure", str(path)]
                environment = os.environ | {"TRUESTEP_CACHE": folder}
                first, again = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
            print(
                f"| {megabytes:,} MB .{form} | {first['tokens']:,} | {first['seconds']:.1f} s | "
                f"{first['peak']:.0f} MB | {again['seconds']:.2f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()

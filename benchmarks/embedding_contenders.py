"""One trainer for embedding.py, which takes its steps when that says so: embedding_contenders.py JOB NAME FOLDER."""

import json
import sys
from functools import partial
from pathlib import Path

from contenders import STEPS, Turns, truesteps_steps
from search import fastest

RATE, BATCH = 2e-5, 1024
TRIAL_PAIRS = 128
WAYS = [f"mini_batch_size={n}" for n in (8, 16, 32, 64)] + [f"mini_batch_num_tokens={n}" for n in (256, 512, 1024)]
QUIET = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}


def truestep(options, folder, turns):
    flags = ["--model_name_or_path", folder.parent / "model", "--train_file", folder.parent / "rows.json"]
    flags += [] if any("global_batch_size" in option for option in options) else ["--global_batch_size", BATCH]
    for metrics in truesteps_steps([*flags, "--learning_rate", RATE], options, folder):
        turns(metrics["loss"])


def cached(options, folder, turns):
    import datasets
    import sentence_transformers as peer
    import transformers
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    class Stepped(peer.SentenceTransformerTrainer):
        def get_batch_sampler(self, dataset, *args, **kwargs):
            return [list(range(start, start + BATCH)) for start in range(0, len(dataset) - BATCH, BATCH)]

        def training_step(self, *args, **kwargs):
            if "search" in options:
                self.try_way([], 0)  # warms up
                turns(0, **fastest(WAYS, lambda *trial: [partial(self.try_way, *trial)]))
            self.last_loss = super().training_step(*args, **kwargs)
            return self.last_loss

        def try_way(self, way, batch_number):
            self.loss = cached_loss(way)
            pairs = [rows[batch_number * TRIAL_PAIRS + row] for row in range(TRIAL_PAIRS)]
            super().training_step(model, self.data_collator(pairs))

    def cached_loss(way):
        settings = (option.split("=") for option in way if option.startswith("mini_batch"))
        return CachedMultipleNegativesRankingLoss(model, **{name: int(value) for name, value in settings})

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            turns(built.last_loss)

    model = peer.SentenceTransformer(str(folder.parent / "model"), device="cpu")
    recipe = {"per_device_train_batch_size": BATCH, "learning_rate": RATE, "max_steps": STEPS}
    arguments = peer.SentenceTransformerTrainingArguments(str(folder / "run"), **recipe, **QUIET)
    rows = datasets.Dataset.from_list(json.loads((folder.parent / "rows.json").read_text()))
    built = Stepped(model, arguments, rows, loss=cached_loss(options), callbacks=[AfterStep()])
    built.train()


if __name__ == "__main__":
    name, *chosen = sys.argv[2].split(":")
    {"truestep": truestep, "cached": cached}[name](chosen, Path(sys.argv[3]), Turns(Path(sys.argv[3])))

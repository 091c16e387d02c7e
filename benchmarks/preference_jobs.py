"""The public preference files as TRL reads them, and what its trainers get in every comparison."""

import json

from jobs import DATA, SMOL

FILES = {
    "alpaca": DATA / "preference/alpaca_with_preference.json",
    "sharegpt": DATA / "preference/sharegpt_dpo_en_demo.json",
}
MODELS = {"alpaca": SMOL, "sharegpt": f"{SMOL}-Instruct"}
BATCHES = {"alpaca": 16, "sharegpt": 4}
TRL_OPTIONS = {
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "train_sampling_strategy": "sequential",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


def read_rows(name, max_length=None):
    """Without those whose prompt may fill `max_length`, which each trainer would leave out by its own count."""
    rows = json.loads(FILES[name].read_text(encoding="utf-8"))
    return [row for row in rows if not max_length or len(json.dumps(row.get("conversations"))) < 2 * max_length]


def for_trl(rows):
    import datasets

    def turns(*given):
        return [{"role": _ROLES[turn["from"]], "content": turn["value"]} for turn in given]

    def pair(row):
        if "conversations" in row:
            answers = {name: turns(row[name]) for name in ("chosen", "rejected")}
            return {"prompt": turns(*row["conversations"])} | answers
        prompt = "\n\n".join(filter(None, [row["instruction"], row["input"]])) + "\n"
        return {"prompt": prompt, "chosen": row["chosen"], "rejected": row["rejected"]}

    return datasets.Dataset.from_list(list(map(pair, rows)))

"""The data path without a model, from flags as keywords."""

import types

import transformers

from truestep.config.job import DataSettings
from truestep.data.readers.files import open_table
from truestep.jobs.prepare import SplitBuilder
from truestep.tasks.registry import Candidates


def candidates(**flags):
    data = {name: flags.pop(name) for name in vars(DataSettings()) if name in flags}
    return Candidates(DataSettings(**data), flags)


def table(path, **flags):
    return open_table(path, candidates(**flags).reading)


def prepare(tokenizer, train_file=None, max_length=512, vocab_size=None, known_labels=None, **flags):
    config = transformers.PretrainedConfig(vocab_size=vocab_size)
    if known_labels:
        config.architectures, config.id2label = ["BertForSequenceClassification"], dict(enumerate(known_labels))
    progress, need_train = flags.pop("progress", None), flags.pop("need_train", True)
    seed = flags.pop("seed", 42)
    builder = SplitBuilder(candidates(train_file=train_file, **flags), tokenizer, config, max_length, progress)
    data = builder.prepare(need_train, seed)
    names = data.facts.get("names")
    labels = {"label_names": names and tuple(names), "is_regression": data.facts.get("names", True) is None}
    derived = {name: getattr(data, name) for name, value in vars(type(data)).items() if isinstance(value, property)}
    return types.SimpleNamespace(**vars(data) | derived | labels | {"task": data.task.name})

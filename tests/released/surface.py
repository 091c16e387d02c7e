"""truestep's documented names, signatures and flags, as JSON: `python -m tests.released.surface > api.json`."""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import json
import tempfile

import torch

import truestep
from truestep.cli.main import COMMANDS

MADE_FOR_USERS = ("Context", "DeepSpeedTrialContext")  # their constructors are not public
# What the manual promises of the objects that users are handed.
HANDED = {
    "context": "recipe layout distributed device step total_steps output_dir models",
    "distributed": "rank size local_rank is_chief get_rank get_size get_local_rank gather allgather broadcast",
    "engine": "name model optimizer scheduler update run state_dict __call__",
    "window": "step epoch examples tokens weights",
    "update": "loss terms grad_norm learning_rate skipped",
    "inference": "module device compile is_compiled compile_report generate forward __call__",
}
# Of these classes the manual shows only what HANDED lists, and no constructor.
ONLY_HANDED = ("Engine", "Window", "Update")
UNDOCUMENTED = ("from_flags", "implied_batch_size", "micro_batches")


def is_documented(name):
    owner, _, attribute = name.partition(".")
    return not (attribute in UNDOCUMENTED or (attribute and owner in ONLY_HANDED))


def signature(function):
    """[name, kind, default] for each parameter."""
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)] for p in parameters]


def member(value):
    return signature(value) if inspect.isroutine(value) else None


def exported():
    found = {}
    for name in truestep.__all__:
        value = getattr(truestep, name)
        is_plain = isinstance(value, type) and issubclass(value, enum.Enum | BaseException)
        found[name] = None if is_plain or name in (*MADE_FOR_USERS, *ONLY_HANDED) else signature(value)
        for owner in getattr(value, "__mro__", ())[::-1]:
            if owner.__module__.startswith("truestep"):
                found |= {f"{name}.{key}": member(getattr(value, key)) for key in vars(owner) if key[0] != "_"}
    return {name: entry for name, entry in found.items() if is_documented(name)}


def handed():
    class Look(truestep.Trial):
        def train_data(self):
            return [torch.ones(1)]

        def train_step(self, window):
            objects.update(window=window, update=objects["engine"].update(window, lambda model, x: model(x).sum()))

    with tempfile.TemporaryDirectory() as folder, truestep.init(output_dir=folder, report_to="none") as context:
        engine = context.wrap(torch.nn.Linear(1, 1), context.recipe_optimizer)
        objects = {"context": context, "distributed": context.distributed, "engine": engine}
        truestep.Trainer(Look(), context).fit(truestep.Batch(1))
    objects["inference"] = truestep.init_inference(torch.nn.Linear(1, 1))
    return {f"{kind}.{key}": member(getattr(objects[kind], key)) for kind in HANDED for key in HANDED[kind].split()}


def fit_options():
    return {name: default for name, _, default in signature(truestep.Trainer.fit)[1:]}


def flags():
    """For each command's flag: how many values it takes, and a setting's default and choices."""
    found = {}
    for command in COMMANDS:
        parser = importlib.import_module(f"truestep.cli.{command}").build_parser()
        defaults = {field.name: field.default for group in parser.groups for field in dataclasses.fields(group)}
        for action in parser._actions:
            choices = (action.help or "").partition("One of: ")[2].partition(".")[0]
            entry = [str(action.nargs), repr(defaults.get(action.dest)), choices.split(", ") if choices else []]
            found |= {f"{command} {flag}": entry for flag in action.option_strings or [action.dest]}
    return found


def surface():
    with contextlib.redirect_stdout(io.StringIO()):
        return {"names": exported() | handed(), "fit": fit_options(), "flags": flags()}


if __name__ == "__main__":
    parts = {
        json.dumps(part): ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        for part, entries in surface().items()
    }
    print("{" + ",\n".join(f"{part}: {{\n{lines}\n}}" for part, lines in parts.items()) + "}")

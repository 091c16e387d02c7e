"""The `truestep` command: finds the subcommand, and turns a deliberate error into one message."""

import importlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from truestep.errors import Interrupted, TruestepError, UsageError
from truestep.launch.failures import report
from truestep.launch.internals import restart_without_malloc_caches
from truestep.version import VERSION

# Each is a module of this package with `build_parser()` and `run(argv) -> int`, imported only when it is called.
COMMANDS = {
    "train": "Fine-tune a Hugging Face model, or resume a run.",
    "launch": "Start a script on several processes or hosts, with accelerate launch's flags.",
    "data": "Show what training would see of the data.",
    "plan": "Estimate a job's memory, and find a layout that fits.",
    "verify": "Show that a job takes a plain reference's steps on its layout.",
    "bench": "Time a job on several layouts.",
    "compare": "Tell whether models are better than their base, on held-out rows.",
    "predict": "Classify a file's rows with a trained model.",
    "generate": "Complete a prompt, or a file's rows, with a language model.",
    "chat": "Talk to a language model in the terminal.",
    "export": "Write a checkpoint as a model folder, or as a GGUF file for llama.cpp.",
    "report": "Write a run, or several side by side, as one HTML page.",
    "cache": "Show or clear the tokenized data and compiled code that are kept.",
}


def main(argv: Sequence[str] | None = None) -> int:
    program = Path(sys.argv[0])
    is_command = argv is None and (program.name == "truestep" or program == Path(__file__).parents[1] / "__main__.py")
    if is_command and sys.argv[1:2] == ["train"]:
        restart_without_malloc_caches(use_cpu="--use_cpu" in sys.argv)
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except TruestepError as error:
        return report(error)
    except KeyboardInterrupt:
        return report(Interrupted("Interrupted.", signal.SIGINT))


def _dispatch(argv: list[str]) -> int:
    # The deepspeed launcher and torch.distributed.launch put this first. They export it too.
    if argv and argv[0].startswith(("--local_rank=", "--local-rank=")):
        argv = argv[1:]
    if not argv or argv[0] in ("-h", "--help"):
        print(_help(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else UsageError.exit_code
    if argv[0] == "--version":
        print(f"truestep {VERSION}")
        return 0
    if argv[0] not in COMMANDS:
        from truestep.config.fields import suggestion

        hint = suggestion(argv[0], COMMANDS)
        raise UsageError(f"Unknown command {argv[0]!r}.{hint} The commands are {', '.join(COMMANDS)}.")
    return importlib.import_module(f"truestep.cli.{argv[0]}").run(argv[1:])


def _help() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: truestep COMMAND [flags]\n\n"
        "A PyTorch trainer that takes the same step on every layout, and resumes anywhere.\n\n"
        f"commands:\n{commands}\n\n"
        "`truestep COMMAND --help` lists a command's flags."
    )

"""`truestep launch`: starts a script as a job's ranks, with `accelerate launch`'s flags."""

import shutil
import sys
from pathlib import Path

from truestep.cli.flags import FlagParser
from truestep.errors import UsageError
from truestep.launch.ranks import run_ranks
from truestep.launch.resolve import GROUPS, NEEDLESS, resolve_launch, why_unsupported
from truestep.launch.settings import FORWARDED

_SHORT_FLAGS = {"-t": "--tee", "-q": "--quiet"}
_BARE_FLAGS = ("quiet", "same_network", "debug", "enable_cpu_affinity")


def build_parser() -> FlagParser:
    parser = FlagParser(
        "launch",
        "Start a script on several processes or hosts. It takes accelerate launch's flags and config files.",
        GROUPS,
        usage="[flags] SCRIPT|-m MODULE [arguments]",
        common_flags=False,
    )
    parser.add_argument("--config_file", metavar="FILE", help="Accelerate's YAML config. Flags override it.")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name.")
    parser.add_argument("--no_python", action="store_true", help="SCRIPT is a program: run it as it is.")
    for name in (*FORWARDED, *NEEDLESS):
        parser.add_hidden(name, is_switch=name in _BARE_FLAGS)
    return parser


def run(argv: list[str]) -> int:
    parser = build_parser()
    flags, command = parser.split_at_command(argv, _SHORT_FLAGS)
    for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
        if why := why_unsupported(flag[2:].replace("-", "_")):
            raise UsageError(f"{flag} cannot be used. {why}")
    given, options, repeats = parser.parse_raw(flags)
    command = _command(command, options.module, options.no_python)
    launch = resolve_launch(given, options.config_file)
    for notice in (*repeats, *launch.notices):
        print(f"Note: {notice}", file=sys.stderr)
    return run_ranks(
        command,
        launch.ranks_here,
        max_restarts=launch.processes.max_restarts,
        variables=launch.variables,
        cluster=launch.cluster,
        port=0 if launch.cluster else launch.processes.main_process_port or 0,
        log_dir=launch.processes.log_dir,
        tee=launch.processes.tee,
    )


def _command(words: list[str], is_module: bool, is_program: bool) -> list[str]:
    if not words:
        raise UsageError("There is nothing to launch. Give a script, or -m and a module, after the flags.")
    if is_module and is_program:
        raise UsageError("--module and --no_python exclude each other. Keep one.")
    if is_program:
        if shutil.which(words[0]) is None:
            raise UsageError(f"{words[0]} is not a program that can be run. Check the path.")
        return words
    if not is_module and not Path(words[0]).exists():
        raise UsageError(f"The script {words[0]} does not exist. Check the path; a module needs -m before its name.")
    return [sys.executable, "-u", *(["-m"] if is_module else []), *words]

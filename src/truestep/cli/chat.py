"""`truestep chat`: a conversation with a language model, in the terminal or through a pipe."""

import argparse
from typing import Any

from truestep.cli.flags import FlagParser
from truestep.cli.inference import run_job
from truestep.config.job import HubSettings
from truestep.errors import UsageError
from truestep.inference.keyboard import Keyboard
from truestep.inference.settings import ChatSettings, EngineSettings, LoadingSettings
from truestep.launch.capture_output import CapturedOutput
from truestep.launch.environment import read_placement


def build_parser() -> FlagParser:
    description = "Talk to a language model. Each line that is typed or piped in is a message."
    parser = FlagParser("chat", description, [LoadingSettings, ChatSettings, HubSettings], usage="MODEL [flags]")
    # The default is suppressed, or argparse would record an absent MODEL as if it had been given.
    parser.add_argument("model", nargs="?", default=argparse.SUPPRESS, help="Short for --model_name_or_path.")
    return parser


def run(argv: list[str]) -> int:
    stated, options = build_parser().parse(argv)
    if model := getattr(options, "model", None):
        stated.state("model_name_or_path", model, "MODEL")
    if stated["model_name_or_path"] is None:
        raise UsageError("There is no model to talk to. Give its name or folder: truestep chat MODEL")
    engine, settings = EngineSettings(**vars(stated.build(LoadingSettings))), stated.build(ChatSettings)
    stated.build(HubSettings).export()
    if (placement := read_placement()) and placement.world_size > 1:
        raise UsageError("A chat runs in one process. Start it without a launcher.")

    def body(captured: CapturedOutput) -> dict[str, Any]:
        from truestep.inference.chat import chat

        keyboard = Keyboard(captured.stderr)
        beside_json = captured.stderr if keyboard.is_terminal else None  # a person still has to see the answers
        return chat(engine, settings, keyboard, beside_json if options.json else captured.stdout, captured.stderr)

    return run_job(["chat", *argv], engine, body, as_json=options.json)

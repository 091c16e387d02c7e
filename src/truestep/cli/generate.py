"""`truestep generate`: a language model's or an encoder-decoder's completions, of one prompt or of a file's rows."""

from typing import Any

from truestep.cli.flags import FlagParser
from truestep.cli.inference import check_files, run_job
from truestep.config.job import HubSettings
from truestep.config.stated import Stated
from truestep.errors import UsageError
from truestep.inference.settings import EngineSettings, FileSettings, GenerateSettings
from truestep.launch.capture_output import CapturedOutput
from truestep.launch.environment import read_placement


def build_parser() -> FlagParser:
    description = "Complete one prompt, or write each row of a file with its completion."
    return FlagParser("generate", description, [EngineSettings, FileSettings, GenerateSettings, HubSettings])


def run(argv: list[str]) -> int:
    stated, options = build_parser().parse(argv)
    engine, files, settings = stated.build(EngineSettings), stated.build(FileSettings), stated.build(GenerateSettings)
    stated.build(HubSettings).export()
    if settings.prompt is not None:
        _check_prompt(stated, engine, files)
    elif settings.image:
        raise UsageError("--image goes with --prompt. A file's rows name their own images, in a column `images`.")
    elif files.input_file is None:
        raise UsageError("There is nothing to complete. Give --prompt, or --input_file and --output_file.")
    else:
        check_files(files)

    def body(captured: CapturedOutput) -> dict[str, Any]:
        from truestep.inference.generate import generate

        return generate(engine, files, settings, None if options.json else captured.stdout, captured.stderr)

    return run_job(["generate", *argv], engine, body, as_json=options.json)


def _check_prompt(stated: Stated, engine: EngineSettings, files: FileSettings) -> None:
    if not stated["prompt"].strip():
        raise UsageError("--prompt is empty. Give the text to complete.")
    if for_files := [name for name in (*vars(files), "prompt_column") if name in stated]:
        raise UsageError(f"--{for_files[0]} does not go with --prompt, whose completion is printed. Drop one of them.")
    placement = read_placement()
    if engine.tensor_parallel == 1 and (placement.world_size if placement else engine.num_processes or 1) > 1:
        raise UsageError("One --prompt cannot be shared out. Use one process, or --tensor_parallel to split the model.")

"""`truestep predict`: a model's labels and scores for a file's rows."""

from typing import Any

from truestep.cli.flags import FlagParser
from truestep.cli.inference import check_files, run_job
from truestep.config.job import HubSettings
from truestep.inference.settings import EngineSettings, FileSettings, PredictSettings
from truestep.launch.capture_output import CapturedOutput


def build_parser() -> FlagParser:
    description = "Write each row with its predicted label and scores, and show metrics if the rows have labels."
    return FlagParser("predict", description, [EngineSettings, FileSettings, PredictSettings, HubSettings])


def run(argv: list[str]) -> int:
    stated, options = build_parser().parse(argv)
    engine, files, settings = stated.build(EngineSettings), stated.build(FileSettings), stated.build(PredictSettings)
    stated.build(HubSettings).export()
    check_files(files)

    def body(captured: CapturedOutput) -> dict[str, Any]:
        from truestep.inference.predict import predict
        from truestep.tasks.registry import predictor_for

        return predict(engine, files, settings, predictor_for, captured.stderr)

    return run_job(["predict", *argv], engine, body, as_json=options.json)

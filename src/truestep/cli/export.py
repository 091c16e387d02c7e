"""`truestep export`: a checkpoint as a model's folder."""

import dataclasses
from pathlib import Path
from typing import Literal

from typing_extensions import override

from truestep.cli.flags import FlagParser
from truestep.cli.output import print_json, stdout_reserved
from truestep.config.fields import LocalPath, Settings, local_path, setting
from truestep.config.job import HubSettings
from truestep.errors import UsageError
from truestep.inference.settings import DTYPE_NAMES
from truestep.launch.capture_output import say


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """What to write."""

    output_dir: LocalPath | None = setting(None, "A new or empty folder for the model.")
    format: Literal["model", "trainer"] = setting(
        "model", "trainer writes a script's checkpoint as one that transformers' Trainer resumes."
    )
    dtype: Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] = setting("float32", "The weights' type.")
    model: str | None = setting(None, "Which model, where the run trained several. Default: the first.")
    merge: bool = setting(False, "Merge a LoRA adapter into its base model.")
    trust_remote_code: bool = setting(False, "For --merge: allow the base model's repository to run its own code.")

    @override
    def _check(self) -> None:
        if self.merge and self.format == "trainer":
            raise UsageError("--format trainer is for further training, which needs the adapter. Drop --merge.")


def build_parser() -> FlagParser:
    description = "Write a checkpoint as a folder that from_pretrained loads, with a model card."
    parser = FlagParser("export", description, [ExportSettings, HubSettings], usage="CHECKPOINT [flags]")
    parser.add_argument("checkpoint", help="A checkpoint-N folder, or a run's folder for its final model.")
    return parser


def run(argv: list[str]) -> int:
    stated, options = build_parser().parse(argv)
    settings = stated.build(ExportSettings)
    if settings.output_dir is None:
        raise UsageError("--output_dir is missing. Name a new folder for the model.")
    stated.build(HubSettings).export()
    with stdout_reserved(options.json):
        from truestep.tools.export import export

        checkpoint = export(
            Path(local_path(options.checkpoint)),
            Path(settings.output_dir),
            dtype=DTYPE_NAMES[settings.dtype],
            name=settings.model,
            merge=settings.merge,
            trust_remote_code=settings.trust_remote_code,
            notify=say,
            for_trainer=settings.format == "trainer",
        )
    if options.json:
        print_json({"checkpoint": str(checkpoint.path), "step": checkpoint.step, "output_dir": settings.output_dir})
    else:
        print(f"Wrote the model of {checkpoint.path} to {settings.output_dir}.")
    return 0

"""`truestep export`: a checkpoint as a model's folder."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from typing_extensions import override

from truestep.cli.flags import FlagParser
from truestep.cli.output import print_json, stdout_reserved
from truestep.config.fields import Count, LocalPath, Settings, local_path, setting
from truestep.config.job import HubSettings
from truestep.errors import UsageError
from truestep.inference.settings import DTYPE_NAMES
from truestep.launch.capture_output import capturing_output, say
from truestep.launch.failures import reporting_failures
from truestep.tools.gguf.llama_cpp import LlamaCpp


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """What to write."""

    output_dir: LocalPath | None = setting(
        None, "A new or empty folder for the model. For gguf, default: RUN/gguf-TYPE."
    )
    format: Literal["model", "trainer", "gguf"] = setting(
        "model",
        "trainer is a script's checkpoint as transformers' Trainer resumes it. gguf is for llama.cpp and Ollama.",
    )
    dtype: Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] = setting("float32", "The weights' type.")
    model: str | None = setting(None, "Which model, where the run trained several. Default: the first.")
    merge: bool = setting(False, "Merge a LoRA adapter into its base model.")
    trust_remote_code: bool = setting(False, "For --merge: allow the base model's repository to run its own code.")

    @override
    def _check(self) -> None:
        if self.merge and self.format == "trainer":
            raise UsageError("--format trainer is for further training, which needs the adapter. Drop --merge.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GgufSettings(Settings):
    """For --format gguf."""

    quantize: str = setting("q8_0", "The weights' type: f32, f16, bf16, or one of llama-quantize's, such as q4_k_m.")
    llama_cpp: LocalPath | None = setting(None, "A checkout of llama.cpp. Default: the variable TRUESTEP_LLAMA_CPP.")
    check_file: LocalPath | None = setting(None, "Rows with the prompts to check the file on. Default: the run's data.")
    check_prompts: Count = setting(16, "How many prompts to check it on.")


def build_parser() -> FlagParser:
    description = "Write a checkpoint as a folder that from_pretrained loads, with a model card, or as a GGUF file."
    parser = FlagParser("export", description, [ExportSettings, GgufSettings, HubSettings], usage="CHECKPOINT [flags]")
    parser.add_argument("checkpoint", help="A checkpoint-N folder, or a run's folder for its final model.")
    return parser


def run(argv: list[str]) -> int:
    stated, options = build_parser().parse(argv)
    settings = stated.build(ExportSettings)
    is_gguf, source = settings.format == "gguf", local_path(options.checkpoint)
    if unused := [name for name in (("dtype", "model") if is_gguf else vars(GgufSettings())) if name in stated]:
        raise UsageError(f"--{unused[0]} does not go with --format {settings.format}. Drop one of them.")
    if is_gguf:
        stated.build(HubSettings).export()
        return _export_gguf(source, settings, stated.build(GgufSettings), as_json=options.json)
    if settings.output_dir is None:
        raise UsageError("--output_dir is missing. Name a new folder for the model.")
    stated.build(HubSettings).export()
    with stdout_reserved(options.json):
        from truestep.tools.export import export

        checkpoint = export(
            Path(source),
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


def _export_gguf(source: str, settings: ExportSettings, own: GgufSettings, *, as_json: bool) -> int:
    kind = own.quantize.lower()
    if settings.output_dir is None and not Path(source).is_dir():
        raise UsageError(f"{source} is no folder, so --output_dir is needed. Name a new folder for the file.")
    tools = LlamaCpp.find(own.llama_cpp, kind)
    path = Path(source)
    usual = path.with_name(f"gguf-{kind}-{path.name}") if path.name.startswith("checkpoint-") else path / f"gguf-{kind}"
    folder = Path(settings.output_dir or usual)
    with reporting_failures(), capturing_output() as captured:
        from truestep.tools.gguf.export import export_gguf

        options: dict[str, Any] = {"check_file": own.check_file, "most_prompts": own.check_prompts}
        options |= {"trust_remote_code": settings.trust_remote_code, "stream": captured.stderr}
        exported = export_gguf(source, folder, kind, tools, **options)
    if as_json:
        print_json(exported.as_json())
    else:
        print(*exported.lines(), sep="\n")
    return 0

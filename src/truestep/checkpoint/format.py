"""The names in a checkpoint's folder. docs/checkpoints.md describes the format."""

import re
from pathlib import Path

FORMAT = "truestep-checkpoint"
VERSION = 1

MANIFEST = "manifest.json"  # the version, and every other file's size and checksum
STATE = "state.json"
ENGINES = "engines"  # ENGINES/NAME/*.safetensors
ASSETS = "assets"  # ASSETS/NAME/: what an exported model needs besides its weights
USER = "user"


def folder_name(step: int) -> str:
    return f"checkpoint-{step}"


def list_checkpoints(run: Path) -> dict[int, Path]:
    """The folders that are named as checkpoints, by step, oldest first."""
    matches = (re.fullmatch(r"checkpoint-(0|[1-9]\d*)", path.name) for path in run.glob("checkpoint-*"))
    return {step: run / folder_name(step) for step in sorted(int(match[1]) for match in matches if match)}


def own_checkpoints(run: Path) -> dict[int, Path]:
    return {step: path for step, path in list_checkpoints(run).items() if (path / MANIFEST).exists()}


def is_from_hf_trainer(path: Path) -> bool:
    return (path / "trainer_state.json").exists() and not (path / MANIFEST).exists()


def piece_key(name: str, kind: str, start: int) -> str:
    return f"{kind}:{start}:{name}"


def parse_piece_key(key: str) -> tuple[str, str, int]:
    kind, start, name = key.split(":", 2)
    return name, kind, int(start)

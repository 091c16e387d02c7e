"""A model's repository on the Hugging Face Hub."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import huggingface_hub

from truestep.errors import TruestepError, UsageError
from truestep.jobs.publishing.card import CARD, is_unedited

# Left from an earlier model, one of these would be loaded with the new one or in its place.
_OF_A_MODEL = re.compile(
    r"(adapter_|base_|generation_)?config\.json|chat_template\.jinja"
    r"|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_LOG_IN = "Give --token or set HF_TOKEN to a token with write access, or run `hf auth login`."


def open_repository(name: str, private: bool) -> str:
    """Creates the repository if need be, and checks that it can be written. Returns its full name."""
    try:
        huggingface_hub.utils.validate_repo_id(name)
    except ValueError:
        raise UsageError(
            f"{name!r} cannot name a repository on the Hub. Give --hub_model_id NAME or OWNER/NAME, "
            "of letters, digits, '-', '_' and '.'."
        ) from None
    if not huggingface_hub.get_token():
        raise UsageError(f"--push_to_hub needs an access token. {_LOG_IN}")
    api = huggingface_hub.HfApi()
    with _explained(f"Cannot write to {name} on the Hub", "Check the connection, or drop --push_to_hub.", UsageError):
        name = api.create_repo(name, private=private, exist_ok=True).repo_id
        api.auth_check(name, write=True)  # a repository may exist and still refuse this token's writes
        is_exposed = private and not api.model_info(name).private
    if is_exposed:
        raise UsageError(
            f"{name} exists and is public. To publish there, give --hub_private_repo false. "
            "Or make it private on the Hub, or give another --hub_model_id."
        )
    return name


def upload(name: str, files: Mapping[str, Path | bytes], card: bytes, message: str, retry: str) -> list[str]:
    """Uploads the files in one commit, so that the repository never holds a part of a model. Returns notices."""
    api, notices = huggingface_hub.HfApi(), []
    with _explained(f"Could not upload to {name}", retry, TruestepError):
        contents: dict[str, Path | bytes] = {**files, CARD: card}
        present = api.list_repo_files(name)
        if CARD in present and (theirs := _download(name, CARD)) != card and not is_unedited(theirs):
            del contents[CARD]
            notices.append(f"{name} keeps its own {CARD}. To replace that, delete it there and run the command again.")
        if outdated := [file for file in present if _OF_A_MODEL.fullmatch(file) and file not in files]:
            notices.append(f"An earlier model's {', '.join(outdated)} can now be found only in {name}'s history.")
        additions = (huggingface_hub.CommitOperationAdd(file, content) for file, content in contents.items())
        api.create_commit(
            name, [*additions, *map(huggingface_hub.CommitOperationDelete, outdated)], commit_message=message
        )
    return [*notices, f"The model is uploaded to {api.endpoint}/{name}."]


def _download(name: str, file: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="truestep-") as aside:
        return Path(huggingface_hub.hf_hub_download(name, file, cache_dir=aside)).read_bytes()


@contextlib.contextmanager
def _explained(failure: str, remedy: str, kind: type[TruestepError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client passes on those of its HTTP and storage libraries, which share no class
        status = getattr(getattr(error, "response", None), "status_code", None)
        lines = str(getattr(error, "server_message", None) or error).strip().splitlines()
        cause = " ".join(filter(None, lines[:3])).rstrip(".") or type(error).__name__
        if status in (401, 403, 404):
            remedy = f"{_LOG_IN} {'Check --hub_model_id too.' if kind is UsageError else remedy}"
        raise kind(f"{failure}: {cause}. {remedy}") from None

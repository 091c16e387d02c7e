"""A model as a GGUF file with a Modelfile. Their folder appears only once the file has passed its check."""

import dataclasses
import json
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import torch

from truestep.data.text.chat import ChatFormat
from truestep.data.text.preamble import with_current_preamble
from truestep.data.text.template import QUESTION
from truestep.data.text.tokens import start_ids
from truestep.errors import CheckpointError, UsageError
from truestep.inference.decoding.sampling import token_set
from truestep.inference.loading import ModelSource, open_model
from truestep.loop.record.display import Display
from truestep.loop.record.own_files import read_models_record, read_record
from truestep.models import saving
from truestep.models.adapters import adapter_in
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.models.loading import is_multimodal, load_tokenizer
from truestep.models.origin import file_at
from truestep.models.positions import longest_readable
from truestep.tools.export import merge_adapter, refuse_filled
from truestep.tools.gguf.check import NEW_TOKENS, Agreement, CheckFailed, agreement, serve
from truestep.tools.gguf.llama_cpp import UNQUANTIZED, LlamaCpp, Refused
from truestep.tools.gguf.modelfile import modelfile
from truestep.tools.gguf.prompts import CheckedPrompt, check_prompts

FILE = "model.gguf"
_BEFORE_QUANTIZING = 2  # prompts, on which a fault of the conversion is told from what quantizing loses
_MOST_STAGES = 10
_MUCH_DIVERGENCE = 0.2  # nats a token


@dataclasses.dataclass(frozen=True)
class Exported:
    file: Path
    kind: str
    agreement: Agreement
    command: str  # that serves the file as it was checked
    notices: list[str]

    def as_json(self) -> dict[str, Any]:
        own = {"file": str(self.file), "output_dir": str(self.file.parent), "quantize": self.kind}
        return own | {"check": dataclasses.asdict(self.agreement), "command": self.command, "notices": self.notices}

    def lines(self) -> Iterator[str]:
        own = self.agreement
        yield f"Wrote {self.file} ({self.kind}, {self.file.stat().st_size / 1e6:,.0f} MB), and a Modelfile beside it."
        yield f"In llama.cpp, against the trained model, on {own.prompts} prompts ({own.with_tools} with tools):"
        yield f"  the same prompt tokens   {own.same_prompt_tokens} of {own.prompts}"
        yield f"  the same stop            {own.same_stop} of {own.prompts} ({own.stopped} end in {NEW_TOKENS} tokens)"
        yield f"  the same greedy answer   {own.same_answers} of {own.prompts}"
        yield f"  the same next token      {own.same_next_token:.1%} of {own.tokens:,}"
        yield f"  KL divergence            {own.mean_divergence:.2g} a token, {own.largest_divergence:.2g} at most"
        yield f"To serve it: {self.command}"


def export_gguf(
    name: str,
    folder: Path,
    kind: str,
    tools: LlamaCpp,
    *,
    check_file: str | None,
    most_prompts: int,
    trust_remote_code: bool,
    stream: TextIO,
) -> Exported:
    refuse_filled(folder)
    display, path = Display(stream), Path(name)
    record = read_models_record(path)
    with open_model(name, trust_remote_code, display.notice) as source:
        source.require(LANGUAGE_MODEL)
        if is_multimodal(source.config):
            display.notice(f"The file holds the language model of {name} alone, which reads no images.")
        tokenizer = source.tokenizer()
        longest = longest_readable(source.config, tokenizer) - NEW_TOKENS
        prompts = check_prompts(tokenizer, record, check_file, most_prompts, longest, display.notice)
        is_chat = any("messages" in prompt.request for prompt in prompts)
        ends, options = _end_tokens(tokenizer, is_chat), _server_options(tokenizer, is_chat)
        if "\nTEMPLATE " not in (for_ollama := modelfile(FILE, tokenizer, ends, is_chat=is_chat)):
            display.notice("Warning: the chat template cannot be written for Ollama. Add a TEMPLATE to the Modelfile.")
        capacity = max(len(prompt.ids) for prompt in prompts) + 2 * NEW_TOKENS
        try:
            folder.resolve().parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.resolve().parent) as name_aside:
                # No file has the suffix .gguf until it has passed, in case this process is killed.
                aside, whole = Path(name_aside), kind if kind in UNQUANTIZED else "f16"
                checks = {whole: prompts[:_BEFORE_QUANTIZING]} | {kind: prompts}
                with display.waiting("converting"):
                    staged = _staged(source, aside, record, display)
                    _stage_tokenizer(source.tokenizer(), staged, ends, prompts[0])
                    tools.convert(staged, aside / whole, whole, path.resolve().name)
                    shutil.rmtree(staged)
                    if start_ids(tokenizer) and prompts[0].ids[0] != tokenizer.bos_token_id:
                        tools.drop_start_token(aside / whole)
                    if kind != whole:
                        tools.quantize(aside / whole, aside / kind, kind)
                with display.waiting(f"checking the file on {len(prompts)} prompts"):
                    served = {}
                    for each, own in checks.items():
                        with tools.serving(aside / each, capacity, options) as server:
                            served[each] = serve(server, own, tokenizer, ends, is_sample=each != kind)
                    model = source.model(torch.float32, torch.device("cpu"), LANGUAGE_MODEL).eval()
                    all_ends = {*ends, *token_set(model.generation_config.eos_token_id)}
                    for each, own in checks.items():
                        found = agreement(model, tokenizer, own, served[each], all_ends, is_exact=each == whole)
                (finished := aside / "finished").mkdir()
                (finished / "Modelfile").write_text(for_ollama, encoding="utf-8")
                (aside / kind).rename(finished / FILE)
                finished.replace(folder)
        except (CheckFailed, Refused) as failure:
            raise CheckFailed(f"The GGUF file of {name} has failed its check, so none is written: {failure}.") from None
        except OSError as error:
            raise CheckpointError(f"Could not write {folder}: {error}.") from None
    if found.mean_divergence > _MUCH_DIVERGENCE:
        display.notice(
            f"Warning: {kind} changes this model's predictions much. Choose a wider --quantize, such as q8_0."
        )
    if early := found.prompts - found.same_stop:
        display.notice(f"Warning: llama.cpp ends {early} of the answers at a special token at which the model goes on.")
    if any("tools" in prompt.request for prompt in prompts):
        display.notice("The Modelfile has no tools. For those, use llama-server.")
    command = shlex.join(["llama-server", "--model", str(folder / FILE), "--jinja", *options])
    return Exported(folder / FILE, kind, found, command, display.notices)


def _end_tokens(tokenizer: Any, is_chat: bool) -> list[int]:
    """The tokens at which llama.cpp has to stop."""
    if not is_chat:
        return [tokenizer.eos_token_id]
    if (chat := ChatFormat(tokenizer)).end_text:
        raise UsageError(
            f"The chat template ends a turn with {chat.end_text!r}, which is no token of its own, so llama.cpp would "
            "never stop. Train with a --chat_template that ends each answer with the end token."
        )
    return tokenizer.convert_tokens_to_ids(chat.end_tokens)


def _server_options(tokenizer: Any, is_chat: bool) -> list[str]:
    """llama.cpp switches a template's thinking on, where transformers leaves that to the template."""
    options = ({}, {"enable_thinking": True}) if is_chat else ()
    texts = {
        tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False, **x) for x in options
    }
    return ["--reasoning", "off"] if len(texts) > 1 else []


def _staged(source: ModelSource, aside: Path, record: dict[str, Any], display: Display) -> Path:
    """A whole model's folder for the converter."""
    staged, trust = aside / "model", source.trust_remote_code
    if adapter_in(Path(source.folder)):
        adapter = aside / "adapter"  # without a run's checkpoints, which a merge would copy too
        shutil.copytree(source.folder, adapter, ignore=shutil.ignore_patterns("checkpoint-*", "gguf-*", ".*"))
        merge_adapter(adapter, staged, torch.float32, trust, display.notice)
    elif Path(source.folder).is_dir():
        staged.mkdir()
        for file in (file for file in Path(source.folder).iterdir() if file.is_file() and file.suffix != ".gguf"):
            is_weights = file.suffix in (".safetensors", ".bin")
            (staged / file.name).symlink_to(file.resolve()) if is_weights else shutil.copyfile(file, staged / file.name)
    else:
        saving.write_model(source.model(torch.float32, torch.device("cpu")), staged, torch.float32, lambda: None)
    # transformers no longer saves SentencePiece's own file, from which the converter reads some vocabularies.
    for _ in range(_MOST_STAGES):  # a run's base may be another run
        base = record.get("base_model") or source.folder
        if not (earlier := read_record(Path(base))).get("base_model"):
            break
        record = earlier
    pieces = file_at(base, "tokenizer.model", record.get("model_commit"))
    if pieces and not (staged / pieces.name).exists() and len(load_tokenizer(base, trust)) == len(source.tokenizer()):
        shutil.copyfile(pieces, staged / "tokenizer.model")
    return staged


def _stage_tokenizer(tokenizer: Any, staged: Path, ends: list[int], first: CheckedPrompt) -> None:
    """States what llama.cpp would otherwise guess: the start token, the end token and leading spaces."""
    stated = {"add_bos_token": first.ids[0] == tokenizer.bos_token_id, "add_eos_token": False}
    # SentencePiece's space follows every special token or none in llama.cpp. In transformers it may come only first.
    spaces_first, spaces_later = (tokenizer.tokenize(f"{x}a")[bool(x)][0] in "▁Ġ" for x in ("", tokenizer.eos_token))
    spaces = spaces_later if "messages" in first.request else spaces_first
    stated |= {} if spaces else {"add_prefix_space": False}
    if isinstance(template := tokenizer.chat_template, str):
        template = with_current_preamble(template)
        if tokenizer.eos_token_id not in ends:  # the template goes on writing the token that it wrote in training
            template = f"{{%- set eos_token = {json.dumps(tokenizer.eos_token)} -%}}{template}"
        is_unspaced = spaces_first and not spaces and first.ids[0] not in tokenizer.added_tokens_decoder
        template = f"{{{{ ' ' }}}}{template}" if is_unspaced else template
        tokenizer.chat_template = template
    if tokenizer.eos_token_id not in ends:
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(ends[0])
    tokenizer.save_pretrained(staged)
    path = staged / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | stated))

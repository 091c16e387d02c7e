"""How a text's hidden states become its vector, as sentence-transformers' files say it."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from truestep.checkpoint.files import write_json
from truestep.data.example import Example
from truestep.errors import UsageError
from truestep.inference.loading import REVISION
from truestep.models.forward.batches import starts_of
from truestep.models.forward.paths import ForwardPath
from truestep.models.kinds import BY_PEFT_TYPE
from truestep.models.origin import file_at
from truestep.tasks.pairs.sequences import sequences_of

HEADLESS = BY_PEFT_TYPE["FEATURE_EXTRACTION"]
_IN_CONFIG = "sentence_pooling"  # a checkpoint's or an adapter's config is all that inference sees at first
_SETTINGS_FILE = "config_sentence_transformers.json"
_SETTINGS = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")
# Each mode's switch in the files, in the order in which their vectors are joined.
_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclasses.dataclass(frozen=True)
class Pooling:
    modes: Sequence[str] = ("mean",)
    normalizes: bool = False
    max_seq_length: int | None = None
    lowercases: bool = False
    pools_prompt: bool = True
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, config: Any, revision: str | None = None, *, is_strict: bool = True) -> "Pooling | None":
        """Reads a model's pooling from its files or its config, if they tell. `is_strict` refuses more modules."""
        revision = revision or getattr(config, REVISION, None)

        def read(file: str) -> Any:
            return json.loads(path.read_bytes()) if (path := file_at(config.name_or_path, file, revision)) else {}

        folders = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
        if is_strict and (others := folders.keys() - {"Transformer", "Pooling", "Normalize"}):
            raise UsageError(
                f"{config.name_or_path} has a {min(others)} module, and truestep runs only a transformer and its "
                "pooling. Choose a model without one."
            )
        if "Pooling" not in folders:
            return cls(**stored) if (stored := getattr(config, _IN_CONFIG, None)) else None
        own = read(f"{folders['Pooling']}/config.json")
        modes = own.get("pooling_mode") or [mode for mode, switch in _SWITCHES.items() if own.get(switch)] or "mean"
        reading = read("sentence_bert_config.json")
        return cls(
            modes=[modes] if isinstance(modes, str) else modes,
            normalizes="Normalize" in folders,
            max_seq_length=reading.get("max_seq_length"),
            lowercases=bool(reading.get("do_lower_case")),
            pools_prompt=own.get("include_prompt", True),
            settings={name: value for name, value in read(_SETTINGS_FILE).items() if name in _SETTINGS and value},
        )

    def as_read(self, text: str, roles: Sequence[str] = ()) -> str:
        """Puts the model's prompt before a text: the first that it has for `roles`, or else its default one."""
        prompts = self.settings.get("prompts", {})
        names = [*roles, self.settings.get("default_prompt_name")]
        prompt = next(filter(None, map(prompts.get, names)), "")
        if prompt and not self.pools_prompt:
            raise UsageError(
                "The model leaves its prompt out of the pooling, which truestep cannot do. Choose another model, or "
                "set include_prompt to true in the Pooling folder's config.json of a copy."
            )
        text = text if text.startswith(prompt) else prompt + text
        return text.lower() if self.lowercases else text

    def note_in(self, config: Any) -> None:
        setattr(config, _IN_CONFIG, dataclasses.asdict(self))

    def write(self, folder: Path, width: int) -> None:
        """Saves the pooling, under the names that every version of sentence-transformers reads."""
        kinds = ["Transformer", "Pooling", *["Normalize"] * self.normalizes]
        modules = [
            {
                "idx": n,
                "name": str(n),
                "path": f"{n}_{kind}" if n else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for n, kind in enumerate(kinds)
        ]
        modes: dict[str, Any] = {switch: mode in self.modes for mode, switch in _SWITCHES.items()}
        if list(self.modes) != [mode for mode in _SWITCHES if mode in self.modes]:
            modes = {"pooling_mode": list(self.modes)}
        modes |= {} if self.pools_prompt else {"include_prompt": False}
        (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
        write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width} | modes)
        write_json(folder / "modules.json", modules)
        reading = {"max_seq_length": self.max_seq_length, "do_lower_case": self.lowercases}
        write_json(folder / "sentence_bert_config.json", reading)
        if self.settings:
            write_json(folder / _SETTINGS_FILE, dict(self.settings))

    def vectors(self, hidden: Tensor, lengths: Tensor, places: Tensor) -> Tensor:
        """Pools to [texts, width]. `hidden` has the texts' tokens in turn, and `places` their positions."""

        def reduced(values: Tensor, how: str) -> Tensor:
            return torch.segment_reduce(values, how, lengths=lengths, unsafe=True)

        ends, counts = lengths.cumsum(0), lengths[:, None].to(hidden.dtype)
        ways = {
            "cls": lambda: hidden[ends - lengths],
            "max": lambda: reduced(hidden, "max"),
            "mean": lambda: reduced(hidden, "sum") / counts,
            "mean_sqrt_len_tokens": lambda: reduced(hidden, "sum") / counts.sqrt(),
            "weightedmean": lambda: reduced(hidden * (places[:, None] + 1), "sum") / (counts * (counts + 1) / 2),
            "lasttoken": lambda: hidden[ends - 1],
        }
        joined = torch.cat([ways[mode]() for mode in self.modes], 1)
        whole = torch.nn.functional.normalize(joined) if self.normalizes else joined
        return whole[:, : self.settings.get("truncate_dim")]


class VectorPath(ForwardPath):
    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__(model, max_length)
        if self.model.config.is_encoder_decoder:
            raise UsageError(f"{type(self.model).__name__} is an encoder-decoder. Choose an encoder, or a decoder.")
        stored = getattr(self.model.config, _IN_CONFIG, None)
        self.pooling = Pooling(**stored or {})

    @override
    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        texts = [text for example in examples for text in sequences_of(example)]
        batch = super().collate(texts)
        places = np.concatenate(list(map(np.arange, batch["lengths"])))
        real = np.repeat(starts_of(texts, self.shape), batch["lengths"]) + places
        return batch | {
            "real": torch.from_numpy(real),
            "places": torch.from_numpy(places),
            "sizes": torch.tensor(batch["lengths"]),
        }

    @override
    def logits(self, batch: dict[str, Any]) -> Tensor:
        """A vector for each of the examples' texts, as [texts, width]."""
        hidden = self.hidden_states(batch)
        hidden = hidden if self.shape.packed else hidden.index_select(0, batch["real"])
        return self.pooling.vectors(hidden.float(), batch["sizes"], batch["places"])

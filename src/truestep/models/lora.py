"""LoRA adapters, through peft: adding them, and merging them."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from truestep.config.job import ModelSettings
from truestep.data.batching.seeds import seed_generators
from truestep.data.store.cache import file_digest
from truestep.engines.choose import gathered
from truestep.engines.state import full_shape
from truestep.errors import UsageError, first_line
from truestep.models import loading
from truestep.models.adapters import BASE_CONFIG, BASE_FINGERPRINT, adapter_in
from truestep.models.kinds import BY_PEFT_TYPE, TAGGER, ModelKind, kind_of
from truestep.models.large import quantized
from truestep.models.origin import weights_fingerprint

MERGE_FIRST = "Or merge the adapter with `truestep export --merge`, and start from that."
# LoRA's flags, and what peft calls them.
_PEFT_NAMES = {"lora_r": "r", "lora_target_modules": "target_modules", "lora_modules_to_save": "modules_to_save"}
_PEFT_NAMES |= {name: name for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")}
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # peft refuses their out_proj


def stated_lora_flags(settings: ModelSettings) -> list[str]:
    return [flag for flag in _PEFT_NAMES if getattr(settings, flag)]


def add_adapters(
    model: Any,
    settings: ModelSettings,
    new_weights: list[str],
    new_tokens: list[int],
    seed: int,
    kind: ModelKind,
    notify: Callable[[str], None],
) -> Any:
    """Adds new adapters. Weights that the base's files lack are trained whole, or they would not load again."""
    import peft

    whole = {name.rpartition(".")[0] for name in new_weights if not _in_head(name)} | {*settings.lora_modules_to_save}
    modules = [name for name, _ in model.named_modules()]
    if unknown := [each for each in whole if not any(name.endswith(each) for name in modules)]:
        raise UsageError(f"--lora_modules_to_save names {unknown[0]}, and {type(model).__name__} has no such module.")
    packed = [name for name, each in model.named_parameters() if not each.is_floating_point()]
    if refused := [own for own in whole for name in packed if f".{own}." in f".{name}"]:
        raise UsageError(
            f"{refused[0]} is quantized, and cannot be trained whole. Drop it from --lora_modules_to_save."
        )
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    tables = [name for name, module in model.named_modules() if module in ends]
    if new_tokens and any(name.endswith((*settings.lora_target_modules, *whole)) for name in tables):
        notify(f"With new tokens, {' and '.join(tables)} are trained whole.")  # peft cannot mix its ways on them
        whole |= set(tables)
    rows = {name: ids for name, ids in _rows_to_train(model, new_tokens).items() if not name.endswith(tuple(whole))}
    stated = settings.lora_target_modules not in ((), ("all-linear",))
    config = peft.LoraConfig(
        task_type=kind.peft_type,
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_r,
        lora_dropout=settings.lora_dropout,
        modules_to_save=sorted(whole) or None,
        trainable_token_indices=rows or None,
        use_rslora=settings.use_rslora,
        use_dora=settings.use_dora,
        **_targets(model, settings, stated, notify),
    )
    seed_generators(seed, "adapters")
    try:
        with gathered(model.get_submodule(name).weight for name in rows):
            return peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"Cannot add LoRA adapters: {first_line(error)}. Check --lora_target_modules.") from error


def check_targets(model: Any, settings: ModelSettings) -> None:
    """peft passes over a name that matches nothing. It maps the experts' former names to their parameters itself."""
    names = [f".{name}" for name, _ in (*model.named_modules(), *model.named_parameters())]
    experts = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3") * any(".experts." in name for name in names)
    for target in settings.lora_target_modules:
        if target not in ("all-linear", *experts) and not any(name.endswith(f".{target}") for name in names):
            raise UsageError(f"--lora_target_modules names {target}, and {type(model).__name__} has no such module.")


def _targets(model: Any, settings: ModelSettings, stated: bool, notify: Callable[[str], None]) -> dict[str, Any]:
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    is_text_alone = loading.is_multimodal(model.config) and settings.freeze_vision_tower
    text = set((model.get_decoder() if is_text_alone else model).modules())
    excluded = [  # a vision tower's layers. They are frozen, or else quantized and outside the text model
        name
        for name, module in linear.items()
        if not (module.weight.requires_grad if module.weight.is_floating_point() else module in text)
    ]
    excluded += [name for name, module in linear.items() if "Router" in type(module).__name__]  # these return tuples
    if stated:
        return {"target_modules": list(settings.lora_target_modules), "exclude_modules": excluded or None}
    if type(model).__name__.endswith(TAGGER.suffix):  # peft would adapt its head, and then refuse to train it whole
        excluded += [name for name in linear if _in_head(f"{name}.")]
    if model.config.model_type in _MAMBA_TYPES:
        notify("The Mamba layers' out_proj gets no adapter, as their fused kernel would pass it by.")
        excluded += [name for name in linear if name.endswith(".out_proj")]
    targets: Any = "all-linear"
    experts = (each for name, each in model.named_parameters() if ".experts." in name)
    if settings.lora_dropout and any(len(full_shape(each)) == 3 for each in experts):
        notify("The experts get no adapters, as peft has no dropout for them. To adapt them, drop --lora_dropout.")
        head = model.get_output_embeddings()
        targets = [name for name, module in linear.items() if module is not head and not _in_head(f"{name}.")]
    return {"target_modules": targets, "exclude_modules": excluded or None}


def _rows_to_train(model: Any, tokens: list[int]) -> dict[str, list[int]]:
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    # peft ties the head's rows by itself.
    owners = [inputs] if outputs is None or outputs.weight is inputs.weight else [inputs, outputs]
    return {name: list(tokens) for name, module in model.named_modules() if module in owners and tokens}


def _in_head(name: str) -> bool:
    """Whether a weight belongs to a classifier's head, which peft saves by itself."""
    return name.startswith(("classifier.", "score."))


class Adapter:
    """A folder with an adapter, which names its base model."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        import peft

        self.folder, self._place, self._trust = folder, str(adapter_in(folder)), trust_remote_code
        self._own = own = peft.PeftConfig.from_pretrained(self._place)
        self.base, self.revision = own.base_model_name_or_path, own.revision
        if own.is_prompt_learning:
            raise UsageError(f"A {own.peft_type.value} adapter cannot be merged into its model. Load it with peft.")
        if not self.base:
            raise UsageError(f"The adapter in {folder} names no base model. Load it with peft.")
        self.config = loading.load_config(self.base, trust_remote_code, self.revision)
        self._fingerprint = self.quantization = None  # the second says how its training quantized a plain base
        if (folder / BASE_CONFIG).exists():
            stored = json.loads((folder / BASE_CONFIG).read_bytes())
            self._fingerprint = stored.get(BASE_FINGERPRINT)
            is_alike = stored["model_type"] == self.config.model_type
            config_class = type(self.config) if is_alike else transformers.AutoConfig
            of_base = getattr(self.config, "quantization_config", None)
            self.config = config_class.from_pretrained(str(folder / BASE_CONFIG))
            in_training = vars(self.config).pop("quantization_config", None)
            self.quantization = None if of_base else in_training
            vars(self.config).update({"quantization_config": of_base} if of_base else {})
            vars(self.config).pop(BASE_FINGERPRINT, None)
        if (kind := BY_PEFT_TYPE.get(own.task_type) or kind_of(self.config)) is None:
            raise UsageError(f"The adapter in {folder} has no task_type, so its model's head is unknown. Use peft.")
        self.kind, self.in_4bit = kind, bool(self.quantization)
        self.labels = dict(self.config.id2label)

    def tokenizer(self) -> Any:
        if (self.folder / "tokenizer_config.json").exists():
            return loading.load_tokenizer(str(self.folder), self._trust)
        return loading.load_tokenizer(self.base, self._trust, self.revision)

    @property
    def fingerprint(self) -> list[str]:
        return [file_digest(str(path)) for path in sorted(Path(self._place).glob("adapter_model.*"))]

    @property
    def content(self) -> list[str]:
        """Digests of the adapter's weights and of its settings."""
        return [*self.fingerprint, file_digest(str(Path(self._place, "adapter_config.json")))]

    @property
    def copies_weights(self) -> bool:
        """Whether the adapter copies weights of its base, which then cannot be loaded straight into shards."""
        return any(
            getattr(self._own, name, None) for name in ("modules_to_save", "trainable_token_indices", "use_dora")
        )

    @property
    def mixes_rows(self) -> bool:
        """Whether loading the adapter reads whole weights of its base, so that a rank's own rows would not do."""
        reads_base = getattr(self._own, "init_lora_weights", True) not in (True, False, "gaussian")
        return reads_base or any(getattr(self._own, name, None) for name in ("trainable_token_indices", "use_dora"))

    @property
    def is_over_quantized(self) -> bool:
        return self.in_4bit or quantized.method_of(self.config) is not None

    def check_flags(self, settings: ModelSettings) -> None:
        """Refuses LoRA flags that differ from the adapter's own, as further training cannot change its shape."""
        for flag, name in _PEFT_NAMES.items():
            stated, own = getattr(settings, flag), getattr(self._own, name, None)
            if isinstance(stated, tuple):
                is_alike = stated == ("all-linear",) or all(
                    any(each.endswith(word) for each in own or ()) for word in stated
                )
            if stated and not (is_alike if isinstance(stated, tuple) else stated == own):
                raise UsageError(
                    f"--{flag} differs from the adapter {self.folder}, which has {own}. Drop it. {MERGE_FIRST}"
                )

    def on(self, model: Any, *, trains: bool = False, kind: ModelKind | None = None) -> Any:
        """The loaded base `model`, with this adapter. Under a head of another `kind`, only its body is adapted."""
        import peft

        if (stored := self._fingerprint) and stored != weights_fingerprint(self.base, self.revision, like=stored):
            raise UsageError(
                f"{self.base} has changed since this adapter was trained on it, so its results would differ. "
                f"Restore it. To go on all the same, remove {BASE_FINGERPRINT} from the adapter's {BASE_CONFIG}."
            )
        if kind not in (None, self.kind):
            adapted = self.shape_on(model, kind)
            weights, stored_weights = (
                peft.get_peft_model_state_dict(adapted),
                peft.load_peft_weights(self._place, "cpu"),
            )
            peft.set_peft_model_state_dict(
                adapted, {name: stored_weights.get(name, new) for name, new in weights.items()}
            )
            return adapted
        if (self.folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(self.folder)
        return peft.PeftModel.from_pretrained(model, self._place, is_trainable=trains, torch_device="cpu")

    def shape_on(self, model: Any, kind: ModelKind | None) -> Any:
        """The base `model` with this adapter's layers, but without their trained weights."""
        import peft

        config = dataclasses.replace(self._own, inference_mode=False)
        if kind and kind != self.kind:
            config.task_type, modules = kind.peft_type, dict(model.named_modules())
            if isinstance(rows := getattr(config, "trainable_token_indices", None), dict):
                config.trainable_token_indices = {name: ids for name, ids in rows.items() if name in modules}
        return peft.get_peft_model(model, config)

    @property
    def trains_head(self) -> bool:
        """Whether the adapter trains the head, so that the model can learn to write another token."""
        names = [*(self._own.target_modules or ()), *(getattr(self._own, "modules_to_save", None) or ())]
        return any(name.endswith(("lm_head", "embed_out")) for name in names)

    def _base_model(self, kind: ModelKind | None, dtype: torch.dtype, device: torch.device | None = None) -> Any:
        """Loads the base as it was in training. Its 4-bit values depend on the dtype that it is read in."""
        options: dict[str, Any] = {"trust_remote_code": self._trust, "revision": self.revision, "device": device}
        options |= {"quantization": self.quantization, "dtype": (self.in_4bit and self.config.dtype) or dtype}
        return loading.load_model(self.base, self.config, kind or self.kind, **options)[0]

    def unmerged(self, kind: ModelKind | None, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
        """The model as it was trained over quantized weights, which a merge would round again."""
        quantized.compute_in(model := self._base_model(kind, dtype, device), dtype)
        return self.on(model).get_base_model().eval()

    def merged(self, notify: Callable[[str], None], kind: ModelKind | None = None) -> Any:
        """The base model with the adapter merged into it, in fp32."""
        model = self._base_model(kind, torch.float32)
        if getattr(model, "is_quantized", False):
            notify(f"The adapter was trained over {self.base} quantized, so it is merged into the dequantized weights.")
            with loading.explained("model", self.base):
                model = quantized.dequantized(model)
        adapted = self.on(model)
        tied = _untie(adapted)
        model = adapted.merge_and_unload()
        inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
        if tied and torch.equal(inputs.weight, outputs.weight):
            outputs.weight, model.config.tie_word_embeddings = inputs.weight, True  # which peft has switched off
        elif tied:
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        return model

    def whole(self, merged: Any) -> Any:
        """Adds to the `merged` text model the other parts of its multimodal base, which training left out."""
        config = loading.load_config(self.base, self._trust, self.revision)
        if loading.is_multimodal(merged.config) or not loading.is_multimodal(config) or not merged.can_generate():
            return merged
        for own in (config, config.get_text_config()):
            own.tie_word_embeddings = getattr(own, "tie_word_embeddings", False) and merged.config.tie_word_embeddings
        config.get_text_config().vocab_size = merged.config.vocab_size
        model, _ = loading.load_model(
            self.base, config, self.kind, trust_remote_code=self._trust, revision=self.revision
        )
        model.get_decoder().load_state_dict(merged.get_decoder().state_dict(), assign=True)
        model.get_output_embeddings().load_state_dict(merged.get_output_embeddings().state_dict(), assign=True)
        if merged.get_output_embeddings().weight is merged.get_input_embeddings().weight:
            model.get_output_embeddings().weight = model.get_input_embeddings().weight
        model.generation_config = merged.generation_config
        return model


def _untie(model: Any) -> bool:
    """Unties the head from the embeddings, or an adapter on one would be merged into both. Says if it did."""
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    shared = {id(parameter) for parameter in inputs.parameters()}
    owners = [module for module in (outputs.modules() if outputs else ()) if type(module) is nn.Linear]
    owners = [module for module in owners if id(module.weight) in shared and not module.weight.requires_grad]
    for module in owners:
        module.weight = nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    return bool(owners)

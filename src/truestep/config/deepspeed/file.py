"""A DeepSpeed config, taken apart: settings of truestep's, options to pass on, and keys to ignore or refuse."""

import difflib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from truestep.config.deepspeed import keys
from truestep.config.deepspeed.keys import ZERO
from truestep.config.deepspeed.recipe import state_optimizer_and_schedule
from truestep.config.fields import is_off, reason
from truestep.config.files import read_json
from truestep.config.stated import Stated


def state_deepspeed_config(stated: Stated) -> None:
    """States what the `deepspeed` setting's config holds, and leaves in that setting only what is passed on."""
    source = stated["deepspeed"]
    if isinstance(source, str):
        _Config(stated, read_json(source), Path(source).name).state()
    else:
        _Config(stated, source, "the DeepSpeed config").state()


class _Config:
    def __init__(self, stated: Stated, config: Mapping[str, Any], name: str) -> None:
        self.stated, self.name = stated, name
        self.values = self._modernised(dict(self._flattened(config, "")))
        self.literals = {key: value for key, value in self.values.items() if value != "auto"}

    def origin(self, key: str) -> str:
        return f"{key} in {self.name}"

    def state(self) -> None:
        self._refuse_or_ignore()
        self._state_settings()
        self._state_precision()
        self._state_compile()
        state_optimizer_and_schedule(self.stated, self.literals, self.origin)
        self.stated.replace("deepspeed", self._passed_on(), self.stated.origins["deepspeed"])

    def _flattened(self, block: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in block.items():
            key = keys.ALIASES.get(f"{prefix}{name}", f"{prefix}{name}")
            if value is None or str(name).startswith(("_", "//", "$", "comment")):
                continue
            if key in keys.KEYS:
                yield key, "auto" if str(value).lower() == "auto" else value
            elif key in keys.BLOCKS and isinstance(value, Mapping):
                yield from self._flattened(value, key + ".")
            elif key == "zero_optimization" and isinstance(value, bool):
                self.stated.notices.append(f"{self.origin(key)} is an old form: read as stage {int(value)}.")
                yield ZERO + "stage", int(value)
            elif key in keys.BLOCKS:
                self.stated.problems.append(f"{self.origin(key)} cannot be {value!r}: it should be a block, in braces.")
            else:
                self._report_unknown(key)

    def _report_unknown(self, key: str) -> None:
        block, _, name = key.rpartition(".")
        known = sorted(keys.KEYS | keys.BLOCKS)
        meant = [other for other, setting in keys.SETTINGS.items() if setting == name]
        meant += {"learning_rate": ["optimizer.params.lr"], "lr": ["optimizer.params.lr"]}.get(name, [])
        neighbours = [other for other in known if other.rpartition(".")[0] == block]
        for candidates, cutoff in ((known, 1.0), (neighbours, 0.7), (known, 0.7), (neighbours, 0.6)):
            by_name = {other.rpartition(".")[2]: other for other in reversed(candidates)}
            meant += [by_name[match] for match in difflib.get_close_matches(name.lower(), by_name, 1, cutoff)]
        if meant or block or name in self.stated.homes:
            remedy = f"Did you mean {keys.ALIASES.get(meant[0], meant[0])}?" if meant else "Remove it."
            self.stated.problems.append(f"{self.origin(key)} is not a key of DeepSpeed's. {remedy}")
        else:  # scripts keep their own settings at the top level
            self.stated.notices.append(f"{self.origin(key)} is ignored: DeepSpeed has no such key, and ignores it.")

    def _modernised(self, values: dict[str, Any]) -> dict[str, Any]:
        for old, (new_keys, meaning) in keys.LEGACY.items():
            if old not in values or (meaning and is_off(values[old])):
                continue
            value = values[old] if meaning is None or values[old] == "auto" else meaning
            self.stated.notices.append(f"{self.origin(old)} is an old key: read as {new_keys[0]} = {value}.")
            for new in new_keys:
                if values.setdefault(new, value) != value:
                    self.stated.problems.append(f"{self.origin(old)} contradicts {new} = {values[new]}. Keep one.")
        return values

    def _refuse_or_ignore(self) -> None:
        ignored = defaultdict(list)
        for key, value in self.literals.items():
            if is_off(value) or keys.HARMLESS.get(key) == value:
                continue
            if key in keys.REFUSED:
                self.stated.problems.append(f"{self.origin(key)} cannot be used: {keys.REFUSED[key]}. Remove it.")
            elif key in keys.IGNORED:
                ignored[keys.IGNORED[key]].append(key)
        for why, names in ignored.items():
            self.stated.notices.append(f"{self.origin(', '.join(names))} is ignored: {why}.")

    def _state_settings(self) -> None:
        stated = self.stated
        if ZERO + "stage" not in self.values and not self._flags_need_zero():
            stated.fill("zero_stage", 0, f"DeepSpeed's default, as {self.name} names no stage")
        for key, name in keys.SETTINGS.items():
            if key in self.literals and not self._is_idle_offload(key):
                stated.state(name, self.literals[key], self.origin(key))
        for block in ("offload_optimizer", "offload_param"):
            key = f"{ZERO}{block}.nvme_path"
            if key in self.literals and stated[f"{block}_device"] == "nvme":
                stated.state("nvme_path", self.literals[key], self.origin(key))

    def _flags_need_zero(self) -> bool:
        return (self.stated["offload_optimizer_device"], self.stated["offload_param_device"]) != ("none", "none")

    def _is_idle_offload(self, key: str) -> bool:
        """Many configs ask for an offload that their stage does not have, and DeepSpeed ignores it."""
        needed = {ZERO + "offload_optimizer.device": 1, ZERO + "offload_param.device": 3}.get(key, 0)
        stage = self.stated["zero_stage"]
        if stage is None or stage >= needed or self.literals[key] == "none":
            return False
        self.stated.notices.append(f"{self.origin(key)} is ignored: ZeRO-{stage} has no such offload.")
        return True

    def _state_precision(self) -> None:
        stated = self.stated
        enabled = {kind: self._checked(f"{kind}.enabled", bool) for kind in ("fp16", "bf16")}
        origins = {kind: self.origin(f"{kind}.enabled") for kind in enabled}
        if self._checked("torch_autocast.enabled", bool):
            kind = "bf16" if "bf" in str(self.literals.get("torch_autocast.dtype")) else "fp16"
            enabled[kind], origins[kind] = True, self.origin("torch_autocast")
        if stated["mixed_precision"] == "auto":
            stated.drop("mixed_precision")
        for kind, is_enabled in enabled.items():
            if is_enabled:
                stated.state("mixed_precision", kind, origins[kind])
            elif is_enabled is False and stated["mixed_precision"] == kind:
                stated.conflict("mixed_precision", f"false from {origins[kind]}")
        if enabled["bf16"] is False:  # which `auto` might choose
            stated.fill("mixed_precision", "no", origins["bf16"])
        elif enabled["fp16"] is False and "bf16.enabled" not in self.values:
            stated.precisions_off.setdefault("fp16", origins["fp16"])

    def _state_compile(self) -> None:
        if not any(f"compile.{name}" in self.literals for name in ("enabled", "disable", "backend", "kwargs")):
            return
        is_disabled = self._checked("compile.disable", bool) or self._checked("compile.enabled", bool) is False
        backend = "off" if is_disabled else self.literals.get("compile.backend", "inductor")
        self.stated.notices.append(f"{self.origin('compile')} is an old block: read as --compile {backend}.")
        self.stated.state("compile", backend, self.origin("compile"))
        for name, value in (self._checked("compile.kwargs", dict[str, Any]) or {}).items():
            origin = self.origin(f"compile.kwargs.{name}")
            if f"compile_{name}" in self.stated.homes:
                self.stated.state(f"compile_{name}", value, origin)
            else:
                self.stated.problems.append(f"{origin} is not supported: mode, fullgraph and dynamic are.")

    def _passed_on(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.literals.get("communication_data_type") == "fp32":
            options["communication_data_type"] = "fp32"
        for key in keys.PASSED_ON:
            *blocks, name = key.split(".")
            is_left_to_engine = key in keys.FILLED_BY_ENGINE and self.values.get(key) == "auto"
            value = "auto" if is_left_to_engine else self._checked(key, keys.PASSED_ON[key])
            is_idle = (
                bool(blocks) and blocks[-1].startswith("offload") and self.stated[f"{blocks[-1]}_device"] == "none"
            )
            if value is not None and not is_idle:
                block = options
                for part in blocks:
                    block = block.setdefault(part, {})
                block[name] = value
        return options

    def _checked(self, key: str, kind: Any) -> Any:
        """The key's literal value as that type, or None."""
        if key not in self.literals:
            return None
        try:
            return pydantic.TypeAdapter(kind).validate_python(self.literals[key])
        except pydantic.ValidationError as error:
            self.stated.problems.append(f"{self.origin(key)} cannot be {self.literals[key]!r}: {reason(error)}.")
            return None

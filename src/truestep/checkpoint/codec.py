"""Small Python state (a scheduler's, a callback's) as JSON, and back, without pickle."""

import base64
import collections
import math
from typing import Any

import numpy as np
import safetensors.torch
import torch

from truestep.errors import TrialError

_TAG = "$type"
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": collections.Counter}


def encode(value: Any, owner: str) -> Any:
    """`owner` names the state in the error for a value that has no JSON form."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: "float", "value": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item, owner) for item in value]
    if isinstance(value, dict):
        kind = "Counter" if isinstance(value, collections.Counter) else "dict"
        if kind == "dict" and all(isinstance(key, str) and key != _TAG for key in value):
            return {key: encode(item, owner) for key, item in value.items()}
        return {_TAG: kind, "value": [[encode(key, owner), encode(item, owner)] for key, item in value.items()]}
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {_TAG: kind, "value": [encode(item, owner) for item in value]}
    if isinstance(value, collections.deque):
        return {_TAG: "deque", "value": [encode(list(value), owner), value.maxlen]}
    if isinstance(value, bytes):
        return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = value.detach().cpu() if isinstance(value, torch.Tensor) else torch.tensor(value.copy())
        packed = base64.b64encode(safetensors.torch.save({"value": tensor.contiguous()})).decode()
        return {_TAG: "tensor" if isinstance(value, torch.Tensor) else "array", "value": packed}
    raise TrialError(
        f"The `state_dict` of {owner} holds a {type(value).__name__}, which a checkpoint cannot store. "
        "Use numbers, strings, tensors, and lists or dicts of them."
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: decode(item) for key, item in value.items()}
    kind, content = value[_TAG], decode(value["value"])
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(content))
    if kind == "deque":
        return collections.deque(*content)
    if kind == "float":
        return float(content)
    if kind == "bytes":
        return base64.b64decode(content)
    tensor = safetensors.torch.load(base64.b64decode(content))["value"]
    return tensor if kind == "tensor" else tensor.numpy()

"""How many tokens a model can read. Imports no torch."""

from typing import Any

from truestep.errors import UsageError

_NO_LIMIT = 2**24  # more tokens than a row can have characters
DEFAULT_MAX_LENGTH = 1024


def position_limit(config: Any) -> int | None:
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    # These count positions from past the padding token's id.
    offset = "roberta" in config.model_type or config.model_type in ("mpnet", "camembert", "longformer", "xmod")
    return positions - ((config.pad_token_id or 0) + 1 if offset else 0)


def longest_readable(config: Any, tokenizer: Any) -> int:
    """The most tokens that a model reads: its positions, or its tokenizer's limit if it has no positions."""
    return position_limit(config) or min(tokenizer.model_max_length, _NO_LIMIT)


def resolve_max_length(requested: int | None, config: Any, tokenizer: Any) -> int:
    limit = position_limit(config)
    if requested is None:
        return min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH, tokenizer.model_max_length)
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if limit and rope.get("rope_type") == "dynamic":  # which is there to reach past the limit
        limit = int(limit * rope["factor"])
    if limit and requested > limit:
        raise UsageError(f"--max_seq_length {requested} is more than the model's {limit} positions. Lower it.")
    return requested

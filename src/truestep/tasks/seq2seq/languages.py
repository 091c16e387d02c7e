"""A multilingual model, such as mBART, M2M100 or NLLB, is told each text's language by a token."""

from typing import Any

from truestep.data.readers.table import listing
from truestep.errors import UsageError


def set_languages(tokenizer: Any, source: str | None, target: str | None) -> bool:
    """Sets the tokenizer's two languages, which are saved with it. Returns whether it has language codes."""
    if not hasattr(tokenizer, "set_tgt_lang_special_tokens"):
        return False
    if source is None and tokenizer.tgt_lang is None:
        raise UsageError("The tokenizer marks each text's language. Give --source_lang and --target_lang.")
    for name, flag, stated in (("src_lang", "--source_lang", source), ("tgt_lang", "--target_lang", target)):
        if stated is not None:
            tokenizer.init_kwargs[name] = code = _code(tokenizer, flag, stated, getattr(tokenizer, name))
            setattr(tokenizer, name, code)
    return True


def write_in_target_language(tokenizer: Any, generation_config: Any) -> None:
    """Makes `generate` write the language's code: as the first token, or in mBART as the decoder's start."""
    first, *_, last = tokenizer(text_target="a")["input_ids"]
    if last == tokenizer.eos_token_id:
        generation_config.forced_bos_token_id = first
    else:
        generation_config.decoder_start_token_id = last


def _code(tokenizer: Any, flag: str, stated: str, saved: str | None) -> str:
    codes = list(getattr(tokenizer, "lang_code_to_id", None) or map(str, tokenizer.extra_special_tokens))
    name = stated.rpartition("=")[2]
    found = [code for code in codes if name in (code, code.partition("_")[0])]
    if name in found or len(found) == 1:
        return name if name in found else found[0]
    if saved and saved.startswith(name):
        return saved
    raise UsageError(
        f"{flag} {stated} is not one of the tokenizer's languages, such as {listing(found or codes, 5)}. "
        f"Give its code, or {flag} {name}=CODE if the data calls it {name}."
    )

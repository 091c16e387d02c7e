"""SFT trains as any language model does, and tells generation how its answers start and end."""

from typing import Any

from typing_extensions import override

from truestep.inference.text import remember_separator
from truestep.loop.context import Context
from truestep.tasks.causal_lm.trial import LanguageModelTrial
from truestep.tasks.trial import ModelTrial


class AnsweringTrial(ModelTrial):
    """The base of any task that teaches a language model to answer."""

    def __init__(self, context: Context, *arguments: Any) -> None:
        super().__init__(context, *arguments)
        if self.data.train is not None:
            self._add_end_tokens(context)

    def _add_end_tokens(self, context: Context) -> None:
        """A base model's own end token is often not the one that it now learns to stop with."""
        model: Any = self.path.model
        stored = model.generation_config.eos_token_id
        known = [] if stored is None else [stored] if isinstance(stored, int) else list(stored)
        if new := [token for token in self.data.end_tokens if token not in known]:
            model.generation_config.eos_token_id = known + new
            model.config.get_text_config().eos_token_id = known + new
            # Servers that read only the tokenizer stop at its end token. A template that writes that one must keep it.
            is_unused = self.tokenizer.eos_token_id not in self.data.end_tokens
            if is_unused and "eos_token" not in str(self.tokenizer.chat_template):
                self.tokenizer.eos_token = self.tokenizer.convert_ids_to_tokens(new[0])
            context.notice(f"The saved model also stops at {', '.join(self.tokenizer.convert_ids_to_tokens(new))}.")

    @override
    def describe_model(self, config: Any) -> None:
        if self.data.train is not None:
            remember_separator(self.tokenizer, self.data.train)


class SftTrial(AnsweringTrial, LanguageModelTrial):
    pass

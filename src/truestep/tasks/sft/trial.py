"""SFT trains as any language model does, and tells generation how its prompts were joined to their answers."""

from typing import Any

from truestep.inference.text import remember_separator
from truestep.tasks.causal_lm.trial import LanguageModelTrial


class SftTrial(LanguageModelTrial):
    def describe_model(self, config: Any) -> None:
        if self.data.train is not None:
            remember_separator(self.tokenizer, self.data.train)

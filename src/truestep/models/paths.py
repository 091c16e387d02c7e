"""The ways to run a Hugging Face model on a batch, from the fastest down to its own padded forward."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from truestep.compile.blocks import BlockForward, find_blocks
from truestep.compile.compiler import Compiler
from truestep.data.example import Example
from truestep.kernels import short_attention
from truestep.kernels.build import NEEDS
from truestep.kernels.cuda_attention import flex_builds
from truestep.kernels.lm_head import ChunkedHead, LogitRule
from truestep.models.attention import PACKED
from truestep.models.batches import Shape, collate

# How the model's output is reached:
#   own      the model's whole forward
#   chunked  a language model's body, then the head on labelled tokens only
#   last     a decoder's body, then its classifier on each example's last token
#   first    an encoder whose last block's output is cut down to each example's first token
#   early    the same, cut already after that block's attention, which spares most of the block
Head = Literal["own", "chunked", "last", "first", "early"]


class ForwardPath:
    """Starts as the plain path. `choose_path` moves it to the fastest one that gives the model's own outputs."""

    def __init__(self, model: Any, pad_id: int, max_length: int) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model  # an adapter works in place
        self.shape = Shape(packed=False, pad_id=pad_id, max_length=max_length)
        self.head: Head = "own"
        self.rule = LogitRule.of(self.model.config.get_text_config())
        self.blocks = find_blocks(self.model.base_model)
        self._own_attention = self.model.config._attn_implementation
        accepted = inspect.signature(self.model.base_model.forward).parameters
        self._options = {"use_cache": False} if "use_cache" in accepted else {}
        self._takes_token_types = "token_type_ids" in accepted
        self._first_tokens: Tensor | None = None
        self._hooks: list[Any] = []

    def fit_attention(self, compiler: Compiler, device: torch.device, dtype: torch.dtype) -> list[str]:
        """Once the path is chosen: builds the kernel that applies, if the run may compile. Returns notices."""
        config, may_compile = self.model.config.get_text_config(), compiler.backend == "inductor"
        if self.shape.packed and device.type == "cuda" and getattr(config, "attn_logit_softcapping", None):
            width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            is_built = may_compile and not getattr(config, "attention_dropout", 0) and flex_builds(width, dtype, device)
            lack = "with a soft cap it needs FlexAttention, which is compiled, and has no dropout"
        elif self.shape.packed and device.type == "cpu" and may_compile and dtype == torch.float32:
            is_built, lack = short_attention.is_built(), f"it needs {NEEDS}"
        else:
            return []
        self.shape = dataclasses.replace(self.shape, native_attention=is_built)
        return [] if is_built else [f"Attention is slower than it could be: {lack}."]

    def switch(self, head: Head, *, packed: bool, first_position: int = 0) -> None:
        self.head = head
        self.shape = dataclasses.replace(self.shape, packed=packed, first_position=first_position)
        self.model.config._attn_implementation = PACKED if packed else self._own_attention
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        if self.blocks and isinstance(self.blocks[-1].forward, BlockForward):
            self.blocks[-1].forward.stays_eager = head == "early"  # little but matmuls is left of it
        if head == "chunked":
            self.model.get_output_embeddings().__class__ = ChunkedHead
        elif head == "first":
            self._hooks = [self.blocks[-1].register_forward_hook(self._cut_output)]
        elif head == "early":
            self._hooks = [self.attention_output().register_forward_pre_hook(self._cut_inputs)]  # type: ignore[union-attr]

    @contextlib.contextmanager
    def plain(self) -> Iterator[None]:
        """The model as transformers made it, for its own forward or `generate`."""
        head, shape = self.head, self.shape
        self.switch("own", packed=False)
        try:
            yield
        finally:
            self.switch(head, packed=shape.packed, first_position=shape.first_position)

    def attention_output(self) -> nn.Module | None:
        """In BERT's family, the module after which the last block treats each token on its own."""
        return getattr(getattr(self.blocks[-1], "attention", None), "output", None) if self.blocks else None

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        batch = collate(examples, self.shape)
        if not self._takes_token_types:
            batch["inputs"].pop("token_type_ids", None)
        return batch

    def class_logits(self, batch: dict[str, Any]) -> Tensor:
        """[examples, classes]"""
        if self.head == "last":
            return self.model.score(self._body(batch)[batch["last"]])
        self._first_tokens = batch["first"]  # kept until the next batch, for a recomputation in the backward pass
        return self.model(**batch["inputs"], **self._options).logits

    def token_logits(self, batch: dict[str, Any]) -> Tensor:
        """[labelled tokens, vocabulary]"""
        if self.head == "own":
            return self.model(**batch["inputs"], **self._options).logits.flatten(0, 1)[batch["labelled"]].float()
        logits = self.model.get_output_embeddings()(self._body(batch)[batch["labelled"]])
        return self.rule.apply_(logits.float())

    def token_loss(self, batch: dict[str, Any]) -> Tensor:
        """Summed over the labelled tokens."""
        if self.head == "own":
            return nn.functional.cross_entropy(self.token_logits(batch), batch["targets"], reduction="sum")
        hidden = self._body(batch).index_select(0, batch["labelled"])
        return self.model.get_output_embeddings()(hidden, batch["targets"], self.rule)

    def _body(self, batch: dict[str, Any]) -> Tensor:
        return self.model.base_model(**batch["inputs"], **self._options)[0].flatten(0, 1)

    def _cut(self, hidden: Tensor) -> Tensor:
        assert self._first_tokens is not None
        return hidden.flatten(0, 1).index_select(0, self._first_tokens)[:, None]  # [examples, 1, width]

    def _cut_inputs(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(map(self._cut, inputs))

    def _cut_output(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        return self._cut(output) if isinstance(output, torch.Tensor) else (self._cut(output[0]), *output[1:])

"""The ways to run a Hugging Face model on a batch, from the fastest down to its own padded forward."""

import abc
import contextlib
import dataclasses
import inspect
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.checkpoint.engine_state import base_of
from truestep.compile.blocks import BlockForward, find_blocks
from truestep.data.example import Example
from truestep.engines.ranks import Ranks
from truestep.kernels import short_attention
from truestep.kernels.build import NEEDS
from truestep.kernels.cuda_attention import flex_builds
from truestep.kernels.dropout import Draws, keep_rows
from truestep.kernels.open_prefixes import after_prefixes
from truestep.models.forward.attention import PACKED
from truestep.models.forward.batches import Shape, dropout_keys, model_inputs
from truestep.models.forward.check import Check
from truestep.models.forward.dropout import Masks
from truestep.models.forward.rope import RopeByExample
from truestep.models.forward.split import SplitRow, gathered_rows
from truestep.models.forward.tiles import tiled_mlps
from truestep.models.forward.vision import Vision
from truestep.models.internals import attention_of, set_attention
from truestep.models.large.quantized import keep_layout
from truestep.models.loading import sees_images

IDLE = np.array([1, 2])  # the tokens of a pass that only lets its rank join the others' collectives
_NO_LAYER = torch.tensor([-1], device="cpu")


class ForwardPath(abc.ABC):
    """Starts as the model's own forward. `choose_path` moves it to the fastest way that gives the same outputs."""

    def __init__(self, model: Any, max_length: int) -> None:
        self.model = base_of(model)
        keep_layout(self.model)  # a script may have quantized it
        pad_id = getattr(self.model.config.get_text_config(), "pad_token_id", None) or 0
        self.shape = Shape(packed=False, pad_id=pad_id, max_length=max_length)
        self.shortcut = "own"  # how the head is reached. A subclass has the others
        self.blocks = find_blocks(self.model.base_model)
        self._own_attention = attention_of(self.model.config)
        self._towers_attention = attention_of(getattr(self.model.config, "vision_config", None) or self.model.config)
        accepted = inspect.signature(self.model.base_model.forward).parameters
        # Some vision-language models pass `use_cache` on to their language model without naming it.
        self._options = {"use_cache": False} if "use_cache" in accepted or sees_images(self.model.config) else {}
        self._takes_token_types = "token_type_ids" in accepted
        self._rope = RopeByExample(self.model, max_length)
        self._hooks: list[Any] = self._rope.install()
        self.router_logits: Any = None
        self.first_tokens: Tensor | None = None  # those that a cut keeps. A recomputed block needs them again
        self.masks = Masks()
        self.peers: Ranks | None = None  # the ranks among which a packed row is split
        self.tile_tokens: int | None = None  # from the next `switch` on, a pack's MLPs run on so many tokens at a time
        self.vision: Vision | None = None  # for examples that may have images
        self.measures = False  # if true, scoring a batch's tokens leaves a list of `token_figures` in it, as `figures`
        self.most_examples: int | None = None  # a batch's limit: 1 for a model whose outputs change with padding

    @abc.abstractmethod
    def logits(self, batch: dict[str, Any]) -> Tensor:
        """The model's outputs in fp32, example after example, so that the start-up check can compare them."""

    def example_for_check(self, ids: np.ndarray) -> Example:
        return Example(ids)

    def shortcuts(self, probe: Any) -> tuple[list[str], str]:
        """The shortcuts to try on a pack, the fastest first, and the shortcut for padded batches."""
        return ["own"], "own"

    def attention_output(self) -> Any:
        """In BERT's family, the module after which the last block treats each token on its own."""
        return getattr(getattr(self.blocks[-1], "attention", None), "output", None) if self.blocks else None

    def _take_shortcut(self) -> list[Any]:
        """Sets the model up for `shortcut`. Returns handles whose `remove` method undoes that."""
        if self.blocks and isinstance(self.blocks[-1].forward, BlockForward):
            self.blocks[-1].forward.stays_eager = self.shortcut == "early"  # little but matmuls is left of that block
        return [self.attention_output().register_forward_pre_hook(self._cut_inputs)] if self.shortcut == "early" else []

    def _cut(self, hidden: Tensor) -> Tensor:
        return hidden.flatten(0, 1).index_select(0, self.first_tokens)[:, None]  # type: ignore[arg-type]

    def _cut_inputs(self, module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        """The shortcut `early`: after the last block's attention only `first_tokens` go on, as [tokens, 1, width]."""
        if self.first_tokens is None:
            return None
        keep_rows(self.first_tokens)
        return tuple(map(self._cut, inputs))

    def fit_kernels(self, check: Check) -> None:
        """Once the path is chosen: builds the kernel that applies, if the run may compile."""
        config, may_compile = self.model.config.get_text_config(), check.compiler.backend == "inductor"
        device, dtype = check.device, check.dtype
        if self.shape.packed and self.shape.in_rows and getattr(config, "attn_logit_softcapping", None):
            width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            is_built = may_compile and not getattr(config, "attention_dropout", 0) and flex_builds(width, dtype, device)
            lack = "with a soft cap it needs FlexAttention, which is compiled, and has no dropout"
        elif self.shape.packed and not self.shape.in_rows and may_compile and dtype == torch.float32:
            is_built, lack = short_attention.is_built(), f"it needs {NEEDS}"
        else:
            return
        self.shape = dataclasses.replace(self.shape, native_attention=is_built)
        if not is_built:
            check.notify(f"Attention is slower than it could be: {lack}.")

    def switch(self, shortcut: str, *, packed: bool) -> None:
        self.shortcut, self.shape = shortcut, dataclasses.replace(self.shape, packed=packed)
        set_attention(self.model.config, PACKED if packed else self._own_attention)
        if tower := getattr(self.model.config, "vision_config", None):
            set_attention(tower, self._towers_attention)
        for hook in self._hooks:
            hook.remove()
        self._hooks = self._take_shortcut() + self._rope.install()
        # Each of these would get a graph of its own: a row of one token, an idle pass, and each number of tiles.
        lengths = range(len(IDLE) + 1, (self.tile_tokens or sys.maxsize - 1) + 1) if packed else None
        for forward in (block.forward for block in self.blocks if isinstance(block.forward, BlockForward)):
            forward.compiled_lengths = lengths
        if packed and self.tile_tokens:
            (tiles := contextlib.ExitStack()).enter_context(tiled_mlps(self.blocks, self.tile_tokens))
            self._hooks.append(types.SimpleNamespace(remove=tiles.close))

    def close(self) -> None:
        """Leaves the model as transformers made it."""
        self.switch("own", packed=False)
        for hook in self._hooks:
            hook.remove()

    @contextlib.contextmanager
    def plain(self) -> Iterator[None]:
        """Restores for a while the model as transformers made it, for its own forward or `generate`."""
        shortcut, shape = self.shortcut, self.shape
        self.switch("own", packed=False)
        try:
            yield
        finally:
            self.switch(shortcut, packed=shape.packed)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Makes a batch, whose `inputs` go to the model. A subclass adds the indices into the model's output."""
        inputs = model_inputs(examples, self.shape)
        if not self._takes_token_types:
            inputs.pop("token_type_ids", None)
        seeds, lengths = [example.seed for example in examples], [len(example.input_ids) for example in examples]
        keys = dropout_keys(seeds, lengths, self.shape) if self.masks.is_random else []
        batch = {"inputs": inputs, "lengths": lengths, "dropout_keys": keys}
        if self.vision:
            batch["sequences"] = [example.input_ids for example in examples]
            batch["images"] = {digest: image for example in examples for digest, image in example.images.items()}
        return batch

    def _forward(self, batch: dict[str, Any]) -> Tensor:
        return self._output(self.model, batch, "logits")

    def hidden_states(self, batch: dict[str, Any]) -> Tensor:
        """The output of the model's body, as [rows x tokens, width]."""
        hidden, tree = self._output(self.model.base_model, batch, 0).flatten(0, 1), batch["inputs"].get("tree")
        return hidden if tree is None else after_prefixes(hidden, _NO_LAYER, "outputs", tree.span, tree.positions)

    def head_loss(self, hidden: Tensor, batch: dict[str, Any]) -> Tensor:
        """For a path that shares prefixes: the summed loss of a prefix's own tokens, which reaches the head."""
        raise NotImplementedError

    @property
    def rope_follows_length(self) -> bool:
        return bool(self._rope.modules)

    def keep_router_logits(self) -> None:
        """Makes each later forward pass leave its routers' logits in `router_logits`."""
        self._options["output_router_logits"] = True

    def _output(self, module: Any, batch: dict[str, Any], key: int | str) -> Tensor:
        """One example may have several rows, as a pair has. A model that padding would change gets them in turn."""
        if not self.most_examples or len(lengths := batch["lengths"]) == 1:
            return self._call(module, batch)[key]
        outputs, keys = [], batch["dropout_keys"]
        for row, length in enumerate(lengths):
            inputs = {name: each[row : row + 1, :length] for name, each in batch["inputs"].items()}
            own_keys = keys and [keys[0].view(len(lengths), -1)[row, :length], keys[1][row : row + 1]]
            alone = {"inputs": inputs, "lengths": [length], "dropout_keys": own_keys}
            if self.vision:
                alone = batch | alone | {"sequences": batch["sequences"][row : row + 1]}
            outputs.append(self._call(module, alone)[key][0])
        return torch.nn.utils.rnn.pad_sequence(outputs, batch_first=True)

    def _call(self, module: Any, batch: dict[str, Any]) -> Any:
        inputs, draws, split = batch["inputs"], Draws(list(batch["dropout_keys"])), None
        if self.vision:
            inputs = self.vision.inputs(batch, packed=self.shape.packed)
        if peers := self.shape.packed and self.peers:
            split = SplitRow.of(peers, inputs["input_ids"].shape[1], inputs["input_ids"].device)
            inputs, draws = split.inputs(inputs), split.draws(draws.layouts)
        self._rope.lengths, self._rope.split = batch["lengths"], split and (batch["inputs"]["position_ids"], split.own)
        with self.masks.of(draws), self.vision.showing(batch, inputs) if self.vision else contextlib.nullcontext():
            output = module(**inputs, **self._options)
        if "output_router_logits" in self._options:
            self.router_logits = getattr(output, "router_logits", None)
        if not (peers and split):
            return output
        if self.router_logits:  # for each layer, or each of its tiles
            by_layer = torch.cat(self.router_logits).unflatten(0, (-1, inputs["input_ids"].shape[1]))
            self.router_logits = gathered_rows(by_layer.transpose(0, 1), len(split.whole), peers).unbind(1)
        return (gathered_rows(output[0].squeeze(0), len(split.whole), peers)[None],)

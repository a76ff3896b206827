"""A whole decoder: embedding, layers and head, and the MTP head if it has one."""

from collections.abc import Callable

import numpy as np

from chatui.engines.models.allocator import Allocator, ShapeRecorder
from chatui.engines.models.layers import Layer
from chatui.engines.models.layers.attention import Attention
from chatui.engines.models.layers.norm_and_linear import Norm, Projection, project
from chatui.engines.models.specs import Architecture
from chatui.kernels.ops import Buffer, Ops

EMBEDDING = "model.embed_tokens.weight"
LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
HEAD = "lm_head.weight"


class PerLayerEmbedding:
    """Gemma 4's per-layer embeddings, side by side: a table lookup plus a projection of the token's embedding."""

    def __init__(self, allocator: Allocator, arch: Architecture) -> None:
        self.arch, width = arch, arch.layers * arch.per_layer_input_size
        self.table = allocator.matrix(LAYER_EMBEDDING, arch.vocabulary, width)
        self.looked_up = allocator.scratch("layer embedding", width)
        name = "model.per_layer_model_projection"
        self.projection = Projection(allocator, arch, name, "layer_inputs", (width, arch.hidden))
        self.norm = Norm(allocator, arch, "model.per_layer_projection_norm", arch.per_layer_input_size)

    def forward(self, ops: Ops, hidden: Buffer) -> None:
        inputs = project(ops, hidden, self.projection)
        ops.scale(inputs, inputs, self.arch.hidden**-0.5)
        ops.embed(self.looked_up, self.table)
        ops.add(self.norm.forward(ops, inputs), self.looked_up, self.arch.per_layer_input_size**0.5)
        ops.scale(inputs, inputs, 2**-0.5)


class Embedding:
    def __init__(self, allocator: Allocator, arch: Architecture) -> None:
        self.table, self.scale = allocator.matrix(EMBEDDING, arch.vocabulary, arch.hidden), arch.embedding_scale
        self.hidden = allocator.scratch("hidden", arch.hidden)
        self.per_layer = PerLayerEmbedding(allocator, arch) if arch.per_layer_input_size else None

    def forward(self, ops: Ops, put_pictures: Callable[[], None] = lambda: None) -> None:
        ops.embed(self.hidden, self.table)
        if self.scale != 1:
            ops.scale(self.hidden, self.hidden, self.scale)
        put_pictures()
        if self.per_layer:
            self.per_layer.forward(ops, self.hidden)


class Head:
    def __init__(self, allocator: Allocator, arch: Architecture, embedding: Embedding) -> None:
        self.scale, self.cap = arch.logit_scale, arch.logit_cap
        self.norm = Norm(allocator, arch, "model.norm", arch.hidden)
        self.matrix = embedding.table if arch.tied else allocator.matrix(HEAD, arch.vocabulary, arch.hidden)

    def forward(self, ops: Ops, hidden: Buffer, logits: Buffer) -> None:
        self.project(ops, self.norm.forward(ops, hidden), logits)

    def project(self, ops: Ops, normed: Buffer, logits: Buffer) -> None:
        ops.linear(normed, [(logits, self.matrix)])
        if self.scale != 1:
            ops.scale(logits, logits, self.scale)
        if self.cap:
            ops.softcap(logits, logits, self.cap)


class MtpHead:
    """Multi-token prediction: from a token and the hidden state before it, one more layer guesses the next token."""

    def __init__(self, allocator: Allocator, arch: Architecture, embedding: Embedding, head: Head) -> None:
        name, width = f"model.layers.{arch.layers}", arch.hidden
        self.table, self.head, self.width = embedding.table, head, width
        self.previous, self.joined = allocator.scratch("mtp state", width), allocator.scratch("mtp input", 2 * width)
        self.normed = allocator.scratch("normed", width)
        self.embedding_norm, self.hidden_norm, self.norm = (
            Norm(allocator, arch, f"{name}.{suffix}", width) for suffix in ("enorm", "hnorm", "shared_head.norm")
        )
        self.input = Projection(allocator, arch, f"{name}.eh_proj", "mtp hidden", (width, 2 * width))
        # A convolution with the taps 1 and 0 gives each token the row before it, and keeps the last as its state.
        self.shift_taps = allocator.given(np.stack([np.ones(width, np.float32), np.zeros(width, np.float32)]))
        self.no_bias, self.last_hidden = allocator.given(np.zeros(width, np.float32)), allocator.state(1, width)
        self.layer = Layer(allocator, arch, arch.layers)

    def fill_cache(self, ops: Ops, hidden: Buffer) -> None:
        """Part of every step, so that this layer's KV cache is shared, saved and truncated with the others."""
        final = self.head.norm.forward(ops, hidden, self.normed)
        ops.convolve(self.previous, final, self.shift_taps, self.no_bias, self.last_hidden, "identity")
        block = self.layer.blocks[0]
        assert block.norm_before and isinstance(block.module, Attention)
        block.module.fill_cache(ops, block.norm_before.forward(ops, self._join(ops)))

    def forward(self, ops: Ops, logits: Buffer) -> None:
        """It reads `previous`, and leaves there what the next draft needs."""
        hidden = self._join(ops)
        self.layer.forward(ops, hidden)
        self.head.project(ops, self.norm.forward(ops, hidden, self.previous), logits)

    def _join(self, ops: Ops) -> Buffer:
        ops.embed(self.normed, self.table)
        self.embedding_norm.forward(ops, self.normed, self.joined[:, : self.width])
        self.hidden_norm.forward(ops, self.previous, self.joined[:, self.width :])
        return project(ops, self.joined, self.input)


class Decoder:
    def __init__(self, allocator: Allocator, arch: Architecture) -> None:
        self.arch, self.embedding = arch, Embedding(allocator, arch)
        self.hidden = self.embedding.hidden
        self.layers = [Layer(allocator, arch, index) for index in range(arch.layers)]
        self.head = Head(allocator, arch, self.embedding)
        self.mtp = MtpHead(allocator, arch, self.embedding, self.head) if arch.mtp_layer else None

    def forward(self, ops: Ops, put_pictures: Callable[[int], None] = lambda layers_done: None) -> None:
        """From the step's tokens to their hidden states."""
        self.embedding.forward(ops, lambda: put_pictures(0))
        for layers_done, layer in enumerate(self.layers, 1):
            layer.forward(ops, self.hidden)
            put_pictures(layers_done)
        if self.mtp:
            self.mtp.fill_cache(ops, self.hidden)


def record_shapes(arch: Architecture) -> ShapeRecorder:
    """A dry run of the real constructor, so that the shapes cannot differ from those of a load."""
    tensor_info = ShapeRecorder()
    Decoder(tensor_info, arch)
    return tensor_info

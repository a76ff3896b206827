"""A whole decoder: embedding, layers and head."""

from chatui.engines.models.allocator import Allocator, ShapeRecorder
from chatui.engines.models.layers import Layer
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

    def forward(self, ops: Ops) -> None:
        ops.embed(self.hidden, self.table)
        if self.scale != 1:
            ops.scale(self.hidden, self.hidden, self.scale)
        if self.per_layer:
            self.per_layer.forward(ops, self.hidden)


class Head:
    def __init__(self, allocator: Allocator, arch: Architecture, embedding: Embedding) -> None:
        self.scale, self.cap = arch.logit_scale, arch.logit_cap
        self.norm = Norm(allocator, arch, "model.norm", arch.hidden)
        self.matrix = embedding.table if arch.tied else allocator.matrix(HEAD, arch.vocabulary, arch.hidden)

    def forward(self, ops: Ops, hidden: Buffer, logits: Buffer) -> None:
        ops.linear(self.norm.forward(ops, hidden), [(logits, self.matrix)])
        if self.scale != 1:
            ops.scale(logits, logits, self.scale)
        if self.cap:
            ops.softcap(logits, logits, self.cap)


class Decoder:
    def __init__(self, allocator: Allocator, arch: Architecture) -> None:
        self.arch, self.embedding = arch, Embedding(allocator, arch)
        self.hidden = self.embedding.hidden
        self.layers = [Layer(allocator, arch, index) for index in range(arch.layers)]
        self.head = Head(allocator, arch, self.embedding)

    def forward(self, ops: Ops) -> None:
        """From the step's tokens to their hidden states."""
        self.embedding.forward(ops)
        for layer in self.layers:
            layer.forward(ops, self.hidden)


def record_shapes(arch: Architecture) -> ShapeRecorder:
    """A dry run of the real constructor, so that the shapes cannot differ from those of a load."""
    tensor_info = ShapeRecorder()
    Decoder(tensor_info, arch)
    return tensor_info

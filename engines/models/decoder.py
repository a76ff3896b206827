"""A whole decoder: embedding, layers and head."""

from chatui.engines.models.allocator import Inventory, Parts
from chatui.engines.models.layers import Layer
from chatui.engines.models.layers.norm_and_linear import Norm, Projection, project
from chatui.engines.models.specs import Architecture
from chatui.kernels.ops import Buffer, Ops

EMBEDDING = "model.embed_tokens.weight"
LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
HEAD = "lm_head.weight"


class LayerEmbedding:
    """An input for each layer, side by side: half from a table, half from the token's embedding."""

    def __init__(self, parts: Parts, model: Architecture) -> None:
        self.model, width = model, model.layers * model.layer_input_size
        self.table = parts.matrix(LAYER_EMBEDDING, model.vocabulary, width)
        self.looked_up = parts.scratch("layer embedding", width)
        name = "model.per_layer_model_projection"
        self.projection = Projection(parts, model, name, "layer_inputs", (width, model.hidden))
        self.norm = Norm(parts, model, "model.per_layer_projection_norm", model.layer_input_size)

    def forward(self, ops: Ops, hidden: Buffer) -> None:
        inputs = project(ops, hidden, self.projection)
        ops.scale(inputs, inputs, self.model.hidden**-0.5)
        ops.embed(self.looked_up, self.table)
        ops.add(self.norm.forward(ops, inputs), self.looked_up, self.model.layer_input_size**0.5)
        ops.scale(inputs, inputs, 2**-0.5)


class Embedding:
    def __init__(self, parts: Parts, model: Architecture) -> None:
        self.table, self.scale = parts.matrix(EMBEDDING, model.vocabulary, model.hidden), model.embedding_scale
        self.hidden = parts.scratch("hidden", model.hidden)
        self.for_layers = LayerEmbedding(parts, model) if model.layer_input_size else None

    def forward(self, ops: Ops) -> None:
        ops.embed(self.hidden, self.table)
        if self.scale != 1:
            ops.scale(self.hidden, self.hidden, self.scale)
        if self.for_layers:
            self.for_layers.forward(ops, self.hidden)


class Head:
    def __init__(self, parts: Parts, model: Architecture, embedding: Embedding) -> None:
        self.scale, self.cap = model.logit_scale, model.logit_cap
        self.norm = Norm(parts, model, "model.norm", model.hidden)
        self.matrix = embedding.table if model.tied else parts.matrix(HEAD, model.vocabulary, model.hidden)

    def forward(self, ops: Ops, hidden: Buffer, logits: Buffer) -> None:
        ops.linear(self.norm.forward(ops, hidden), [(logits, self.matrix)])
        if self.scale != 1:
            ops.scale(logits, logits, self.scale)
        if self.cap:
            ops.softcap(logits, logits, self.cap)


class Decoder:
    def __init__(self, parts: Parts, model: Architecture) -> None:
        self.model, self.embedding = model, Embedding(parts, model)
        self.hidden = self.embedding.hidden
        self.layers = [Layer(parts, model, index) for index in range(model.layers)]
        self.head = Head(parts, model, self.embedding)

    def forward(self, ops: Ops) -> None:
        """From the step's tokens to their hidden states."""
        self.embedding.forward(ops)
        for layer in self.layers:
            layer.forward(ops, self.hidden)


def take_inventory(model: Architecture) -> Inventory:
    inventory = Inventory()
    Decoder(inventory, model)
    return inventory

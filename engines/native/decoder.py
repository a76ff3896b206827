"""A whole decoder: embedding, layers and head."""

from chatui.engines.native.architecture import Architecture
from chatui.engines.native.layers import Layer
from chatui.engines.native.parts import Inventory, Parts
from chatui.kernels.ops import Buffer, Ops

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Embedding:
    def __init__(self, parts: Parts, model: Architecture) -> None:
        self.table = parts.matrix(EMBEDDING, model.vocabulary, model.hidden)
        self.hidden = parts.scratch("hidden", model.hidden)

    def forward(self, ops: Ops) -> None:
        ops.embed(self.hidden, self.table)


class Head:
    def __init__(self, parts: Parts, model: Architecture, embedding: Embedding) -> None:
        self.epsilon = model.epsilon
        self.norm = parts.constant("model.norm.weight", model.hidden)
        self.matrix = embedding.table if model.tied else parts.matrix(HEAD, model.vocabulary, model.hidden)

    def forward(self, ops: Ops, hidden: Buffer, logits: Buffer) -> None:
        ops.norm(hidden, hidden, self.norm, self.epsilon)
        ops.linear(hidden, [(logits, self.matrix)])


class Decoder:
    def __init__(self, parts: Parts, model: Architecture) -> None:
        self.embedding = Embedding(parts, model)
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

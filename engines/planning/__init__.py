"""How a model will be loaded on this machine: its precision, context, placement, memory and speed."""

"""The engine that runs a checkpoint through the model code that comes with it."""

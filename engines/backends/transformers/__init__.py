"""The engine that runs any causal model through its transformers modules."""

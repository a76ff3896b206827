"""The remote engine: a model on any server that speaks OpenAI's chat API. Messages go in and text comes out."""

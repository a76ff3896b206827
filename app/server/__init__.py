"""The HTTP server: OpenAI's and Anthropic's dialects, as a client of the worker. It is imported on first use."""

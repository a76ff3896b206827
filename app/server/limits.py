"""What one client may ask of the server. docs/server.md states these."""

BODY_BYTES = 32_000_000
NESTING = 64
PICTURES = 32
STOP_STRINGS = 64
TOP_LOGPROBS = 20
CHOICES = 64
"""The replies of one request: its prompts times `n`."""
REQUESTS = 64
"""Running and waiting together."""
CONNECTIONS = 512
SLOW_CLIENT_S = 30.0
"""To send a request, or to take the next part of a reply."""
RETRY_AFTER_S = 5
KEEP_ALIVE_S = 5.0
LOADED_MODELS = 3
IDLE_MINUTES = 10

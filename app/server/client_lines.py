"""The shell lines that point common clients at the server."""

import shlex


def client_lines(url: str, model: str, key_env: str) -> list[tuple[str, str]]:
    """Each with the clients that it is for. They name the key's variable, and never the key."""
    name = shlex.quote(model or "MODEL")
    key = f'"$(printenv {shlex.quote(key_env)})"' if key_env else "none"
    aliases = " ".join(f"ANTHROPIC_DEFAULT_{size}_MODEL={name}" for size in ("OPUS", "SONNET", "HAIKU"))
    key_setting = ',env_key="OPENAI_API_KEY"' if key_env else ""
    provider = shlex.quote(f'model_providers.chatui={{name="chatui",base_url="{url}/v1"{key_setting}}}')
    return [
        ("OpenAI's clients, and most editors", f"export OPENAI_BASE_URL={shlex.quote(url)}/v1 OPENAI_API_KEY={key}"),
        ("Anthropic's clients", f"export ANTHROPIC_BASE_URL={shlex.quote(url)} ANTHROPIC_AUTH_TOKEN={key}"),
        ("Claude Code, after that line", f"{aliases} claude --model {name}"),
        ("Codex", f"codex -m {name} -c model_provider=chatui -c {provider}"),
        ("llm", f"llm openai endpoint {shlex.quote(url)}/v1 -m {name}{f' --key {key}' if key_env else ''} Hello"),
    ]

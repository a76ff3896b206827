"""`chatui cache`: lists or clears the disk caches."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from chatui.app import formatting
from chatui.app.config import layer, read_config
from chatui.app.safe_text import one_line
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.paths import cache_folder
from chatui.engines.quantization.packed_cache import PackedCache

# Only these are touched, since the user may have pointed `cache_dir` at a folder that holds other things.
OTHER_CACHES = {
    "states": "KV caches of chats",
    "tokenizers": "converted tokenizers",
    "profiles": "facts about models",
    "servers": "servers' lists of models",
    "bench": "files for llama.cpp",
}


@dataclass(frozen=True)
class _Item:
    """One line of the list. Its fields are those of `--json`."""

    kind: str
    name: str
    quant: str | None
    bytes: int
    path: str


@click.command("cache")
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
@click.argument("model", required=False)
@click.option("--cache-dir", metavar="FOLDER", help="Folder for packed models and other caches.")
@click.option("--json", "as_json", is_flag=True, help="List as an array of objects.")
def cache_command(action: str, model: str | None, cache_dir: str | None, as_json: bool) -> None:
    """List or clear the cache: all of it, or the packed models whose name contains MODEL.

    Chats and downloaded models are not in it, and all that is cleared is rebuilt when needed.
    """
    cache_dir = layer(read_config(), {"cache_dir": cache_dir} if cache_dir else {}).load_options().cache_dir
    root, packed = cache_folder(cache_dir), PackedCache(cache_dir)
    items = [
        _Item("packed", entry.model, entry.quant, entry.size, str(entry.path))
        for entry in packed.entries()
        if (model or "").lower() in entry.model.lower()
    ]
    if not model:
        items += _other_caches(root)
    elif not items:
        raise ChatuiError(f"No cached model has {model!r} in its name. `chatui cache` lists them.")
    total = formatting.size(sum(item.bytes for item in items))

    if action == "clear":
        _clear(items, packed)
        click.echo(f"Freed {total}.")
    elif as_json:
        click.echo(json.dumps([asdict(item) for item in items]))
    else:
        for item in items:
            click.echo(f"{formatting.size(item.bytes):>8}  {item.quant or '':<7} {one_line(item.name)}")
        click.echo(f"{total:>8}  in {one_line(str(root))}")


def _other_caches(root: Path) -> Iterator[_Item]:
    for kind, name in OTHER_CACHES.items():
        if size := sum(path.stat().st_size for path in (root / kind).rglob("*") if path.is_file()):
            yield _Item(kind, name, None, size, str(root / kind))


def _clear(items: list[_Item], packed: PackedCache) -> None:
    try:
        for item in items:
            path = Path(item.path)
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        packed.remove_leftovers()
    except OSError as error:
        raise ChatuiError(f"Cannot delete {error.filename}: {error.strerror}. Check its permissions.") from error

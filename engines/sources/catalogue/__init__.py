"""The models that are already on this machine, whichever program fetched them. Nothing here uses the network."""

from collections.abc import Iterable
from pathlib import Path

from chatui.engines.sources.catalogue import places
from chatui.engines.sources.catalogue.entries import CatalogueEntry

__all__ = ["CatalogueEntry", "models_on_disk"]


def models_on_disk(folders: Iterable[Path] = ()) -> list[CatalogueEntry]:
    """By place, then by name. `folders` are the user's own; each may also be one model."""
    models: dict[object, CatalogueEntry] = {}
    groups = (places.hugging_face(), places.ollama(), places.lm_studio(), places.llama_cpp(), places.own(folders))
    for group in groups:
        for model in sorted(group, key=lambda model: model.label.casefold()):
            # Several of Ollama's models may share one file, each with its own system prompt.
            models.setdefault(model.name if model.place == places.OLLAMA else model.path, model)
    return list(models.values())

"""A model on this machine, by a part of its name."""

from chatui.engines.core.errors import ChatuiError
from chatui.engines.sources.catalogue import CatalogueEntry, models_on_disk
from chatui.engines.sources.catalogue.folders import added_folders

_SHOWN = 6


def local_names(part: str = "") -> list[str]:
    """What `load` takes, for each model whose name in the picker has `part` in it."""
    return list(dict.fromkeys(model.name for model in _matching(part)))


def only_match(part: str) -> str | None:
    """Raises `ChatuiError` if there are several, unless one of them has no more to its name than an owner."""
    models = _matching(part)
    whole = [model for model in models if model.label.rpartition("/")[2].casefold() == part.casefold()]
    names = list(dict.fromkeys(model.name for model in whole or models))
    if len(names) > 1:
        more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
        raise ChatuiError(
            f"{part} is part of several models' names: {', '.join(names[:_SHOWN])}{more}. Give more of one."
        )
    return names[0] if names else None


def _matching(part: str) -> list[CatalogueEntry]:
    usable = (model for model in models_on_disk(added_folders()) if model.complete and not model.fault)
    return [
        model
        for model in usable
        if part.casefold() in model.label.casefold()
        or (model.name[0] != "/" and part.casefold() in model.name.casefold())
    ]

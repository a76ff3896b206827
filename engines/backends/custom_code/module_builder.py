"""Builds the user's module from its config, and loads the checkpoint's weights into it."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from accelerate import init_empty_weights
from torch import Tensor, nn

from chatui.engines.backends.custom_code.config import ModelArgs
from chatui.engines.backends.transformers.state_dict import notice_unused, refuse_mismatches, without_outer_prefix
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.engines.sources.code_search import outermost_classes
from chatui.engines.sources.user_code import find_in, own_classes, running

VOCABULARY_KEYS = ("vocab_size", "n_vocab", "vocabulary_size", "num_tokens")
_EMBEDDING = re.compile(r"(^|\.)(wte|emb|embed|embeddings?|embed_tokens|(tok|token|word|byte)_?emb\w*)\.weight$")
_ADVICE = """Give its settings with --config FILE or --config '{"name": 1}'."""


def model_class(code: ModuleType, name: str | None) -> Callable[..., Any]:
    """The named class or function; without a name, the one module that is part of no other."""
    if name:
        named: Callable[..., Any] = find_in(code, name)
        return named
    modules = [
        kind for kind in own_classes(code) if issubclass(kind, nn.Module) and kind.forward is not nn.Module.forward
    ]
    outermost_names = outermost_classes((kind.__name__, _names_used(kind)) for kind in modules)
    outermost = [kind for kind in modules if kind.__name__ in outermost_names]
    whole = [kind for kind in outermost if re.search(r"LM|Model|GPT|Transformer$", kind.__name__)]
    for candidates in (outermost, whole, [kind for kind in whole if "LM" in kind.__name__]):
        if len(candidates) == 1:
            return candidates[0]
    names = ", ".join(kind.__name__ for kind in outermost or modules) or "no torch module"
    raise ChatuiError(f"{code.__file__} defines {names}. Name the model's class with --code {code.__file__}:CLASS.")


def with_stored_vocabulary(settings: ModelArgs, weights: Mapping[str, Any], monitor: Monitor) -> ModelArgs:
    rows = stored_vocabulary(weights)
    key = next((key for key in VOCABULARY_KEYS if key in settings), None)
    if key is None or rows is None or settings[key] == rows:
        return settings
    monitor.notice(f"The config says {key} is {settings[key]}, but the embedding has {rows} rows, so {rows} is used.")
    return ModelArgs(settings | {key: rows})


def stored_vocabulary(weights: Mapping[str, Any]) -> int | None:
    tables = (tensor for name, tensor in weights.items() if _EMBEDDING.search(name) and isinstance(tensor, Tensor))
    return next((len(table) for table in tables if table.ndim == 2), None)


def build(
    factory: Callable[..., Any],
    code: ModuleType,
    settings: ModelArgs,
    weights: dict[str, Any],
    origin: str,
    monitor: Monitor,
) -> nn.Module:
    """The module, whose parameters are the checkpoint's own mapped tensors."""
    construct = partial(_construct, factory, code, settings, stored_vocabulary(weights))
    module = None
    # On the meta device, which skips allocation and initialization, unless the constructor needs real parameters.
    with suppress(ChatuiError), init_empty_weights(include_buffers=False):
        module = construct()
    if module is None or any(tensor.is_meta for tensor in _derived_tensors(module)):
        module = construct()
    _notice_near_misses(factory, settings, monitor)
    expected = module.state_dict(keep_vars=True)
    weights = without_outer_prefix(weights, expected.keys())
    weights = _with_tied_weights(weights, expected)
    wrong_shapes = {
        name: (_shape(weights[name]), _shape(tensor))
        for name, tensor in expected.items()
        if name in weights and _shape(weights[name]) != _shape(tensor)
    }
    refuse_mismatches(origin, expected.keys() - weights.keys(), wrong_shapes)
    notice_unused(weights.keys() - expected.keys(), monitor)
    with running(f"Loading the weights into {type(module).__name__}"):
        module.requires_grad_(False).load_state_dict(_as_assigned(weights, expected), assign=True)
    return module.eval()


def defaults_of(factory: Callable[..., Any]) -> ModelArgs:
    return ModelArgs({p.name: p.default for p in _named_parameters(factory) if p.default is not p.empty})


def _with_tied_weights(weights: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """A file may hold a tied weight under only one of its names."""
    tied: dict[int, list[str]] = {}
    for name, tensor in expected.items():
        if isinstance(tensor, Tensor):
            # `init_empty_weights` makes a new parameter for each name, but tied ones still share their storage.
            identity = tensor.untyped_storage()._cdata if tensor.is_meta else id(tensor)
            tied.setdefault(identity, []).append(name)
    for names in tied.values():
        if present := next((name for name in names if name in weights), None):
            weights = dict.fromkeys(names, weights[present]) | weights
    return weights


def _notice_near_misses(factory: Callable[..., Any], settings: ModelArgs, monitor: Monitor) -> None:
    """A setting such as the number of heads changes no shape, so a default in its place would go unseen."""
    unused = [str(key) for key in settings.keys() - {parameter.name for parameter in _named_parameters(factory)}]
    for name, default in defaults_of(factory).items():
        if name in settings:
            continue
        near = difflib.get_close_matches(name, unused, n=1, cutoff=0.7)
        if near and settings[near[0]] != default:
            monitor.notice(f"{name} keeps its default of {default!r}: the config has only {near[0]}. See --config.")


def _as_assigned(weights: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """One parameter for each stored tensor, so that what was tied stays tied. Buffers keep the module's type."""
    parameters: dict[tuple[object, ...], nn.Parameter] = {}

    def assigned(stored: Any, own: Any) -> Any:
        if isinstance(own, nn.Parameter):
            identity = stored.data_ptr(), stored.shape, stored.stride()
            return parameters.setdefault(identity, nn.Parameter(stored, requires_grad=False))
        return stored.to(own.dtype, copy=True) if isinstance(own, Tensor) else stored

    return {name: assigned(weights[name], own) for name, own in expected.items()}


def _construct(factory: Callable[..., Any], code: ModuleType, settings: ModelArgs, vocabulary: int | None) -> nn.Module:
    name = getattr(factory, "__name__", "the model")
    with running(f"Building {name}", f"Check the code and the config. {_ADVICE}"):
        if (config := _config_parameter(factory, settings)) is None:
            module = _call(factory, settings, vocabulary)
        elif declared := _declared_config_class(factory, config, code):
            module = _call(factory, {config.name: _call(declared, settings, vocabulary)}, None)
        else:
            try:
                module = _call(factory, {config.name: ModelArgs(settings)}, None)
            except (AttributeError, KeyError):  # The defaults may be in a config class that is not declared.
                classes = [kind for kind in own_classes(code) if kind.__name__.endswith(("Config", "Args"))]
                if len(classes) != 1:
                    raise
                module = _call(factory, {config.name: _call(classes[0], settings, vocabulary)}, None)
    if not isinstance(module, nn.Module):
        raise ChatuiError(f"{name} is not a torch module. Name the model's class with --code FILE:CLASS.")
    return module


def _config_parameter(factory: Callable[..., Any], settings: ModelArgs) -> inspect.Parameter | None:
    """The parameter that takes the whole config, if the settings are not given as keywords."""
    first, *others = [*_named_parameters(factory), None]
    if first is None or any(other and other.default is other.empty for other in others):
        return None
    if re.fullmatch(r"(model_)?(c|cfg|conf|config|args|params|hparams|hp|opts?|options|settings)", first.name):
        return first
    is_a_setting = first.name in settings or first.name in VOCABULARY_KEYS or first.default is not first.empty
    return None if is_a_setting else first


def _declared_config_class(factory: Callable[..., Any], config: inspect.Parameter, code: ModuleType) -> type | None:
    if isinstance(declared := getattr(factory, "config_class", None), type):
        return declared
    words = re.findall(r"\w+", str(config.annotation))
    home = inspect.getmodule(factory) or code
    return next((kind for kind in own_classes(home) if kind.__name__ in words and kind.__name__ != "Any"), None)


def _call(factory: Callable[..., Any], settings: Mapping[str, Any], vocabulary: int | None) -> Any:
    """Passes only the settings that it takes. A config from training also holds a learning rate and the like."""
    parameters = _named_parameters(factory)
    available = dict(settings)
    if vocabulary:
        available = dict.fromkeys(VOCABULARY_KEYS, vocabulary) | available
    keywords = {p.name: available[p.name] for p in parameters if p.name in available}
    if missing := [p.name for p in parameters if p.default is p.empty and p.name not in keywords]:
        raise ChatuiError(f"{factory.__name__} needs {', '.join(missing)}, which no config gives. {_ADVICE}")
    if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(factory).parameters.values()):
        keywords = {**settings, **keywords}
    return factory(**keywords)


def _named_parameters(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    return [
        p for p in inspect.signature(factory).parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def _names_used(kind: type) -> set[str]:
    pending = [member.__code__ for member in vars(kind).values() if inspect.isfunction(member)]
    names = {base.__name__ for base in kind.__mro__}
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending.extend(filter(inspect.iscode, code.co_consts))
    return names


def _derived_tensors(module: nn.Module) -> Iterator[Tensor]:
    """The buffers and tensor attributes, which the constructor may have computed from meta parameters."""
    for part in module.modules():
        yield from part.buffers(recurse=False)
        for value in vars(part).values():
            yield from (
                item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, Tensor)
            )


def _shape(value: object) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None

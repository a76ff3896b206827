"""Finding the model code that lies beside a checkpoint. It is parsed, never run."""

import ast
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object
from chatui.engines.sources.training_runs import is_checkpoint_file, is_training_run

MAX_FILES = 200


def needs_code(path: Path) -> bool:
    """Whether a checkpoint, or a folder of them, runs only with code of its own."""
    if path.is_dir():
        holds_pickles = is_training_run(path) and any(map(is_checkpoint_file, path.iterdir()))
        return holds_pickles and not has_transformers_config(path)
    return is_checkpoint_file(path) and not has_transformers_config(path.parent)


def has_transformers_config(folder: Path) -> bool:
    """Whether transformers wrote the config there, and so may know the model."""
    with suppress(ChatuiError):
        return {"model_type", "transformers_version"} <= read_json_object(folder / "config.json").keys()
    return False


def code_candidates(path: Path) -> list[str]:
    """Values for `--code`: the outermost modules defined beside a checkpoint, or else one folder up."""
    folder = path if path.is_dir() else path.parent
    return next(filter(None, map(candidates_in, (folder, folder.parent))), [])


def candidates_in(folder: Path) -> list[str]:
    packages = [marker.parent for marker in sorted(folder.glob("*/__init__.py"))]
    files = [file for place in (folder, *packages, folder / "models") for file in sorted(place.glob("*.py"))]
    modules = [(file, node) for file in list(dict.fromkeys(files))[:MAX_FILES] for node in _module_classes(file)]
    outermost = outermost_classes((node.name, _names_used(node)) for _, node in modules)
    return [f"{file}:{node.name}" for file, node in modules if node.name in outermost]


def outermost_classes(classes: Iterable[tuple[str, set[str]]]) -> set[str]:
    """The classes that no other one uses. Each is given by its name and the names that its code uses."""
    defined: set[str] = set()
    used_by_others: set[str] = set()
    for name, used in classes:
        defined.add(name)
        used_by_others |= used - {name}
    return defined - used_by_others


def _module_classes(file: Path) -> list[ast.ClassDef]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []
    return [
        node
        for node in tree.body
        if isinstance(node, ast.ClassDef)
        and any(ast.unparse(base).endswith(("Module", "Model")) for base in node.bases)
        and any(isinstance(member, ast.FunctionDef) and member.name == "forward" for member in node.body)
    ]


def _names_used(node: ast.AST) -> set[str]:
    names = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name | ast.Attribute))
    return {name.id if isinstance(name, ast.Name) else name.attr for name in names}

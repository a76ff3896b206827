"""Running the Python code that the user named: a file or a package."""

import ast
import importlib
import importlib.machinery
import importlib.util
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from chatui.engines.core.errors import Cancelled, ChatuiError, summary
from chatui.engines.core.files import file_stamp
from chatui.engines.core.paths import user_path

# A lone file is imported inside this package, so that its relative imports work and its name clashes with nothing.
_FOLDER_PACKAGE = "checkpoint_code"
_LOG = logging.getLogger(__name__)


@dataclass
class _Imported:
    """The code of the last load. The next one forgets it, unless it is the same and has not been edited."""

    path: Path | None = None
    module: ModuleType | None = None
    top_names: set[str] = field(default_factory=set)
    stamps: dict[Path, tuple[int, ...] | None] = field(default_factory=dict)
    roots: list[str] = field(default_factory=list)

    def forget(self) -> None:
        for name in [name for name in sys.modules if name.partition(".")[0] in self.top_names]:
            del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if entry not in self.roots]
        vars(self).update(vars(_Imported()))


_last = _Imported()


def split_code(text: str) -> tuple[Path, str | None]:
    """The file or folder in `FILE[:CLASS]`, and the class."""
    path, _, name = text.strip().rpartition(":")
    return (user_path(path), name.strip()) if path and name.strip().isidentifier() else (user_path(text), None)


@contextmanager
def running(doing: str, advice: str = "Check the code, and that it belongs to this checkpoint.") -> Iterator[None]:
    """Turns a failure of the user's code into one message, and keeps its prints out of a reply."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (ChatuiError, Cancelled):
        raise
    except (Exception, SystemExit) as error:
        _LOG.warning("%s failed", doing, exc_info=error)
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(Path(frame.filename))]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        if isinstance(error, ModuleNotFoundError):
            advice = f"Install {error.name} where chatui is installed, or start chatui in the project's folder."
        elif isinstance(error, SystemExit):
            advice = 'Put what it does as a script under `if __name__ == "__main__":`.'
        raise ChatuiError(f"{doing} failed{place} ({type(error).__name__}: {summary(error)}). {advice}") from error


def import_code(path: Path) -> ModuleType:
    path = path.absolute()
    is_module = path.suffix == ".py" and path.is_file()
    is_package = (path / "__init__.py").is_file()
    if not (is_module or is_package):
        raise ChatuiError(f"There is no Python file or package at {path}. Check --code FILE[:CLASS].")
    if _last.module and _last.path == path and all(_stamp(file) == stamp for file, stamp in _last.stamps.items()):
        return _last.module
    _last.forget()
    root, name = _import_root_and_name(path)
    before, search_path, writes = set(sys.modules), list(sys.path), sys.dont_write_bytecode
    if name.startswith(_FOLDER_PACKAGE):
        specification = importlib.machinery.ModuleSpec(_FOLDER_PACKAGE, None, is_package=True)
        specification.submodule_search_locations = [str(root)]
        sys.modules[_FOLDER_PACKAGE] = importlib.util.module_from_spec(specification)
    elif (top := name.partition(".")[0]) in before:
        raise ChatuiError(f"The package {root / top} has the name of one that is in use. Rename its folder.")
    # Its own folder comes first only during the import, so that it cannot shadow a library later.
    sys.path[:] = [str(root), *search_path, str(Path.cwd())]
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        with running(f"Importing {path}", "Correct the code, or name another file with --code."):
            _last.module = importlib.import_module(name)
    finally:
        added = [entry for entry in sys.path if entry not in (*search_path, str(root), str(Path.cwd()))]
        _last.roots = added if str(root) in search_path else [str(root), *added]
        sys.path[:], sys.dont_write_bytecode = [*search_path, *_last.roots], writes
        files = {new: Path(file) for new in set(sys.modules) - before if (file := _file_of(sys.modules[new]))}
        own = {new: file for new, file in files.items() if _is_users(file)}
        _last.top_names = {new.partition(".")[0] for new in (name, *own)}
        _last.path, _last.stamps = path, {file: _stamp(file) for file in own.values()}
    return _last.module


def code_files() -> list[Path]:
    """The user's files that the last import read."""
    return sorted(_last.stamps)


def find_in(module: ModuleType, name: str) -> Any:
    """A name of the module, or of the user's other files that it imported."""
    first, *rest = name.split(".")
    homes = (module, *(other for other in list(sys.modules.values()) if Path(_file_of(other) or "") in _last.stamps))
    try:
        return reduce(getattr, rest, next(vars(home)[first] for home in homes if first in vars(home)))
    except (StopIteration, AttributeError) as error:
        known = ", ".join(kind.__name__ for kind in own_classes(module)) or "none"
        raise ChatuiError(f"{module.__file__} has no {name}. Its classes are: {known}.") from error


def own_classes(module: ModuleType) -> list[type]:
    """Those that the module holds, leaving out a library's."""
    classes = (value for value in vars(module).values() if isinstance(value, type))
    return list(dict.fromkeys(kind for kind in classes if kind.__module__.partition(".")[0] in _last.top_names))


def call_in(path: Path, text: str) -> Any:
    """The result of `Name` or `Name(1, key="value")`, whose arguments are literals."""
    try:
        call = ast.parse(text if text.endswith(")") else f"{text}()", mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError(text)
        arguments = [ast.literal_eval(argument) for argument in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError) as error:
        raise ChatuiError(
            f"""Cannot read {text}. Write plain values, as in 'Name("file.json", size=259)'."""
        ) from error
    maker = find_in(import_code(path), ast.unparse(call.func))
    with running(f"Calling {text}", """Give its arguments as in 'Name("file.json", size=259)'."""):
        return maker(*arguments, **keywords)


def _import_root_and_name(path: Path) -> tuple[Path, str]:
    """The folder to search, and the module's name from there."""
    if path.name == "__init__.py":
        path = path.parent
    module = path if path.is_dir() else path.with_suffix("")
    root = next(folder for folder in module.parents if not (folder / "__init__.py").exists() or folder == folder.parent)
    parts = module.relative_to(root).parts
    if any("." in part for part in parts):
        raise ChatuiError(f"Python cannot import {path}, because of the dot in its name. Rename it.")
    is_lone_file = len(parts) == 1 and not (module / "__init__.py").exists()
    return root, ".".join((_FOLDER_PACKAGE, *parts) if is_lone_file else parts)


def _file_of(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def _is_users(file: Path) -> bool:
    """Whether a file is the user's, rather than Python's, a library's or chatui's."""
    ours = Path(__file__).parents[2]
    homes = (Path(ast.__file__).parent, ours / "engines", ours / "kernels", ours / "app")
    is_installed = "site-packages" in file.parts or "dist-packages" in file.parts
    if is_installed or any(map(file.is_relative_to, homes)):
        return False
    return file.is_absolute() and file.suffix == ".py"


def _stamp(file: Path) -> tuple[int, ...] | None:
    return file_stamp(file) if file.exists() else None

"""Imports run app -> engines -> kernels, and the quick paths stay clear of the slow libraries."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import chatui.engines
from support.mock_hub import serving_hub
from support.tiny_models import save_tiny_model

ROOT = Path(__file__).parents[1]
SLOW = {"torch", "transformers", "huggingface_hub"}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_after(code):
    script = f"import atexit, sys\natexit.register(lambda: print('\\n', *sys.modules))\n{code}"
    done = subprocess.run([sys.executable, "-P", "-c", script], input=b"", capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return set(done.stdout.splitlines()[-1].decode().split())


@pytest.mark.parametrize(
    ("layer", "forbidden"),
    [("engines", ("chatui.app", "textual")), ("kernels", ("chatui.app", "chatui.engines", "textual"))],
)
def test_imports_run_one_way(layer, forbidden):
    found = [(path, name) for path in (ROOT / layer).rglob("*.py") for name in imports_of(path)]
    assert found
    assert [(path, name) for path, name in found if name.startswith(forbidden)] == []


def test_no_module_imports_itself_through_others():
    """import-linter compares siblings, and so misses a cycle between a package's `__init__` and its own modules."""
    graph = grimp.build_graph("chatui.app", "chatui.engines", "chatui.kernels", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # Raises CycleError, which names the cycle.
    assert order.index("chatui.kernels.ops") < order.index("chatui.engines.loader")


def test_the_command_line_and_the_model_list_import_nothing_heavy(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch):  # A home that holds no models.
        modules = modules_after("from chatui.app.cli import main; main(['models'])")
    assert not modules & {*SLOW, "numpy", "tokenizers", "jinja2", "textual"}


def test_the_command_line_and_a_known_list_of_models_import_nothing_heavy():
    code = "from chatui.app.cli import main; main(['models'])"
    assert not modules_after(code) & {*SLOW, "textual"}  # A model's first listing reads its header.
    modules = modules_after(code)
    assert not modules & {*SLOW, "numpy", "tokenizers", "jinja2", "textual"}


def test_a_run_on_a_cached_native_model_needs_neither_torch_nor_transformers(tmp_path):
    save_tiny_model(tmp_path / "tiny")
    arguments = ["run", str(tmp_path / "tiny"), "-p", "hi", "--max-tokens", "4", "--device", "cpu"]
    code = f"from chatui.app.cli import main; main({arguments!r})"
    modules_after(code)
    modules = modules_after(code)
    assert "chatui.engines.backends.native.loader" in modules
    assert not modules & {*SLOW, "textual", "importlib.metadata"}


def test_the_first_frame_waits_for_neither_the_engine_nor_the_markdown_parser():
    modules = modules_after("import chatui.app.tui.launch")
    assert "chatui.app.tui.screen" in modules
    assert not modules & {*SLOW, "numpy", "tokenizers", "jinja2", "markdown_it"}


def test_every_name_of_the_python_api_resolves():
    assert [getattr(chatui.engines, name).__name__ for name in chatui.engines.__all__] == chatui.engines.__all__

"""What import-linter's contracts in pyproject.toml cannot say."""

import re
from pathlib import Path

import pytest

import unified_attn as ua


def test_no_module_imports_itself_by_any_way():
    """The contracts miss a circle through a package's own `__init__`."""
    graph = pytest.importorskip("grimp").build_graph("unified_attn", cache_dir=None)
    imports = [(module, other) for module in graph.modules for other in graph.find_modules_directly_imported_by(module)]
    assert len(imports) > 100
    assert [chain for module, other in imports if (chain := graph.find_shortest_chain(other, module))] == []


def test_pytorchs_private_names_are_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|\b(Tensor|forward_ad)\._[a-z]")
    root = Path(ua.__file__).parent
    assert [path.name for path in root.rglob("*.py") if private.search(path.read_text("utf-8"))] == ["torch_private.py"]

"""`import flash_attn` and `import flash_attn_interface`, where no such package is installed."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from ..switching.changes import Changes

_FOLDER = Path(__file__).parents[1] / "flash_attn"
_SUBMODULES = (
    "bert_padding",
    "flash_attn_interface",
    "layers",
    "layers.rotary",
    "ops",
    "ops.triton",
    "ops.triton.rotary",
)
_MODULES = {  # by their names there
    "flash_attn": "",
    "flash_attn_interface": "hopper",
    **{f"flash_attn.{name}": name for name in _SUBMODULES},
}
_DISTRIBUTIONS = {"flash_attn": ("flash_attn", "2.8.3"), "flash_attn_interface": ("flash_attn_3", "3.0.0")}


def install(changes: Changes) -> None:
    if "torch" in sys.modules or find_spec("torch"):
        finder = _Finder()
        changes.add_finder(finder, first=False)  # so an installed package wins
        changes.on_undo(finder.forget)


class _Finder:
    """Also their loader. Each module is a new one with our module's names, so ours are not loaded twice."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        if name not in _MODULES or (parent and not self._made(sys.modules.get(parent))):
            return None
        ours = _FOLDER.joinpath(*_MODULES[name].split("."))
        origin = ours / "__init__.py" if ours.is_dir() else ours.with_suffix(".py")
        spec = ModuleSpec(name, self, origin=str(origin), is_package=ours.is_dir())  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours = importlib.import_module(f"unified_attn.flash_attn.{_MODULES[module.__name__]}".rstrip("."))
        for name, value in vars(ours).items():
            if name in ("__all__", "__doc__", "__version__") or not (name[:2] == "__" or isinstance(value, ModuleType)):
                setattr(module, name, value)
        if module.__name__ == "flash_attn":
            importlib.import_module("flash_attn.flash_attn_interface")

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        """For `importlib.metadata`: programs ask for the version before they import."""
        wanted = getattr(context, "name", None)
        if "path" in getattr(context, "__dict__", ()):  # a question about certain folders
            return
        for module, (name, version) in _DISTRIBUTIONS.items():
            if (wanted is None or wanted.lower().replace("-", "_") == name) and self._provides(module):
                yield _Distribution(module, name, version)

    def forget(self) -> None:
        for name in _MODULES:
            if self._made(sys.modules.get(name)):
                del sys.modules[name]

    def _made(self, module: ModuleType | None) -> bool:
        return getattr(module, "__loader__", None) is self

    def _provides(self, name: str) -> bool:
        if name in sys.modules:
            return self._made(sys.modules[name])
        return getattr(find_spec(name), "loader", None) is self


class _Distribution(metadata.Distribution):
    def __init__(self, module: str, name: str, version: str) -> None:
        summary = "unified_attn under this name"
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: {summary}\n",
            "top_level.txt": f"{module}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return _FOLDER.parent / path

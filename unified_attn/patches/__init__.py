"""`patch`: other people's programs on our kernels, without edits. A framework's part loads when the framework does."""

from types import ModuleType

from ..switching.changes import Changes, Patch
from ..switching.report import Report


def patch() -> Report:
    """Send PyTorch's and MLX's attention to us, wherever we can serve it without slowing it down.

    Where flash-attn is not installed, `import flash_attn` gives ours. The patch holds for all threads, and for
    frameworks that are imported later, until the report's `undo` or the end of its `with` block.
    """
    return Report(_PATCH.hold)


def _install(changes: Changes) -> None:
    from . import flash_names

    flash_names.install(changes)
    changes.when_imported("torch", _torch)
    changes.when_imported("torch.nn.attention.flex_attention", _flex)
    changes.when_imported("mlx.core", _mlx)


def _torch(changes: Changes, module: ModuleType) -> None:
    from . import torch_layers, torch_sdpa

    torch_sdpa.install(changes)
    torch_layers.install(changes)


def _flex(changes: Changes, module: ModuleType) -> None:
    from . import torch_flex

    torch_flex.install(changes, module)


def _mlx(changes: Changes, module: ModuleType) -> None:
    from ..mlx import patches

    patches.install(changes)


_PATCH = Patch(_install)

"""Layouts: reading an array as `[B, H, T, D]`, and giving a result the caller's form back."""

import math
from typing import Any, NamedTuple

from ..arrays import Library
from ..dispatch import Layout, Step
from ..problems import Shape, Spec
from .operands import chain, reshaper

LAYOUTS = ("bhtd", "bthd")


class Heads(NamedTuple):
    """The axes of an array. Besides `LAYOUTS`, `form` may be "td" (one head) or "packed" (`[..., T, H*D]`)."""

    form: str
    lead: Shape
    heads: int
    tokens: int
    dim: int

    @classmethod
    def of(cls, name: str, shape: Shape, layout: str) -> "Heads":
        if layout == "bhtd" and len(shape) == 2:
            return cls("td", (), 1, *shape)
        if len(shape) < 3:
            expected = "[..., H, T, D] or [T, D]" if layout == "bhtd" else "[..., T, H, D]"
            raise ValueError(f"{name} must be {expected} in layout {layout!r}, got shape {shape}")
        heads, tokens = (shape[-3], shape[-2]) if layout == "bhtd" else (shape[-2], shape[-3])
        return cls(layout, shape[:-3], heads, tokens, shape[-1])

    @property
    def batch(self) -> int:
        return math.prod(self.lead)

    @property
    def canonical(self) -> Shape:
        return self.batch, self.heads, self.tokens, self.dim

    @property
    def shape(self) -> Shape:
        """As the caller spells it."""
        axes = {
            "td": (self.tokens, self.dim),
            "bhtd": (self.heads, self.tokens, self.dim),
            "bthd": (self.tokens, self.heads, self.dim),
            "packed": (self.tokens, self.heads * self.dim),
        }
        return self.lead + axes[self.form]

    @property
    def rows(self) -> Shape:
        """The shape of one number per head and token, such as `lse`."""
        return (self.tokens,) if self.form == "td" else (*self.lead, self.heads, self.tokens)

    def token_major(self, spec: Spec) -> bool:
        """Whether a token's heads lie together in memory, so that a result laid out alike is cheap to use."""
        if self.form != "bhtd":
            return self.form != "td"
        return is_token_major(spec)

    def view(self, library: Library, stacked: Shape = ()) -> Step | None:
        """To the canonical form. `stacked` are further axes in front, which stay."""
        if self.form in ("td", "bhtd"):
            return reshaper(library, stacked + self.shape, stacked + self.canonical)
        split = reshaper(library, stacked + self.shape, (*stacked, self.batch, self.tokens, self.heads, self.dim))
        return chain(split, lambda x: library.swapaxes(x, -3, -2))

    def unview(self, library: Library, stacked: Shape = ()) -> Step:
        if self.form in ("td", "bhtd"):
            return chain(reshaper(library, stacked + self.canonical, stacked + self.shape))
        join = reshaper(library, (*stacked, self.batch, self.tokens, self.heads, self.dim), stacked + self.shape)
        return chain(lambda x: library.swapaxes(x, -3, -2), join)


def is_token_major(spec: Spec) -> bool:
    """Of a `[..., H, T, D]` array."""
    strides = spec.strides
    return strides is not None and 0 < strides[-3] < strides[-2] and spec.shape[-3] > 1 and spec.shape[-2] > 1


def layout_of(library: Library, x: Any, layout: str) -> Layout:
    """Of a new array like `x`. In the forms other than "bhtd" a token's heads lie together by themselves."""
    spec = library.spec(x)
    heads = Heads.of("x", spec.shape, layout)
    return spec.shape, spec.dtype, heads.form == "bhtd" and heads.token_major(spec)

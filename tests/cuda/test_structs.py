"""The host and the compiler lay a struct out alike."""

import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

from unified_attn.backends.cuda import compiler
from unified_attn.backends.cuda.structs import Array, Struct, macros

INNER = Struct("InnerPair", first="float*", second="int")
PADDED = Struct("Padded", a="int", b="double", none=Array("int", 0), c=Array("u32", 3), d=Array(INNER, 2), e="float")


def compiled(more_members="", after=""):
    definitions = f"struct InnerPair {{ INNER_PAIR_FIELDS }}; struct Padded {{ PADDED_FIELDS {more_members} }};"
    return compiler.compile_text("\n".join([*macros([PADDED]), "using u32 = unsigned;", definitions, after]), 80)


def test_each_field_is_where_the_host_puts_it():
    offsets = {name: offset for name, offset in PADDED.offsets.items() if name != "none"}
    assert offsets == {"a": 0, "b": 8, "c": 16, "d": 32, "e": 64}
    checks = [f"static_assert(__INTADDR__(&((Padded*)0)->{name}) == {offset});" for name, offset in offsets.items()]
    assert compiled(after=" ".join(checks)).cubin


def test_a_field_that_only_the_device_code_has_is_refused():
    with pytest.raises(compiler.CompileError, match="static assertion failed"):
        compiled(more_members="double stray;")

"""Rules of the Metal Shading Language that a C++ compiler does not know.

The oldest language version that we support is 3.1, of macOS 14.
"""

import re

from .errors import CompileError

_SPACE = r"\b(?:device|constant|threadgroup|thread)\b"
_TYPE = r"(?:[\w:]+(?:<(?:[^<>;{}]|<[^<>;{}]*>)*>)?\s+)*[\w:]+(?:<(?:[^<>;{}]|<[^<>;{}]*>)*>)?(?:::\w+)?"

# Pointers and references are written `T* name`, and operators with a space on both sides, which tells them apart.
_POINTER = re.compile(rf"(?<![\w:]){_TYPE}(?:[*&](?=[\s)>,])|\s\([*&]\w*\)\[)")
_STATIC_OR_GLOBAL = re.compile(r"(?:\bstatic\s+|^(?:inline\s+)?const(?:expr)?\s)[^;(){}=]*[=;]", re.MULTILINE)
_KEYWORD = re.compile(
    r"\b(?:double|goto|new|delete|virtual|register|vertex|fragment|long long)\b|(?<!\[\[)\bkernel\b(?! void)"
)

_IR_RULES = {
    r" addrspacecast ": "a cast between address spaces",
    r"= bitcast <\d+ x \w+> \S+ to <": "a cast between vectors, which C++ reinterprets: write float4(v) or as_type",
    r"^@_Z\S+ = [a-z_ ]*\bglobal ": "a static or program-scope variable outside the constant address space",
}


def without_comments(source: str) -> str:
    return re.sub(r"//.*|/\*(?s:.*?)\*/", lambda comment: "\n" * comment[0].count("\n"), source)


def check_source(source: str) -> None:
    code = re.sub(r"^#(?:line|include).*", "", without_comments(source), flags=re.MULTILINE)
    code = re.sub(r'".*?"', '""', code)
    if keyword := _KEYWORD.search(code):
        raise CompileError(f"`{keyword[0]}` is reserved or missing in Metal")
    for pointer in _POINTER.finditer(code):
        if not re.search(rf"{_SPACE}|\b(?:auto|operator)\b", pointer[0]):
            raise CompileError(f"a pointer or reference needs an address space: `{pointer[0]}`")
    for variable in _STATIC_OR_GLOBAL.finditer(code):
        if not re.search(r"\b(?:constant|operator)\b", variable[0]):
            raise CompileError(f"a static or program-scope variable must be `constant`: `{variable[0]}`")


def check_warnings(warnings: str) -> None:
    if conversion := re.search(r"^.*implicit conversion.* to '[^\n]*__bf16.*", warnings, re.MULTILINE):
        raise CompileError(f"Metal has no implicit conversion to bfloat: {conversion[0]}")


def check_ir(ir: str) -> None:
    for pattern, mistake in _IR_RULES.items():
        if re.search(pattern, ir, re.MULTILINE):
            raise CompileError(mistake)
    if re.search(r"^%class\.anon", ir, re.MULTILINE) and "@standin_tensor_multiply" not in ir:  # which needs Metal 4
        raise CompileError("a lambda, which needs Metal 3.2")

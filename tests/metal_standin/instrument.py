"""Sends every access to device, constant or threadgroup memory in a shader's LLVM IR through the runtime."""

import re
from pathlib import PurePath

from .errors import CompileError

_ACCESS = re.compile(
    r"\s+(?:\S+ = (?P<load>load)|store) (?:volatile )?(?:<(?P<count>\d+) x )?(?P<type>\w+).*?, "
    r"(?P<pointer>ptr addrspace\((?P<space>\d)\) .+), align (?P<alignment>\d+)(?:, !dbg (?P<location>!\d+))?"
)
_UNCHECKED = re.compile(r"call .*@llvm\.mem\w+(?:\.p\d)?\.p[1-3]|atomicrmw|cmpxchg")
_BYTES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "half": 2, "bfloat": 2, "float": 4, "ptr": 8}
_RUNTIME_CALLS = ("standin_read", "standin_read_constant", "standin_write")


def instrument(ir: str) -> str:
    """Give the IR with checked accesses, and without the debug information that told where they are."""
    files = dict(re.findall(r'^(!\d+) = !DIFile\(filename: "([^"]*)"', ir, re.MULTILINE))
    scopes = dict(re.findall(r"^(!\d+) = (?:distinct )?!DI(?:Subprogram|Lexical).*?file: (!\d+)", ir, re.MULTILINE))
    locations = {
        location: f"ptr @file{scopes[scope][1:]}, i32 {line}"
        for location, line, scope in re.findall(
            r"^(!\d+) = !DILocation\(line: (\d+),.*?scope: (!\d+)", ir, re.MULTILINE
        )
    }
    lines = []
    for number, line in enumerate(ir.splitlines()):
        if "addrspace" in line and (access := _ACCESS.match(line)):
            call = _RUNTIME_CALLS[access["space"] == "2"] if access["load"] else "standin_write"
            size, alignment = int(access["count"] or 1) * _BYTES[access["type"]], access["alignment"]
            site = locations.get(access["location"], "ptr null, i32 0")
            lines += [
                f"  %address{number} = ptrtoint {access['pointer']} to i64",
                f"  %real{number} = call ptr @{call}(i64 %address{number}, i64 {size}, i64 {alignment}, {site})",
                f"{line[: access.start('pointer')]}ptr %real{number}, align 1",
            ]
        elif "addrspace" in line and _UNCHECKED.search(line):
            raise CompileError(f"a bulk or atomic access, which the stand-in cannot check: {line.strip()}")
        elif not line.startswith("!"):
            lines.append(re.sub(r",? ![\w.]+ !\d+", "", line) if "!" in line else line)
    for file, path in files.items():
        name = PurePath(path).name
        lines.append(f'@file{file[1:]} = private constant [{len(name) + 1} x i8] c"{name}\\00"')
    lines += [f"declare ptr @{call}(i64, i64, i64, ptr, i32) nounwind" for call in _RUNTIME_CALLS]
    return "\n".join(lines)

"""Reads one kernel out of NVRTC's PTX, into the flat code that `runtime/runtime.cpp` runs."""

import re
from typing import NamedTuple

from unified_attn.backends.cuda.structs import aligned

SPECIALS = ["%tid.x", "%ntid.x", *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz")]

_VARIABLE = re.compile(r"\.(param|shared)(?: \.align (\d+))? \.[a-z](\d+) (\w+)(?:\[(\d*)\])?")
_NUMBER = re.compile(r"-?\d\w*")
_LABEL = re.compile(r"([$\w]+):(?!:)\s*")


class Kernel(NamedTuple):
    mnemonics: list[str]
    code: list[int]
    lines: list[str]  # each instruction's text
    constants: list[tuple[str, int]]  # "number", "param" or "shared", and the value or offset
    registers: int
    parameters: list[int]  # the offset of each
    parameter_bytes: int
    static_shared_bytes: int
    cluster: tuple[int, int]  # its blocks along x and y, of which one is 1


def _placed(variables, end=0):
    """The offset of each by its name, and their size."""
    offsets = {}
    for _, alignment, bits, name, count in variables:
        offsets[name] = aligned(end, int(alignment or int(bits) // 8))
        end = offsets[name] + int(bits) // 8 * int(count or 1)
    return offsets, end


def _number(text):
    return int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0) % 2**64


def _operands(mnemonic, text):
    """Flat. An address is its base and its offset, and a shuffle has a predicate among its results."""
    text = re.sub(r"\[([^\],+]+)(?:\+([^\]]+))?\]", lambda found: f"{found[1]},{found[2] or 0}", text)
    operands = re.findall(r"[^\s,|{}\[\]]+", text)
    if mnemonic.startswith("shfl") and "|" not in text:
        operands.insert(1, "_")
    return operands


def _statements(body):
    """Each instruction, with the labels before it."""
    labels = []
    for statement in body.split(";"):
        statement = statement.lstrip("{} \t\n")
        while found := _LABEL.match(statement):
            labels.append(found[1])
            statement = statement[found.end() :].lstrip("{} \t\n")
        if statement and statement[0] != ".":
            yield labels, " ".join(statement.split())
            labels = []


def parse(ptx, name):
    ptx = re.sub(r"//.*", "", ptx)
    ptx = re.sub(r"mov\.[ub]64\s+%SPL, __local_depot\d+", "mul.wide.u32 %SPL, %tid.x, 4096", ptx)
    head, body = re.search(rf"\.entry {name}\((.*?)\n\{{\n(.*?)\n\}}\n(?=\s*(\.|\Z))(?!\s*\.reg)", ptx, re.S).group(
        1, 2
    )
    parameters, parameter_bytes = _placed(_VARIABLE.findall(head))
    used = [x for x in _VARIABLE.findall(ptx) if x[0] == "shared" and re.search(rf"\b{x[3]}\b", body)]
    shared, static_bytes = _placed(x for x in used if f"{x[3]}[]" not in ptx)
    static_bytes = aligned(static_bytes, 1024)
    shared |= {x[3]: static_bytes for x in used if x[3] not in shared}
    cluster = re.search(r"\.reqnctapercluster (\d+), (\d+)", head)

    statements = list(_statements(body))
    targets = {label: n for n, (labels, _) in enumerate(statements) for label in labels}
    instructions = []
    for n, (labels, line) in enumerate(statements):
        targets |= dict.fromkeys(labels, n)  # one in inline assembly is used many times, each just after it stands
        negated, guard, mnemonic, text = re.fullmatch(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", line).groups()
        if mnemonic.startswith("mov") and "{" in text:
            mnemonic = ("unpack" if text[0] == "{" else "pack") + mnemonic[3:]
        operands = [targets[text]] if mnemonic.startswith("bra") else _operands(mnemonic, text)
        instructions.append((mnemonic, guard, bool(negated), operands))

    names = dict.fromkeys(x for _, guard, _, operands in instructions for x in (guard, *operands) if type(x) is str)
    constants = {x: ("number", _number(x)) for x in names if _NUMBER.fullmatch(x)}
    constants |= {x: ("param", at) for x, at in parameters.items()} | {x: ("shared", at) for x, at in shared.items()}
    registers = {x: n for n, x in enumerate(dict.fromkeys([*SPECIALS, *constants, *names]))}
    in_global_memory = set(re.findall(r"(?m)^\.global \.align \d+ \.\w+ (\w+)", ptx))
    if unknown := {x for x in names if x in in_global_memory or (re.search("[.!]", x) and x not in SPECIALS)}:
        raise NotImplementedError(f"the stand-in does not know the operands {unknown}")

    mnemonics = {x: n for n, x in enumerate(dict.fromkeys(x[0] for x in instructions))}
    code = []
    for mnemonic, guard, negated, operands in instructions:
        code += [mnemonics[mnemonic], registers.get(guard, -1), negated, len(operands)]
        code += [registers[x] if type(x) is str else x for x in operands]
    return Kernel(
        list(mnemonics),
        code,
        [line for _, line in statements],
        list(constants.values()),
        len(registers),
        list(parameters.values()),
        parameter_bytes,
        static_bytes,
        (int(cluster[1]), int(cluster[2])) if cluster else (1, 1),
    )

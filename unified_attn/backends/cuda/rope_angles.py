"""The host's side of `cuda/rope_angles.cuh`."""

import math
from typing import Any

from ...angles import turns_of_base
from ...problems import SCALAR, NormedRopeProblem, RopeProblem, Spec, dense_strides
from .builder import PlanBuilder
from .packets import packet_width, strides_of
from .plan import View
from .structs import Argument, Array, Struct, strided

BASE_PAIRS = 128  # half of the 4 KB that a launch can carry
# A thread's packets, one or two from each head, share their angles. 2 reach 0.78 of a copy, 4 reach 0.98, 8 no more.
_PACKETS_IN_FLIGHT = 4

ANGLES = Struct(
    "Angles",
    cos=strided("Source"),
    sin=strided("Source"),
    freqs="const void*",  # radians of type Source, or Turns when that is i64
    positions="const i64*",
    offsets="const i64*",
    **dict.fromkeys(("offset", "position_batch_stride", "table_rows"), "i64"),
    fractions="i64",  # where those of the positions start, after their whole parts
    log2_ratio="double",  # of one pair's frequency to that of the pair before it, where they come from `base`
    pairs="int",
)
_TURNS, _NO_TURNS = Array("i64", 2 * BASE_PAIRS), Array("i64", 2)


class Chunking:
    """How a head's vector falls into chunks. The names are those of the kernels."""

    def __init__(self, problem: RopeProblem | NormedRopeProblem, dy: Spec | None = None) -> None:
        self.problem, specs = problem, problem.operands
        shape, pairs = specs.x.shape, problem.rotary_dim // 2
        self.destination: Spec = specs.out or Spec(shape, problem.dtype, dense_strides(shape, problem.token_major))
        rotated = problem.rotary_dim if problem.interleaved else pairs
        self.width: int = math.gcd(packet_width(specs.x, dy, self.destination), shape[-1], rotated)
        self.packets = 1 if problem.interleaved and self.width > 1 else 2
        self.pairs = self.packets * self.width // 2
        self.turning = pairs // self.pairs  # chunks
        self.source: Spec | None = specs.cos or specs.freqs  # of the angles. None is `base`
        self.has_head_tables = specs.cos is not None and specs.cos.shape[1] > 1
        self.heads = 1 if self.has_head_tables else _PACKETS_IN_FLIGHT // self.packets

    def constants(self) -> dict[str, Any]:
        specs = self.problem.operands
        return {
            "Element": self.problem.dtype,
            "Source": self.source.dtype if self.source else "int64",
            "TABLES": specs.cos is not None,
            "HEAD_TABLES": self.has_head_tables,
            "TABLE_WIDTH": math.gcd(packet_width(specs.cos, specs.sin), self.pairs) if specs.cos else 1,
            "PICKS": specs.cos is not None and specs.offset is not None,
            "FREQS": specs.freqs is not None,
            "FRACTIONAL": self.problem.is_fractional,
            "BASE_PAIRS": 1 if self.source else BASE_PAIRS,
            "INTERLEAVED": self.problem.interleaved,
            "WIDTH": self.width,
        }

    def angles(self, builder: PlanBuilder) -> dict[str, Any]:
        specs, pairs = self.problem.operands, self.problem.rotary_dim // 2
        tables = ("cos", "sin") if specs.cos else ()
        return {
            **{name: View(builder.operand(name), strides_of(getattr(specs, name))) for name in tables},
            "freqs": builder.operand("freqs"),
            "positions": builder.operand("positions"),
            "offset" if specs.offset is SCALAR else "offsets": builder.operand("offset"),
            "position_batch_stride": strides_of(specs.positions)[-2] if specs.positions else 0,
            "table_rows": specs.cos.shape[2] if specs.cos else 0,
            "fractions": strides_of(specs.positions)[0] if self.problem.is_fractional else 0,
            "log2_ratio": -math.log2(self.problem.base) / pairs,
            "pairs": pairs,
        }

    def base_turns(self, first_pair: int = 0) -> Argument:
        """Of the pairs of one launch."""
        if self.source:
            return Argument(_NO_TURNS, None)
        turns = turns_of_base(self.problem.base, self.problem.rotary_dim)
        return Argument(_TURNS, turns[first_pair:][:BASE_PAIRS].tobytes())

"""The KV splits of a decoded sequence, which follow from its own keys, and how many of them a block takes."""

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ...tracing import search
from ..common.split_kv import SPLIT_GROUP
from .tiling import ForwardTiling, keeps_codes, key_bytes

BLOCKS_PER_SM = 2  # one loads while the other computes

_SATURATING_BYTES = 96 * 1024  # with so much under way, one block on each SM takes all that memory delivers
_BLOCK_BYTES_PER_US = 41_000  # that one block reads
_LEAST_WIDTH, _LEAST_LIGHT_WIDTH = 512, 330  # a narrower key takes it as long as one of so many bytes
_BLOCK_US, _MERGE_US = 1, 2  # what a block's start and end cost, and a second kernel
_WIDE_BLOCK_GBPS, _NARROW_BLOCK_GBPS = 46, 34  # of the memory's nominal bandwidth, that one block uses up


def split_for_decoding(problem: AttentionProblem, device: Device, tiling: ForwardTiling) -> ForwardTiling:
    """Short splits spread one sequence over the GPU, but in a large batch a block stops to merge after each."""
    if tiling.row_warps == 4:
        keys, eagerness = 256, 2
    elif problem.value_dim > 128:
        keys, eagerness = 256, 1
    elif keeps_codes(problem):
        keys, eagerness = 1024, 4
    else:
        keys, eagerness = 512, 2 if key_bytes(problem) > 256 else 1
    saturates = tiling.shared_bytes(problem) >= _SATURATING_BYTES and not keeps_codes(problem)
    room = device.sms * (1 if saturates else BLOCKS_PER_SM)
    most_splits = SPLIT_GROUP * max(room // (tiling.row_tiles(problem) * SPLIT_GROUP), 1)
    return tiling._replace(split_keys=keys, eagerness=eagerness, most_splits=most_splits)


@search
def _fastest_share(blocks: tuple[int, int], teams: int, splits: int, split_ns: int) -> int:
    """Splits to a team. Blocks run in waves of `room`, and fewer than `saturating` are no faster than so many."""
    room, saturating = blocks

    def cost(share: int) -> float:
        waves, rest = divmod(teams * ceil_div(splits, share), room)
        times = waves * max(room / saturating, 1) + (max(rest / saturating, 1) if rest else 0)
        return times * (min(share, splits) * split_ns / 1000 + _BLOCK_US) + _MERGE_US * (share < splits)

    return min((1, SPLIT_GROUP, max(splits, SPLIT_GROUP)), key=cost)


def decoded_share(problem: AttentionProblem, device: Device, tiling: ForwardTiling, splits: int) -> int:
    """A *light* block has few rows and dequantizes nothing, so it waits for memory alone."""
    width, is_light = key_bytes(problem), tiling.row_warps < 4 and not keeps_codes(problem)
    by_registers = max(512 // (tiling.registers or 256), BLOCKS_PER_SM + (is_light and width <= 256))
    resident = min(device.shared_bytes // tiling.shared_bytes(problem), by_registers)
    by_bandwidth = device.memory_gbps // (_WIDE_BLOCK_GBPS if width >= 512 else _NARROW_BLOCK_GBPS)
    saturating = max(min(by_bandwidth, 3 * device.sms // 2), device.sms // 2) if is_light else 3 * device.sms // 2
    split_keys = 64 * ceil_div(problem.reach, 64 * splits)
    split_ns = split_keys * (1000 * max(width, _LEAST_LIGHT_WIDTH if is_light else _LEAST_WIDTH) // _BLOCK_BYTES_PER_US)
    teams = problem.batch * tiling.row_tiles(problem)
    share = _fastest_share((resident * device.sms, max(saturating, 1)), teams, splits, split_ns)
    return tiling.most_splits if share > SPLIT_GROUP else share

// Before the main kernels: the table of runs by which tile walks skip what a sparse mask hides (common/block_mask.cuh).
//
// A warp writes one row of the table, from its end, 32 cells at a time. The rows by queries come first, and then those
// by keys, if they are wanted.
#include "attention/common/block_mask.cuh"
#include "core/threads.cuh"

struct Cell {
  bool shows_any, shows_all;

  // Over the `together` heads of a group, for kernels that take those in one tile.
  static INLINE Cell of(const BlockMask& mask, i64 head, int together, int i, int j) {
    auto blocks = [](const Divisor& size, int first, int count) {
      return int2{int(size.quotient(first)), min(int(size.quotient(first + CELL - 1)) + 1, count)};
    };
    const int2 rows = blocks(mask.block_queries, i, mask.rows), columns = blocks(mask.block_keys, j, mask.columns);
    Cell cell{false, true};
    for (int member = 0; member < together; ++member)
      for (int row = rows.x; row < rows.y; ++row)
        for (int column = columns.x; column < columns.y; ++column) {
          const int entry = mask.entry(head - u32(head) % together + member, row, column);
          cell = {cell.shows_any || entry > 0, cell.shows_all && entry > 0 && !mask.has_bits(entry)};
        }
    return cell;
  }
};

// The cells from a lane's own on for which `holds`. `beyond` has that count for the cell after the warp's last.
INLINE int run_from_own_cell(bool holds, int& beyond) {
  const u32 ends = __ballot_sync(ALL_LANES, !holds) >> lane_index();
  const int run = min(ends ? __ffs(ends) - 1 : 32 - lane_index() + beyond, LONGEST_RUN);
  beyond = from_first_lane(run);
  return run;
}

KERNEL __launch_bounds__(THREADS) find_runs(const __grid_constant__ BlockMask mask, int together) {
  wait_for_earlier_grid();
  let_next_grid_start();
  const i64 heads = i64(mask.batch) * mask.heads, warp = i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  const bool by_keys = warp >= heads * mask.query_cells;
  const i64 number = by_keys ? warp - heads * mask.query_cells : warp;
  const int rows = by_keys ? mask.key_cells : mask.query_cells, length = by_keys ? mask.query_cells : mask.key_cells;
  Run* table = by_keys ? mask.table_by_keys : mask.table;
  if (!table || number >= heads * rows) return;

  const int own = number % rows * CELL;
  int hidden_beyond = LONGEST_RUN, visible_beyond = 0, visits = 0;
  for (int first = (length - 1) / 32 * 32; first >= 0; first -= 32) {
    const int index = first + lane_index(), other = index * CELL;
    Cell cell{};
    if (index < length) cell = Cell::of(mask, number / rows, together, by_keys ? other : own, by_keys ? own : other);
    const int hidden = run_from_own_cell(!cell.shows_any, hidden_beyond);
    const int visible = run_from_own_cell(cell.shows_all, visible_beyond);
    if (index < length) table[number * length + index] = visible - hidden;
    visits += __popc(__ballot_sync(ALL_LANES, cell.shows_any));
  }
  if (lane_index() == 0) (by_keys ? mask.visits_by_keys : mask.visits)[number] = visits;
}

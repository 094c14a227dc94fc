// Judges every access to device, constant and threadgroup memory.
//
// A shader never sees real addresses. Those it gets hold the number of a region in their top 16 bits and start in the
// middle of the rest, so no index can stray from one buffer into another. Each element of a writable region has a
// shadow cell that remembers its last write and read; two accesses race unless a suitable clock ticked between them.
#pragma once

namespace standin {

enum Space { kDevice = 1, kConstant = 2, kThreadgroup = 3 };

struct Buffer {
  const char* name;
  char* data;       // the first element
  long begin, end;  // the bytes around `data` that may be touched; a view with negative strides has some before it
  long offset;      // of `data` in its allocation, which on a Mac starts on a page
  int item_bytes, space, writable, initialised;
};

struct Mark {
  static constexpr ushort kSeveralLanes = 1024;  // added to a thread: it and others of its SIMD group
  static constexpr ushort kSeveralSimdGroups = 0xffff;
  static constexpr uint kSeveralThreadgroups = ~0u;

  uint threadgroup;  // 0 before any access
  uint threadgroup_clock, simdgroup_clock;
  ushort thread, line;

  static Mark now(Clock clock, int line) {
    const uint thread = current->index;
    return {threadgroup_number, threadgroup_clocks[clock], simdgroups[thread / 32].clocks[clock], ushort(thread),
            ushort(line)};
  }

  bool same_simdgroup(const Mark& other) const {
    return thread != kSeveralSimdGroups && thread % kSeveralLanes / 32 == other.thread / 32;
  }

  bool happened_before(const Mark& later) const {
    if (threadgroup != later.threadgroup) return threadgroup == 0;
    return threadgroup_clock != later.threadgroup_clock || thread == later.thread ||
           (same_simdgroup(later) && simdgroup_clock != later.simdgroup_clock);
  }

  // Makes this read stand for an unordered earlier one too.
  void absorb(const Mark& earlier) {
    thread = earlier.same_simdgroup(*this) ? thread + kSeveralLanes : kSeveralSimdGroups;
    if (earlier.threadgroup != threadgroup) threadgroup = kSeveralThreadgroups;
  }
};

struct Cell {
  Mark write, read;
  bool is_atomic;
};

struct Region : Buffer {
  Cell* cells;
  int variable;  // which threadgroup variable this is
  long bytes_read;
};

constexpr int kMaxRegions = 96;
constexpr ulong kThreadgroupBytes = 32 * 1024;
constexpr long kMiddle = 1l << 47;

Region regions[kMaxRegions];
int region_count;
alignas(64) char threadgroup_memory[kThreadgroupBytes];
ulong threadgroup_bytes_used;

ulong address_of(int region) { return (ulong(region + 1) << 48) + kMiddle + regions[region].offset; }

ulong add_region(const Buffer& buffer, int variable = -1) {
  const ulong items = (buffer.end - buffer.begin) / buffer.item_bytes;
  regions[region_count] = {buffer, buffer.writable ? (Cell*)calloc(items + 1, sizeof(Cell)) : nullptr, variable};
  return address_of(region_count++);
}

ulong threadgroup_variable(int id, ulong bytes, int item_bytes, const char* name) {
  for (int i = region_count - 1; i >= 0 && regions[i].space == kThreadgroup; --i)
    if (regions[i].variable == id) return address_of(i);
  char* data = threadgroup_memory + threadgroup_bytes_used;
  threadgroup_bytes_used += (bytes + 15) & ~15ul;
  if (threadgroup_bytes_used > kThreadgroupBytes || region_count == kMaxRegions)
    fail({name, 0}, "threadgroup memory: %lu bytes, and the limit is %lu", threadgroup_bytes_used, kThreadgroupBytes);
  return add_region({name, data, 0, long(bytes), 0, item_bytes, kThreadgroup, true, false}, id);
}

[[gnu::always_inline]] void check_order(Region& region, long offset, long bytes, bool write, Site site) {
  const bool shared = region.space == kThreadgroup;
  const Mark fenced = Mark::now(shared ? kThreadgroupFence : kDeviceFence, site.line);
  const Mark met = Mark::now(kAnyMeeting, site.line);
  const int shift = __builtin_ctz(region.item_bytes);
  for (long i = (offset - region.begin) >> shift; i <= (offset - region.begin + bytes - 1) >> shift; ++i) {
    Cell& cell = region.cells[i];
    if (shared && cell.write.threadgroup != threadgroup_number) cell = {};  // left by an earlier threadgroup
    if (cell.is_atomic) fail(site, "race on byte %ld of %s: it is also updated atomically", i << shift, region.name);
    if (!cell.write.happened_before(fenced))
      fail(site, "race on byte %ld of %s: no barrier since the write at line %d", i << shift, region.name,
           cell.write.line);
    if (write) {
      if (!cell.read.happened_before(met))
        fail(site, "race on byte %ld of %s: no barrier since the read at line %d", i << shift, region.name,
             cell.read.line);
      cell = {fenced, {}};
    } else {
      if (!cell.write.threadgroup && !region.initialised)
        fail(site, "uninitialised read of byte %ld of %s", i << shift, region.name);
      Mark read = met;
      if (!cell.read.happened_before(met)) read.absorb(cell.read);
      cell.read = read;
    }
  }
}

// The region that an access lies in, if it is aligned and within bounds.
[[gnu::always_inline]] int region_of(ulong address, long bytes, ulong alignment, Site site) {
  const int index = int(address >> 48) - 1;
  if (index < 0 || index >= region_count) fail(site, "out of bounds: %s", "a null or wild pointer");
  Region& region = regions[index];
  const long offset = address - address_of(index);
  if (offset < region.begin || offset + bytes > region.end)
    fail(site, "out of bounds: byte %ld of %s, which ends at %ld", offset, region.name, region.end);
  if (address & (alignment - 1))
    fail(site, "misaligned: byte %ld of %s, taken to be a multiple of %lu", offset, region.name, alignment);
  return index;
}

// The real address behind one of the shader's, if the access is sound.
[[gnu::always_inline]] char* translate(ulong address, long bytes, ulong alignment, bool write, Site site) {
  const int index = region_of(address, bytes, alignment, site);
  Region& region = regions[index];
  const long offset = address - address_of(index);
  if (region.writable)
    check_order(region, offset, bytes, write, site);
  else if (write)
    fail(site, "write to the input %s", region.name);
  if (!write) region.bytes_read += bytes;
  return region.data + offset;
}

// A word that a dispatch updates atomically must have a value beforehand, and be accessed in no other way.
char* translate_atomic(ulong address, Site site) {
  const int index = region_of(address, 4, 4, site);
  Region& region = regions[index];
  const long offset = address - address_of(index);
  if (!region.writable) fail(site, "write to the input %s", region.name);
  if (!region.initialised) fail(site, "uninitialised read of byte %ld of %s", offset, region.name);
  Cell& cell = region.cells[(offset - region.begin) / region.item_bytes];
  if (cell.write.threadgroup || cell.read.threadgroup)
    fail(site, "race on byte %ld of %s: it is also updated atomically", offset, region.name);
  cell.is_atomic = true;
  return region.data + offset;
}

// Forgets the regions of a dispatch, after a look at whether it filled its outputs.
void release_regions() {
  for (Region* region = regions; region < regions + region_count; ++region) {
    if (region->writable && !region->initialised && region->space == kDevice)
      for (long i = 0; i < (region->end - region->begin) / region->item_bytes && !*error; ++i)
        if (!region->cells[i].write.threadgroup)
          snprintf(error, sizeof error, "%s[%ld] was never written", region->name, i);
    free(region->cells);
  }
  region_count = 0;
  threadgroup_bytes_used = 0;
}

}  // namespace standin

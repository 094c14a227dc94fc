// Operands whose addresses and strides the planner could not know. Each has a spare array, and one that does not lie as
// the plan assumes is copied there first (move_arrays.cu).
#pragma once

namespace wrapper {

INLINE bool is_aligned_operand(const void* x) { return reinterpret_cast<u64>(x) % 16 == 0; }

// Of a dense operand.
INLINE u8* aligned_operand(u8* given, u8* spare) { return is_aligned_operand(given) ? given : spare; }

// An operand of four axes, whose rows are aligned vectors. Strides count elements, and are 0 along an axis of one.
struct Rows {
  static constexpr u64 STRIDE_LIMIT = 1 << 30;
  u8* data;
  i64 strides[3];
  int element_bytes;

  // `dense` are the strides of the spare. A broadcast operand does not fit: a tensor map notes whether its array is
  // large, and is encoded for those.
  static INLINE Rows of(u8* given, const i64* strides, u8* spare, const i64 (&dense)[3], int element_bytes) {
    Rows own{given, {}, element_bytes};
    bool fits = is_aligned_operand(given) & (strides[3] == 1);
    UNROLL for (int axis = 0; axis < 3; ++axis) {
      own.strides[axis] = dense[axis] ? strides[axis] : 0;
      fits &= !dense[axis] | (u64(strides[axis] - 1) < STRIDE_LIMIT - 1) & (strides[axis] * element_bytes % 16 == 0);
    }
    return fits ? own : Rows{spare, {dense[0], dense[1], dense[2]}, element_bytes};
  }
};

}  // namespace wrapper

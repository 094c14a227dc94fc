// The rows of q, k, v and their kin that belong to one head of one sequence.
#pragma once
#include "attention/common/sequence.cuh"

// From some token on. `count` may be more than a tile has, or negative.
template <class T> struct Rows {
  T* first;
  i64 stride;
  int count;

  INLINE T* operator[](int row) const { return first + row * stride; }
  INLINE Rows from_column(int column) const { return {first + column, stride, count}; }
  INLINE Rows from_row(int row) const { return {first + row * stride, stride, count - row}; }
  INLINE Rows only(int rows) const { return {first, stride, rows}; }
};

// Those that may be read.
template <class T> INLINE Rows<T> query_rows(const Sequence& sequence, const Strided<T>& x, int head, int i) {
  return {sequence.query_row(x, head, i), x.strides[2], sequence.q_len - i};
}
template <class T> INLINE Rows<T> key_rows(const Sequence& sequence, const Strided<T>& x, int head, int j) {
  return {sequence.key_row(x, head, j), x.strides[2], sequence.kv_len - j};
}

// Those that must be written.
template <class T> INLINE Rows<T> query_results(const Sequence& sequence, const Strided<T>& x, int head, int i) {
  return {sequence.query_row(x, head, i), x.strides[2], sequence.q_rows - i};
}
template <class T> INLINE Rows<T> key_results(const Sequence& sequence, const Strided<T>& x, int head, int j) {
  return {sequence.key_row(x, head, j), x.strides[2], sequence.kv_rows - j};
}

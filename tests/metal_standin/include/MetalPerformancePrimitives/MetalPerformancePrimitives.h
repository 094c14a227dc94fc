// Of Metal 4's tensor operations, the one that MLX's kernels for M5 use: a SIMD group's 16 x 32 x 16 product, whose
// operands and result are all cooperative tensors. Anything else is a compile error.
#pragma once

#include <metal_stdlib>

#define __metal_get_thread_index_in_simdgroup(type) ushort(standin_lane())

namespace metal {
struct execution_simdgroup {};
template <class T> using remove_addrspace_t = T;  // `thread` is no address space here
template <class T> using uniform = T;
template <class T> T make_uniform(T value) { return value; }
}  // namespace metal

namespace standin {

// A lane's share of a matrix. `Role` keeps the operands and the result from being mixed up.
template <class T, int Count, char Role> struct CooperativeTensor {
  using Element = T;
  T& operator[](int index) { return own[index]; }
  T own[Count];
};

template <class T> constexpr bool is_operand = __is_same(T, float) || __is_same(T, half) || __is_same(T, bfloat);

}  // namespace standin

namespace mpp {
namespace tensor_ops {

// Metal takes it as a template argument, which C++14 allows only of a number.
struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_left, bool transpose_right, bool relaxed, mode how)
      : is_known(m == 16 && n == 32 && k == 16 && !transpose_left && relaxed && how == mode::multiply_accumulate),
        transposes_right(transpose_right) {}
  constexpr operator int() const { return is_known ? transposes_right : -1; }
  bool is_known, transposes_right;
};

template <int Descriptor, class Scope> struct matmul2d {
  static_assert(Descriptor >= 0 && __is_same(Scope, metal::execution_simdgroup), "the stand-in lacks this matmul2d");
  template <class T> using Left = standin::CooperativeTensor<T, 8, 'a'>;
  template <class T> using Right = standin::CooperativeTensor<T, 16, 'b'>;
  using Sum = standin::CooperativeTensor<float, 16, 'c'>;

  template <class A, class B, class C> Left<A> get_left_input_cooperative_tensor() const { return unset<Left<A>>(); }
  template <class A, class B, class C> Right<B> get_right_input_cooperative_tensor() const { return unset<Right<B>>(); }
  template <class L, class R, class C> Sum get_destination_cooperative_tensor() const {
    static_assert(standin::is_operand<typename L::Element> && standin::is_operand<typename R::Element> &&
                      __is_same(C, float),
                  "the stand-in multiplies float, half and bfloat into float");
    return unset<Sum>();
  }

  template <class A, class B> void run(Left<A>& left, Right<B>& right, Sum& sum, STANDIN_SITE) const {
    standin::TensorOperands operands = {{}, {}, sum.own, Descriptor == 1};
    for (int i = 0; i < 8; ++i) operands.left[i] = relaxed(float(left[i]));
    for (int i = 0; i < 16; ++i) operands.right[i] = relaxed(float(right[i]));
    standin_tensor_multiply(&operands, site);
  }

 private:
  template <class Tensor> static Tensor unset() {
    Tensor tensor;
    __builtin_memset(&tensor, 255, sizeof tensor);  // NaN
    return tensor;
  }

  // An M5 keeps about 11 significant bits of a float. Cutting the others off is the worst way to do that.
  static float relaxed(float x) { return x != x ? x : as_type<float>(as_type<uint>(x) & 0xffffe000u); }
};

}  // namespace tensor_ops
}  // namespace mpp

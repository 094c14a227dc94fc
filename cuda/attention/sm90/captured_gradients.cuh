// The gradients of the arrays that `score_mod` reads, which the dQ kernel sums as it goes. In other kernels, and
// without such arrays, this compiles to nothing.
#pragma once
#include "attention/common/score_function.cuh"
#include "attention/sm90/block.cuh"

#ifdef SCORE_MOD_TERMS
#include "attention/passes/captured_exact_sums.cuh"
#include "attention/passes/captured_terms.cuh"

// Of a warp, for one piece of work.
struct CapturedGradients {
  struct Shared { WarpLines of_warp[CONSUMER_WARPS]; };
  HeldTerms held[LOADS];

  // For 16 queries from i and a step from key j. The `dlogits` are those of `FinalWeights`.
  template <int LOAD = 0>
  INLINE void add(Shared& shared, const ScoreFunction& function, const Fragment<STEP>& products,
                  const Fragment<STEP>& dlogits, int i, int j) {
    const Params& p = function.head.p;
    const Sequence& sequence = function.head.sequence;
    const int rows = min(sequence.q_len, sequence.q_rows) - i;
    const ExactAdder adder = adder_of<LOAD>(p);
    FragmentTerms<LOAD, STEP>{function, products, dlogits, i, j, rows, function.weight_factor(p)}.add_to(
        adder, shared.of_warp[threadIdx.x / 32 - 4]);
    if constexpr (LOAD + 1 < LOADS) add<LOAD + 1>(shared, function, products, dlogits, i, j);
  }

  template <int LOAD = 0> INLINE void finish(const Params& p) {
    adder_of<LOAD>(p).finish();
    if constexpr (LOAD + 1 < LOADS) finish<LOAD + 1>(p);
  }

  template <int LOAD> INLINE ExactAdder adder_of(const Params& p) {
    return {{p.score_mod->exact_sums<LOAD>()}, held[LOAD]};
  }
};

#else

struct CapturedGradients {
  struct Shared {};
  INLINE void add(const auto&...) {}
  INLINE void finish(const Params&) {}
};

#endif

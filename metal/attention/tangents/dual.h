// A value with its tangent, and which tangents a call has. One that is missing is zero, and its products are left out.
#pragma once

#include "attention/common/sequence.h"

namespace ua {

constant constexpr bool kProductsMove = kTq || kTk;
constant constexpr bool kWeightsMove = kProductsMove || kTbias || kTslopes || kTsinks || kTcaptured;

template <class Value>
struct Dual {
  Value value, tangent;
};

// Up to `end`, or none of them if the tangent is missing. Its view is then a null one, of floats.
template <int Dim, class Element>
UA_INLINE Tokens<Dim> tangent_tokens(bool is_given, View<const Element> x, int batch, int head, int first, int end) {
  if (!is_given) return {nullptr, 0, 1, 0};
  const View<const T> typed = {(const device T*)x.data, {x.strides[0], x.strides[1], x.strides[2], x.strides[3]}};
  return Tokens<Dim>::of(typed, batch, head, first, end);
}

UA_INLINE Dual<Tokens<kHeadDim>> dual_queries(const thread Arguments& args, Head head, int end) {
  const Sequence sequence = head.sequence;
  return {head.tokens<kHeadDim>(args.q, end),
          tangent_tokens<kHeadDim>(kTq, args.tq, sequence.batch(), head.index, sequence.q_start, end)};
}

UA_INLINE Dual<Operand<kHeadDim>> dual_query(const thread Arguments& args, Head head, int query, Lane lane) {
  const Dual<Tokens<kHeadDim>> q = dual_queries(args, head, head.sequence.q_len);
  return {Operand<kHeadDim>::load(q.value.token(query), lane), Operand<kHeadDim>::load(q.tangent.token(query), lane)};
}

// A sink of -inf has no weight even in a row that sees no key, so its tangent moves nothing.
UA_INLINE Dual<float> dual_sink(const thread Arguments& args, Head head) {
  const float sink = head.sink(args);
  return {sink, kTsinks && sink != -INFINITY ? args.tsinks[head.index] : 0.0f};
}

}  // namespace ua

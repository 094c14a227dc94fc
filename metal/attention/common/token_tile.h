// A tile of kTileColumns tokens and its two products with a SIMD group's rows, on whichever path the host chose:
//
//   load(tokens)                         takes the next tile
//   dot(operand)                         the lane's row times each token: q kᵀ, dout vᵀ, or their transposes
//   accumulate(total, weights, rescale)  total = total * rescale + the tokens, weighted
#pragma once

#include "attention/simdgroup/matrix_tile.h"
#include "attention/simt/plain_tile.h"

namespace ua {

template <int Dim>
using TileMemory = conditional_t<kMatrix, MatrixTileMemory<Dim>, PlainTileMemory>;

template <int Dim, class Source>
using TokenTile = conditional_t<kMatrix, MatrixTile<Dim, Source>, PlainTile<Dim, Source>>;

}  // namespace ua

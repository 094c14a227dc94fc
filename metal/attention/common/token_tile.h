// A tile of kTileColumns tokens and its two products with a SIMD group's rows. The host picks the file of a path as
// TILE_PRODUCTS, which defines `TileMemory` and `TokenTile`:
//
//   load(tokens)                         takes the next tile
//   dot(operand)                         the lane's row times each token: q kᵀ, dout vᵀ, or their transposes
//   accumulate(total, weights, rescale)  total = total * rescale + the tokens, weighted
//
// A path may deal rows to its lanes in its own way while it multiplies. So an operand passes through `for_products`
// before its first `dot`, and a total through `end_products` after its last `accumulate`. All lanes must call both.
// It may also round the weights, except in `accumulate_unrounded`, which is for sums that cancel.
#pragma once

#include TILE_PRODUCTS

// Chooses the tiles and splits of a product with many rows, and lays out shared memory for them.
#pragma once

#include "device/launch_shape.cuh"
#include "gemv/many_rows/call.cuh"

namespace decodeops::gemv {

constexpr int kTileWidths[] = {16, 32, 48, 64, 80, 96, 128};

// What a plan needs to know of a format.
struct TileFacts {
  int weight_bits, operand_bytes;
  enum class Scales { none, groups, blocks } scales = Scales::none;
  uint32_t widths = 0;  // A bit for each of kTileWidths that it has on this device
  TileCost cost = {};
};

struct TileShape {
  int rows = 0, columns = 0;
  int splits = 1;
};

// With experts, `call.scheduler.columns` counts the pairs.
TileShape choose_tiles(const TileCall& call, const TileFacts& format, const DeviceFacts& device);

// Sets the call's scheduler and pipelines. A shape that does not fit gets no blocks.
LaunchShape lay_out(TileCall& call, const TileFacts& format, const TileShape& shape,
                    const DeviceFacts& device);

}  // namespace decodeops::gemv

// Takes a many-rows consumer's sums to the epilogue, and adds up those of a split tile on the way.
#pragma once

#include "gemv/many_rows/block.cuh"

namespace decodeops::gemv {

class TileOutputs : protected ManyRowsBlock {
 public:
  using ManyRowsBlock::ManyRowsBlock;

 protected:
  __device__ static void sync_consumers() { sync_group(kAllConsumers, blockDim.x - kWarpgroupThreads); }

  // What the epilogue needs to know of the consumer's rows, and of the tile's columns.
  __device__ void fill_tables(const Tile& tile, int consumer) const {
    auto& own = at<ConsumerShared>(shared_pointer(consumer_shared(consumer)));
    const int thread = thread_afresh() % kWarpgroupThreads;
    // Different warps see to the two tables, unless the tile is wide.
    const int own_row = kWarpgroupThreads - 1 - thread, row = consumer * kWarpgroupRows + own_row;
    const bool has_affine = call_.has(kAffine) && own_row < kWarpgroupRows && row < tile.rows;
    const PendingAffine affine =
        has_affine ? PendingAffine(call_, tile.matrix, tile.first_row + row) : PendingAffine();
    if (thread < tile.columns) {
      const int column = tile.first_column + thread;
      const float x_scale =
          call_.has(kXRowScales) ? element_at(call_.x_scales, tile.x_matrix, x_row(column), 0) : 1;
      own.columns[thread] = {call_.has(kExperts) ? call_.sorted_pairs[column] : column >> call_.terms_log2,
                             x_scale};
    }
    if (has_affine) own.affines[own_row % 8 / 2][own_row / 8][own_row % 2] = affine.get(call_);
  }

  // Takes a consumer's sums through shared memory to the epilogue, where a thread has 8 rows of one column.
  //
  // This is also split-K's fix-up. A split tile is a block's last, so all of its sums fit in place of the
  // stages. The blocks of the cluster take turns at its columns, and add up their parts in the order of K.
  template <bool kIsSplit, OutputKind kKind, int kN8>
  __device__ void finish(const float (&sums)[kN8][4], const Tile& tile, int consumer) const {
    constexpr int kMostColumns = 8 * kN8;
    constexpr int kUnrolled = kIsSplit || kKind == OutputKind::any ? 1 : kMostColumns / kStagedColumns;
    const int terms_log2 = kKind == OutputKind::any ? call_.terms_log2 : 0;
    const uint32_t thread = thread_afresh() % kWarpgroupThreads;
    const auto& own = at<ConsumerShared>(shared_pointer(consumer_shared(consumer)));
    const SharedAddress staged = kIsSplit
                                     ? first_stage_ + consumer * scheduler_.tile_columns * kStagedColumnBytes
                                     : shared_address(own.sums);
    SharedAddress halves[2];
    for (int half = 0; half < 2; ++half)
      halves[half] = staged + staged_offset(thread / kWarpSize * kWarpRows +
                                                call_.row_of_quad(thread % kWarpSize / 4, half),
                                            thread % 4 * 2);
    const auto stage = [&](int first, int place) {
#pragma unroll
      for (int i = 0; i < kStagedColumns / 2; ++i)
        store_shared(halves[i % 4 / 2] + (place + i / 4 * 8 + i % 2) * kStagedColumnBytes,
                     sums[first / 8 + i / 4][i % 4]);
    };
    const int row = thread % 8 * 8, first_row = consumer * kWarpgroupRows + row;
    const Outputs<8, kKind> outputs(call_, tile.x_matrix, tile.first_row + first_row, tile.rows - first_row);
    const int step = kIsSplit ? kStagedColumns * scheduler_.splits : kStagedColumns;
    const int first_column = (kIsSplit ? thread / 8 * scheduler_.splits + blockIdx.y : thread / 8)
                             << terms_log2;
    int column = first_column;
    const int end = first_row < tile.rows && column < step ? tile.columns : 0;

    if constexpr (kIsSplit) {
      sync_consumers();
#pragma unroll
      for (int first = 0; first < kMostColumns; first += kStagedColumns) {
        if (first < tile.columns) stage(first, first);
      }
      sync_cluster();
    } else {
      stage(0, 0);
      sync_group(1 + consumer, kWarpgroupThreads);
    }

#pragma unroll kUnrolled
    for (int first = step; kIsSplit || first <= kMostColumns; first += step, column += step) {
      const bool is_live = column < end;
      const ColumnFacts facts = own.columns[(kIsSplit || kKind == OutputKind::any) && !is_live ? 0 : column];
      typename Outputs<8, kKind>::Residual residual = {};
      if (is_live) residual = outputs.fetch_residual(call_, facts.out_row);
      float values[8] = {};
      if (is_live) {
        const uint32_t place = kIsSplit ? column : first_column;
        load_sums<kIsSplit>(values, staged + staged_offset(row, place));
#pragma unroll 1
        for (int term = 1; term < 1 << terms_log2; ++term) {
          float more[8];
          load_sums<kIsSplit>(more, staged + staged_offset(row, place + term));
          for (int i = 0; i < 8; ++i) values[i] += more[i];
        }
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
          float4 two = {call_.output_scale, 0, call_.output_scale, 0};
          if (call_.has(kAffine)) two = load_shared<float4>(shared_address(own.affines[i / 2][row / 8]));
          values[i] = Affine{two.x, two.y}(values[i] * facts.x_scale),
          values[i + 1] = Affine{two.z, two.w}(values[i + 1] * facts.x_scale);
        }
      }
      if constexpr (!kIsSplit) {
        sync_group(1 + consumer, kWarpgroupThreads);
#pragma unroll
        for (int next = kStagedColumns; next < kMostColumns; next += kStagedColumns) {
          if (next == first) stage(next, 0);
        }
      }
      if (is_live) outputs.write(call_, facts.out_row, values, residual);
      if (first >= tile.columns) return;
      if constexpr (!kIsSplit) sync_group(1 + consumer, kWarpgroupThreads);
    }
  }

 private:
  static constexpr int kAllConsumers = 5;  // A barrier's id, after those of each consumer

  __device__ SharedAddress consumer_shared(int consumer) const {
    return first_stage_ + call_.consumers_offset + consumer * sizeof(ConsumerShared);
  }

  // A column has the first four of every eight rows, and then the others, so that eight threads read a whole
  // line. The swizzle spreads a warp's stores over the banks.
  __device__ static uint32_t staged_offset(uint32_t row, uint32_t column) {
    const uint32_t half = row / 4 % 2;
    return column * kStagedColumnBytes + half * 128 + (row / 8 ^ (column & 6) ^ half) * 16 + row % 4 * 4;
  }

  template <bool kIsSplit>
  __device__ void load_sums(float (&values)[8], SharedAddress first) const {
    const SharedAddress halves[] = {first, first ^ (128 + 16)};
    if constexpr (kIsSplit) {
      constexpr int kAtOnce = 4;
      memset(values, 0, sizeof(values));
#pragma unroll 1
      for (int split = 0; split < scheduler_.splits; split += kAtOnce) {
        float4 parts[2 * kAtOnce] = {};
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i) {
          if (split + i / 2 < scheduler_.splits) parts[i] = load_from_block(halves[i % 2], split + i / 2);
        }
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i) add_quad(values, i % 2 * 4, parts[i]);
      }
    } else {
      const float4 quads[] = {load_shared<float4>(halves[0]), load_shared<float4>(halves[1])};
      memcpy(values, quads, sizeof(values));
    }
  }
};

}  // namespace decodeops::gemv

// Launches a product with many rows: the packing of x where it needs one, and then the mainloop.
#include <utility>

#include "gemv/many_rows/mainloop.cuh"
#include "gemv/many_rows/plan.cuh"
#include "gemv/pack.cuh"

namespace decodeops::gemv {
namespace {

// More columns go in passes, which bounds the scratch memory, and keeps counts of tiles far from overflow.
constexpr int kMostPackedColumns = 8192, kMostPlainColumns = 1 << 24;
constexpr int kWidthCount = std::size(kTileWidths);

template <class Format>
struct Tag {
  using Type = Format;
};

template <class Use>
void with_format(const Problem& problem, const Weights& weights, const DeviceFacts& device, Use use) {
  const auto with_operand = [&](auto operand) {
    using T = decltype(operand);
    if (weights.format == WeightFormat::plain) return use(Tag<PlainTile<T>>());
    if (weights.format == WeightFormat::fp4) return use(Tag<Fp4Tile<T>>());
    has_short_groups(weights.group_size, problem.k) ? use(Tag<Int4Tile<T, 32>>())
                                                    : use(Tag<Int4Tile<T, 128>>());
  };
  const DType x = problem.x.dtype;
  // fp16 holds any 8-bit or FP4 x exactly.
  if (weights.format != WeightFormat::bytes)
    return x == DType::bf16 || x == DType::f32 ? with_operand(bfloat16()) : with_operand(half());
  if (weights.dtype == DType::i8)
    return x == DType::i8 ? use(Tag<ByteTile<int8_t>>()) : use(Tag<WidenedTile<DType::i8>>());
  if (weights.dtype == DType::e5m2) return use(Tag<WidenedTile<DType::e5m2>>());
  x == DType::e4m3&& device.has_wgmma ? use(Tag<ByteTile<e4m3>>()) : use(Tag<WidenedTile<DType::e4m3>>());
}

template <class Format>
constexpr bool has_width(int columns) {
  return !Format::kIsRare || columns == 16 || (columns % 32 == 0 && columns < 128);
}

template <class Format>
TileFacts facts_of(const TileCall& call, const DeviceFacts& device) {
  using Scales = typename Format::Scales;
  TileFacts facts = {Format::kWeightBits, sizeof(typename Format::Operand)};
  facts.scales = std::is_same_v<Scales, GroupScales>   ? TileFacts::Scales::groups
                 : std::is_same_v<Scales, BlockScales> ? TileFacts::Scales::blocks
                                                       : TileFacts::Scales::none;
  for (int i = 0; i < kWidthCount; ++i)
    facts.widths |= (has_width<Format>(kTileWidths[i]) &&
                     (device.has_wgmma || runs_without_wgmma<Format>(kTileWidths[i])))
                    << i;
  facts.cost = Format::kCost;
  if (facts.scales == TileFacts::Scales::blocks && !call.scales_rows)
    facts.cost.by_column += BlockScales::kColumnCost;
  return facts;
}

template <class Format, int kIndex = 0>
void launch_mainloop(const MainloopCall& call, const LaunchShape& shape, const Gpu& gpu) {
  if constexpr (has_width<Format>(kTileWidths[kIndex])) {
    if (call.scheduler.tile_columns == kTileWidths[kIndex])
      return launch<many_rows_kernel<Format, kTileWidths[kIndex] / 8>>(gpu, shape, call);
  }
  if constexpr (kIndex + 1 < kWidthCount) launch_mainloop<Format, kIndex + 1>(call, shape, gpu);
}

// A product's launches, in one pass or several. They share one piece of scratch memory.
template <class Format>
class Launcher {
 public:
  // `pack` has the problem, and with experts the routing.
  Launcher(const PackCall& pack, const Weights& weights, Strided<const float, 1> input_scales, const Gpu& gpu)
      : pack_(pack), gpu_(gpu) {
    static_cast<Problem&>(call_) = pack;
    call_.sides = side_arrays(pack, weights);
    call_.output_scale = Format::kOutputScale;
    call_.columns_per_row_log2 = pack_.columns_per_row_log2 = pack.x.dtype == DType::f32 ? 2 : 0;
    call_.scales_rows = pack.has_byte_x() && !Format::kRescalesX && !pack.bytes.block_scales.data &&
                        !pack.bytes.changes_along_k();
    call_.pairs = pack.sorted.pairs, call_.input_scales = input_scales;
    call_.scheduler.is_stacked = pack.gated && call_.pairs;
  }

  void run() {
    const int rows = pack_.m * pack_.top_k.value;
    const int most_rows = (packs_x() ? kMostPackedColumns : kMostPlainColumns) >> call_.columns_per_row_log2;
    const int64_t passes = call_.pairs ? 1 : ceil_div<int64_t>(rows, most_rows);
    const int pass_rows = static_cast<int>(ceil_div<int64_t>(rows, passes));
    if (packs_x()) allocate(pass_rows);
    for (int left = rows; left > 0; left -= pass_rows) {
      run_pass(std::min(left, pass_rows));
      skip_rows(pass_rows);
    }
  }

 private:
  bool packs_x() const {
    return Format::kWeightBits != 8 * sizeof(typename Format::Operand) || pack_.norm_weight.data ||
           call_.pairs;
  }

  int x_matrices() const { return call_.pairs ? 1 : call_.batches; }

  void allocate(int rows) {
    const int64_t columns = int64_t{x_matrices()} * rows << call_.columns_per_row_log2;
    const int64_t x_bytes = columns * packed_row_bytes(call_.k);
    const int64_t tile_bytes =
        call_.pairs ? sizeof(ExpertTiles) + (call_.batches + rows / kTileWidths[0]) * sizeof(ExpertTile) : 0;
    const int64_t scale_bytes =
        Format::kRescalesX ? columns * ceil_div(call_.k, kTileInputs) * sizeof(float) : 0;
    char* scratch = static_cast<char*>(gpu_.scratch(x_bytes + tile_bytes + scale_bytes));
    pack_.packed = reinterpret_cast<uint4*>(scratch);
    if (call_.pairs)
      call_.scheduler.experts = pack_.expert_tiles = reinterpret_cast<ExpertTiles*>(scratch + x_bytes);
    pack_.scales = reinterpret_cast<float*>(scratch + x_bytes + tile_bytes);
  }

  void run_pass(int rows) {
    const int columns = call_.scheduler.columns = rows << call_.columns_per_row_log2;
    const TileFacts format = facts_of<Format>(call_, gpu_.device);
    const TileShape tiles = choose_tiles(call_, format, gpu_.device);
    const LaunchShape shape = lay_out(call_, format, tiles, gpu_.device);

    const auto x_rows = in_bytes(call_.x);
    TiledMatrices x = {x_rows.data,
                       x_rows.stride[1],
                       x_rows.stride[0],
                       call_.k * format.operand_bytes,
                       columns,
                       x_matrices(),
                       128,
                       call_.scheduler.column_step};
    if constexpr (sizeof(typename Format::Operand) == 2) {
      if (packs_x()) {
        pack_.m = rows, pack_.tile_columns = tiles.columns;
        pack_x<Format>(pack_, rows, gpu_);
        const int k_tiles = call_.scheduler.k_tiles;
        x.data = pack_.packed, x.row_stride = x.row_bytes = static_cast<int>(packed_row_bytes(call_.k));
        x.matrix_stride = columns * x.row_stride;
        if (Format::kRescalesX)
          call_.bytes.x_scales = {pack_.scales, {int64_t{columns} * k_tiles, k_tiles, 1}};
        call_.follows_packing = !call_.pairs;  // With experts it also writes the list of tiles
      }
    }
    call_.x_tiles = tensor_map(x, gpu_.device);
    call_.weight_tiles = tensor_map(
        {call_.weight.data, call_.weight.stride[1], call_.weight.stride[0], call_.k / 8 * Format::kWeightBits,
         call_.n, call_.batches, Format::kRowBytes, call_.scheduler.part_rows},
        gpu_.device);
    launch_mainloop<Format>(call_, shape, gpu_);
  }

  void skip_rows(int rows) {
    call_.x.data = pack_.x.data = row_at(pack_.x, 0, rows);
    call_.out.data = row_at(call_.out, 0, rows);
    if (pack_.x_scales.data) pack_.x_scales.data += rows * pack_.x_scales.stride[1];
    if (pack_.bytes.x_scales.data) pack_.bytes.x_scales.data += rows * pack_.bytes.x_scales.stride[1];
    call_.bytes.x_scales = pack_.bytes.x_scales;
    if (Floats& residual = call_.residual; residual.data)
      residual.data = static_cast<const char*>(residual.data) +
                      rows * call_.residual_row_stride * bytes_of(residual.dtype);
  }

  PackCall pack_;
  MainloopCall call_ = {};
  const Gpu& gpu_;
};

void launch_product(const PackCall& pack, const Weights& weights, Strided<const float, 1> input_scales,
                    const Gpu& gpu) {
  with_format(pack, weights, gpu.device, [&](auto format) {
    Launcher<typename decltype(format)::Type>(pack, weights, input_scales, gpu).run();
  });
}

}  // namespace

void many_rows(const Problem& problem, const Weights& weights, const Gpu& gpu) {
  launch_product({problem}, weights, {}, gpu);
}

void many_rows(const Problem& problem, const Routing& routing, const SortedPairs& sorted,
               const Weights& weights, const Gpu& gpu) {
  PackCall pack = {problem};
  pack.sorted = sorted, pack.top_k = Divisor(routing.top_k), pack.kept_pairs = routing.kept_pairs;
  pack.constant_weights = false;  // Which experts are in use is known only once x is packed
  pack.out.stride[1] = problem.n >> problem.gated;
  if (const Rows<2>& scales = weights.scales; weights.format == WeightFormat::bytes)
    pack.bytes.block_scales = {static_cast<const float*>(scales.data),
                               {scales.stride[0], scales.stride[1], 1}};
  launch_product(pack, weights, routing.input_scales, gpu);
}

}  // namespace decodeops::gemv

// The many-rows mainloop over a paged cache, on the stream-K schedule: its kernel and its launcher.
#pragma once

#include "attention/many_rows/consumer.cuh"
#include "attention/many_rows/producer.cuh"
#include "attention/many_rows/transposed.cuh"
#include "attention/result.cuh"
#include "attention/row_finder.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {

struct ManyRowsCall : DecodeCall {
  MainloopLayout layout;
  bool reads_once = false;
  Divisor slots_per_page = Divisor(std::max(sparse_page_size, 1));
};

// A block serves one KV head, some of a piece's query rows, and one share of the batch's keys.
template <class Shape>
class PagedBlock {
  using Tiles = ScoredSteps<Shape::kKeys, !Shape::kIsLatent, !Shape::kWidensKeys>;

 public:
  // The mainloop's tiles follow it.
  struct alignas(1024) Shared {
    MainloopShared<Shape> mainloop;
    Plan<Shape::kIsTransposed> plan;  // Only a PV consumer has time to check a guess
  };

  __device__ PagedBlock(const ManyRowsCall& call, Shared& shared, Place place)
      : call_(call), shared_(shared), place_(place) {}

  __device__ void produce(int warp) const {
    Producer<Shape> producer(context_, warp, Shape::kIsLatent ? Shape::kHeadSize : call_.head_size,
                             call_.cache_is_aligned, call_.reads_once);
    shared_.mainloop.init(call_.layout, warp);
    if (threadIdx.x == 2 * kWarpSize) shared_.plan.init();
    if (warp == 1) warm_parameters(call_);
    shared_.plan.draw_up(call_, place_, false);
    shared_.plan.for_each_list(call_, place_, false,
                               [&](const WorkList& list, int first) { load(producer, list, first, warp); });
    if (warp == 0) write_unowned_tokens(call_, place_);
    producer.finish();
  }

  __device__ void widen(int warp) const {
    Widener<Shape> widener = {context_, warp};
    shared_.plan.draw_up(call_, place_, false);
    for_each_segment(false, [&](const Segment& segment, const WorkList&) {
      Steps steps = {call_, segment};
      for (bool is_first = true, is_last = false; !is_last; is_first = false, steps.next()) {
        is_last = steps.is_last();
        for_each_stage<Shape>(is_first, is_last, [&](int turn) { widener.widen_stage(turn); });
      }
    });
  }

  __device__ void consume(int warp) const {
    Consumer<Shape> consumer(context_, warp);
    score_segments(consumer, warp == 0, [&](const Segment& segment, const WorkList&, Tiles& tiles) {
      typename Consumer<Shape>::Result result;
      consumer.attend(tiles, result);
      if (consumer.first_row() >= uniform(rows_of(segment.request))) return;
      Target targets[2];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        targets[i] = close_row(segment, consumer.row(i), result.softmax[i], quad_lane() == 0);
      with_result_type(segment, [&](auto element) {
#pragma unroll
        for (int i = 0; i < 2; ++i) store_row<decltype(element)>(result.out, i, targets[i], call_.head_size);
      });
    });
  }

  __device__ void consume_keys(int warp) const {
    QkConsumer<Shape> consumer(context_, warp);
    score_segments(consumer, false, [&](const Segment& segment, const WorkList& list, Tiles& tiles) {
      consumer.attend(tiles, [&](Softmax softmax) {
        if (!uniform(shared_.plan.holds(list))) return Target();
        return close_row(segment, consumer.own_row(), softmax, consumer.owns_row());
      });
    });
  }

  __device__ void consume_values(int warp) const {
    PvConsumer<Shape> consumer(context_, warp);
    shared_.plan.draw_up(call_, place_, warp == 0);
    wait_for_prior_kernels();
    for_each_segment(warp == 0, [&](const Segment& segment, const WorkList&) {
      consumer.attend(Steps{call_, segment}, call_.head_size,
                      [&](auto store) { with_result_type(segment, store); });
    });
  }

 private:
  template <class Work>
  __device__ void for_each_segment(bool plans, Work work) const {
    shared_.plan.for_each_list(call_, place_, plans, [&](const WorkList& list, int) {
#pragma unroll 1
      for (int i = 0, count = uniform(list.count); i < count; ++i) work(list.segments[i], list);
    });
  }

  __device__ void load(Producer<Shape>& producer, const WorkList& list, int earlier_segments,
                       int warp) const {
    RowFinder<false> finder(call_, list, warp, producer.lane_key(warp));
    if (earlier_segments == 0) wait_for_prior_kernels();
    finder.fetch_page();
    const HeadCache keys(call_.k, place_.kv_head, Shape::kCacheBytes),
        values(call_.v, place_.kv_head, Shape::kCacheBytes);
#pragma unroll 1
    for (int i = 0; i < uniform(list.count); ++i) {
      // Where queries must wait for those of the segment before, the first keys go ahead of them.
      const int queries_turn = earlier_segments + i > 0 && call_.layout.query_stages == 1;
      Steps steps = {call_, list.segments[i]};
      bool is_done = false;
#pragma unroll 1
      for (int turn = 0; !is_done || turn <= queries_turn; ++turn) {
        if (turn == queries_turn) {
          const Request request = list.segments[i].request;
          producer.load_queries([&](int row) { return query_rows(request, row); });
          continue;
        }
        is_done = steps.is_last();
        if constexpr (Shape::kIsSparse) {
          load_listed(producer, finder);
        } else {
          const RowPair rows = finder.take([&](KeySlot slot) {
            return RowPair{keys.row(call_, slot, nullptr), values.row(call_, slot, nullptr)};
          });
          producer.load_tile(rows, turn == !queries_turn, is_done);
        }
        steps.next();
      }
    }
  }

  __device__ void load_listed(Producer<Shape>& producer, RowFinder<false>& finder) const {
    const auto next_row = [&](KeySlot = {}) {
      return HeadCache(call_.v, 0, call_.is_packed ? 1 : 2)
          .row(call_, finder.next_listed(call_.slots_per_page), nullptr);
    };
    // A producer that dequantises starts the next copies late, so it has their rows wait in L2.
    producer.load_listed(finder.take(next_row), call_.is_packed, [&] {
      const auto* row = reinterpret_cast<const char*>(next_row());
      for (int line = 0; row && line < 3; ++line) prefetch_line(row + 128 * (line + threadIdx.x % 8 / 4 * 3));
    });
  }

  __device__ RowPair query_rows(const Request& request, int row) const {
    const QueryRow query(call_, place_.kv_head, place_.first_row + row);
    const auto address = [&](const Rows<2>& rows) {
      constexpr DType kDType = Shape::kFp8Scores ? DType::e4m3 : DType::f16;  // Of the right size
      return reinterpret_cast<uintptr_t>(
          typed_row_at<kDType>(rows, request.q_begin + query.q_token, query.head));
    };
    return {address(call_.q_rope), address(call_.q) & -uint64_t{query.q_token < request.q_len}};
  }

  __device__ int rows_of(const Request& request) const {
    return min(call_.layout.rows, request.q_len * call_.group.value - place_.first_row);
  }

  // Sets the rows' rules for each segment, and calls attend(segment, list, tiles).
  template <class Attend>
  __device__ void score_segments(QueryUser<Shape>& consumer, bool plans, Attend attend) const {
    shared_.plan.draw_up(call_, place_, plans);
    wait_for_prior_kernels();
    const QueryRow query(call_, place_.kv_head, place_.first_row + consumer.own_row());
    const HeadTerms terms = load_head_terms(call_, place_.kv_head, query.head);
    if (consumer.owns_row()) static_cast<HeadTerms&>(shared_.mainloop.rules[consumer.own_row()]) = terms;
    for_each_segment(plans, [&](const Segment& segment, const WorkList& list) {
      RowRules& rules = shared_.mainloop.rules[consumer.own_row()];
      __syncwarp();
      if (consumer.owns_row()) {
        place_row<32>(rules, call_, segment.request,
                      call_.group.divide(place_.first_row + consumer.own_row()), segment.end_key());
      }
      if constexpr (Shape::kWidensKeys) {
        const float factor = consumer.fit_queries(rows_of(segment.request), call_.q.dtype == DType::bf16);
        if (consumer.owns_row()) rules.scale = terms.scale * factor;
      }
      __syncwarp();
      Tiles tiles = {{call_, segment}};
      attend(segment, list, tiles);
    });
  }

  // The thread that `reports` also writes the row's LSE, or its softmax if it is a partial result.
  __device__ Target close_row(const Segment& segment, int row, Softmax softmax, bool reports) const {
    const Request& request = segment.request;
    const QueryRow query(call_, place_.kv_head, place_.first_row + row);
    const bool exists = row < rows_of(request);
    if (request.is_broken) softmax.sum = NAN;
    if (uniform(segment.slot) != Segment::kWhole) {
      const uint64_t partial = uint32_t(call_.partial_row(segment.slot + query.q_token, query.head));
      if (reports && exists) call_.partial_softmax[partial] = softmax;
      float* const values = call_.partial_values + partial * uint32_t(call_.head_size);
      return {exists ? reinterpret_cast<char*>(values) : nullptr, 1};
    }
    const HeadTerms& terms = shared_.mainloop.rules[row];
    const ResultRow to(call_, request.q_begin + query.q_token, query.head);
    const float factor = softmax.close(terms.v_scale, terms.sink), log_sum = softmax.log_sum(call_.lse_base2);
    if (reports && exists && call_.lse.data) *to.lse = log_sum;
    return {exists ? to.values : nullptr, factor};
  }

  template <class Store>
  __device__ void with_result_type(const Segment& segment, Store store) const {
    if (uniform(segment.slot) != Segment::kWhole) return store(float());
    if (Shape::kCacheBytes == 1 && call_.out.dtype == DType::bf16) return store(bfloat16());
    store(typename Shape::Operand());
  }

  const ManyRowsCall& call_;
  Shared& shared_;
  const MainloopContext<Shape> context_ = {call_.layout, shared_.mainloop, shared_address(&shared_ + 1)};
  const Place place_;
};

// For each thread: at launch, and then in the producer, the first consumers, and the widener or PV consumers.
// What a block leaves is for merge_splits to wait in.
struct RegisterBudget {
  int at_launch, producer, first, second;
};

template <class Shape>
constexpr RegisterBudget register_budget() {
  if (!kIsHopper) return {Shape::kIsLatent ? 128 : Shape::kIsTransposed ? 168 : 255, 0, 0, 0};
  if (Shape::kIsLatent && Shape::kMaxRows == 16) return {104, 56, 136, 112};
  if (Shape::kIsLatent && Shape::kMaxRows == 32) return {112, 56, 136, 128};
  if (Shape::kIsLatent && (Shape::kMaxRows == 48 || Shape::kCacheBytes == 2)) return {128, 56, 136, 160};
  if (Shape::kIsLatent) return {128, 40, 120, 176};
  if (Shape::kIsTransposed)
    return Shape::kMaxRows < 64 ? RegisterBudget{112, 56, 168, 112} : RegisterBudget{136, 56, 200, 152};
  if (Shape::kMaxRows == 192)
    return Shape::kHasWidener ? RegisterBudget{96, 56, 128, 40} : RegisterBudget{128, 56, 152, 0};
  if (!Shape::kHasWidener) return {168, 56, 224, 0};
  return {128, 48, Shape::kMaxRows == kWarpgroupRows ? 248 : 216, 32};
}

template <class Shape>
__global__ void __maxnreg__(register_budget<Shape>().at_launch)
    many_rows_decode_kernel(const __grid_constant__ ManyRowsCall call) {
  constexpr RegisterBudget kBudget = register_budget<Shape>();
  if (Shape::kFp8Scores && !has_wgmma()) return;  // Never launched
  // Through a shuffle, or the compiler would read the address from a special register for every tile.
  auto& shared =
      at<typename PagedBlock<Shape>::Shared>(shared_pointer(uniform(shared_address(dynamic_shared()))));
  const int warp = warp_id(), second_warp = warp - 4 - 4 * (Shape::kIsTransposed ? 1 : call.layout.consumers);
  const PagedBlock<Shape> block(call, shared,
                                {int(blockIdx.x), int(blockIdx.y) * call.layout.rows, int(blockIdx.z)});
  if (warp < 4) {
    change_registers<kBudget.at_launch, kBudget.producer>();
    block.produce(warp);
  } else if ((Shape::kIsTransposed || (Shape::kHasWidener && has_wgmma())) && second_warp >= 0) {
    if constexpr (kBudget.second > 0) change_registers<kBudget.at_launch, kBudget.second>();
    if constexpr (Shape::kIsTransposed) block.consume_values(second_warp);
    if constexpr (Shape::kHasWidener) block.widen(second_warp);
  } else {
    change_registers<kBudget.at_launch, kBudget.first>();
    if constexpr (Shape::kIsTransposed) block.consume_keys(warp - 4);
    if constexpr (!Shape::kIsTransposed) block.consume(warp - 4);
  }
}

template <class Shape>
int spare_bytes(const MainloopLayout& layout, const DeviceFacts& device) {
  return device.max_shared_bytes - int{sizeof(typename PagedBlock<Shape>::Shared)} -
         layout.tile_bytes<Shape>();
}

// Takes as many rows as shared memory allows, and then spends it on stages.
template <class Shape>
void launch_shape(const DecodeCall& decode, const Gpu& gpu) {
  const DeviceFacts& device = gpu.device;
  ManyRowsCall call = {decode, {}};
  MainloopLayout& layout = call.layout;
  layout = {device.has_wgmma || Shape::kIsTransposed ? Shape::kMaxRows : kWarpgroupRows, 0, 1,
            Shape::kMinStages};
  while (spare_bytes<Shape>(layout, device) < 0 && layout.rows > kWarpRows) layout.rows /= 2;
  const int row_groups = plan_pieces(call, layout.rows);
  layout.rows = round_up(ceil_div(call.piece_tokens.value * call.group.value, row_groups), kWarpRows);
  layout.consumers = Shape::kPvConsumers + ceil_div(layout.rows, kWarpgroupRows);

  const auto add_stages = [&](int most) {
    layout.stages = std::min(most, layout.stages + spare_bytes<Shape>(layout, device) / Shape::kStageBytes);
  };
  add_stages(2 * Shape::kMinStages);
  if (spare_bytes<Shape>(layout, device) >= layout.query_bytes<Shape>()) layout.query_stages = 2;
  // More bytes in flight only lengthen memory's queues. FP8 stages are half empty until they are widened.
  constexpr int kUsefulBytes = (Shape::kHasWidener ? 192 : 96) * 1024;
  add_stages(std::clamp(kUsefulBytes / Shape::kStageBytes, 4, Shape::kMaxStages));

  call.reads_once = row_groups <= 2 && !call.has_pieces();
  call.step_tiles = Shape::kKeys / kTileKeys;
  call.grain_log2 = ceil_log2(call.step_tiles);  // A part of a step takes as long as all of it
  // Where every request is split, a higher cost between requests would make their parts unequal.
  const bool splits_all = int64_t{call.requests} * call.kv_heads * row_groups <= device.multiprocessors;
  call.segment_cost = (splits_all && !call.has_pieces()) || layout.rows <= 32 ? 1 : 2;
  plan_splits(call, call.kv_heads * row_groups, gpu);

  // Blocks that run together read the same or neighbouring bytes of the cache.
  const dim3 grid(call.kv_heads, row_groups, call.workers.value);
  const int warpgroups = 1 + layout.consumers + (Shape::kHasWidener && device.has_wgmma);
  const int shared_bytes = sizeof(typename PagedBlock<Shape>::Shared) + layout.tile_bytes<Shape>();
  launch<many_rows_decode_kernel<Shape>>(
      gpu, {grid, warpgroups * kWarpgroupThreads, std::max(shared_bytes, device.solitary_shared_bytes())},
      call);
  merge_splits(call, gpu);
}

// How many rows a block should take. With fewer, more blocks read each key, but there are fewer workers to
// leave partial results. That pays in a small call. The host knows no lengths, and takes those of a wide
// table to be 8192. Rows that only pad a block count too.
inline int64_t wanted_rows(const DecodeCall& call, const DeviceFacts& device) {
  const int64_t rows = call.query_rows(), bytes = bytes_of(call.k.dtype);
  const int64_t padded = int64_t{call.tokens} * call.q_heads * round_up<int64_t>(rows, 32) / rows;
  const int64_t scores = padded * std::min<int64_t>(call.longest_request(), 8192) / device.multiprocessors;
  const int64_t weight = !call.is_latent ? 12 / bytes : call.sparse_page_size ? 3 : bytes == 1 ? 6 : 4;
  return scores <= weight * 32 * 32 ? 16 : scores <= weight * 64 * 64 ? std::min<int64_t>(rows, 32) : rows;
}

template <class Cache, int kHeadSize, int kKeys, bool kFp8Scores, bool kLatent, bool kSparse = false>
void launch_transposed(DecodeCall& call, int64_t rows, const Gpu& gpu) {
  using Medium = TileShape<Cache, kHeadSize, kKeys, kFp8Scores, 32, kLatent, kSparse>;
  if (rows > 32 && gpu.device.has_wgmma) {
    if constexpr (kLatent && Medium::kWidensKeys) {  // Its time rises fastest with the rows
      if (ceil_div<int64_t>(rows, 48) == ceil_div<int64_t>(rows, 64))
        return launch_shape<TileShape<Cache, kHeadSize, kKeys, false, 48, true>>(call, gpu);
    }
    return launch_shape<TileShape<Cache, kHeadSize, kKeys, kFp8Scores, 64, kLatent, kSparse>>(call, gpu);
  }
  if (rows > 16 && spare_bytes<Medium>({32, 0, 1, 1}, gpu.device) >= 0)
    return launch_shape<Medium>(call, gpu);
  launch_shape<TileShape<Cache, kHeadSize, kKeys, kFp8Scores, 16, kLatent, kSparse>>(call, gpu);
}

template <class Cache, bool kFp8Scores>
void launch_many_rows(DecodeCall& call, const Gpu& gpu) {
  const int64_t rows = wanted_rows(call, gpu.device);
  if (call.is_latent && call.head_size == 512)
    return launch_transposed<Cache, 512, 64, kFp8Scores, true>(call, rows, gpu);
  if (call.is_latent) return launch_shape<TileShape<Cache, 256, 64, kFp8Scores, 32, true>>(call, gpu);
  if (call.head_size <= 64) return launch_shape<TileShape<Cache, 64, 128, kFp8Scores>>(call, gpu);
  if constexpr (!kFp8Scores) {
    if (call.head_size > 128) return launch_shape<TileShape<Cache, 256, 64>>(call, gpu);
  }
  // The transposed products give a row the same bits however many they take.
  if (rows <= 32 || call.batch_invariant)
    return launch_transposed<Cache, 128, 128 / sizeof(Cache), kFp8Scores, false>(call, rows, gpu);
  // A third consumer takes the rows that would leave another block half empty.
  if (gpu.device.has_wgmma && ((128 < rows && rows <= 192) || (256 < rows && rows <= 384)))
    return launch_shape<TileShape<Cache, 128, 64, kFp8Scores, 192>>(call, gpu);
  // Drafts wait for a 16-bit cache, and then short tiles let them start and finish sooner.
  if constexpr (sizeof(Cache) > 1) {
    if (rows <= 128) return launch_shape<TileShape<Cache, 128, 64>>(call, gpu);
  }
  launch_shape<TileShape<Cache, 128, 128, kFp8Scores>>(call, gpu);
}

}  // namespace decodeops::attention

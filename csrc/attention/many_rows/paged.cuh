// The many-rows mainloop over a paged cache, on the stream-K schedule: its kernel and its launcher.
#pragma once

#include <algorithm>

#include "attention/many_rows/consumer.cuh"
#include "attention/many_rows/producer.cuh"
#include "attention/plan.cuh"
#include "attention/row_finder.cuh"
#include "attention/splits.cuh"
#include "attention/unowned.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {

struct ManyRowsCall : DecodeCall {
  MainloopLayout layout;
  bool reads_once = false;
};

// Even a segment without keys has one step.
__device__ inline Turns every_step(const DecodeCall&, const Segment& segment, int) {
  return {segment.first_tile, max(segment.end_tile, segment.first_tile + 1)};
}

// A block serves one KV head, some of a piece's query rows, and one share of the batch's keys.
template <class Shape>
class PagedBlock {
 public:
  // The mainloop's tiles follow it.
  struct alignas(1024) Shared {
    MainloopShared<Shape> mainloop;
    Agenda agendas[2];
    PipelineBarriers<2> listed;
    Line line;  // Where the next agenda starts
  };

  __device__ PagedBlock(const ManyRowsCall& call, Shared& shared, int kv_head, int row_group, int worker)
      : call_(call),
        shared_(shared),
        context_{call.layout, shared.mainloop, shared_address(&shared + 1), call.k.dtype},
        kv_head_(kv_head),
        first_row_(row_group * call.layout.rows),
        worker_(worker) {}

  // The last warp also plans, while the others set up the mainloop.
  __device__ void produce(int warp) const {
    Producer<Shape> producer(context_, warp, call_.head_size, call_.cache_is_aligned, call_.reads_once);
    shared_.mainloop.init(call_.layout, warp);
    wait_for_inputs();
    bool has_begun = false;
    const auto list = [&](int stage, Barrier& full) {
      if (warp == 3) {
        Line line = has_begun ? shared_.line : Line::near_share(call_, worker_);
        shared_.agendas[stage].fill(call_, line, worker_, first_row_);
        if (lane_id() == 0) shared_.line = line;
      }
      full.arrive();
    };
    for_each_agenda([&](const Agenda& agenda) { load(producer, agenda, has_begun, warp), has_begun = true; },
                    [&](Pipeline<2> listed) { listed.produce(list); });
    if (warp == 0 && first_row_ == 0) write_unowned_tokens(call_, worker_, kv_head_);
    producer.finish();
  }

  __device__ void widen(int warp) const {
    Widener<Shape> widener(context_, warp);
    wait_for_inputs();
    for_each_segment([&](const Segment& segment) {
      Steps steps = {call_, segment};
      for (bool is_first = true, is_last = false; !is_last; is_first = false, steps.next()) {
        is_last = steps.is_last();
        for_each_stage<Shape>(is_first, is_last, [&](int turn) { widener.widen_stage(turn); });
      }
    });
  }

  template <bool kFollows>
  __device__ void consume(int warp) const {
    Consumer<Shape, kFollows> consumer(context_, warp);
    warm_parameters(call_);
    wait_for_inputs();
    float scale = 0;
    if constexpr (!kFollows) {
      const int row = consumer.first_row() + lane_id() % kWarpRows;
      const HeadTerms terms =
          load_head_terms(call_, kv_head_, QueryRow(call_, kv_head_, first_row_ + row).head);
      if (lane_id() < kWarpRows) static_cast<HeadTerms&>(shared_.mainloop.rules[row]) = terms;
      scale = terms.scale;
    }
    for_each_segment([&](const Segment& segment) { attend(consumer, segment, scale); });
  }

 private:
  template <class Work, class List>
  __device__ void for_each_agenda(Work work, List list) const {
#pragma unroll 1
    for (Pipeline<2> listed(shared_.listed, 2);; listed.release()) {
      list(listed);
      listed.wait_until_full();
      const Agenda& agenda = shared_.agendas[listed.stage()];
      work(agenda);
      if (uniform(agenda.is_last)) return;
    }
  }

  template <class Work>
  __device__ void for_each_segment(Work work) const {
    const auto work_through = [&](const Agenda& agenda) {
#pragma unroll 1
      for (int i = 0, count = uniform(agenda.count); i < count; ++i) work(agenda.segments[i]);
    };
    for_each_agenda(work_through, [](Pipeline<2>) {});
  }

  // A segment's steps, each a tile of the mainloop.
  struct Steps {
    const DecodeCall& call;
    const Segment& segment;
    int tile = uniform(segment.first_tile);
    const int end_tile = uniform(segment.end_tile);

    __device__ bool is_last() const { return tile_after(call, tile) >= end_tile; }
    __device__ void next() { tile = tile_after(call, tile); }
  };

  struct Tiles : Steps {
    RequestLogits<!Shape::kIsLatent> logits;

    template <class Scores>
    __device__ void to_logits(Scores& scores, const RowRules* rules) const {
      const int first = this->tile * kTileKeys;
      logits(
          scores, first, first + Shape::kKeys, [&](int i) -> const RowRules& { return rules[i % 4 / 2 * 8]; },
          2 * quad_lane(), [](int i) { return i / 4 * 8 + i % 2; });
    }
  };

  __device__ void load(Producer<Shape>& producer, const Agenda& agenda, bool has_begun, int warp) const {
    RowFinder<every_step> finder(call_, agenda, warp, producer.lane_key(warp));
    finder.fetch_page();
    const HeadCache keys(call_.k, kv_head_, Shape::kCacheBytes),
        values(call_.v, kv_head_, Shape::kCacheBytes);
#pragma unroll 1
    for (int i = 0, count = uniform(agenda.count); i < count; ++i) {
      // Where queries must wait for those of the segment before, the first keys go ahead of them.
      const int queries_turn = (has_begun || i > 0) && call_.layout.query_stages == 1;
      Steps steps = {call_, agenda.segments[i]};
      bool is_done = false;
#pragma unroll 1
      for (int turn = 0; !is_done || turn <= queries_turn; ++turn) {
        if (turn == queries_turn) {
          const Request request = agenda.segments[i].request;
          producer.load_queries([&](int row) { return query_rows(request, row); });
          continue;
        }
        const RowPair rows = finder.take([&](KeySlot slot) {
          return RowPair{keys.row(call_, slot, nullptr), values.row(call_, slot, nullptr)};
        });
        is_done = steps.is_last();
        producer.load_tile(rows, turn == !queries_turn, is_done);
        steps.next();
      }
    }
  }

  __device__ RowPair query_rows(const Request& request, int row) const {
    const QueryRow query(call_, kv_head_, first_row_ + row);
    const auto address = [&](const Rows<2>& rows) {
      constexpr DType kDType = Shape::kFp8Scores ? DType::e4m3 : DType::f16;  // Of the right size
      return reinterpret_cast<uintptr_t>(
          typed_row_at<kDType>(rows, request.q_begin + query.q_token, query.head));
    };
    return {address(call_.q_rope), address(call_.q) & -uint64_t{query.q_token < request.q_len}};
  }

  template <bool kFollows>
  __device__ void attend(Consumer<Shape, kFollows>& consumer, const Segment& segment, float scale) const {
    if constexpr (!kFollows) {
      const Request& request = segment.request;
      const int row = consumer.first_row() + lane_id() % kWarpRows;
      RowRules& rules = shared_.mainloop.rules[row];
      __syncwarp();
      if (lane_id() < kWarpRows)
        place_row<32>(rules, call_, request, call_.group.divide(first_row_ + row), segment.end_key());
      if constexpr (Shape::kCacheBytes == 1 && !Shape::kFp8Scores) {
        if (call_.q.dtype == DType::bf16)
          scale *=
              consumer.fit_queries(min(call_.layout.rows, request.q_len * call_.group.value - first_row_));
        if (lane_id() < kWarpRows) rules.scale = scale;
      }
      __syncwarp();
    }
    typename Consumer<Shape, kFollows>::Result result;
    Tiles tiles = {{call_, segment}, {call_, segment.request, segment.end_key()}};
    consumer.attend(tiles, result);
    write(consumer, segment, result);
  }

  template <bool kFollows, class Result>
  __device__ void write(const Consumer<Shape, kFollows>& consumer, const Segment& segment,
                        Result& result) const {
    const Request& request = segment.request;
    const int slot = uniform(segment.slot);
    if (first_row_ + consumer.first_row() >= uniform(request.q_len) * call_.group.value) return;
    QueryRow queries[2];
    bool exists[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      queries[i] = QueryRow(call_, kv_head_, first_row_ + consumer.row(i));
      exists[i] = (consumer.row(i) < call_.layout.rows) & (queries[i].q_token < request.q_len);
      if (request.is_broken) result.softmax[i].sum = NAN;
    }
    const bool writes_softmax = !kFollows && quad_lane() == 0;
    if (slot != Segment::kWhole) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint64_t partial = uint32_t(call_.partial_row(slot + queries[i].q_token, queries[i].head));
        if (writes_softmax && exists[i]) call_.partial_softmax[partial] = result.softmax[i];
        consumer.store(result, i, 1, call_.partial_values + partial * uint32_t(call_.head_size),
                       exists[i] ? call_.head_size : 0);
      }
      return;
    }
    float factors[2];
    char* rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const HeadTerms& terms = shared_.mainloop.rules[consumer.row(i)];
      const ResultRow to(call_, request.q_begin + queries[i].q_token, queries[i].head);
      factors[i] = result.softmax[i].close(terms.v_scale, terms.sink), rows[i] = to.values;
      const float log_sum = result.softmax[i].log_sum(call_.lse_base2);
      if (writes_softmax && exists[i] && call_.lse.data) *to.lse = log_sum;
    }
    const auto store = [&](auto element) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        consumer.store(result, i, factors[i], reinterpret_cast<decltype(element)*>(rows[i]),
                       exists[i] ? call_.head_size : 0);
    };
    if (Shape::kWidens && call_.out.dtype == DType::bf16) return store(bfloat16());
    store(typename Shape::Operand());
  }

  const ManyRowsCall& call_;
  Shared& shared_;
  const MainloopContext<Shape> context_;
  const int kv_head_, first_row_, worker_;
};

// For each thread: at launch, and then in the producer, the widener, and a latent's two consumers.
struct RegisterBudget {
  int at_launch, producer, widener, first, second;
};

template <class Shape>
constexpr RegisterBudget register_budget() {
  if (!kIsHopper) return {Shape::kIsLatent ? 168 : 255, 0, 0, 0, 0};
  if (Shape::kIsLatent)
    return Shape::kWidens ? RegisterBudget{128, 56, 40, 240, 176} : RegisterBudget{168, 56, 0, 248, 200};
  if (!Shape::kWidens) return {168, 56, 0, 224, 224};
  return {128, 56, 40, Shape::kMaxRows == kWarpgroupRows ? 248 : 208, 0};
}

template <class Shape>
__global__ void __maxnreg__(register_budget<Shape>().at_launch)
    many_rows_decode_kernel(const __grid_constant__ ManyRowsCall call) {
  constexpr RegisterBudget kBudget = register_budget<Shape>();
  if (Shape::kFp8Scores && !has_wgmma()) return;  // Never launched
  // Through a shuffle, or the compiler would read the address from a special register for every tile.
  auto& shared =
      at<typename PagedBlock<Shape>::Shared>(shared_pointer(uniform(shared_address(dynamic_shared()))));
  const int warp = warp_id(), consumer_warp = warp - 4,
            widener_warp = consumer_warp - 4 * call.layout.consumers;
  shared.listed.init(2, kWarpgroupThreads, warp_count(), warp);
  __syncthreads();
  const PagedBlock<Shape> block(call, shared, blockIdx.x, blockIdx.y, blockIdx.z);
  if (warp < 4) {
    change_registers<kBudget.at_launch, kBudget.producer>();
    block.produce(warp);
  } else if (Shape::kWidens && has_wgmma() && widener_warp >= 0) {
    if constexpr (Shape::kWidens) change_registers<kBudget.at_launch, kBudget.widener>();
    block.widen(widener_warp);
  } else if (consumer_warp < 4 || !Shape::kIsLatent) {
    change_registers<kBudget.at_launch, kBudget.first>();
    block.template consume<false>(consumer_warp);
  } else if constexpr (Shape::kIsLatent) {
    change_registers<kBudget.at_launch, kBudget.second>();
    block.template consume<true>(consumer_warp);
  }
}

// Takes as many rows as shared memory allows, and then spends it on stages. Returns the number of row groups.
template <class Shape>
int choose_layout(ManyRowsCall& call, const DeviceFacts& device) {
  MainloopLayout& layout = call.layout;
  const auto spare_bytes = [&] {
    return device.max_shared_bytes - int{sizeof(typename PagedBlock<Shape>::Shared)} -
           layout.tile_bytes<Shape>();
  };
  // With one or two KV heads in the whole batch, blocks of fewer rows leave fewer partial results to merge.
  const bool is_lone = int64_t{call.requests} * call.kv_heads <= 2 && !call.is_latent &&
                       call.max_q_len * int64_t{call.group.value} <= Shape::kMaxRows;
  layout = {device.has_wgmma && !is_lone ? Shape::kMaxRows : kWarpgroupRows, 0, 1, Shape::kMinStages};
  while (spare_bytes() < 0 && layout.rows > kWarpRows) layout.rows /= 2;
  const int row_groups = plan_pieces(call, layout.rows);
  layout.rows = round_up(ceil_div(call.piece_tokens.value * call.group.value, row_groups), kWarpRows);
  layout.consumers = Shape::kIsLatent ? 2 : ceil_div(layout.rows, kWarpgroupRows);

  const auto add_stages = [&](int most) {
    layout.stages = std::min(most, layout.stages + spare_bytes() / Shape::kStageBytes);
  };
  add_stages(2 * Shape::kMinStages);
  if (spare_bytes() >= layout.query_bytes<Shape>()) layout.query_stages = 2;
  // More bytes in flight only lengthen memory's queues. FP8 stages are half empty until they are widened.
  constexpr int kUsefulBytes = (Shape::kWidens ? 192 : 96) * 1024;
  add_stages(std::clamp(kUsefulBytes / Shape::kStageBytes, 4, Shape::kMaxStages));
  return row_groups;
}

template <class Shape>
void launch_shape(DecodeCall& decode, const Gpu& gpu) {
  ManyRowsCall call = {decode, {}};
  const int row_groups = choose_layout<Shape>(call, gpu.device),
            blocks_per_worker = call.kv_heads * row_groups;
  call.reads_once = row_groups == 1 && !call.has_pieces();
  call.step_tiles = Shape::kKeys / kTileKeys;
  plan_whole_steps(call, blocks_per_worker, gpu.device);
  plan_splits(call, blocks_per_worker, gpu);
  decode = call;

  // Blocks that run together read the same or neighbouring bytes of the cache.
  const dim3 grid(call.kv_heads, row_groups, call.workers.value);
  const int warpgroups = 1 + call.layout.consumers + (Shape::kWidens && gpu.device.has_wgmma);
  const int shared_bytes = sizeof(typename PagedBlock<Shape>::Shared) + call.layout.tile_bytes<Shape>();
  launch<many_rows_decode_kernel<Shape>>(
      gpu, {grid, warpgroups * kWarpgroupThreads, std::max(shared_bytes, gpu.device.solitary_shared_bytes())},
      call);
}

// Drafts wait for a 16-bit cache, and then short tiles let them start and finish sooner.
template <class Operand, class Cache, bool kFp8Scores, int kHeadSize>
void launch_heads(DecodeCall& call, const Gpu& gpu) {
  if constexpr (sizeof(Cache) > 1 && kHeadSize == 128) {
    if (!call.batch_invariant && int64_t{call.group.value} * call.max_q_len <= 2 * kWarpgroupRows)
      return launch_shape<TileShape<Operand, Cache, kHeadSize, false, false, 64>>(call, gpu);
  }
  launch_shape<TileShape<Operand, Cache, kHeadSize, false, kFp8Scores>>(call, gpu);
}

template <class Operand, class Cache, bool kFp8Scores>
void launch_many_rows(DecodeCall& call, const Gpu& gpu) {
  if (call.is_latent && call.head_size == 512)
    return launch_shape<TileShape<Operand, Cache, 512, true, kFp8Scores>>(call, gpu);
  if (call.is_latent) return launch_shape<TileShape<Operand, Cache, 256, true, kFp8Scores>>(call, gpu);
  if (call.head_size <= 64) return launch_heads<Operand, Cache, kFp8Scores, 64>(call, gpu);
  if (call.head_size > 128) return launch_heads<Operand, Cache, kFp8Scores, 256>(call, gpu);
  launch_heads<Operand, Cache, kFp8Scores, 128>(call, gpu);
}

}  // namespace decodeops::attention

// The warps that add up the latents by their weights, and write the results. One of them plans on the side.
//
// A lane's sums[block][band][2 * i + j] is column Latents::out_column(block, i) of its warp's slice, for
// query row lane_row(2 * band + j).
#pragma once

#include "attention/latent/ring.cuh"
#include "attention/result.cuh"

namespace decodeops::attention::latent {

template <class Shared>
class Mixer {
  static constexpr int kRows = Shared::kRows;
  using Latents = typename Shared::Latents;
  using Notes = StepNotes<kRows>;
  static constexpr int kBands = Shared::kBands, kBlocks = kSliceSize / 16;
  using Sums = float[kBlocks][kBands][4];

  // Where the sums of row lane_id() go, or 0 if nowhere, and the factor on them.
  struct Target {
    uint64_t row = 0;
    float factor = 0;
  };

 public:
  __device__ Mixer(const DecodeCall& call, Shared& ring, int first_row, int warp)
      : call_(call), ring_(ring), first_row_(first_row), warp_(warp) {}

  __device__ void run(int worker) {
    const bool plans = warp_ == kMixerWarps - 1;
    Plan& plan = ring_.plan;
    const Line line = plan.draw_up(call_, worker, first_row_, plans, true);
    if (plans && lane_id() == 0) ring_.line = line;
    if (plans) plan.check_guess();
    plan.for_each_agenda([&](const Agenda& agenda, int) { mix_segments(agenda); },
                         [&] {
                           if (plans) refill_agenda(worker);
                         });
  }

 private:
  __device__ void refill_agenda(int worker) const {
    Line line = ring_.line;
    ring_.plan.agenda.fill(call_, line, worker, first_row_);
    if (lane_id() == 0) ring_.line = line;
  }

  __device__ void mix_segments(const Agenda& agenda) {
#pragma unroll 1
    for (int number = 0; number < uniform(agenda.count); ++number) {
      const Segment& segment = agenda.segments[number];
      Sums sums = {};
      for_each_step(call_, segment, [&](int, bool is_last) {
        Notes& notes = ring_.notes[position_.stage];
        notes.weighed.wait(position_.parity);
        if (notes.has_raise()) rescale(sums, notes);
        mix(sums);
        if (!is_last) hand_back_stage();
      });
      Target target;
      if (uniform(ring_.plan.holds(agenda))) target = close_row(segment, ring_.notes[position_.stage]);
      hand_back_stage();
      if (uniform(segment.slot) != Segment::kWhole) {
        write_values<float>(sums, target);
      } else if (Latents::kIsFp8 ? call_.out.dtype == DType::f16 : kIsHalf<typename Shared::Cache>) {
        write_values<half>(sums, target);
      } else {
        write_values<bfloat16>(sums, target);
      }
    }
  }

  __device__ void hand_back_stage() {
    ring_.notes[position_.stage].mixed.arrive();
    position_.advance(call_);
  }

  __device__ static void rescale(Sums& sums, const Notes& notes) {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const float factor = notes.factors[lane_row(i)];
#pragma unroll
      for (int k = 0; k < 2 * kBlocks; ++k) sums[k / 2][i / 2][k % 2 * 2 + i % 2] *= factor;
    }
  }

  // A batch of operands is loaded while the one before is multiplied.
  __device__ void mix(Sums& sums) const {
    using Tile = typename Latents::Tile;
    constexpr int kBatch = 2;
    const SharedAddress slice = Tile::skip_chunks(ring_.latents(position_) + Latents::value_offset(),
                                                  warp_ * (Tile::kChunks / kMixerWarps));
    const SharedAddress weights = uniform(ring_.weights(position_));
#pragma unroll
    for (int first = 0; first < kStepKeys / kTileKeys; first += kBatch) {
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) {
        uint32_t even[kBatch][4], odd[kBatch][4];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          Latents::load_values(even[i], odd[i], Tile::skip_rows(slice, (first + i) * kTileKeys), block);
        issue_product<typename Shared::Operand, true>(sums[block], even, weights, first);
        issue_product<typename Shared::Operand, true>(sums[block + 1], odd, weights, first);
        wgmma_wait<2>();
      }
    }
#pragma unroll
    for (auto& block : sums) finish_product(block);
  }

  // Also writes what the row has beside its values: its LSE, or its softmax if it is a partial result.
  __device__ Target close_row(const Segment& segment, const Notes& notes) const {
    constexpr float kUnscale = 1 / kWeightScale<typename Shared::Operand>;
    const Request& request = segment.request;
    const int row = pinned(threadIdx.x) % kWarpSize;  // Or all that follows from it would stay in registers
    const QueryRow query(call_, 0, first_row_ + row);
    if (row >= kRows || query.q_token >= request.q_len) return {};
    const float4 tiles = at<float4>(notes.sums[row]);
    Softmax total = {notes.references[row],
                     request.is_broken ? NAN : (tiles.x + tiles.y) + (tiles.z + tiles.w)};
    if (segment.slot != Segment::kWhole) {
      const int64_t partial = call_.partial_row(segment.slot + query.q_token, query.head);
      if (warp_ == 0) call_.partial_softmax[partial] = total;
      return {reinterpret_cast<uintptr_t>(call_.partial_values + partial * kLatentSize), kUnscale};
    }
    const ResultRow result(call_, request.q_begin + query.q_token, query.head);
    const float factor = total.close(ring_.kv_scale, -INFINITY) * kUnscale;
    if (warp_ == 0 && call_.lse.data) *result.lse = total.log_sum(call_.lse_base2);
    return {reinterpret_cast<uintptr_t>(result.values), factor};
  }

  // Element by element: gathering neighbouring columns into one lane costs more than the wider stores save.
  template <class T>
  __device__ void write_values(const Sums& sums, const Target& target) const {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const uint64_t row = from_lane(target.row, lane_row(i));
      const float factor = from_lane(target.factor, lane_row(i));
      T* slice = pinned(reinterpret_cast<T*>(row + warp_ * kSliceSize * sizeof(T)));
#pragma unroll
      for (int k = 0; k < 2 * kBlocks; ++k) {
        const float value = __fmul_rn(sums[k / 2][i / 2][k % 2 * 2 + i % 2], factor);
        if (row) slice[Latents::out_column(k / 2, k % 2)] = T(value);
      }
    }
  }

  const DecodeCall& call_;
  Shared& ring_;
  const int first_row_, warp_;
  RingPosition position_;
};

}  // namespace decodeops::attention::latent

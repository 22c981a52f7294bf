// The warps that add up the latents by their weights, and write the results. One of them plans on the side.
//
// A lane's sums[block][band][2 * i + j] is column Latents::out_column(block, i) of its warp's slice, for
// query row lane_row(2 * band + j).
#pragma once

#include "attention/latent/ring.cuh"
#include "attention/result.cuh"

namespace decodeops::attention::latent {

template <class Cache, int kRows>
class Mixer {
  using Shared = Ring<Cache, kRows>;
  using Latents = typename Shared::Latents;
  using Notes = StepNotes<kRows>;
  static constexpr int kBands = Shared::kBands, kBlocks = kSliceSize / 16;
  using Sums = float[kBlocks][kBands][4];

  // Where each row's sums go, or 0 if nowhere, and the factor on them.
  struct Targets {
    PerRow<uint64_t, kRows> rows = {};
    PerRow<float, kRows> factors = {};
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
    for (int number = 0, count = uniform(agenda.count); number < count; ++number) {
      const Segment& segment = agenda.segments[number];
      Sums sums = {};
      for_each_step(call_, segment, [&](int, bool is_last) {
        Notes& notes = ring_.notes[position_.stage];
        notes.weighed.wait(position_.parity);
        if (notes.has_raise()) rescale(sums, notes);
        mix(sums);
        if (!is_last) hand_back_stage();
      });
      Targets targets;
      if (uniform(ring_.plan.holds(agenda))) {
#pragma unroll
        for (int i = 0; i < targets.rows.kHeld; ++i)
          close_row(segment, ring_.notes[position_.stage], i, targets);
      }
      hand_back_stage();
      if (uniform(segment.slot) != Segment::kWhole) {
        write_values<float>(sums, targets);
      } else if (Latents::kIsFp8 ? call_.out.dtype == DType::f16 : kIsHalf<Cache>) {
        write_values<half>(sums, targets);
      } else {
        write_values<bfloat16>(sums, targets);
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

  // A batch of operands is loaded while the one before is multiplied, where the sums leave registers for it.
  __device__ void mix(Sums& sums) const {
    using Tile = typename Latents::Tile;
    constexpr int kBatch = kRows > 32 ? 1 : 2, kPending = kRows > 32 ? 0 : 2;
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
        wgmma_wait<kPending>();
      }
    }
#pragma unroll
    for (auto& block : sums) finish_product(block);
  }

  // Finds the target of the i-th row that this lane holds. Also writes what the row has beside its values:
  // its LSE, or its softmax if it is a partial result.
  __device__ void close_row(const Segment& segment, const Notes& notes, int i, Targets& targets) const {
    const Request& request = segment.request;
    const int own_row = targets.rows.held_row(i), row = first_row_ + own_row,
              q_token = call_.group.divide(row);
    if (lane_id() >= kRows || q_token >= request.q_len) return;
    const float4 tiles = at<float4>(notes.sums[own_row]);
    const Softmax total = {notes.references[own_row],
                           request.is_broken ? NAN : (tiles.x + tiles.y) + (tiles.z + tiles.w)};
    if (segment.slot == Segment::kWhole) {
      const ResultRow result(call_, request.q_begin + q_token, row - q_token * call_.q_heads);
      if (warp_ == 0 && call_.lse.data) *result.lse = log_sum_of(call_, total);
      targets.rows.held[i] = reinterpret_cast<uintptr_t>(result.values);
      targets.factors.held[i] = normaliser(total, ring_.kv_scale) * (1 / Shared::kWeightScale);
    } else {
      const int64_t partial = call_.partial_row(segment.slot, 0, 0) + row;
      if (warp_ == 0) call_.partial_softmax[partial] = total;
      targets.rows.held[i] = reinterpret_cast<uintptr_t>(call_.partial_values + partial * kLatentSize);
      targets.factors.held[i] = 1 / Shared::kWeightScale;
    }
  }

  // Element by element: gathering neighbouring columns into one lane costs more than the wider stores save.
  template <class T>
  __device__ void write_values(const Sums& sums, const Targets& targets) const {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const uint64_t row = targets.rows.of_lane_row(i);
      const float factor = targets.factors.of_lane_row(i);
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

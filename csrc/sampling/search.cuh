// Finds the token at which a running sum, taken in order of rank, reaches a goal. Top-k sums ones, and top-p
// masses. Histograms narrow a bracket of ranks until its tokens fit a list, which is sorted.
#pragma once

#include "sampling/row.cuh"

namespace decodeops::sampling {

// Cuts a bracket into at most kSlots bins, best first. Bins are equal ranges of an integer code,
// which is the key of origin - value, or the index if all the values are equal.
//
// Keys crowd around zero. That suits probabilities, but would put most logits in a few bins, so for those the
// origin lies as far above the bracket as the bracket is wide. The difference is rounded up, which makes it
// exact to go back: origin - value <= d if and only if value >= origin - d, both rounded that way.
class Bins {
 public:
  // The last bin also takes all that lies below the value `horizon`.
  __device__ Bins(Rank low, Rank high, float horizon, bool is_linear) {
    const float top = value_of(high), bottom = fminf(fmaxf(horizon, value_of(low)), top);
    const float origin = top + 1.0625f * (top - bottom);
    origin_ = is_linear && origin < INFINITY ? origin : 0;
    are_tied_ = high >> 32 == low >> 32;
    tied_ = top;
    first_code_ = code_of(top, index_of(high));
    const uint32_t span = code_of(bottom, index_of(low)) - first_code_;
    shift_ = max(0, __clz(kSlots - 1) - __clz(span));
    last_ = span >> shift_;
  }

  __device__ int last() const { return last_; }

  __device__ int of(float value, int index) const {
    return min((code_of(value, index) - first_code_) >> shift_, last_);
  }

  // For any bin but the last.
  __device__ Rank lowest_in(int bin) const {
    const uint32_t code = first_code_ + (static_cast<uint32_t>(bin + 1) << shift_) - 1;
    return are_tied_ ? rank_of(tied_, code) : floor_of(__fsub_ru(origin_, value_of_key(code)));
  }

 private:
  __device__ uint32_t code_of(float value, uint32_t index) const {
    return are_tied_ ? index : key_of(__fsub_ru(origin_, value));
  }

  bool are_tied_;
  float tied_, origin_;
  uint32_t first_code_, last_;
  int shift_;
};

// Shared memory has no 64-bit atomic sum, so the carry travels by itself.
__device__ inline void add_atomically(Amount& sum, Amount amount) {
  uint32_t* words = reinterpret_cast<uint32_t*>(&sum);
  const auto low = static_cast<uint32_t>(amount);
  const auto high = static_cast<uint32_t>((amount + atomicAdd(words, low)) >> 32);
  if (high != 0) atomicAdd(words + 1, high);
}

// `Measure` gives a value's amount, and `Tokens` has Row's for_each_between().
template <class Measure, class Tokens = Row>
class Search {
 public:
  // The token sought is in the bracket, where the sum has `remaining` to go.
  Rank low, high;
  Amount remaining, passed = 0;
  bool is_crowded = false;  // Whether the bracket is known to have too many tokens for a list

  __device__ Search(Cluster& cluster, const Tokens& row, Measure measure, bool are_probs, Rank low, Rank high,
                    Amount goal = 0)
      : low(low),
        high(high),
        remaining(goal),
        cluster_(cluster),
        row_(row),
        measure_(measure),
        linear_rounds_(are_probs ? 0 : 2) {}

  // One histogram. `goal_of` is told the amount of the whole bracket.
  template <class Goal>
  __device__ void narrow(float horizon, Goal goal_of) {
    // Linear bins suit usual logits, but only bins of keys end in a few rounds on any.
    const Bins bins(low, high, horizon, linear_rounds_-- > 0);
    Board& histogram = cluster_.outbox();
    for_each_slot(kSlots, [&](int slot) { histogram[slot] = 0; });
    __syncthreads();

    // Atomics on one address take turns, so a thread adds up its runs first: a flat row is one long run.
    int run_bin = 0;
    Amount run = 0;
    row_.for_each_between(low, high, [&](float value, int index) {
      const int bin = bins.of(value, index);
      if (bin != run_bin && run != 0) add_atomically(histogram[run_bin], run);
      run = (bin == run_bin ? run : 0) + measure_(value);
      run_bin = bin;
    });
    if (run != 0) add_atomically(histogram[run_bin], run);

    const Crossing crossing = cluster_.cross_outboxes(goal_of);
    if (crossing.slot < bins.last()) low = bins.lowest_in(crossing.slot);
    if (crossing.slot > 0) high = bins.lowest_in(crossing.slot - 1) - 1;
    passed += crossing.before;
    remaining = crossing.goal - crossing.before;
    is_crowded = crossing.through - crossing.before > kSlots * measure_(value_of(high));
  }

  // Narrows the bracket as far as it must, sorts its tokens into the list, and returns their number.
  __device__ int finish() {
    int size = 0;
    while (is_crowded || !gather(size)) {
      narrow(-INFINITY, [&](Amount total) { return min(remaining, total); });
      is_crowded = false;  // Only a gather finds out that all the tokens tie
    }
    return size;
  }

 private:
  // If the tokens do not fit, it shrinks the bracket to the best and the worst of them, and returns false.
  __device__ bool gather(int& size) {
    const int count_slot = Board::subtotal(0);
    Board& found = cluster_.outbox();
    if (threadIdx.x == 0) found[count_slot] = 0;
    __syncthreads();

    Rank best = 0, worst = ~Rank{0};
    int slot = 0;
    row_.for_each_between(low, high, [&](float value, int index) {
      const Rank rank = rank_of(value, index);
      best = max(best, rank), worst = min(worst, rank);
      if (slot < kSlots) slot = atomicAdd(reinterpret_cast<uint32_t*>(&found[count_slot]), 1u);
      if (slot < kSlots) found[slot] = rank;
    });
    cluster_.post();

    const int count = static_cast<int>(cluster_.read_each(count_slot));
    int starts[kMaxClusterSize];
    size = 0;
#pragma unroll
    for (int block = 0; block < kMaxClusterSize; ++block)
      starts[block] = size, size += from_lane(count, block);
    if (size > kSlots) {
      high = cluster_.best(best);
      low = ~cluster_.best(~worst);
      return false;
    }
    cluster_.sort(size, [&](int entry) {
      int source = 0, start = 0;
#pragma unroll
      for (int block = 1; block < kMaxClusterSize; ++block) {
        if (starts[block] <= entry) source = block, start = starts[block];
      }
      return cluster_.read(source, entry - start);
    });
    return true;
  }

  Cluster& cluster_;
  const Tokens& row_;
  Measure measure_;
  int linear_rounds_;
};

}  // namespace decodeops::sampling

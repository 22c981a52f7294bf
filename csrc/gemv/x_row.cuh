// A row of x after its gate or norm and x_perm, as the block that packs it sees it. A warp takes 32 octets at
// a time, and those past the row's end are zeros.
#pragma once

#include "device/block.cuh"
#include "gemv/activation.cuh"
#include "gemv/formats/all.cuh"

namespace decodeops::gemv {

constexpr int kMostPackThreads = 1024;

struct PackCall : Prologue {
  Rows<2> x;
  int k = 0, terms_log2 = 0;
  DType operand = DType::bf16;
  Order order = Order::natural;
  Shuffle shuffle = Shuffle::none;
  bool only_arranges = false;
  bool stages_row = false;  // x_perm reads shared memory
  const float* given_scale = nullptr;
  Rows<2> packed = {};
  Strided<float, 3> scales = {};
};

struct PackShared {
  float by_warp[2][kWarpSize];
  uint4 chunks[kMostPackThreads];
  Octet row[1];  // And so on
};

class XRow {
 public:
  __device__ explicit XRow(const PackCall& call)
      : call_(call),
        shared_(at<PackShared>(dynamic_shared())),
        x_(row_at(call.x, blockIdx.y, blockIdx.x)),
        octets_(call.k / 8) {}

 protected:
  // From for_each(visit), which passes this thread's octets as they are stored.
  template <class ForEach>
  __device__ void find_inverse_rms(ForEach for_each) {
    float squares = 0;
    for_each([&](int, const Octet& x) {
      for (const float value : x.value) squares = fmaf(value, value, squares);
    });
    squares = reduce_block(squares, 0.0f, shared_.by_warp[0], [](float mine) { return sum_lanes(mine); });
    inverse_rms_ = rsqrtf(squares / call_.k + call_.norm_eps);
  }

  // `other` is the norm's weight, or the ups. The caller rounds to x's dtype, as the norm's and gate's ops
  // do.
  __device__ Octet normed_or_gated(Octet x, const Octet& other) const {
    if (call_.norm_weight.data) {
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = x[i] * other[i] * inverse_rms_;
    } else {
      activate(call_.gate, x.value);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] *= up_factor(call_.gate, other[i]);
    }
    return x;
  }

  __device__ bool is_changed() const { return call_.norm_weight.data || call_.gate != Activation::none; }

  const PackCall& call_;
  PackShared& shared_;
  const char* const x_;
  const int octets_;
  float inverse_rms_ = 0;
};

// The usual row, of 16 bits and without x_perm. It stays in registers, and all of its loads travel together.
class HeldRow : public XRow {
 public:
  static constexpr int kOctets = 4;  // Of a thread

  using XRow::XRow;

  __device__ void prepare() {
    words_ = fetch(x_);
    if (!is_changed()) return;
    Words others = fetch(call_.norm_weight.data ? call_.norm_weight.data : x_ + 16 * octets_);
    if (call_.norm_weight.data) find_inverse_rms([&](auto visit) { for_each_octet(visit); });
#pragma unroll 1
    for (int i = 0; i < kOctets; ++i) {
      uint4 words = words_.next();
      if (threadIdx.x + i * blockDim.x < octets_)
        words = pack_octet(normed_or_gated(unpacked(words), unpacked(others.next())), call_.x.dtype);
      words_.word[kOctets - 1] = words;
    }
  }

  template <class Visit>
  __device__ void for_each_octet(Visit visit) const {
    Words words = words_;
#pragma unroll 1
    for (int i = threadIdx.x; i - lane_id() < octets_; i += blockDim.x) visit(i, unpacked(words.next()));
  }

 private:
  // A queue, since a loop that is not unrolled cannot index registers. Unrolling would cost more in fetching
  // instructions.
  struct Words {
    uint4 word[kOctets] = {};

    __device__ uint4 next() {
      const uint4 first = word[0];
      for (int i = 1; i < kOctets; ++i) word[i - 1] = word[i];
      return first;
    }
  };

  __device__ Octet unpacked(uint4 words) const { return unpack_octet(words, call_.x.dtype); }

  __device__ Words fetch(const void* row) const {
    Words words;
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      if (const int octet = threadIdx.x + i * blockDim.x; octet < octets_)
        words.word[i] = static_cast<const uint4*>(row)[octet];
    }
    return words;
  }

  Words words_;
};

// Each pass over it works out its values anew, which costs little once it is in L1.
class AnyRow : public XRow {
 public:
  using XRow::XRow;

  __device__ void prepare() {
    if (call_.norm_weight.data) {
      find_inverse_rms([&](auto visit) {
#pragma unroll 2
        for (int i = threadIdx.x; i < octets_; i += blockDim.x) visit(i, load_octet(x_, i, call_.x.dtype));
      });
    }
    if (!call_.stages_row) return;
#pragma unroll 1
    for (int i = threadIdx.x; i < octets_; i += blockDim.x) shared_.row[i] = in_own_order(i);
    __syncthreads();
  }

  template <class Visit>
  __device__ void for_each_octet(Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i - lane_id() < octets_; i += blockDim.x)
      visit(i, i >= octets_ ? Octet() : call_.x_perm.data ? permuted(i) : in_own_order(i));
  }

 private:
  // An 8-bit x leaves its scales to the product. An FP4 one is exact in fp16 with them.
  __device__ Octet load(int octet) const {
    const DType dtype = call_.x.dtype;
    if (bytes_of(dtype) > 1) return load_octet(x_, octet, dtype);
    if (dtype != DType::e2m1x2)
      return unpack_octet(widen_octet<half>(at<uint2>(x_ + 8 * octet), dtype), DType::f16);
    const uint8_t scale = element_at(call_.fp4_scales, blockIdx.y, blockIdx.x, octet / 2);
    return unpack_octet(widen_fp4_octet(at<uint32_t>(x_ + 4 * octet), scale), DType::f16);
  }

  __device__ Octet in_own_order(int octet) const {
    if (!is_changed()) return load(octet);
    const Floats& weight = call_.norm_weight;
    const Octet x = normed_or_gated(load_octet(x_, octet, call_.x.dtype),
                                    weight.data ? load_octet(weight.data, octet, weight.dtype)
                                                : load_octet(x_, octets_ + octet, call_.x.dtype));
    return call_.x.dtype == DType::f32 ? x : unpack_octet(pack_octet(x, call_.x.dtype), call_.x.dtype);
  }

  // An index out of range gives NaN.
  __device__ Octet permuted(int octet) const {
    Octet x;
    if (call_.stages_row) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int64_t source = load_wide_index(call_.x_perm, 8 * octet + i);
        x[i] = source >= 0 && source < call_.k ? at<float>(shared_.row[0].value + source) : NAN;
      }
      return x;
    }
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
      const int source = load_index(call_.x_perm, 8 * octet + i);
      const bool exists = source >= 0 && source < call_.k;
      const Octet around = in_own_order(exists ? source / 8 : 0);
#pragma unroll
      for (int j = 0; j < 7; ++j) x[j] = x[j + 1];
      x[7] = NAN;
#pragma unroll
      for (int j = 0; j < 8; ++j) x[7] = exists && j == source % 8 ? around[j] : x[7];
    }
    return x;
  }
};

}  // namespace decodeops::gemv

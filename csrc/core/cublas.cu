// Calls the cuBLASLt that torch has loaded. torch's own product will not do: by default it lets split-K add
// its parts in 16 bits, and only a setting of the whole process stops that.
#include <dlfcn.h>
#include <library_types.h>

#include <cstdint>

#include "core/cublas.h"
#include "core/error.h"

namespace decodeops::cublas {
namespace {

// cuBLASLt's constants. Its header is not among the build's requirements.
constexpr int kStatusAllocFailed = 3;
constexpr int kCompute32F = 68;
constexpr int kDescTransA = 3, kDescEpilogue = 7, kDescBiasPointer = 8;
constexpr int32_t kOpTranspose = 1;
constexpr uint32_t kEpilogueBias = 4;
constexpr int kPrefMaxWorkspaceBytes = 1, kPrefReductionSchemeMask = 3;
constexpr int kPrefMinAlignments[] = {5, 6, 7, 8};  // Of A, B, C and D
constexpr uint32_t kReductionInComputeType = 2;

struct HeuristicResult {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

constexpr uint64_t kMostWorkspaceBytes = 32 << 20;  // What NVIDIA advises for Hopper
constexpr uint32_t kAlignment = 16;

template <class... Arguments>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), address_(reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name))) {
    if (!address_) fail("decodeops: this build of torch has not loaded cuBLAS's ", name);
  }

  int unchecked(Arguments... arguments) const { return address_(arguments...); }

  void operator()(Arguments... arguments) const {
    const int status = address_(arguments...);
    if (status == kStatusAllocFailed) fail("decodeops: ", name_, ": out of memory");
    if (status != 0) fail("decodeops: ", name_, " failed with cuBLAS status ", status);
  }

 private:
  const char* name_;
  int (*address_)(Arguments...);
};

using Destroy = Function<void*>;
using SetAttribute = Function<void*, int, const void*, size_t>;

struct Api {
  Function<void**, int, int> create_operation{"cublasLtMatmulDescCreate"};
  Function<void**, int, uint64_t, uint64_t, int64_t> create_layout{"cublasLtMatrixLayoutCreate"};
  Function<void**> create_preference{"cublasLtMatmulPreferenceCreate"};
  Destroy destroy_operation{"cublasLtMatmulDescDestroy"};
  Destroy destroy_layout{"cublasLtMatrixLayoutDestroy"};
  Destroy destroy_preference{"cublasLtMatmulPreferenceDestroy"};
  SetAttribute set_operation{"cublasLtMatmulDescSetAttribute"};
  SetAttribute set_preference{"cublasLtMatmulPreferenceSetAttribute"};
  Function<void*, void*, void*, void*, void*, void*, void*, int, HeuristicResult*, int*> choose{
      "cublasLtMatmulAlgoGetHeuristic"};
  Function<void*, void*, const float*, const void*, void*, const void*, void*, const float*, const void*,
           void*, void*, void*, const void*, void*, size_t, void*>
      matmul{"cublasLtMatmul"};
};

class Descriptor {
 public:
  template <class Create, class... Arguments>
  Descriptor(const Create& create, const Destroy& destroy, Arguments... arguments) : destroy_(destroy) {
    create(&pointer_, arguments...);
  }
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { destroy_.unchecked(pointer_); }

  void* get() const { return pointer_; }

  template <class T>
  void set(const SetAttribute& set_attribute, int attribute, T value) const {
    set_attribute(pointer_, attribute, &value, sizeof(value));
  }

 private:
  const Destroy& destroy_;
  void* pointer_ = nullptr;
};

}  // namespace

// cuBLAS is column-major, so it is asked for transposed(out) = weight * transposed(x).
void multiply(const Linear& p, void* handle, const Gpu& gpu) {
  static const Api api;
  const int type = p.x.dtype == DType::f16 ? CUDA_R_16F : CUDA_R_16BF;
  const Descriptor weight(api.create_layout, api.destroy_layout, type, p.k, p.n, p.weight.stride[0]);
  const Descriptor x(api.create_layout, api.destroy_layout, type, p.k, p.m, p.x.stride[0]);
  const Descriptor out(api.create_layout, api.destroy_layout, type, p.n, p.m, p.n);

  const Descriptor operation(api.create_operation, api.destroy_operation, kCompute32F, CUDA_R_32F);
  operation.set(api.set_operation, kDescTransA, kOpTranspose);
  if (p.bias) {
    operation.set(api.set_operation, kDescEpilogue, kEpilogueBias);
    operation.set(api.set_operation, kDescBiasPointer, p.bias);
  }

  const Descriptor preference(api.create_preference, api.destroy_preference);
  preference.set(api.set_preference, kPrefReductionSchemeMask, kReductionInComputeType);
  preference.set(api.set_preference, kPrefMaxWorkspaceBytes, kMostWorkspaceBytes);
  for (const int attribute : kPrefMinAlignments) preference.set(api.set_preference, attribute, kAlignment);

  HeuristicResult chosen = {};
  int found = 0;
  api.choose(handle, operation.get(), weight.get(), x.get(), out.get(), out.get(), preference.get(), 1,
             &chosen, &found);
  if (found == 0) fail("decodeops: cuBLAS has no kernel for M = ", p.m, ", N = ", p.n, " and K = ", p.k);

  const float one = 1, zero = 0;
  void* workspace = chosen.workspace_bytes > 0 ? gpu.scratch(chosen.workspace_bytes) : nullptr;
  api.matmul(handle, operation.get(), &one, p.weight.data, weight.get(), p.x.data, x.get(), &zero, p.out,
             out.get(), p.out, out.get(), chosen.algorithm, workspace, chosen.workspace_bytes, gpu.stream);
}

}  // namespace decodeops::cublas

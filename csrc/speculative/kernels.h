// Parameters and launchers of the speculative family. Launchers are never called with an empty output.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::speculative {

struct DraftParams {
  Indices history;  // [rows, max_length]
  int64_t row_stride = 0;
  Indices lengths;            // [rows]
  int32_t* drafts = nullptr;  // Contiguous [rows, max_draft]
  int rows = 0;
  int max_length = 0;
  int ngram = 0;
  int max_draft = 0;
};

void find_candidate_draft(const DraftParams& params, const Gpu& gpu);

}  // namespace decodeops::speculative

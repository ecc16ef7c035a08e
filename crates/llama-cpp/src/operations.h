// The operations that we take.
//
// Each `takes_` function looks only at types, shapes and parameters, so all of ggml's threads agree on it.
#pragma once

#include "host.h"
#include "tilewise.h"

namespace tilewise {

// For MUL_MAT and MUL_MAT_ID.
bool takes_product(const ggml_tensor* op);
tilewise_status run_product(const tilewise_linear* layer, const ggml_tensor* op,
                            const tilewise_threads* threads);

// For FLASH_ATTN_EXT.
bool takes_attention(const ggml_tensor* op);
tilewise_status run_attention(const ggml_tensor* op, const tilewise_threads* threads);

// For GATED_DELTA_NET, SSM_SCAN and SSM_CONV.
bool takes_recurrence(const ggml_tensor* op);
tilewise_status run_recurrence(const ggml_tensor* op, const tilewise_threads* threads);

}  // namespace tilewise

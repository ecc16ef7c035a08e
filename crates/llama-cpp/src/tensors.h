// ggml's tensors as Tilewise's.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

#include "host.h"
#include "tilewise.h"

namespace tilewise {

static_assert(GGML_TYPE_F32 == TILEWISE_F32 && GGML_TYPE_F16 == TILEWISE_F16 &&
              GGML_TYPE_BF16 == TILEWISE_BF16 && GGML_TYPE_I32 == TILEWISE_I32 &&
              GGML_TYPE_Q4_K == TILEWISE_Q4_K && GGML_TYPE_MXFP4 == TILEWISE_MXFP4);

inline bool is_float(const ggml_tensor* tensor) {
    return tensor->type == GGML_TYPE_F32 || tensor->type == GGML_TYPE_F16 || tensor->type == GGML_TYPE_BF16;
}

// A view of a tensor that holds no blocks. It has these of ggml's axes, from the outermost to the innermost.
inline tilewise_tensor view_of(const ggml_tensor* tensor, std::initializer_list<int> axes) {
    tilewise_tensor view = {tensor->data, host.size_of(tensor), tensor->type, 0, {}, {}};
    for (const int axis : axes) {
        view.shape[view.rank] = static_cast<size_t>(tensor->ne[axis]);
        view.strides[view.rank++] = tensor->nb[axis] / host.type_size(tensor->type);
    }
    return view;
}

// ggml's operations have no way to fail. Its own abort too, on a bad expert id or a lack of memory.
inline tilewise_status or_abort(tilewise_status status, const ggml_tensor* tensor) {
    if (status == TILEWISE_OK) return status;
    std::fprintf(stderr, "tilewise: %s: %s\n", tensor->name, tilewise_last_error());
    std::abort();
}

inline float float_parameter(const ggml_tensor* op, int index) {
    float value = 0;
    std::memcpy(&value, &op->op_params[index], sizeof value);
    return value;
}

// Whether an operation has only the sources and parameters that we know. A later ggml may add more.
inline bool has_at_most(const ggml_tensor* op, int sources, int parameters) {
    const auto is_unset = [](auto value) { return !value; };
    return std::all_of(op->src + sources, std::end(op->src), is_unset) &&
           std::all_of(op->op_params + parameters, std::end(op->op_params), is_unset);
}

}  // namespace tilewise

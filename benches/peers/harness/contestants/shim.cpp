// Plain C entry points to ggml and llama.cpp, for ctypes. Passing their structs by value from Python
// would tie the harness to one version's layout.

#include <cmath>
#include <cstring>
#include <vector>

#include "ggml-cpu.h"
#include "llama.h"

struct Attention {
    ggml_context* context;
    ggml_cgraph* graph;
    ggml_tensor* out;
    ggml_cplan plan;
    std::vector<uint8_t> work;
};

static ggml_tensor* tensor(ggml_context* context, ggml_type type, const void* data, int64_t a, int64_t b, int64_t c, int64_t d) {
    ggml_tensor* made = ggml_new_tensor_4d(context, type, a, b, c, d);
    std::memcpy(made->data, data, ggml_nbytes(made));
    return made;
}

extern "C" {

// `shape` is batch, heads, KV heads, queries, keys and head size. The mask, if any, is f16. With
// `flash` the result is token-major; without, it is head-major and `v` comes transposed.
Attention* attention_new(const int64_t* shape, const void* q, const void* k, const void* v, const void* mask, int half, int flash, float cap, int threads) {
    const int64_t batch = shape[0], heads = shape[1], kv_heads = shape[2], queries = shape[3], keys = shape[4], dim = shape[5];
    const int64_t floats = 2 * batch * (heads * queries + kv_heads * keys) * dim + queries * keys * (flash ? 1 : 1 + batch * heads);
    ggml_context* context = ggml_init({size_t(4 * floats + (8 << 20)), nullptr, false});
    const ggml_type type = half ? GGML_TYPE_F16 : GGML_TYPE_F32;
    const float scale = 1 / std::sqrt(float(dim));
    ggml_tensor* query = tensor(context, GGML_TYPE_F32, q, dim, queries, heads, batch);
    ggml_tensor* key = tensor(context, type, k, dim, keys, kv_heads, batch);
    ggml_tensor* value = tensor(context, type, v, flash ? dim : keys, flash ? keys : dim, kv_heads, batch);
    ggml_tensor* bias = mask ? tensor(context, GGML_TYPE_F16, mask, keys, queries, 1, 1) : nullptr;
    ggml_tensor* out;
    if (flash) {
        out = ggml_flash_attn_ext(context, query, key, value, bias, scale, 0, cap);
    } else {
        ggml_tensor* scores = ggml_mul_mat(context, key, query);
        if (cap > 0) scores = ggml_tanh_inplace(context, ggml_scale_inplace(context, scores, scale / cap));
        out = ggml_mul_mat(context, value, ggml_soft_max_ext_inplace(context, scores, bias, cap > 0 ? cap : scale, 0));
    }
    ggml_cgraph* graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, out);
    ggml_cpu_init();
    auto* made = new Attention{context, graph, out, ggml_graph_plan(graph, threads, nullptr), {}};
    made->work.resize(made->plan.work_size);
    made->plan.work_data = made->work.data();
    return made;
}

void* attention_run(Attention* attention) {
    ggml_graph_compute(attention->graph, &attention->plan);
    return attention->out->data;
}

void attention_free(Attention* attention) {
    ggml_free(attention->context);
    delete attention;
}

// With more than one sequence, the context pools embeddings by their mean.
llama_context* model_new(const char* path, int positions, int batch, int sequences, int flash, int threads) {
    llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
    llama_backend_init();
    llama_model* model = llama_model_load_from_file(path, llama_model_default_params());
    if (!model) return nullptr;
    llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = positions;
    options.n_ubatch = batch;
    options.n_seq_max = sequences;
    options.kv_unified = true;
    options.n_threads = options.n_threads_batch = threads;
    options.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    options.embeddings = sequences > 1;
    if (options.embeddings) options.pooling_type = LLAMA_POOLING_TYPE_MEAN;
    return llama_init_from_model(model, options);
}

// Feeds tokens from `position`, forgetting any later ones, and returns the last logits.
float* model_feed(llama_context* context, llama_token* tokens, int count, int position) {
    llama_memory_seq_rm(llama_get_memory(context), 0, position, -1);
    return llama_decode(context, llama_batch_get_one(tokens, count)) ? nullptr : llama_get_logits_ith(context, -1);
}

float* model_embed(llama_context* context, llama_token* tokens, int count) {
    return llama_encode(context, llama_batch_get_one(tokens, count)) ? nullptr : llama_get_embeddings_seq(context, 0);
}

void model_free(llama_context* context) {
    auto* model = const_cast<llama_model*>(llama_get_model(context));
    llama_free(context);
    llama_model_free(model);
}
}

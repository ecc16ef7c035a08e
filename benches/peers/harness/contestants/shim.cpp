// Plain C entry points to ggml and llama.cpp, for ctypes. Passing their structs by value from Python
// would tie the harness to one version's layout.

#include <cmath>
#include <cstring>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "llama.h"

struct Graph {
    ggml_context* context;
    ggml_cgraph* graph;
    ggml_tensor* out;
    ggml_cplan plan;
    std::vector<uint8_t> work;
};

struct Product {
    ggml_context* weights_context;
    ggml_backend_buffer_t weights;
    ggml_context* context;
    ggml_cgraph* graph;
    ggml_tensor* ids;
    ggml_tensor* out;
    ggml_cplan plan;
    std::vector<uint8_t> work;
};

static void start_quietly() {
    llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
    llama_backend_init();
}

static ggml_tensor* tensor(ggml_context* context, ggml_type type, const void* data, int64_t a, int64_t b, int64_t c, int64_t d) {
    ggml_tensor* made = ggml_new_tensor_4d(context, type, a, b, c, d);
    std::memcpy(made->data, data, ggml_nbytes(made));
    return made;
}

static Graph* graph_of(ggml_context* context, ggml_tensor* out, int threads) {
    ggml_cgraph* graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, out);
    ggml_cpu_init();
    auto* made = new Graph{context, graph, out, ggml_graph_plan(graph, threads, nullptr), {}};
    made->work.resize(made->plan.work_size);
    made->plan.work_data = made->work.data();
    return made;
}

extern "C" {

// `shape` is batch, heads, KV heads, queries, keys and head size. The mask, if any, is f16. With
// `flash` the result is token-major; without, it is head-major and `v` comes transposed.
Graph* attention_new(const int64_t* shape, const void* q, const void* k, const void* v, const void* mask, int type_number, int flash, float cap, int threads) {
    const int64_t batch = shape[0], heads = shape[1], kv_heads = shape[2], queries = shape[3], keys = shape[4], dim = shape[5];
    const int64_t floats = 2 * batch * (heads * queries + kv_heads * keys) * dim + queries * keys * (flash ? 1 : 1 + batch * heads);
    ggml_context* context = ggml_init({size_t(4 * floats + (8 << 20)), nullptr, false});
    const ggml_type type = ggml_type(type_number);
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
    return graph_of(context, out, threads);
}

// `op` is "delta", "mamba" or "conv". Each source is f32, has four `extents`, and comes in ggml's order.
Graph* recurrence_new(const char* op, int count, const int64_t (*extents)[4], const void* const* sources, int threads) {
    size_t floats = 0;
    for (int i = 0; i < count; i++) floats += extents[i][0] * extents[i][1] * extents[i][2] * extents[i][3];
    ggml_context* context = ggml_init({8 * floats + (1 << 20), nullptr, false});
    std::vector<ggml_tensor*> s;
    for (int i = 0; i < count; i++) s.push_back(tensor(context, GGML_TYPE_F32, sources[i], extents[i][0], extents[i][1], extents[i][2], extents[i][3]));
    if (!std::strcmp(op, "conv")) return graph_of(context, ggml_ssm_conv(context, s[0], s[1]), threads);
    if (!std::strcmp(op, "delta")) return graph_of(context, ggml_gated_delta_net(context, s[0], s[1], s[2], s[3], s[4], s[5], 1), threads);
    ggml_tensor* ids = ggml_new_tensor_1d(context, GGML_TYPE_I32, s[0]->ne[3]);
    for (int i = 0; i < ids->ne[0]; i++) static_cast<int32_t*>(ids->data)[i] = i;
    return graph_of(context, ggml_ssm_scan(context, s[0], s[1], s[2], s[3], s[4], s[5], ids, 1), threads);
}

void* graph_run(Graph* graph) {
    ggml_graph_compute(graph->graph, &graph->plan);
    return graph->out->data;
}

void graph_free(Graph* graph) {
    ggml_free(graph->context);
    delete graph;
}

void blocks_quantize(int type, const float* weights, void* blocks, int rows, int columns) {
    ggml_quantize_chunk(ggml_type(type), weights, blocks, 0, rows, columns, nullptr);
}

void product_free(Product* product) {
    ggml_backend_buffer_free(product->weights);
    ggml_free(product->weights_context);
    ggml_free(product->context);
    delete product;
}

// `shape` is m, n, k, and the choices and the experts, which are 1 in a plain product.
// With `repack`, the result is null unless ggml repacks this type on this CPU.
Product* product_new(const int64_t* shape, const float* a, const void* blocks, int type, int repack, int threads) {
    const int64_t m = shape[0], n = shape[1], k = shape[2], choices = shape[3], experts = shape[4];
    start_quietly();
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    void* extras = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts");
    ggml_backend_buffer_type_t* layouts = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(extras)(cpu);
    // `repack` counts along ggml's list of layouts, which has AMX's first if the CPU can run it.
    ggml_backend_buffer_type_t memory = ggml_backend_cpu_buffer_type();
    for (int index = 0; index < repack && memory; index++) memory = layouts[index];
    if (!memory) return nullptr;

    auto* made = new Product{};
    made->weights_context = ggml_init({ggml_tensor_overhead(), nullptr, true});
    ggml_tensor* b = ggml_new_tensor_3d(made->weights_context, ggml_type(type), k, n, experts);
    made->weights = ggml_backend_alloc_ctx_tensors_from_buft(made->weights_context, memory);
    made->context = ggml_init({size_t(4 * m * (choices * (n + 1) + k) + (1 << 20)), nullptr, false});
    if (experts > 1) {
        made->ids = ggml_new_tensor_2d(made->context, GGML_TYPE_I32, choices, m);
        made->out = ggml_mul_mat_id(made->context, b, tensor(made->context, GGML_TYPE_F32, a, k, 1, m, 1), made->ids);
    } else {
        made->out = ggml_mul_mat(made->context, b, tensor(made->context, GGML_TYPE_F32, a, k, m, 1, 1));
    }
    if (!ggml_backend_dev_supports_op(cpu, made->out)) {
        product_free(made);
        return nullptr;
    }
    ggml_backend_tensor_set(b, blocks, 0, ggml_nbytes(b));
    made->graph = ggml_new_graph(made->context);
    ggml_build_forward_expand(made->graph, made->out);
    made->plan = ggml_graph_plan(made->graph, threads, nullptr);
    made->work.resize(made->plan.work_size);
    made->plan.work_data = made->work.data();
    return made;
}

void* product_run(Product* product, const int32_t* ids) {
    if (ids) std::memcpy(product->ids->data, ids, ggml_nbytes(product->ids));
    ggml_graph_compute(product->graph, &product->plan);
    return product->out->data;
}

int model_quantize(const char* from, const char* to, int mixture) {
    start_quietly();
    llama_model_quantize_params options = llama_model_quantize_default_params();
    options.ftype = llama_ftype(mixture);
    return llama_model_quantize(from, to, &options);
}

// With more than one sequence, the context pools embeddings by their mean.
llama_context* model_new(const char* path, int positions, int batch, int sequences, int flash, int repack, int threads, int q4_cache) {
    start_quietly();
    llama_model_params loading = llama_model_default_params();
    loading.use_extra_bufts = repack;
    llama_model* model = llama_model_load_from_file(path, loading);
    if (!model) return nullptr;
    llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = positions;
    options.n_ubatch = batch;
    options.n_seq_max = sequences;
    options.kv_unified = true;
    options.n_threads = options.n_threads_batch = threads;
    options.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (q4_cache) options.type_k = options.type_v = GGML_TYPE_Q4_0;
    options.embeddings = sequences > 1;
    if (options.embeddings) options.pooling_type = LLAMA_POOLING_TYPE_MEAN;
    return llama_init_from_model(model, options);
}

// Feeds tokens from `position`, forgetting any later ones, and returns the last logits.
float* model_feed(llama_context* context, llama_token* tokens, int count, int position) {
    llama_memory_seq_rm(llama_get_memory(context), 0, position, -1);
    return llama_decode(context, llama_batch_get_one(tokens, count)) ? nullptr : llama_get_logits_ith(context, -1);
}

// Feeds a new text, and returns the logits after each of its tokens.
float* model_score(llama_context* context, llama_token* tokens, int count) {
    llama_memory_clear(llama_get_memory(context), false);
    std::vector<int8_t> wanted(count, true);
    llama_batch batch = llama_batch_get_one(tokens, count);
    batch.logits = wanted.data();
    return llama_decode(context, batch) ? nullptr : llama_get_logits(context);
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

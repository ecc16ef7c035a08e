// ggml keeps each head's state transposed, as [value_dim, key_dim], and writes the new states after the
// outputs. An operation may also ask for the states after each of its last tokens, the latest first.

#include <cmath>
#include <new>
#include <vector>

#include "operations.h"
#include "tensors.h"

namespace tilewise {
namespace {

bool has_only_f32(const ggml_tensor* op, int sources) {
    const auto is_f32 = [](const ggml_tensor* source) { return source && source->type == GGML_TYPE_F32; };
    return op->type == GGML_TYPE_F32 && std::all_of(op->src, op->src + sources, is_f32);
}

int64_t elements(const ggml_tensor* tensor) {
    return tensor->ne[0] * tensor->ne[1] * tensor->ne[2] * tensor->ne[3];
}

// A contiguous tensor of floats.
tilewise_tensor contiguous(void* data, std::initializer_list<int64_t> shape) {
    tilewise_tensor view = {data, sizeof(float), TILEWISE_F32, 0, {}, {}};
    for (const int64_t extent : shape) {
        view.shape[view.rank++] = static_cast<size_t>(extent);
        view.size *= static_cast<size_t>(extent);
    }
    return view;
}

// The same view, starting at `index` along one of its tensor's axes.
tilewise_tensor advanced(tilewise_tensor view, const ggml_tensor* tensor, int axis, int64_t index) {
    const size_t bytes = static_cast<size_t>(index) * tensor->nb[axis];
    view.data = static_cast<char*>(view.data) + bytes;
    view.size -= bytes;
    return view;
}

// The tokens from `first` to before `end` of a view whose first axis is tokens.
tilewise_tensor some_tokens(tilewise_tensor view, int64_t first, int64_t end) {
    const size_t tokens = std::max<size_t>(view.shape[0], 1);
    const size_t stride = view.strides[0] ? view.strides[0] * sizeof(float) : view.size / tokens;
    view.data = static_cast<char*>(view.data) + static_cast<size_t>(first) * stride;
    view.size -= static_cast<size_t>(first) * stride;
    view.shape[0] = static_cast<size_t>(end - first);
    return view;
}

// The sizes that both recurrences share, where `values` is [sequences, tokens, heads, value_dim].
struct Recurrence {
    int64_t sequences, tokens, heads, key_dim, value_dim, snapshots;

    Recurrence(const ggml_tensor* op, const ggml_tensor* keys, const ggml_tensor* values)
        : sequences(values->ne[3]),
          tokens(values->ne[2]),
          heads(values->ne[1]),
          key_dim(keys->ne[0]),
          value_dim(values->ne[0]),
          snapshots(std::max(op->op_params[0], 1)) {}

    int64_t output_len() const { return tokens * heads * value_dim; }
    int64_t state_len() const { return heads * key_dim * value_dim; }

    bool fits(const ggml_tensor* op, const ggml_tensor* state) const {
        const auto row = static_cast<size_t>(key_dim) * sizeof(float);
        return tokens > 0 && elements(op) == sequences * (output_len() + snapshots * state_len()) &&
               state->ne[0] == key_dim && state->ne[1] == value_dim && state->ne[2] == heads &&
               state->nb[1] == row && state->nb[2] == row * static_cast<size_t>(value_dim);
    }

    tilewise_tensor state_at(void* data) const {
        tilewise_tensor state = contiguous(data, {heads, key_dim, value_dim});
        state.strides[0] = static_cast<size_t>(key_dim * value_dim);
        state.strides[1] = 1;
        state.strides[2] = static_cast<size_t>(key_dim);
        return state;
    }
};

// One sequence's inputs, each with tokens as its first axis.
struct Inputs {
    tilewise_tensor queries, keys, values, log_decay, factors;
    void* state;
};

// Runs one sequence: all tokens up to the first snapshot at once, and then one token for each later one.
tilewise_status run_sequence(const ggml_tensor* op, const Recurrence& sizes, int64_t sequence, Inputs inputs,
                             tilewise_linear_attention_options options, const tilewise_threads* threads) {
    auto* const results = static_cast<float*>(op->data);
    int64_t first = 0;
    for (int64_t slot = std::min(sizes.snapshots, sizes.tokens) - 1; slot >= 0; slot--) {
        const int64_t end = sizes.tokens - slot;
        const auto some = [&](const tilewise_tensor& view) { return some_tokens(view, first, end); };
        const tilewise_tensor q = some(inputs.queries), k = some(inputs.keys), v = some(inputs.values),
                              g = some(inputs.log_decay), factors = some(inputs.factors);
        (op->op == GGML_OP_SSM_SCAN ? options.step_size : options.beta) = &factors;

        float* const target = results + sizes.sequences * sizes.output_len() +
                              (slot * sizes.sequences + sequence) * sizes.state_len();
        const tilewise_tensor before = sizes.state_at(inputs.state), after = sizes.state_at(target);
        const tilewise_recurrent_state state = {&after, &before, nullptr};
        const tilewise_tensor out =
            contiguous(results + (sequence * sizes.tokens + first) * sizes.heads * sizes.value_dim,
                       {end - first, sizes.heads, sizes.value_dim});
        const tilewise_status status =
            tilewise_linear_attention(&q, &k, &v, &g, &state, &out, &options, threads);
        if (status != TILEWISE_OK) return status;
        inputs.state = target;
        first = end;
    }
    return TILEWISE_OK;
}

// One sequence of a tensor of [sequences, tokens, heads, dim], which may be broadcast over the sequences.
tilewise_tensor sequence_of(const ggml_tensor* tensor, int64_t sequence, int64_t sequences) {
    return advanced(view_of(tensor, {2, 1, 0}), tensor, 3, sequence / (sequences / tensor->ne[3]));
}

tilewise_status run_delta_rule(const ggml_tensor* op, const tilewise_threads* threads) {
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *g = op->src[3], *beta = op->src[4],
                      *state = op->src[5];
    const Recurrence sizes(op, k, v);
    tilewise_linear_attention_options options = {};
    options.size = sizeof options;
    options.tiled_heads = 1;
    tilewise_status status = TILEWISE_OK;
    for (int64_t sequence = 0; sequence < sizes.sequences && status == TILEWISE_OK; sequence++) {
        const auto own = [&](const ggml_tensor* tensor) {
            return sequence_of(tensor, sequence, sizes.sequences);
        };
        Inputs inputs = {own(q), own(k), own(v), own(g), own(beta), own(state).data};
        inputs.factors.rank = 2;
        if (g->ne[0] == 1) inputs.log_decay.rank = 2;
        status = run_sequence(op, sizes, sequence, inputs, options, threads);
    }
    return status;
}

// Mamba-2, where q is C, k is B, the step size is softplus(dt), and the log decay is that times A.
tilewise_status run_scan(const ggml_tensor* op, const tilewise_threads* threads) {
    const ggml_tensor *states = op->src[0], *x = op->src[1], *dt = op->src[2], *b = op->src[4],
                      *c = op->src[5];
    const auto* rates = static_cast<const float*>(op->src[3]->data);
    const auto* ids = static_cast<const int32_t*>(op->src[6]->data);
    const Recurrence sizes(op, b, x);
    tilewise_linear_attention_options options = {};
    options.size = sizeof options;
    options.scale = 1;
    const auto heads = static_cast<size_t>(sizes.heads), tokens = static_cast<size_t>(sizes.tokens);
    std::vector<float> steps(tokens * heads), log_decay(steps.size());
    tilewise_status status = TILEWISE_OK;
    for (int64_t sequence = 0; sequence < sizes.sequences && status == TILEWISE_OK; sequence++) {
        for (size_t token = 0; token < tokens; token++) {
            const float* raw =
                static_cast<const float*>(dt->data) +
                (static_cast<size_t>(sequence) * dt->nb[2] + token * dt->nb[1]) / sizeof(float);
            for (size_t head = 0; head < heads; head++) {
                const float step = std::max(raw[head], 0.0F) + std::log(1 + std::exp(-std::abs(raw[head])));
                steps[token * heads + head] = step;
                log_decay[token * heads + head] = step * rates[head];
            }
        }
        const auto own = [&](const ggml_tensor* tensor) {
            return sequence_of(tensor, sequence, sizes.sequences);
        };
        const Inputs inputs = {own(c),
                               own(b),
                               own(x),
                               contiguous(log_decay.data(), {sizes.tokens, sizes.heads}),
                               contiguous(steps.data(), {sizes.tokens, sizes.heads}),
                               advanced(view_of(states, {2}), states, 3, ids[sequence]).data};
        status = run_sequence(op, sizes, sequence, inputs, options, threads);
    }
    return status;
}

// The source is [sequences, channels, earlier + tokens]: it starts with the state, and ggml saves that
// itself.
tilewise_status run_convolution(const ggml_tensor* op, const tilewise_threads* threads) {
    const ggml_tensor* source = op->src[0];
    const int64_t channels = op->ne[0], tokens = op->ne[1], earlier = op->src[1]->ne[0] - 1;
    const tilewise_tensor weight = view_of(op->src[1], {1, 0});
    thread_local std::vector<float> unused;
    unused.resize(static_cast<size_t>(earlier * channels));
    const tilewise_tensor after = contiguous(unused.data(), {earlier, channels});
    tilewise_status status = TILEWISE_OK;
    for (int64_t sequence = 0; sequence < op->ne[2] && status == TILEWISE_OK; sequence++) {
        const tilewise_tensor all = advanced(view_of(source, {0, 1}), source, 2, sequence);
        const tilewise_tensor before = some_tokens(all, 0, earlier),
                              x = some_tokens(all, earlier, earlier + tokens);
        const tilewise_tensor out = advanced(view_of(op, {1, 0}), op, 2, sequence);
        const tilewise_recurrent_state state = {&after, &before, nullptr};
        status = tilewise_causal_conv(&x, &weight, nullptr, 0, &state, &out, threads);
    }
    return status;
}

}  // namespace

bool takes_recurrence(const ggml_tensor* op) {
    switch (op->op) {
        case GGML_OP_GATED_DELTA_NET:
            return has_at_most(op, 6, 1) && has_only_f32(op, 6) && op->src[0]->ne[1] == op->src[1]->ne[1] &&
                   Recurrence(op, op->src[1], op->src[2]).fits(op, op->src[5]);
        case GGML_OP_SSM_SCAN:
            // Mamba-1 has a decay for each element of the state, which is another recurrence.
            return has_at_most(op, 7, 1) && has_only_f32(op, 6) && op->src[3]->ne[0] == 1 &&
                   Recurrence(op, op->src[4], op->src[1]).fits(op, op->src[0]);
        case GGML_OP_SSM_CONV:
            return has_at_most(op, 2, 0) && has_only_f32(op, 2) && elements(op) > 0;
        default:
            return false;
    }
}

tilewise_status run_recurrence(const ggml_tensor* op, const tilewise_threads* threads) try {
    if (op->op == GGML_OP_SSM_CONV) return run_convolution(op, threads);
    return op->op == GGML_OP_SSM_SCAN ? run_scan(op, threads) : run_delta_rule(op, threads);
} catch (const std::bad_alloc&) {
    return TILEWISE_OUT_OF_MEMORY;
}

}  // namespace tilewise

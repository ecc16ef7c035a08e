#include <cmath>
#include <new>
#include <vector>

#include "operations.h"
#include "tensors.h"

namespace tilewise {
namespace {

// The operation's sources and parameters, by index. Parameter 3 is the accumulator's precision, and
// parameter 4 a bound on the visible keys. Neither changes what we compute.
constexpr int MASK = 3, SINKS = 4, KV_ROWS = 5, SOURCES = HAS_KV_ROWS ? 6 : 5;
constexpr int SCALE = 0, MAX_BIAS = 1, SOFT_CAP = 2, PARAMETERS = 5;

// The bits of two f16 values.
constexpr uint16_t HIDDEN = 0xFC00, ZERO = 0;

// What a mask says, in the form that is fastest to use.
struct Ranges {
    // For each sequence and query, the first key that it sees and the key after the last.
    std::vector<size_t> bounds;
    // Whether the mask is zero throughout every range, so that it need not be read again.
    bool say_it_all = true;
};

// The keys of each sequence.
int64_t key_count(const ggml_tensor* op) {
    return op->src[KV_ROWS] ? op->src[KV_ROWS]->ne[0] : op->src[1]->ne[1];
}

// The mask is the same for all heads.
Ranges ranges_of(const ggml_tensor* mask, const ggml_tensor* queries, int64_t keys) {
    Ranges ranges;
    ranges.bounds.reserve(static_cast<size_t>(2 * queries->ne[3] * queries->ne[1]));
    const auto is_visible = [](uint16_t entry) { return entry != HIDDEN; };
    for (int64_t sequence = 0; sequence < queries->ne[3]; sequence++) {
        for (int64_t query = 0; query < queries->ne[1]; query++) {
            const auto* row = static_cast<const uint16_t*>(mask->data) +
                              (sequence % mask->ne[3] * mask->ne[1] + query) * mask->ne[0];
            const uint16_t* first = std::find_if(row, row + keys, is_visible);
            const uint16_t* last = std::find_if(std::make_reverse_iterator(row + keys),
                                                std::make_reverse_iterator(first), is_visible)
                                       .base();
            // If the first entry is zero and each equals the next, all are. memcmp is vectorised.
            ranges.say_it_all = ranges.say_it_all &&
                                (first == last || (*first == ZERO && std::equal(first + 1, last, first)));
            ranges.bounds.insert(ranges.bounds.end(),
                                 {static_cast<size_t>(first - row), static_cast<size_t>(last - row)});
        }
    }
    return ranges;
}

// ALiBi's slopes (Press, Smith and Lewis). With n the largest power of two within the number of heads,
// the first n slopes are 2^(-max_bias * i / n) for i from 1, and the others lie halfway between those.
std::vector<float> alibi_slopes(int64_t heads, float max_bias) {
    const double n = std::exp2(std::floor(std::log2(static_cast<double>(heads))));
    std::vector<float> slopes(static_cast<size_t>(heads));
    for (size_t head = 0; head < slopes.size(); head++) {
        const auto index = static_cast<double>(head);
        slopes[head] =
            static_cast<float>(std::exp2(-max_bias * (index < n ? index + 1 : index - n + 0.5) / n));
    }
    return slopes;
}

}  // namespace

bool takes_attention(const ggml_tensor* op) {
    if (op->op != GGML_OP_FLASH_ATTN_EXT || !has_at_most(op, SOURCES, PARAMETERS)) return false;
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[MASK];
    const auto broadcasts = [&](int axis) { return mask->ne[axis] == 1 || mask->ne[axis] == q->ne[axis]; };
    const bool mask_fits = !mask || (mask->type == GGML_TYPE_F16 && mask->ne[0] >= key_count(op) &&
                                     mask->ne[1] >= q->ne[1] && broadcasts(2) && broadcasts(3));
    // To Tilewise, a scale of 0 means the default one.
    return is_float(q) && is_float(k) && is_float(v) && k->ne[2] == v->ne[2] && mask_fits &&
           float_parameter(op, SCALE) != 0;
}

tilewise_status run_attention(const ggml_tensor* op, const tilewise_threads* threads) try {
    const ggml_tensor *q = op->src[0], *mask = op->src[MASK];
    tilewise_attention_options options = {};
    options.size = sizeof options;
    options.scale = float_parameter(op, SCALE);
    options.soft_cap = float_parameter(op, SOFT_CAP);
    options.sinks = op->src[SINKS] ? static_cast<const float*>(op->src[SINKS]->data) : nullptr;

    Ranges ranges;
    tilewise_tensor bias = {};
    std::vector<float> slopes;
    if (mask && mask->ne[2] == 1) {
        ranges = ranges_of(mask, q, key_count(op));
        options.ranges = ranges.bounds.data();
    }
    if (mask && !(options.ranges && ranges.say_it_all)) {
        bias = view_of(mask, {3, 2, 1, 0});
        options.bias = &bias;
    }
    if (const float max_bias = float_parameter(op, MAX_BIAS); max_bias > 0) {
        slopes = alibi_slopes(q->ne[2], max_bias);
        options.bias_scales = slopes.data();
    }

    // ggml's inputs are [sequences, heads, tokens, dim], and its result [sequences, tokens, heads, dim].
    const tilewise_tensor queries = view_of(q, {3, 1, 2, 0}), out = view_of(op, {3, 2, 1, 0});
    if (!op->src[KV_ROWS]) {
        const tilewise_tensor keys = view_of(op->src[1], {3, 1, 2, 0}),
                              values = view_of(op->src[2], {3, 1, 2, 0});
        return tilewise_attention(&queries, &keys, &values, &out, &options, threads);
    }
    // A list of rows is a block table, for pages of one token.
    const tilewise_tensor keys = view_of(op->src[1], {1, 3, 2, 0}),
                          values = view_of(op->src[2], {1, 3, 2, 0});
    const tilewise_tensor table = view_of(op->src[KV_ROWS], {1, 0});
    const std::vector<size_t> lens(queries.shape[0], static_cast<size_t>(key_count(op)));
    return tilewise_attention_paged(&queries, &keys, &values, &table, lens.data(), &out, &options, threads);
} catch (const std::bad_alloc&) {
    return TILEWISE_OUT_OF_MEMORY;
}

}  // namespace tilewise

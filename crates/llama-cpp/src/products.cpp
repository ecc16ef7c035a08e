#include "operations.h"
#include "tensors.h"

namespace tilewise {
namespace {

// The parameters of a product, by index. The first is the accumulator's precision, and ours is always f32.
constexpr int HINT = 1, WEIGHT_PRECISION = 2, INPUT_PRECISION = 3;
// GGML_PREC_Q8, which older versions lack. A smaller number, other than 0, asks for more bits.
constexpr int32_t EIGHT_BITS = 30;

bool has_plain_meaning(const ggml_tensor* op, int sources) {
    const int32_t precision = op->op_params[INPUT_PRECISION];
    return has_at_most(op, sources, INPUT_PRECISION + 1) && op->op_params[HINT] == 0 &&
           op->op_params[WEIGHT_PRECISION] == 0 && (precision == 0 || precision >= EIGHT_BITS);
}

}  // namespace

bool takes_product(const ggml_tensor* op) {
    if (op->op != GGML_OP_MUL_MAT && op->op != GGML_OP_MUL_MAT_ID) return false;
    const ggml_tensor *weights = op->src[0], *x = op->src[1];
    // A model's few f32 matrices are small, and are the ones that graphs use in other ways too.
    if (weights->view_src || weights->type == GGML_TYPE_F32 || !tilewise_is_weight_type(weights->type))
        return false;
    if (!is_float(x) || op->type != GGML_TYPE_F32 || weights->ne[3] != 1) return false;
    if (op->op == GGML_OP_MUL_MAT) return weights->ne[2] == 1 && has_plain_meaning(op, 2);

    const bool is_evenly_spaced = x->ne[2] == 1 || x->nb[2] == x->nb[1] * static_cast<size_t>(x->ne[1]);
    return (x->ne[1] == 1 || (x->ne[1] == op->src[2]->ne[0] && is_evenly_spaced)) && has_plain_meaning(op, 3);
}

tilewise_status run_product(const tilewise_linear* layer, const ggml_tensor* op,
                            const tilewise_threads* threads) {
    const ggml_tensor* input = op->src[1];
    if (op->op == GGML_OP_MUL_MAT) {
        const tilewise_tensor x = view_of(input, {3, 2, 1, 0}), out = view_of(op, {3, 2, 1, 0});
        return tilewise_linear_run(layer, &x, &out, threads);
    }
    const tilewise_tensor x = input->ne[1] == 1 ? view_of(input, {2, 0}) : view_of(input, {2, 1, 0});
    const tilewise_tensor ids = view_of(op->src[2], {1, 0}), out = view_of(op, {2, 1, 0});
    return tilewise_linear_run_experts(layer, &x, &ids, &out, threads);
}

}  // namespace tilewise

// Compares products on weights in the plug-in's buffer with the same products on weights in ggml's own.
//
// test-backend-ops cannot put weights in another buffer, so this runs the shapes that it lists. A line
// of input is one of these, and the line of output is the normalised mean squared error:
//
//   MUL_MAT     TYPE_A TYPE_B M N K  BATCH[2] REPEATS[2] PERMUTATION[4] VIEWED_K
//   MUL_MAT_ID  TYPE_A TYPE_B M N K  EXPERTS USED SHARES_INPUT SKIPS
//
// Every weight goes to the plug-in, even one that llama.cpp would not give it. So this also tests that it
// hands back to ggml what it declines.

#include <algorithm>
#include <cstring>
#include <iostream>
#include <iterator>
#include <numeric>
#include <random>
#include <sstream>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"

static ggml_type read_type(std::istream& line) {
    std::string name;
    line >> name;
    int type = 0;
    while (!ggml_type_name(ggml_type(type)) || name != ggml_type_name(ggml_type(type))) type++;
    return ggml_type(type);
}

static void randomise(ggml_tensor* tensor, std::mt19937& random) {
    // A few distinct rows, since quantising takes far longer than multiplying.
    const int64_t distinct = 37, width = tensor->ne[0];
    std::vector<float> values(distinct * width), importance(width, 1);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
    std::vector<char> rows(distinct * tensor->nb[1]), bytes;
    ggml_quantize_chunk(tensor->type, values.data(), rows.data(), 0, distinct, width, importance.data());
    for (int64_t row = 0; row < ggml_nrows(tensor); row++) {
        const char* start = &rows[random() % distinct * tensor->nb[1]];
        bytes.insert(bytes.end(), start, start + tensor->nb[1]);
    }
    ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
}

static std::vector<float> product(const std::string& description, ggml_backend_t cpu,
                                  ggml_backend_buffer_type_t memory) {
    std::istringstream line(description);
    std::string op;
    line >> op;
    const ggml_type type_a = read_type(line), type_b = read_type(line);
    const std::vector<int64_t> numbers(std::istream_iterator<int64_t>(line), {});
    const int64_t m = numbers[0], n = numbers[1], k = numbers[2], *rest = &numbers[3];

    ggml_context* weights = ggml_init({ggml_tensor_overhead(), nullptr, true});
    ggml_context* others = ggml_init({16 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true});
    ggml_tensor *a, *b, *ids = nullptr, *out;
    if (op == "MUL_MAT") {
        const int64_t *order = &rest[4], width = std::max(k, rest[8]);
        const int64_t of_a[] = {width, m, rest[0], rest[1]},
                      of_b[] = {width, n, rest[0] * rest[2], rest[1] * rest[3]};
        a = ggml_new_tensor_4d(weights, type_a, of_a[order[0]], of_a[order[1]], of_a[order[2]],
                               of_a[order[3]]);
        b = ggml_new_tensor_4d(others, type_b, of_b[order[0]], of_b[order[1]], of_b[order[2]],
                               of_b[order[3]]);
        const auto operand = [&](ggml_tensor* it) {
            if (width > k)
                return ggml_view_4d(others, it, k, it->ne[1], it->ne[2], it->ne[3], it->nb[1], it->nb[2],
                                    it->nb[3], 0);
            return std::is_sorted(order, order + 4)
                       ? it
                       : ggml_permute(others, it, order[0], order[1], order[2], order[3]);
        };
        out = ggml_mul_mat(others, operand(a), operand(b));
    } else {
        a = ggml_new_tensor_3d(weights, type_a, k, m, rest[0]);
        b = ggml_new_tensor_3d(others, type_b, k, rest[2] ? 1 : rest[1], n);
        ids = ggml_new_tensor_2d(others, GGML_TYPE_I32, rest[0], n);
        out = ggml_mul_mat_id(others, a, b, ggml_view_2d(others, ids, rest[1], n, ids->nb[1], 0));
    }
    ggml_backend_buffer_t buffers[] = {ggml_backend_alloc_ctx_tensors_from_buft(weights, memory),
                                       ggml_backend_alloc_ctx_tensors(others, cpu)};

    std::mt19937 random(1);
    randomise(a, random);
    randomise(b, random);
    for (int64_t token = 0; ids && token < n; token++) {
        std::vector<int32_t> chosen(rest[0]);
        std::iota(chosen.begin(), chosen.end(), 0);
        std::shuffle(chosen.begin(), chosen.end(), random);
        if (rest[3] && token % 2 == 1) chosen[token % rest[1]] = -1;
        ggml_backend_tensor_set(ids, chosen.data(), token * ids->nb[1], ids->nb[1]);
    }
    ggml_cgraph* graph = ggml_new_graph(others);
    ggml_build_forward_expand(graph, out);
    ggml_backend_graph_compute(cpu, graph);
    std::vector<float> result(ggml_nelements(out));
    ggml_backend_tensor_get(out, result.data(), 0, ggml_nbytes(out));
    for (ggml_backend_buffer_t buffer : buffers) ggml_backend_buffer_free(buffer);
    ggml_free(weights);
    ggml_free(others);
    return result;
}

int main() {
    ggml_backend_load_all();
    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    const auto function = [&](const char* name) {
        return ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), name);
    };
    ggml_backend_buffer_type_t ours = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
        function("ggml_backend_dev_get_extra_bufts"))(device)[0];
    if (!ours || std::strcmp(ggml_backend_buft_name(ours), "TILEWISE") != 0) return 1;
    ggml_backend_t cpu = ggml_backend_dev_init(device, nullptr);
    reinterpret_cast<ggml_backend_set_n_threads_t>(function("ggml_backend_set_n_threads"))(cpu, 2);

    for (std::string line; getline(std::cin, line);) {
        const std::vector<float> want = product(line, cpu, ggml_backend_dev_buffer_type(device)),
                                 got = product(line, cpu, ours);
        double error = 0, size = 0;
        for (size_t i = 0; i < want.size(); i++)
            error += (got[i] - want[i]) * (got[i] - want[i]), size += want[i] * want[i];
        std::cout << error / size << std::endl;
    }
}

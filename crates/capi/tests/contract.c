// The C interface against plain loops, and with every kind of bad argument.

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tilewise.h"

#define OK(call) assert((call) == TILEWISE_OK || !puts(tilewise_last_error()))
#define REFUSED(call, cause)                                                                \
    assert(((call) == TILEWISE_INVALID_ARGUMENT && strstr(tilewise_last_error(), cause)) || \
           !puts(tilewise_last_error()))
#define TENSOR(array, dtype, rank, ...) \
    (&(tilewise_tensor){array, sizeof array, dtype, rank, {__VA_ARGS__}, {0}})
#define FLOATS(array, rank, ...) TENSOR(array, TILEWISE_F32, rank, __VA_ARGS__)

static void fill(void *floats, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(float); i++) ((float *)floats)[i] = (float)(rand() % 17 - 8) / 8;
}

// Runs the workers one by one, from the last, and counts its calls.
static void run_backwards(void *calls, size_t workers, tilewise_worker worker, void *job) {
    ++*(int *)calls;
    while (workers--) worker(job, workers);
}

static void linear_layers(void) {
    enum { M = 40, N = 300, K = 256 };
    static float w[N][K], copy[N][K], bias[N], x[M][K], out[M][N];
    fill(w, sizeof w), fill(bias, sizeof bias), fill(x, sizeof x);
    int calls = 0;
    const tilewise_threads threads = {3, run_backwards, &calls};
    tilewise_linear *layer;
    tilewise_linear_options options = {.size = sizeof options, .bias = FLOATS(bias, 1, N)};
    OK(tilewise_linear_new(FLOATS(w, 2, N, K), &options, NULL, &layer));
    OK(tilewise_linear_run(layer, FLOATS(x, 2, M, K), FLOATS(out, 2, M, N), &threads));
    assert(calls > 0);
    for (int i = 0; i < M * N; i++) {
        float want = bias[i % N];
        for (int k = 0; k < K; k++) want += x[i / N][k] * w[i % N][k];
        assert(out[i / N][i % N] == want);
    }
    OK(tilewise_linear_weights(layer, copy, sizeof copy, NULL));
    assert(memcmp(w, copy, sizeof w) == 0);

    REFUSED(tilewise_linear_weights(layer, copy, 4, NULL), "size is 4");
    REFUSED(tilewise_linear_weights(layer, NULL, sizeof copy, NULL), "out is null");
    REFUSED(tilewise_linear_run(NULL, FLOATS(x, 2, M, K), FLOATS(out, 2, M, N), NULL), "layer is null");
    REFUSED(tilewise_linear_run(layer, NULL, FLOATS(out, 2, M, N), NULL), "x is null");
    REFUSED(tilewise_linear_run(layer, FLOATS(x, 2, M + 1, K), FLOATS(out, 2, M, N), NULL), "x: ");
    REFUSED(tilewise_linear_run(layer, FLOATS(x, 2, M, K), FLOATS(out, 2, M, N - 1), NULL), "300 outputs");
    REFUSED(tilewise_linear_run(layer, FLOATS(x, 5, M, K), FLOATS(out, 2, M, N), NULL), "5 axes");
    REFUSED(tilewise_linear_run(layer, FLOATS(x, 2, 1, K), FLOATS(x, 2, 1, N), NULL), "overlaps");
    REFUSED(tilewise_linear_run(layer, TENSOR(x, TILEWISE_Q4_0, 2, M, K), FLOATS(out, 2, M, N), NULL),
            "type 2");
    tilewise_tensor no_data = *FLOATS(out, 2, M, N);
    no_data.data = NULL;
    REFUSED(tilewise_linear_run(layer, FLOATS(x, 2, M, K), &no_data, NULL), "out is null");
    REFUSED(tilewise_linear_run(layer, FLOATS(x, 2, M, K), FLOATS(out, 2, M, N),
                                &(tilewise_threads){2, NULL, NULL}),
            "threads.run");
    tilewise_linear_free(layer);
    tilewise_linear_free(NULL);

    REFUSED(tilewise_linear_new(FLOATS(w, 2, N, K), NULL, NULL, NULL), "layer is null");
    REFUSED(tilewise_linear_new(TENSOR(w, 16, 2, N, K), NULL, NULL, &layer), "type 16");
    REFUSED(tilewise_linear_new(TENSOR(w, TILEWISE_Q4_K, 2, N, K), NULL, NULL, &layer), "weights: ");
}

static void options_of_other_releases(void) {
    float w[2][2] = {{0}};
    tilewise_linear *layer;
    size_t *older = malloc(sizeof *older);
    *older = sizeof *older;
    OK(tilewise_linear_new(FLOATS(w, 2, 2, 2), (void *)older, NULL, &layer));
    tilewise_linear_free(layer);
    free(older);

    struct {
        tilewise_linear_options known;
        size_t added;
    } newer = {.known.size = sizeof newer};
    OK(tilewise_linear_new(FLOATS(w, 2, 2, 2), &newer.known, NULL, &layer));
    tilewise_linear_free(layer);
    newer.added = 1;
    REFUSED(tilewise_linear_new(FLOATS(w, 2, 2, 2), &newer.known, NULL, &layer), "later Tilewise");
    newer.known.size = 0;
    REFUSED(tilewise_linear_new(FLOATS(w, 2, 2, 2), &newer.known, NULL, &layer), "options.size is 0");
}

static void experts(void) {
    enum { E = 3, T = 4, C = 2, N = 5, K = 7 };
    float w[E][N][K], x[T][C][K], out[T][C][N];
    int32_t ids[T][C] = {{-1, 2}, {1, 1}, {2, 0}, {0, -1}};
    fill(w, sizeof w), fill(x, sizeof x);
    tilewise_linear *layer;
    OK(tilewise_linear_new(FLOATS(w, 3, E, N, K), NULL, NULL, &layer));
    const tilewise_tensor first_choices = {x, sizeof x, TILEWISE_F32, 2, {T, K}, {C * K, 1}};
    const tilewise_tensor *chosen = TENSOR(ids, TILEWISE_I32, 2, T, C), *results = FLOATS(out, 3, T, C, N);
    for (int per_choice = 0; per_choice < 2; per_choice++) {
        OK(tilewise_linear_run_experts(layer, per_choice ? FLOATS(x, 3, T, C, K) : &first_choices, chosen,
                                       results, NULL));
        for (int i = 0; i < T * C * N; i++) {
            const int t = i / N / C, c = i / N % C;
            float want = 0;
            for (int k = 0; k < K && ids[t][c] >= 0; k++)
                want += x[t][c * per_choice][k] * w[ids[t][c]][i % N][k];
            assert(out[t][c][i % N] == want);
        }
    }
    ids[1][0] = E;
    REFUSED(tilewise_linear_run_experts(layer, &first_choices, chosen, results, NULL), "ids");
    REFUSED(tilewise_linear_run_experts(layer, &first_choices, FLOATS(ids, 2, T, C), results, NULL),
            "TILEWISE_I32");
    tilewise_linear_free(layer);
}

static void attention_from_each_storage(void) {
    enum { T = 2, S = 6, H = 2, D = 16, WINDOW = 3 };
    float q[T][H][D], k[S][D], v[S][D], bias[S], out[3][T][H][D];
    const float scales[H] = {0.5f, 2}, sinks[H] = {0, 1}, slopes[H] = {0.25f, 0.125f};
    fill(q, sizeof q), fill(k, sizeof k), fill(v, sizeof v), fill(bias, sizeof bias);
    tilewise_attention_options options = {sizeof options,     0.5f,   4,      1,    WINDOW, NULL,
                                          FLOATS(bias, 1, S), scales, slopes, sinks};
    const tilewise_tensor *queries = FLOATS(q, 4, 1, T, H, D);
    OK(tilewise_attention(queries, FLOATS(k, 4, 1, S, 1, D), FLOATS(v, 4, 1, S, 1, D),
                          FLOATS(out[0], 4, 1, T, H, D), &options, NULL));
    for (int i = 0; i < T * H * D; i++) {
        const int t = i / D / H, h = i / D % H, position = S - T + t;
        double sum = exp(sinks[h]), value = 0;
        for (int key = position + 1 - WINDOW; key <= position; key++) {
            double dot = 0;
            for (int d = 0; d < D; d++) dot += q[t][h][d] * k[key][d];
            const double weight =
                exp(4 * tanh(0.5 * dot / 4) - slopes[h] * (position - key) + scales[h] * bias[key]);
            sum += weight, value += weight * v[key][i % D];
        }
        assert(fabs(out[0][t][h][i % D] - value / sum) < 1e-5);
    }

    int32_t table[] = {0, 1, 2};
    const size_t lens[] = {S}, ranges[T][2] = {{2, 5}, {3, 6}};
    options.ranges = ranges[0];
    const tilewise_tensor *key_pages = FLOATS(k, 4, 3, 2, 1, D), *value_pages = FLOATS(v, 4, 3, 2, 1, D);
    const tilewise_tensor *pages = TENSOR(table, TILEWISE_I32, 2, 1, 3),
                          *second = FLOATS(out[1], 4, 1, T, H, D);
    REFUSED(tilewise_attention_paged(queries, key_pages, value_pages, pages, lens, second, &options, NULL),
            "both causal and ranges");
    options.causal = options.window = 0;
    OK(tilewise_attention_paged(queries, key_pages, value_pages, pages, lens, second, &options, NULL));
    REFUSED(tilewise_attention_paged(queries, key_pages, value_pages, pages, NULL, second, &options, NULL),
            "lens is null");

    tilewise_cache *cache;
    uint64_t parent, child;
    OK(tilewise_cache_new(
        1, 1, D,
        &(tilewise_cache_options){sizeof(tilewise_cache_options), TILEWISE_CACHE_F32, 0, 2 * 64 * 2 * D * 4},
        &cache));
    OK(tilewise_sequence_new(cache, 0, &parent));
    for (int twice = 0; twice < 2; twice++)
        OK(tilewise_sequence_append(cache, parent, 0, FLOATS(k, 3, S, 1, D), FLOATS(v, 3, S, 1, D), NULL));
    OK(tilewise_sequence_new(cache, parent, &child));
    OK(tilewise_sequence_truncate(cache, child, S));
    OK(tilewise_sequence_free(cache, parent));
    OK(tilewise_attention_cached(queries, cache, 0, &child, FLOATS(out[2], 4, 1, T, H, D), &options, NULL));
    assert(memcmp(out[0], out[1], sizeof out[0]) == 0 && memcmp(out[0], out[2], sizeof out[0]) == 0);
    REFUSED(tilewise_attention_cached(queries, cache, 0, &parent, second, &options, NULL), "freed");
    const tilewise_tensor many = {k, sizeof k, TILEWISE_F32, 3, {200, 1, D}, {0, 0, 1}};
    assert(tilewise_sequence_append(cache, child, 0, &many, &many, NULL) == TILEWISE_CACHE_FULL);
    tilewise_cache_free(cache);
}

// Two sequences of one token, where each state is one number.
static void recurrences(void) {
    float ones[2] = {1, 1}, v[2] = {3, 5}, g[2] = {0, -INFINITY}, beta[2] = {0.5F, 1};
    float before[2] = {1, 9}, after[2], out[2], weight[2] = {10, 1}, bias[1] = {100};
    const size_t lens[2] = {1, 1};
    const tilewise_tensor *keys = FLOATS(ones, 3, 2, 1, 1), *values = FLOATS(v, 3, 2, 1, 1);
    const tilewise_tensor *decays = FLOATS(g, 2, 2, 1), *result = FLOATS(out, 3, 2, 1, 1);
    tilewise_recurrent_state state = {FLOATS(after, 4, 2, 1, 1, 1), FLOATS(before, 4, 2, 1, 1, 1), lens};
    tilewise_linear_attention_options options = {.size = sizeof options, .beta = FLOATS(beta, 2, 2, 1)};
    OK(tilewise_linear_attention(keys, keys, values, decays, &state, result, &options, NULL));
    assert(out[0] == 2 && out[1] == 5 && after[0] == 2 && before[0] == 1);
    options.step_size = options.beta;
    REFUSED(tilewise_linear_attention(keys, keys, values, decays, &state, result, &options, NULL), "both");
    REFUSED(tilewise_linear_attention(keys, keys, values, decays, NULL, result, NULL, NULL), "state is null");
    state.initial = state.state;
    REFUSED(tilewise_linear_attention(keys, keys, values, decays, &state, result, NULL, NULL), "overlaps");

    const tilewise_recurrent_state last = {FLOATS(before, 2, 1, 1), NULL, NULL};
    OK(tilewise_causal_conv(FLOATS(v, 2, 2, 1), FLOATS(weight, 2, 1, 2), bias, 0, &last, FLOATS(out, 2, 2, 1), NULL));
    assert(out[0] == 113 && out[1] == 135 && before[0] == 5);
}

int main(void) {
    setbuf(stdout, NULL);
    linear_layers();
    options_of_other_releases();
    experts();
    attention_from_each_storage();
    recurrences();
    puts("passed");
    return 0;
}

// Projects three tokens with Q8_0 weights, caches them, and attends over them on two threads.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tilewise.h"

enum { TOKENS = 3, DIM = 32, Q8_0_BYTES = 2 + DIM };

static void check(tilewise_status status) {
    if (status != TILEWISE_OK) {
        fprintf(stderr, "%s\n", tilewise_last_error());
        exit(1);
    }
}

struct second_worker {
    tilewise_worker worker;
    void *job;
};

static void *start(void *argument) {
    struct second_worker *second = argument;
    second->worker(second->job, 1);
    return NULL;
}

// A real program would hand the workers to its thread pool.
static void run_on_two_threads(void *context, size_t workers, tilewise_worker worker, void *job) {
    (void)context;
    struct second_worker second = {worker, job};
    pthread_t thread;
    int is_started = workers > 1 && pthread_create(&thread, NULL, start, &second) == 0;
    worker(job, 0);
    if (is_started) pthread_join(thread, NULL);
}

int main(void) {
    const tilewise_threads threads = {.count = 2, .run = run_on_two_threads};

    // The identity matrix. Each row is one block: a scale of 1.0 in f16, and 32 signed bytes.
    unsigned char blocks[DIM][Q8_0_BYTES] = {{0}};
    for (int row = 0; row < DIM; row++) {
        blocks[row][1] = 0x3C;
        blocks[row][2 + row] = 1;
    }
    const tilewise_tensor weights = {blocks, sizeof blocks, TILEWISE_Q8_0, 2, {DIM, DIM}, {0}};
    tilewise_linear *layer;
    check(tilewise_linear_new(&weights, NULL, &threads, &layer));

    float x[TOKENS][DIM] = {{1}, {2}, {3}}, projected[TOKENS][DIM], mixed[TOKENS][DIM];
    const tilewise_tensor input = {x, sizeof x, TILEWISE_F32, 3, {TOKENS, 1, DIM}, {0}};
    const tilewise_tensor heads = {projected, sizeof projected, TILEWISE_F32, 3, {TOKENS, 1, DIM}, {0}};
    check(tilewise_linear_run(layer, &input, &heads, &threads));

    tilewise_cache *cache;
    uint64_t sequence;
    check(tilewise_cache_new(1, 1, DIM, NULL, &cache));
    check(tilewise_sequence_new(cache, 0, &sequence));
    check(tilewise_sequence_append(cache, sequence, 0, &heads, &heads, &threads));

    // Queries of zeros weigh all the keys that they see equally.
    memset(x, 0, sizeof x);
    const tilewise_tensor queries = {x, sizeof x, TILEWISE_F32, 4, {1, TOKENS, 1, DIM}, {0}};
    const tilewise_tensor out = {mixed, sizeof mixed, TILEWISE_F32, 4, {1, TOKENS, 1, DIM}, {0}};
    const tilewise_attention_options options = {.size = sizeof options, .causal = 1};
    check(tilewise_attention_cached(&queries, cache, 0, &sequence, &out, &options, &threads));
    printf("running means: %.2f %.2f %.2f\n", mixed[0][0], mixed[1][0], mixed[2][0]);

    tilewise_cache_free(cache);
    tilewise_linear_free(layer);
    return 0;
}

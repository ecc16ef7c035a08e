/* The C interface of Tilewise. cbindgen generates this file from src/: do not edit it.
 *
 * Every pointer must be null, or valid for the size that goes with it, until the call returns.
 * A function that can fail returns a status, and leaves a message for tilewise_last_error. */

#ifndef TILEWISE_H
#define TILEWISE_H

#include <stddef.h>
#include <stdint.h>

// A cache stores IEEE half-precision floats. This is the default.
#define TILEWISE_CACHE_F16 0

// A cache stores bfloat16.
#define TILEWISE_CACHE_BF16 1

// A cache stores 32-bit floats.
#define TILEWISE_CACHE_F32 2

// A cache stores 8-bit integers, with a scale for each token and head.
#define TILEWISE_CACHE_INT8 3

// A cache stores 4-bit integers.
#define TILEWISE_CACHE_INT4 4

// 32-bit floats. This and the following types have the numbers of `enum ggml_type`.
#define TILEWISE_F32 0

// IEEE half-precision floats.
#define TILEWISE_F16 1

// bfloat16.
#define TILEWISE_BF16 30

// 32-bit integers, for expert ids and block tables.
#define TILEWISE_I32 26

// Weights in the Q4_0 blocks of GGUF.
#define TILEWISE_Q4_0 2

// Weights in the Q4_1 blocks of GGUF.
#define TILEWISE_Q4_1 3

// Weights in the Q5_0 blocks of GGUF.
#define TILEWISE_Q5_0 6

// Weights in the Q5_1 blocks of GGUF.
#define TILEWISE_Q5_1 7

// Weights in the Q8_0 blocks of GGUF.
#define TILEWISE_Q8_0 8

// Weights in the Q2_K blocks of GGUF.
#define TILEWISE_Q2_K 10

// Weights in the Q3_K blocks of GGUF.
#define TILEWISE_Q3_K 11

// Weights in the Q4_K blocks of GGUF.
#define TILEWISE_Q4_K 12

// Weights in the Q5_K blocks of GGUF.
#define TILEWISE_Q5_K 13

// Weights in the Q6_K blocks of GGUF.
#define TILEWISE_Q6_K 14

// Weights in the IQ4_NL blocks of GGUF.
#define TILEWISE_IQ4_NL 20

// Weights in the IQ4_XS blocks of GGUF.
#define TILEWISE_IQ4_XS 23

// Weights in the MXFP4 blocks of GGUF.
#define TILEWISE_MXFP4 39

// The outcome of a call. Unless it is `TILEWISE_OK` or `TILEWISE_INTERNAL_ERROR`, nothing was changed.
typedef enum tilewise_status {
    // The call succeeded.
    TILEWISE_OK = 0,
    // A pointer is null, or a type, shape, size, index or option is wrong.
    TILEWISE_INVALID_ARGUMENT = 1,
    // Memory could not be allocated.
    TILEWISE_OUT_OF_MEMORY = 2,
    // A cache has reached its capacity.
    TILEWISE_CACHE_FULL = 3,
    // A size overflows, or a value is too large for a cache's storage.
    TILEWISE_OVERFLOW = 4,
    // A bug in Tilewise. The output may be partly written.
    TILEWISE_INTERNAL_ERROR = 5,
} tilewise_status;

// The keys and values of many sequences. While one thread changes it, no other may use it.
typedef struct tilewise_cache tilewise_cache;

// A packed copy of a layer's weights. Any number of threads may run one at once.
typedef struct tilewise_linear tilewise_linear;

// A view of the caller's memory. The outermost axis comes first, as in NumPy.
typedef struct tilewise_tensor {
    // The first element. Only an output is written to, and an output must not overlap an input.
    void *data;
    // The bytes from `data` on that may be touched. Every element is checked to lie within them.
    size_t size;
    // `TILEWISE_F32`, or another of the types.
    uint32_t dtype;
    // The number of axes, at most 4.
    uint32_t rank;
    // The extent of each axis.
    size_t shape[4];
    // The elements between neighbours along each axis. If all are 0, the tensor is contiguous.
    size_t strides[4];
} tilewise_tensor;

// The options of attention. Set `size`, and leave zero in what you do not need.
//
// A score is `soft_cap * tanh(scale * q.k / soft_cap) - alibi[head] * distance + bias_scales[head] * bias`.
// The queries are the last positions of their sequence. A row that sees no key gives zeros.
typedef struct tilewise_attention_options {
    // `sizeof(tilewise_attention_options)`. It lets later releases add fields.
    size_t size;
    // 0 means `1 / sqrt(head_dim)`.
    float scale;
    // 0 means none.
    float soft_cap;
    // If not 0, a query sees no key after its own.
    size_t causal;
    // With `causal`, a query sees at most this many keys, its own included.
    size_t window;
    // In place of `causal`, the keys that each query sees: `[sequences, queries]` pairs of the first
    // key and the key after the last. Keys outside a range cost nothing.
    const size_t *ranges;
    // Floats that broadcast to `[sequences, heads, queries, keys]`. -infinity hides a key.
    const struct tilewise_tensor *bias;
    // A positive factor on the bias for each query head.
    const float *bias_scales;
    // A slope for each query head.
    const float *alibi;
    // One more score in the softmax of each query head, with no value.
    const float *sinks;
} tilewise_attention_options;

// Does one worker's share of `job`. It returns when no task is left.
typedef void (*tilewise_worker)(void *job, size_t index);

// The caller's threads. Tilewise starts none of its own, and no result depends on their number.
// Wherever a pointer to this is null, the call runs on the calling thread alone.
typedef struct tilewise_threads {
    // How many threads there are, the calling one included.
    size_t count;
    // Calls `worker(job, i)` for each `i` below `workers`, in parallel, and returns when all have
    // returned. `workers` is at most `count`. One call into Tilewise may call this several times.
    void (*run)(void *context, size_t workers, tilewise_worker worker, void *job);
    // Passed to `run`.
    void *context;
} tilewise_threads;

// The options of `tilewise_cache_new`. Set `size`, and leave zero in what you do not need.
typedef struct tilewise_cache_options {
    // `sizeof(tilewise_cache_options)`. It lets later releases add fields.
    size_t size;
    // `TILEWISE_CACHE_F16`, or another of the storages.
    size_t storage;
    // The head size of values, if it is not that of keys.
    size_t value_dim;
    // A limit on the memory in pages.
    size_t capacity_bytes;
} tilewise_cache_options;

// The options of `tilewise_linear_new`. Set `size`, and leave zero in what you do not need.
typedef struct tilewise_linear_options {
    // `sizeof(tilewise_linear_options)`. It lets later releases add fields.
    size_t size;
    // One value to add to each output, of each expert.
    const struct tilewise_tensor *bias;
    // If not 0, inputs are not rounded. By default they are rounded to 8 bits for block weights, as in
    // ggml, and to bf16 for bf16 weights if the CPU multiplies bf16.
    size_t f32_activations;
} tilewise_linear_options;

// The `TILEWISE_F32` state of one sequence, or of a ragged batch. Any strides will do.
typedef struct tilewise_recurrent_state {
    // Is read and written. For a batch it has a further first axis, of sequences.
    const struct tilewise_tensor *state;
    // If not null, the state to start from, with the same shape. `state` is then only written.
    const struct tilewise_tensor *initial;
    // For a batch, how many of the tokens each sequence takes. It is null for one sequence.
    const size_t *lens;
} tilewise_recurrent_state;

// The options of linear attention. Set `size`, and leave zero in what you do not need.
typedef struct tilewise_linear_attention_options {
    // `sizeof(tilewise_linear_attention_options)`. It lets later releases add fields.
    size_t size;
    // The factor on the output. 0 means `1 / sqrt(key_dim)`.
    float scale;
    // If not 0, each query and key is first divided by `sqrt(sum of squares + epsilon)`.
    float epsilon;
    // If not 0, head `h` reads key head `h % key_heads`, as in ggml, and not `h / (heads / key_heads)`.
    size_t tiled_heads;
    // `[tokens, heads]`. It makes the update that of the delta rule, `d = beta (v - S^T k)`.
    const struct tilewise_tensor *beta;
    // `[tokens, heads]`, in place of `beta`. It makes the update that of Mamba-2, `d = dt v`.
    const struct tilewise_tensor *step_size;
} tilewise_linear_attention_options;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The instruction set that the kernels use on this CPU: "avx512", "avx2", "neon" or "portable".
const char *tilewise_simd_tier(void);

// Attention over plain tensors, with any strides. `queries` is `[sequences, tokens, heads, head_dim]`,
// `keys` and `values` are `[sequences, keys, kv_heads, dim]`, and `out` is `[sequences, tokens, heads, value_dim]`.
// `options` may be null. A row's result is bit-identical in any batch, and from any of the three kinds of storage.
enum tilewise_status tilewise_attention(const struct tilewise_tensor *queries,
                                        const struct tilewise_tensor *keys,
                                        const struct tilewise_tensor *values,
                                        const struct tilewise_tensor *out,
                                        const struct tilewise_attention_options *options,
                                        const struct tilewise_threads *threads);

// Like `tilewise_attention`, on the caller's pages. `keys` and `values` are `[pages, page_tokens, kv_heads, dim]`.
// `block_table` is `[sequences, entries]` and lists each sequence's pages. `lens` has each sequence's keys.
enum tilewise_status tilewise_attention_paged(const struct tilewise_tensor *queries,
                                              const struct tilewise_tensor *keys,
                                              const struct tilewise_tensor *values,
                                              const struct tilewise_tensor *block_table,
                                              const size_t *lens,
                                              const struct tilewise_tensor *out,
                                              const struct tilewise_attention_options *options,
                                              const struct tilewise_threads *threads);

// Like `tilewise_attention`, on one layer of a cache. `sequences` has a handle for each sequence of `queries`.
enum tilewise_status tilewise_attention_cached(const struct tilewise_tensor *queries,
                                               const struct tilewise_cache *cache,
                                               size_t layer,
                                               const uint64_t *sequences,
                                               const struct tilewise_tensor *out,
                                               const struct tilewise_attention_options *options,
                                               const struct tilewise_threads *threads);

// Makes an empty `*cache`. `options` may be null.
enum tilewise_status tilewise_cache_new(size_t layers,
                                        size_t kv_heads,
                                        size_t head_dim,
                                        const struct tilewise_cache_options *options,
                                        struct tilewise_cache **cache);

// Frees a cache, with all its sequences. It may be null.
void tilewise_cache_free(struct tilewise_cache *cache);

// Starts a new `*sequence`. It is empty if `parent` is 0. Otherwise it has the tokens of that
// sequence, and the two share their pages until one of them appends.
enum tilewise_status tilewise_sequence_new(struct tilewise_cache *cache,
                                           uint64_t parent,
                                           uint64_t *sequence);

// Ends a sequence. The cache keeps its pages for reuse.
enum tilewise_status tilewise_sequence_free(struct tilewise_cache *cache, uint64_t sequence);

// Adds tokens to one layer of a sequence. `keys` and `values` are `[tokens, kv_heads, dim]`.
enum tilewise_status tilewise_sequence_append(struct tilewise_cache *cache,
                                              uint64_t sequence,
                                              size_t layer,
                                              const struct tilewise_tensor *keys,
                                              const struct tilewise_tensor *values,
                                              const struct tilewise_threads *threads);

// Rolls every layer of a sequence back to `tokens` tokens.
enum tilewise_status tilewise_sequence_truncate(struct tilewise_cache *cache,
                                                uint64_t sequence,
                                                size_t tokens);

// Multiplies each token by each expert that it chose, for a layer of `[experts, outputs, inputs]`.
//
// `ids` is `[tokens, choices]`, and a negative id gives a row of zeros. `x` is `[tokens, inputs]`, or
// `[tokens, choices, inputs]` if each choice has an input of its own. `out` is `[tokens, choices, outputs]`.
// The rows of `x`, and those of `out`, must be evenly spaced.
enum tilewise_status tilewise_linear_run_experts(const struct tilewise_linear *layer,
                                                 const struct tilewise_tensor *x,
                                                 const struct tilewise_tensor *ids,
                                                 const struct tilewise_tensor *out,
                                                 const struct tilewise_threads *threads);

// Packs `weights` of `[outputs, inputs]`, or of `[experts, outputs, inputs]`, into a new `*layer`.
// `options` may be null.
enum tilewise_status tilewise_linear_new(const struct tilewise_tensor *weights,
                                         const struct tilewise_linear_options *options,
                                         const struct tilewise_threads *threads,
                                         struct tilewise_linear **layer);

// Frees a layer. It may be null.
void tilewise_linear_free(struct tilewise_linear *layer);

// Multiplies `x` of `[.., inputs]` into `out` of `[.., outputs]`. A row's result is bit-identical in any batch.
enum tilewise_status tilewise_linear_run(const struct tilewise_linear *layer,
                                         const struct tilewise_tensor *x,
                                         const struct tilewise_tensor *out,
                                         const struct tilewise_threads *threads);

// Writes the weights that a layer was made from, contiguous and in their own type, to `size` bytes at `out`.
enum tilewise_status tilewise_linear_weights(const struct tilewise_linear *layer,
                                             void *out,
                                             size_t size,
                                             const struct tilewise_threads *threads);

// For each token: `S = exp(log_decay) S + k d^T`, and `out = scale S^T q`, where `d` is `v` unless the
// options say otherwise. `queries` and `keys` are `[tokens, key_heads, key_dim]`, `values` and `out` are
// `[tokens, heads, value_dim]`, and `log_decay` is `[tokens, heads]` or `[tokens, heads, key_dim]`. A
// sequence's state is `[heads, key_dim, value_dim]`. Results are bit-identical in any batch and any chunks.
enum tilewise_status tilewise_linear_attention(const struct tilewise_tensor *queries,
                                               const struct tilewise_tensor *keys,
                                               const struct tilewise_tensor *values,
                                               const struct tilewise_tensor *log_decay,
                                               const struct tilewise_recurrent_state *state,
                                               const struct tilewise_tensor *out,
                                               const struct tilewise_linear_attention_options *options,
                                               const struct tilewise_threads *threads);

// The depthwise causal convolution of `x`, which like `out` is `[tokens, channels]`. `weight` is
// `[channels, taps]`, and its last tap meets the current token. `bias` is null, or has a value for each
// channel. If `swish` is not 0, that function follows. A sequence's state is its last `[taps - 1, channels]` inputs.
enum tilewise_status tilewise_causal_conv(const struct tilewise_tensor *x,
                                          const struct tilewise_tensor *weight,
                                          const float *bias,
                                          size_t swish,
                                          const struct tilewise_recurrent_state *state,
                                          const struct tilewise_tensor *out,
                                          const struct tilewise_threads *threads);

// The message of this thread's last failed call, or "" if none has failed. The next failure overwrites it.
const char *tilewise_last_error(void);

// 1 if a linear layer takes weights of this type, and otherwise 0.
int32_t tilewise_is_weight_type(uint32_t number);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TILEWISE_H */

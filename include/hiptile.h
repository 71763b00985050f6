/* hiptile's C API. See docs/c.md.
 *
 * Every function may be called from any thread. None retains a pointer to its arguments, and none writes to
 * a tensor if it rejects them. A zeroed options struct selects the defaults.
 *
 * Within one HIPTILE_ABI_VERSION, no struct changes its size or layout and no function its signature. New
 * prefill options are added as hiptile_option names. */
#ifndef HIPTILE_H
#define HIPTILE_H

#include <stdint.h>

/** The N of the shared library's soname, libhiptile.so.N. */
#define HIPTILE_ABI_VERSION 1

#ifdef __cplusplus
extern "C" {
#endif

/** The result of a call. After a failure, hiptile_last_error names the argument and its value. */
typedef int32_t hiptile_status;
enum {
    HIPTILE_OK = 0,
    /** A pointer, shape, type, device, size or option is invalid. */
    HIPTILE_INVALID_ARGUMENT = 1,
    /** An entry of `qo_indptr` or of the page table is invalid. */
    HIPTILE_INVALID_BATCH = 2,
    HIPTILE_OUT_OF_MEMORY = 3,
    /** The back end is not built in, or has no driver or no such device. */
    HIPTILE_NO_DEVICE = 4,
    /** A GPU driver call failed. */
    HIPTILE_DRIVER_ERROR = 5,
    /** A bug in hiptile. */
    HIPTILE_INTERNAL_ERROR = 6
};

typedef int32_t hiptile_backend;
enum { HIPTILE_CPU = 0, HIPTILE_ROCM = 1, HIPTILE_CUDA = 2 };

typedef int32_t hiptile_dtype;
enum {
    HIPTILE_BF16 = 1,
    HIPTILE_F16 = 2,
    HIPTILE_F32 = 3,
    HIPTILE_I32 = 4,
    HIPTILE_I64 = 5,
    /** One byte, 0 for false. */
    HIPTILE_BOOL = 6,
    HIPTILE_E4M3FN = 7,
    HIPTILE_E4M3FNUZ = 8,
    HIPTILE_E5M2 = 9,
    HIPTILE_U8 = 10,
    HIPTILE_F64 = 11,
    HIPTILE_I8 = 12,
    HIPTILE_I16 = 13,
    HIPTILE_U32 = 14
};

typedef struct hiptile_device {
    hiptile_backend backend;
    /** The driver's device ordinal. */
    int32_t index;
} hiptile_device;

/** A view of caller-owned memory. GPU memory must stay allocated until the enqueued work completes. */
typedef struct hiptile_tensor {
    /** The address of index (0, 0, ...). Inputs are never written. */
    const void* data;
    hiptile_dtype dtype;
    int32_t rank;
    /** `rank` entries. */
    const int64_t* lengths;
    /** `rank` entries, in elements, which may be negative; or NULL for row-major. */
    const int64_t* strides;
    hiptile_device device;
} hiptile_tensor;

/** One layer's tensors. The call runs on their device. */
typedef struct hiptile_qkv {
    /** [tokens, query heads, head size]: bf16 or f16, f32 on the CPU, or fp8 with fp8 caches. */
    hiptile_tensor q;
    /** [pages, page size, KV heads, head size], or without the page size if that is 1, or aiter's 5-D
     * layout. It has the dtype of `q`, or is fp8. */
    hiptile_tensor k_cache;
    /** As `k_cache`, but its head size may differ. */
    hiptile_tensor v_cache;
} hiptile_qkv;

/** The sequences of a batch, as i32, u32 or i64 tensors. Host tensors are validated before the call returns.
 * GPU tensors are validated on the device, without synchronization: see hiptile_check_errors. Only a plan
 * copies them to the host, which synchronizes the stream. The non-NULL pointers select the page table
 * format. */
typedef struct hiptile_batch {
    /** The queries of sequence i are rows [qo_indptr[i], qo_indptr[i + 1]) of `q`. */
    const hiptile_tensor* qo_indptr;
    /** CSR: the page ids of sequence i are entries [kv_indptr[i], kv_indptr[i + 1]) of `kv_indices`, and its
     * last page has kv_last_page_len[i] keys (optional at page size 1). With `kv_indptr` alone, K and V are
     * unpaged and it gives each sequence's token range. */
    const hiptile_tensor *kv_indptr, *kv_indices, *kv_last_page_len;
    /** Block table: sequence i has seq_lens[i] keys, and row i of `block_table` has its page ids. */
    const hiptile_tensor *block_table, *seq_lens;
    /** Optional: each sequence's boolean [q_len, kv_len], flattened and concatenated. False masks a key, in
     * addition to the causal mask and the window. */
    const hiptile_tensor* mask;
} hiptile_batch;

/** The maximum size of a plan's batches. `pages` counts the page ids of all its sequences. */
typedef struct hiptile_capacity {
    uint64_t tokens, sequences, pages;
} hiptile_capacity;

/** Options fixed by a plan. Query i of a sequence is at position p = kv_len - q_len + i. */
typedef struct hiptile_plan_options {
    /** If not 0, a query attends only to keys j <= p. */
    int32_t causal;
    /** Sliding window: keys p - *window_left <= j <= p + *window_right. NULL is unbounded. */
    const int64_t *window_left, *window_right;
    /** The number of attention sink tokens: initial keys that `window_left` does not mask. */
    int64_t kept_tokens;
    /** If not 0, a sequence's output is bitwise independent of the rest of the batch. */
    int32_t batch_invariant;
    /** If set, the plan's workspace is never reallocated, so a graph that captured a run replays the batch
     * of the latest update. A larger batch is rejected. */
    const hiptile_capacity* capacity;
} hiptile_plan_options;

/** A dequantization scale, which multiplies a tensor's stored values. Set at most one member. */
typedef struct hiptile_scale {
    /** A scalar in host memory. */
    const float* value;
    /** One value, or one per head. A cache's may also be [pages, KV heads]. */
    const hiptile_tensor* tensor;
} hiptile_scale;

/** Options of one layer. A logit is scale * q.k, then soft_cap * tanh(logit / soft_cap), then minus
 * slope * |p - j|. Tensors are f32, bf16 or f16, on the device of `q`. NULL selects an option's default. */
typedef struct hiptile_run_options {
    /** The softmax scale. The default is 1 / sqrt(head size). */
    const float* scale;
    const float* soft_cap;
    /** [query heads]: an extra logit, which enters the softmax denominator and has no V row. */
    const hiptile_tensor* sinks;
    /** [query heads]. */
    const hiptile_tensor* alibi_slopes;
    hiptile_scale q_scale, k_scale, v_scale;
} hiptile_run_options;

/** Selects the member of hiptile_option_value that is read. */
typedef int32_t hiptile_option_type;
enum {
    HIPTILE_OPTION_FLAG = 1,
    HIPTILE_OPTION_COUNT = 2,
    HIPTILE_OPTION_FLOAT = 3,
    HIPTILE_OPTION_WINDOW = 4,
    HIPTILE_OPTION_TENSOR = 5,
    HIPTILE_OPTION_CAPACITY = 6
};

typedef union hiptile_option_value {
    /** 0 for false. */
    int32_t flag;
    /** At least 0. */
    int64_t count;
    /** For HIPTILE_OPTION_FLOAT. */
    float real;
    /** {window_left, window_right}, each at least 0, or -1 for unbounded. */
    int64_t window[2];
    const hiptile_tensor* tensor;
    const hiptile_capacity* capacity;
} hiptile_option_value;

/** A prefill option, by the name that it has in docs/prefill.md: {"soft_cap", HIPTILE_OPTION_FLOAT,
 * {.real = 30}}. An unknown name, a repeated name or a wrong type is HIPTILE_INVALID_ARGUMENT. */
typedef struct hiptile_option {
    const char* name;
    hiptile_option_type type;
    hiptile_option_value value;
} hiptile_option;

/** New tokens, each [tokens, KV heads, head size], and the caches that they are written to. */
typedef struct hiptile_append {
    hiptile_tensor k, v;
    /** As in hiptile_qkv. Values are rounded to nearest, and saturate in fp8. */
    hiptile_tensor k_cache, v_cache;
    /** The caches' dequantization scales. `k` and `v` are divided by them. */
    hiptile_scale k_scale, v_scale;
} hiptile_append;

/** The result of attention: [tokens, heads, head size], and f32 [tokens, heads]. */
typedef struct hiptile_state {
    hiptile_tensor out, lse;
} hiptile_state;

/** An input of an elementwise operation: set exactly one member. A scalar takes the tensors' type. */
typedef struct hiptile_operand {
    const hiptile_tensor* tensor;
    const double* real;
    const int64_t* integer;
} hiptile_operand;

typedef struct hiptile_scan_options {
    /** If not 0, result i excludes element i, and the first result is the identity. */
    int32_t exclusive;
    /** If not 0, the scan starts at the last index of the axis. */
    int32_t reverse;
} hiptile_scan_options;

/** A batch that is validated and planned once, and run once per layer. */
typedef struct hiptile_prefill_plan hiptile_prefill_plan;

/** The library's version, as in "1.2.3". */
const char* hiptile_version(void);

/** The message of this thread's last failed call. It is valid until the thread's next failure. */
const char* hiptile_last_error(void);

/** Counts a back end's devices. Returns HIPTILE_NO_DEVICE if there is none; the message has the reason. */
hiptile_status hiptile_device_count(hiptile_backend backend, int32_t* count);

/** Sets the maximum number of threads that a CPU call uses, from 1 to 4096, for the whole process. */
hiptile_status hiptile_set_num_threads(int32_t count);

/** Returns that maximum. The default is OMP_NUM_THREADS if set, otherwise the available processor count. */
int32_t hiptile_get_num_threads(void);

/** Synchronizes a GPU, and fails if its kernels found an invalid page table, slot or `hiptile_append_kv`
 * scale since the last check. NULL selects every GPU. */
hiptile_status hiptile_check_errors(const hiptile_device* device);

/* Below, `stream` is a hipStream_t or cudaStream_t of the tensors' device, or NULL for its default
 * stream. CPU calls ignore it and are synchronous. Options may be NULL. */

/** Plans and runs one batch. `out` is [tokens, query heads, V's head size] of the type of `q`, or bf16 if
 * that is fp8. `lse` is f32 or f64 [tokens, query heads], or NULL. Neither may overlap another tensor. */
hiptile_status hiptile_prefill(const hiptile_qkv* qkv, const hiptile_batch* batch,
                               const hiptile_plan_options* plan_options,
                               const hiptile_run_options* run_options, const hiptile_tensor* out,
                               const hiptile_tensor* lse, void* stream);

/** Plans a batch. `qkv` gives the shapes, dtypes and device; its elements are not read. */
hiptile_status hiptile_prefill_plan_create(const hiptile_qkv* qkv, const hiptile_batch* batch,
                                           const hiptile_plan_options* options, void* stream,
                                           hiptile_prefill_plan** plan);

/** Plans the next batch, for the same shapes and options. On a failure the plan is unchanged. */
hiptile_status hiptile_prefill_plan_update(hiptile_prefill_plan* plan, const hiptile_batch* batch,
                                           void* stream);

/** Enqueues one layer. Calls on one plan take effect in call order, even on different streams. */
hiptile_status hiptile_prefill_plan_run(hiptile_prefill_plan* plan, const hiptile_qkv* qkv,
                                        const hiptile_run_options* options, const hiptile_tensor* out,
                                        const hiptile_tensor* lse, void* stream);

/* The `_with_options` variants take an array of `option_count` named options instead of the options
 * structs. `options` may be NULL if `option_count` is 0. */

/** Takes plan options and run options, in any order. */
hiptile_status hiptile_prefill_with_options(const hiptile_qkv* qkv, const hiptile_batch* batch,
                                            const hiptile_option* options, uint32_t option_count,
                                            const hiptile_tensor* out, const hiptile_tensor* lse,
                                            void* stream);

/** Takes plan options only. */
hiptile_status hiptile_prefill_plan_create_with_options(const hiptile_qkv* qkv, const hiptile_batch* batch,
                                                        const hiptile_option* options, uint32_t option_count,
                                                        void* stream, hiptile_prefill_plan** plan);

/** Takes run options only. */
hiptile_status hiptile_prefill_plan_run_with_options(hiptile_prefill_plan* plan, const hiptile_qkv* qkv,
                                                     const hiptile_option* options, uint32_t option_count,
                                                     const hiptile_tensor* out, const hiptile_tensor* lse,
                                                     void* stream);

/** Frees a plan, which may be NULL. Its enqueued work, and graphs that captured it, stay valid. */
void hiptile_prefill_plan_destroy(hiptile_prefill_plan* plan);

/** Writes new tokens into the caches. Pass either `batch`, whose sequences end with their new tokens, or
 * `slots`: each token's page * page size + slot, where a negative entry skips the token. */
hiptile_status hiptile_append_kv(const hiptile_append* append, const hiptile_batch* batch,
                                 const hiptile_tensor* slots, void* stream);

/** Merges the attention states of two disjoint key sets. An LSE of -inf or +inf marks an empty state. The
 * `out` of `merged` may alias that of `a` or `b` exactly. */
hiptile_status hiptile_merge_states(const hiptile_state* a, const hiptile_state* b,
                                    const hiptile_state* merged, void* stream);

/* Operations on any view run on the device of `out`, which may alias an input exactly. docs/views.md lists
 * their names and the types of their results. Axes may be negative. */

/** "add", "swiglu", "where"... The `count` operands broadcast to `out`. "copy" converts to its type. */
hiptile_status hiptile_elementwise(const char* operation, const hiptile_operand* operands, uint32_t count,
                                   const hiptile_tensor* out, void* stream);

/** "sum", "max", "argmax"... over `count` axes, or over all if `axes` is NULL. If `keepdims` is not 0,
 * `out` keeps those axes with length 1. */
hiptile_status hiptile_reduce(const char* operation, const hiptile_tensor* x, const int64_t* axes,
                              uint32_t count, int32_t keepdims, const hiptile_tensor* out, void* stream);

/** "cumsum", "cummax"... along one axis. */
hiptile_status hiptile_scan(const char* operation, const hiptile_tensor* x, int64_t axis,
                            const hiptile_scan_options* options, const hiptile_tensor* out, void* stream);

#ifdef __cplusplus
}
#endif

#endif

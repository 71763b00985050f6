/* Paged prefill from C, on the caller's own memory and stream.
 *
 *   cc prefill.c $(pkg-config --cflags --libs hiptile) -lm
 *
 * For an AMD GPU, add: -D__HIP_PLATFORM_AMD__ -I/opt/rocm/include -L/opt/rocm/lib -lamdhip64 */
#include <hiptile.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Both libraries return 0 for success. */
#define CHECK(call)                                                                                          \
    do {                                                                                                     \
        int status = (call);                                                                                 \
        if (status != 0) {                                                                                   \
            fprintf(stderr, "%s returned %d. %s\n", #call, status, hiptile_last_error());                    \
            exit(1);                                                                                         \
        }                                                                                                    \
    } while (0)

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

static const hiptile_device device = {HIPTILE_ROCM, 0};

static void* create_stream(void) {
    hipStream_t stream;
    CHECK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
    return stream;
}

static void* copy_to_device(void* host, size_t bytes, void* stream) {
    void* memory;
    CHECK(hipMalloc(&memory, bytes));
    CHECK(hipMemcpyHtoDAsync(memory, host, bytes, stream));
    return memory;
}

static void copy_to_host(void* host, const void* memory, size_t bytes, void* stream) {
    CHECK(hipMemcpyDtoHAsync(host, (void*)memory, bytes, stream));
    CHECK(hipStreamSynchronize(stream));
}
#else
static const hiptile_device device = {HIPTILE_CPU, 0};

#define create_stream() NULL
#define copy_to_device(host, bytes, stream) (host)
#define copy_to_host(host, memory, bytes, stream)
#endif

enum { TOKENS = 3, HEADS = 4, KV_HEADS = 2, HEAD_DIM = 64, PAGES = 4, PAGE_SIZE = 2 };

static uint16_t to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits >> 16;
}

static float from_bf16(uint16_t value) {
    uint32_t bits = (uint32_t)value << 16;
    float result;
    memcpy(&result, &bits, sizeof result);
    return result;
}

int main(void) {
    /* All logits are 0, so each output is the mean of its unmasked V rows. V is s in slot s. */
    static uint16_t q[TOKENS][HEADS][HEAD_DIM], out[TOKENS][HEADS][HEAD_DIM];
    static uint16_t k[PAGES * PAGE_SIZE][KV_HEADS * HEAD_DIM], v[PAGES * PAGE_SIZE][KV_HEADS * HEAD_DIM];
    for (int slot = 0; slot < PAGES * PAGE_SIZE; slot++)
        for (int i = 0; i < KV_HEADS * HEAD_DIM; i++) v[slot][i] = to_bf16((float)slot);

    void* stream = create_stream();
    const int64_t q_lengths[] = {TOKENS, HEADS, HEAD_DIM},
                  cache_lengths[] = {PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM};
    const hiptile_qkv qkv = {
        .q = {copy_to_device(q, sizeof q, stream), HIPTILE_BF16, 3, q_lengths, NULL, device},
        .k_cache = {copy_to_device(k, sizeof k, stream), HIPTILE_BF16, 4, cache_lengths, NULL, device},
        .v_cache = {copy_to_device(v, sizeof v, stream), HIPTILE_BF16, 4, cache_lengths, NULL, device},
    };
    const hiptile_tensor result = {
        copy_to_device(out, sizeof out, stream), HIPTILE_BF16, 3, q_lengths, NULL, device};

    /* Two queries on slots 6, 7 and 2, and one on slots 0 and 1. Index tensors stay on the host. */
    const hiptile_device host = {HIPTILE_CPU, 0};
    const int32_t qo_indptr[] = {0, 2, 3}, block_table[2][2] = {{3, 1}, {0, -1}}, seq_lens[] = {3, 2};
    const hiptile_batch batch = {
        .qo_indptr = &(hiptile_tensor){qo_indptr, HIPTILE_I32, 1, (int64_t[]){3}, NULL, host},
        .block_table = &(hiptile_tensor){block_table, HIPTILE_I32, 2, (int64_t[]){2, 2}, NULL, host},
        .seq_lens = &(hiptile_tensor){seq_lens, HIPTILE_I32, 1, (int64_t[]){2}, NULL, host},
    };

    /* An engine plans once per batch, and runs once per layer. */
    hiptile_prefill_plan* plan;
    CHECK(hiptile_prefill_plan_create(&qkv, &batch, &(hiptile_plan_options){.causal = 1}, stream, &plan));
    CHECK(hiptile_prefill_plan_run(plan, &qkv, NULL, &result, NULL, stream));
    hiptile_prefill_plan_destroy(plan);
    copy_to_host(out, result.data, sizeof out, stream);

    const float expected[TOKENS] = {(6 + 7) / 2.0f, (6 + 7 + 2) / 3.0f, (0 + 1) / 2.0f};
    int mismatch_count = 0;
    for (int token = 0; token < TOKENS; token++) {
        printf("token %d: %g\n", token, from_bf16(out[token][0][0]));
        for (int i = 0; i < HEADS * HEAD_DIM; i++)
            mismatch_count +=
                !(fabsf(from_bf16(out[token][i / HEAD_DIM][i % HEAD_DIM]) - expected[token]) < 1e-2f);
    }
    return mismatch_count != 0;
}

/* The C API on the CPU: its ABI, each page table format, options, plans and invalid arguments. */
#define _GNU_SOURCE /* For dladdr. */
#include <dlfcn.h>
#include <hiptile.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* Programs that are already compiled depend on these sizes. If one must change, so must the ABI version. */
_Static_assert(HIPTILE_ABI_VERSION == 1, "these are the struct sizes of ABI version 1");
#define ASSERT_SIZE(type, size) _Static_assert(sizeof(type) == size, #type " is frozen")
ASSERT_SIZE(hiptile_device, 8);
ASSERT_SIZE(hiptile_tensor, 40);
ASSERT_SIZE(hiptile_qkv, 120);
ASSERT_SIZE(hiptile_batch, 56);
ASSERT_SIZE(hiptile_capacity, 24);
ASSERT_SIZE(hiptile_plan_options, 48);
ASSERT_SIZE(hiptile_scale, 16);
ASSERT_SIZE(hiptile_run_options, 80);
ASSERT_SIZE(hiptile_option, 32);
ASSERT_SIZE(hiptile_append, 192);
ASSERT_SIZE(hiptile_state, 80);
ASSERT_SIZE(hiptile_operand, 24);
ASSERT_SIZE(hiptile_scan_options, 8);

static int failure_count;

#define EXPECT(condition)                                                                                    \
    if (!(condition)) {                                                                                      \
        failure_count++;                                                                                     \
        fprintf(stderr, "line %d: %s (last error: %s)\n", __LINE__, #condition, hiptile_last_error());       \
    }
#define EXPECT_ERROR(call, status, message)                                                                  \
    EXPECT((call) == (status) && strstr(hiptile_last_error(), message))
#define EXPECT_INVALID(call, message) EXPECT_ERROR(call, HIPTILE_INVALID_ARGUMENT, message)

#define LIST(type, ...) ((const type[]){__VA_ARGS__})
#define COUNT(...) (sizeof LIST(int64_t, __VA_ARGS__) / sizeof(int64_t))
#define TENSOR(values, type, ...)                                                                            \
    ((hiptile_tensor){                                                                                       \
        .data = values, .dtype = type, .rank = COUNT(__VA_ARGS__), .lengths = LIST(int64_t, __VA_ARGS__)})
#define INDICES(...) (&TENSOR(LIST(int64_t, __VA_ARGS__), HIPTILE_I64, COUNT(__VA_ARGS__)))

static float q[4][8], k[4][8], v[4][8], out[4][8], lse[4];

/* Returns whether the rows of `out` equal a, b, c and d, and zeroes `out` for the next call. */
static int check_output(float a, float b, float c, float d) {
    int is_close = 1;
    for (int i = 0; i < 32; i++)
        is_close &= fabsf(out[i / 8][i % 8] - LIST(float, a, b, c, d)[i / 8]) < 1e-5f;
    memset(out, 0, sizeof out);
    return is_close;
}

/* The dynamic loader opens a library by its soname, and the version string is in the library's image. */
static void test_soname(void) {
    Dl_info info;
    EXPECT(dladdr(hiptile_version(), &info) && !strcmp(strrchr(info.dli_fname, '/'), "/libhiptile.so.1"));
}

#define OPTION(name, type, ...)                                                                              \
    {                                                                                                        \
        name, HIPTILE_OPTION_##type, { __VA_ARGS__ }                                                         \
    }
/* Expands to two arguments: the array and its length. */
#define OPTIONS(...)                                                                                         \
    LIST(hiptile_option, __VA_ARGS__), sizeof LIST(hiptile_option, __VA_ARGS__) / sizeof(hiptile_option)

static void test_named_options(const hiptile_qkv* qkv, const hiptile_batch* batch,
                               const hiptile_tensor* output) {
#define PREFILL(batch, ...) hiptile_prefill_with_options(qkv, batch, OPTIONS(__VA_ARGS__), output, NULL, NULL)
#define CREATE_PLAN(...)                                                                                     \
    hiptile_prefill_plan_create_with_options(qkv, batch, OPTIONS(__VA_ARGS__), NULL, &plan)
#define RUN_PLAN(...)                                                                                        \
    hiptile_prefill_plan_run_with_options(plan, qkv, OPTIONS(__VA_ARGS__), output, NULL, NULL)
    const hiptile_option causal = OPTION("causal", FLAG, .flag = 1);
    const hiptile_option v_scale = OPTION("v_scale", FLOAT, .real = 2);
    const hiptile_tensor* three = &TENSOR(LIST(float, 3), HIPTILE_F32, 1);
    EXPECT(!hiptile_prefill_with_options(qkv, batch, NULL, 0, output, NULL, NULL) &&
           check_output(1.5f, 1.5f, 1.5f, 1.5f));
    EXPECT(!PREFILL(batch, v_scale, causal) && check_output(0, 1, 2, 3));
    EXPECT(!PREFILL(batch, OPTION("v_scale", TENSOR, .tensor = three), causal) &&
           check_output(0, 1.5f, 3, 4.5f));
    EXPECT(!PREFILL(batch, OPTION("window", WINDOW, .window = {0, -1})) && check_output(1.5f, 2, 2.5f, 3));
    EXPECT(!PREFILL(batch, OPTION("window", WINDOW, .window = {0, 0}),
                    OPTION("kept_tokens", COUNT, .count = 1)) &&
           check_output(0, 0.5f, 1, 1.5f));

    const uint8_t mask_values[4][4] = {{0, 0, 0, 1}, {0, 0, 1, 0}, {0, 1, 0, 0}, {1, 0, 0, 0}};
    hiptile_batch masked = *batch;
    masked.mask = &TENSOR(mask_values, HIPTILE_BOOL, 16);
    const hiptile_option mask = OPTION("mask", TENSOR, .tensor = masked.mask);
    EXPECT(!PREFILL(batch, mask) && check_output(3, 2, 1, 0));
    EXPECT(!PREFILL(&masked, v_scale) && check_output(6, 4, 2, 0));
    EXPECT_INVALID(PREFILL(&masked, mask), "`mask` is set in both");

    hiptile_prefill_plan* plan;
    EXPECT(!CREATE_PLAN(causal));
    EXPECT(!RUN_PLAN(v_scale) && check_output(0, 1, 2, 3));
    EXPECT_INVALID(RUN_PLAN(causal), "is \"causal\", but");
    hiptile_prefill_plan_destroy(plan);
    EXPECT_INVALID(CREATE_PLAN(v_scale), "is \"v_scale\", but");
    EXPECT(plan == NULL);
    EXPECT_INVALID(CREATE_PLAN(OPTION("capacity", CAPACITY, .capacity = &(hiptile_capacity){3, 1, 4})),
                   "capacity");

    EXPECT_INVALID(PREFILL(batch, OPTION("dropout", FLOAT, .real = 0.1f)), "is \"dropout\", but");
    EXPECT(strstr(hiptile_last_error(), "soft_cap"));
    EXPECT_INVALID(PREFILL(batch, causal, v_scale, causal), "`causal` is repeated");
    EXPECT_INVALID(PREFILL(batch, OPTION("soft_cap", COUNT, .count = 30)), "`soft_cap`");
    EXPECT_INVALID(PREFILL(batch, OPTION("kept_tokens", COUNT, .count = -1)), "`kept_tokens` is -1");
    EXPECT_INVALID(PREFILL(batch, OPTION("window", WINDOW, .window = {-2, 0})), "`window` is -2");
    EXPECT_INVALID(PREFILL(batch, OPTION("sinks", TENSOR, .tensor = NULL)), "`sinks` is NULL");
    EXPECT_INVALID(PREFILL(batch, OPTION("capacity", CAPACITY, .capacity = NULL)), "`capacity` is NULL");
    EXPECT_INVALID(PREFILL(batch, OPTION(NULL, FLAG, .flag = 1)), "`option.name` is NULL");
    EXPECT_INVALID(PREFILL(batch, {"causal", 0, {.flag = 1}}), "`causal` is of type 0");
    EXPECT_INVALID(hiptile_prefill_with_options(qkv, batch, NULL, 1, output, NULL, NULL),
                   "`options` is NULL");
    EXPECT(check_output(0, 0, 0, 0));
}

int main(void) {
    for (int i = 0; i < 32; i++) v[i / 8][i % 8] = (float)(i / 8);
    const hiptile_qkv qkv = {TENSOR(q, HIPTILE_F32, 4, 1, 8), TENSOR(k, HIPTILE_F32, 4, 1, 8),
                             TENSOR(v, HIPTILE_F32, 4, 1, 8)};
    const hiptile_tensor out_tensor = TENSOR(out, HIPTILE_F32, 4, 1, 8),
                         lse_tensor = TENSOR(lse, HIPTILE_F32, 4, 1);
    const hiptile_tensor* indptr = INDICES(0, 4);
    const hiptile_batch ragged = {.qo_indptr = indptr, .kv_indptr = indptr};
    const hiptile_plan_options window = {.causal = 1, .window_left = LIST(int64_t, 1)};

    test_soname();
    test_named_options(&qkv, &ragged, &out_tensor);

    EXPECT(!hiptile_prefill(&qkv, &ragged, NULL, NULL, &out_tensor, &lse_tensor, NULL) &&
           check_output(1.5f, 1.5f, 1.5f, 1.5f));
    EXPECT(fabsf(lse[3] - logf(4)) < 1e-5f);
    EXPECT(!hiptile_prefill(&qkv, &ragged, &window, NULL, &out_tensor, NULL, NULL) &&
           check_output(0, 0.5f, 1.5f, 2.5f));

    hiptile_qkv modified = qkv;
    modified.v_cache.data = v[3];
    modified.v_cache.strides = LIST(int64_t, -8, 0, 1);
    EXPECT(!hiptile_prefill(&modified, &ragged, &window, NULL, &out_tensor, NULL, NULL) &&
           check_output(3, 2.5f, 1.5f, 0.5f));
    modified.q = modified.k_cache = qkv.v_cache;
    const hiptile_run_options negative_scale = {.scale = LIST(float, -100)};
    EXPECT(!hiptile_prefill(&modified, &ragged, NULL, &negative_scale, &out_tensor, NULL, NULL) &&
           check_output(1.5f, 3, 3, 3));

    hiptile_prefill_plan* plan;
    hiptile_batch csr = {.qo_indptr = indptr, .kv_indptr = INDICES(0, 2), .kv_indices = INDICES(3, 1)};
    EXPECT(!hiptile_prefill_plan_create(&qkv, &ragged, &window, NULL, &plan));
    EXPECT(!hiptile_prefill_plan_update(plan, &csr, NULL));
    EXPECT(!hiptile_prefill_plan_run(plan, &qkv, NULL, &out_tensor, NULL, NULL) && check_output(0, 0, 3, 2));
    csr.kv_last_page_len = INDICES(2);
    EXPECT_ERROR(hiptile_prefill_plan_update(plan, &csr, NULL), HIPTILE_INVALID_BATCH,
                 "`kv_last_page_len` is 2");
    csr.kv_last_page_len = INDICES(1);
    csr.kv_indices = INDICES(3, 4);
    EXPECT_ERROR(hiptile_prefill_plan_update(plan, &csr, NULL), HIPTILE_INVALID_BATCH, "id 4");
    csr.seq_lens = indptr;
    EXPECT_INVALID(hiptile_prefill_plan_update(plan, &csr, NULL), "no page table format");
    EXPECT(!hiptile_prefill_plan_run(plan, &qkv, NULL, &out_tensor, NULL, NULL) && check_output(0, 0, 3, 2));

    EXPECT_INVALID(hiptile_prefill_plan_run(NULL, &qkv, NULL, &out_tensor, NULL, NULL), "`plan` is NULL");
    EXPECT_INVALID(hiptile_prefill_plan_run(plan, NULL, NULL, &out_tensor, NULL, NULL), "`qkv` is NULL");
    EXPECT_INVALID(hiptile_prefill_plan_run(plan, &qkv, NULL, NULL, NULL, NULL), "`out` is NULL");
    EXPECT_INVALID(hiptile_prefill_plan_run(plan, &qkv, NULL, &qkv.v_cache, NULL, NULL), "overlap `v_cache`");
    EXPECT_INVALID(hiptile_prefill_plan_run(plan, &qkv, NULL, &lse_tensor, NULL, NULL),
                   "`out` has shape [4, 1]");
#define EXPECT_INVALID_K(field, value, message)                                                              \
    modified = qkv;                                                                                          \
    modified.k_cache.field = value;                                                                          \
    EXPECT_INVALID(hiptile_prefill_plan_run(plan, &modified, NULL, &out_tensor, NULL, NULL), message)
    EXPECT_INVALID_K(data, NULL, "`k_cache`: `data` is 0x0");
    EXPECT_INVALID_K(data, (char*)k + 1, "not aligned");
    EXPECT_INVALID_K(lengths, NULL, "`k_cache`: `lengths` is NULL");
    EXPECT_INVALID_K(lengths, LIST(int64_t, -4, 1, 8), "-4");
    EXPECT_INVALID_K(strides, LIST(int64_t, INT64_MAX, 0, 1), "`k_cache`: ");
    EXPECT_INVALID_K(rank, -1, "`k_cache` is of rank -1");
    EXPECT_INVALID_K(dtype, 0, "`k_cache` is of dtype 0");
    EXPECT_INVALID_K(device.backend, 9, "`backend` is 9");
    EXPECT(check_output(0, 0, 0, 0));
    hiptile_prefill_plan_destroy(plan);

    const hiptile_plan_options negative_window = {.window_right = LIST(int64_t, -1)};
    EXPECT_INVALID(hiptile_prefill_plan_create(&qkv, &ragged, &negative_window, NULL, &plan),
                   "`window_right` is -1");
    EXPECT(plan == NULL);
    hiptile_prefill_plan_destroy(plan);

    const uint8_t mask[4][4] = {{0, 1, 0, 1}, {1, 0, 0, 0}, {0, 0, 0, 0}, {1, 1, 1, 1}};
    hiptile_batch masked = ragged;
    masked.mask = &TENSOR(mask, HIPTILE_BOOL, 16);
    const hiptile_run_options sink_options = {.sinks = &TENSOR(LIST(float, 0), HIPTILE_F32, 1),
                                              .v_scale = {.value = LIST(float, 3)}};
    EXPECT(!hiptile_prefill(&qkv, &masked, NULL, &sink_options, &out_tensor, &lse_tensor, NULL) &&
           check_output(4, 0, 0, 3.6f));
    const hiptile_plan_options small_capacity = {.capacity = &(hiptile_capacity){3, 1, 4}};
    EXPECT_INVALID(hiptile_prefill_plan_create(&qkv, &ragged, &small_capacity, NULL, &plan), "capacity");

    const hiptile_state values = {qkv.v_cache, TENSOR(k, HIPTILE_F32, 4, 1)}, zeros = {qkv.q, values.lse};
    EXPECT(!hiptile_merge_states(&values, &zeros, &(hiptile_state){out_tensor, lse_tensor}, NULL) &&
           check_output(0, 0.5f, 1, 1.5f));
    EXPECT_INVALID(hiptile_merge_states(&values, &zeros, &values, NULL), "overlap `lse_a`");

    const hiptile_append append = {qkv.v_cache, qkv.q, out_tensor, qkv.k_cache, {.value = LIST(float, 0.5f)},
                                   {0}};
    EXPECT(!hiptile_append_kv(&append, &ragged, NULL, NULL) && check_output(0, 2, 4, 6));
    EXPECT(!hiptile_append_kv(&append, NULL, INDICES(3, 2, -1, 0), NULL) && check_output(6, 0, 2, 0));
    EXPECT_INVALID(hiptile_append_kv(&append, NULL, NULL, NULL), "`batch` is NULL");
    EXPECT(!hiptile_check_errors(NULL) && !hiptile_check_errors(&qkv.q.device));

    const hiptile_operand operands[] = {
        {.tensor = &qkv.v_cache}, {.real = LIST(double, 0.5)}, {.integer = LIST(int64_t, 1)}};
    EXPECT(!hiptile_elementwise("fma", operands, 3, &out_tensor, NULL) && check_output(1, 1.5f, 2, 2.5f));
    EXPECT_INVALID(hiptile_elementwise("add", operands, 3, &out_tensor, NULL), "add takes a, b");
    EXPECT_INVALID(hiptile_elementwise("neg", &(hiptile_operand){0}, 1, &out_tensor, NULL),
                   "`x` is ambiguous");
    EXPECT_INVALID(hiptile_elementwise("cube", operands, 1, &out_tensor, NULL), "cube");
    const hiptile_scan_options exclusive_reverse = {.exclusive = 1, .reverse = 1};
    EXPECT(!hiptile_scan("cumsum", &qkv.v_cache, 0, &exclusive_reverse, &out_tensor, NULL) &&
           check_output(6, 5, 3, 0));
    EXPECT(!hiptile_scan("cumsum", &qkv.v_cache, -3, NULL, &out_tensor, NULL) && check_output(0, 1, 3, 6));
    EXPECT(!hiptile_reduce("sum", &qkv.v_cache, LIST(int64_t, -1), 1, 0, &lse_tensor, NULL) && lse[3] == 24);
    EXPECT(!hiptile_reduce("mean", &qkv.v_cache, NULL, 0, 1, &TENSOR(lse, HIPTILE_F32, 1, 1, 1), NULL));
    EXPECT(lse[0] == 1.5f);
    EXPECT_INVALID(hiptile_reduce(NULL, &qkv.v_cache, NULL, 0, 0, &lse_tensor, NULL), "`operation` is NULL");

    EXPECT(!hiptile_set_num_threads(3) && hiptile_get_num_threads() == 3);
    EXPECT_INVALID(hiptile_set_num_threads(0), "`count` is 0");
    EXPECT_INVALID(hiptile_set_num_threads(-2), "`count` is -2");
    EXPECT(hiptile_get_num_threads() == 3);

    int32_t count;
    EXPECT(!hiptile_device_count(HIPTILE_CPU, &count) && count == 1);
    modified = qkv;
    modified.q.device = (hiptile_device){HIPTILE_CUDA, 1000};
    EXPECT_ERROR(hiptile_prefill(&modified, &ragged, NULL, NULL, &out_tensor, NULL, NULL), HIPTILE_NO_DEVICE,
                 "no cuda");
    EXPECT(!strcmp(hiptile_version(), VERSION));
    return failure_count != 0;
}

/* What the kernels that plan a batch on its GPU take, and what they tell each other. */
#ifndef HIPTILE_PREFILL_PLANNER_ABI_H
#define HIPTILE_PREFILL_PLANNER_ABI_H

#include "../../table/abi.h"
#include "../abi.h"

enum {
    /** The planner's workgroups have a power of two of threads in this range. */
    HIPTILE_PLANNER_LEAST_THREADS = 256,
    HIPTILE_PLANNER_MOST_THREADS = 1024,
    HIPTILE_PLANNER_MOST_BLOCKS = 128,
};

/** What the planner found, for the kernel that rejects bad sequences. */
typedef struct hiptile_planner_findings {
    /** The elements that a mask must have. */
    int64_t mask_elements;
    /** The sequences before the first fault in `qo_indptr`. */
    uint32_t owners;
    /** No row from this token on can be trusted. */
    uint32_t first_lost_token;
    /** From each workgroup: the first bad sequence; else their number if the mask is bad; else UINT32_MAX. */
    uint32_t first_bad[HIPTILE_PLANNER_MOST_BLOCKS];
} hiptile_planner_findings;
HIPTILE_CHECK_SIZE(hiptile_planner_findings, 528);

/** The one parameter of both kernels. */
typedef struct hiptile_planner_args {
    /** The planner fills `ids`, the arrays that `list` points to, `stored_list` and `next_work`. */
    hiptile_prefill_args call;
    hiptile_table table;
    /** The address of a hiptile_planner_findings. */
    uint64_t findings;
    /** The elements of the mask, or -1 if there is none. */
    int64_t mask_elements;
    /** From the hiptile_prefill_geometry. */
    hiptile_divisor tile_rows, row_granule, step_keys, key_alignment;
    uint32_t streaming_rows;
    /** Tiles that the device runs at once. */
    uint32_t workers;
    /** The parts of split tiles that there is room for. */
    uint32_t most_parts;
    uint32_t batch_invariant;
    /** The planner's grid. */
    uint32_t blocks, threads;
} hiptile_planner_args;
HIPTILE_CHECK_SIZE(hiptile_planner_args, sizeof(hiptile_prefill_args) + 248);

#endif

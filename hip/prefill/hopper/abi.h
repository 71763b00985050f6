/* The parameter of Hopper's attention kernels. */
#ifndef HIPTILE_PREFILL_HOPPER_ABI_H
#define HIPTILE_PREFILL_HOPPER_ABI_H

#include "../abi.h"

enum {
    /** A run of keys is whole periods of the swizzle, */
    HIPTILE_PREFILL_SHORTEST_RUN = 8,
    /** and within a warp's share of any step. */
    HIPTILE_PREFILL_LONGEST_RUN = 16,
};

/** A prefill, and what the copy engine needs to load a run of adjacent keys at once. */
typedef struct hiptile_prefill_hopper_args {
    /** Tensor maps of [columns, slots, KV heads, pages] in boxes of [64, `run_keys`, 1, 1]. Pages of one slot
     * are mapped as the slots of one page. */
    uint64_t k_map[16], v_map[16];
    hiptile_prefill_args args;
    /** A power of two, or 0 if there are no maps. */
    uint32_t run_keys;
    /** Where tiles have more than `options_rows`, a launch with options takes that many from this one on. */
    uint32_t first_row;
    uint32_t unused[2];
} hiptile_prefill_hopper_args;
HIPTILE_CHECK_SIZE(hiptile_prefill_hopper_args, sizeof(hiptile_prefill_args) + 272);

#endif

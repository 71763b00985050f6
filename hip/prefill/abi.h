/* A prefill plan as its kernels see it, on the CPU and on GPUs.
 *
 * The query heads that share a KV head are packed into rows: row = token * group + head in the group.
 * Every tile and every merge runs once for each KV head. */
#ifndef HIPTILE_PREFILL_ABI_H
#define HIPTILE_PREFILL_ABI_H

#include <hiptile/abi.h>

enum {
    /** The most rows in a tile of a decode kernel. */
    HIPTILE_PREFILL_DECODE_ROWS = 16,
    /** The most rows in one merge. */
    HIPTILE_PREFILL_MERGE_ROWS = 8,
    /** Threads in a workgroup of the merge kernel. */
    HIPTILE_PREFILL_MERGE_THREADS = 256,
    /** Its workgroups on a compute unit. With more, the registers cannot hold a batch of loads. */
    HIPTILE_PREFILL_MERGE_BLOCKS_PER_UNIT = 2,
    /** Where the rest of the batch must not matter, a sequence of one tile is split by this many keys, */
    HIPTILE_PREFILL_INVARIANT_KEYS = 4096,
    /** into at most this many parts, */
    HIPTILE_PREFILL_INVARIANT_PARTS = 64,
    /** which have at most this many rows in all. */
    HIPTILE_PREFILL_INVARIANT_ROWS = 512,
    /** KV heads that are worked on side by side where keys are read about once: enough for whole DRAM pages. */
    HIPTILE_PREFILL_STREAMING_HEADS = 8,
    /** From this many tiles a sequence on, it matters more that its keys stay in the cache. */
    HIPTILE_PREFILL_REUSING_TILES = 4,
    /** What writing and merging a row of partial results adds after all tiles, in steps of one row. */
    HIPTILE_PREFILL_PARTIAL_ROW_COST = 8,
};

/** The shape of a kernel's work, which the planner follows. */
typedef struct hiptile_prefill_geometry {
    /** The most rows in a tile. */
    uint32_t tile_rows;
    /** A tile costs as much as the next multiple of this many rows. */
    uint32_t row_granule;
    /** Tiles of a multiple of this many rows end sooner, which counts when workers are idle. Or 0. */
    uint32_t least_tile_rows;
    /** Keys in one step of the main loop. */
    uint32_t step_keys;
    /** Steps start at multiples of this. It divides `step_keys`. */
    uint32_t key_alignment;
    /** The rows whose arithmetic takes as long as reading their keys from memory. */
    uint32_t streaming_rows;
    /** Workgroups that a compute unit runs at once. */
    uint32_t blocks_per_unit;
    /** Threads in a workgroup of the plain kernel, and of the one that has options. */
    uint32_t threads, options_threads;
    /** The most rows of a tile that one launch of that kernel takes. */
    uint32_t options_rows;
    /** Dynamic shared memory. */
    uint32_t shared_bytes;
} hiptile_prefill_geometry;
HIPTILE_CHECK_SIZE(hiptile_prefill_geometry, 44);

/** Consecutive rows against a range of keys. Row r has t = (first_head + r) / group.
 *
 * Keys and positions are numbered without the `gap` between the kept keys and the window: key j is the
 * sequence's key J = j if j < kept_keys, else j + gap. */
typedef struct hiptile_prefill_tile {
    /** Key j is on page ids[first_page + J / page_size]. */
    int64_t first_page;
    /** If there is a mask, row r sees key j only where its byte first_mask + t * kv_len + J is not 0. */
    int64_t first_mask;
    /** Row r's token is first_token + t; if `gathered`, it is ids[first_token + t]. */
    uint32_t first_token;
    /** Not 0 for a shared prefix, all of which each row sees. `position` then only serves the rule below,
     * and ALiBi takes row r's true one from ids[first_token + t + gathered]. */
    uint32_t gathered;
    /** Row r is head (first_head + r) % group of its group. */
    uint32_t first_head;
    uint32_t rows;
    /** Row r stands at p = position + t. It sees j <= p + right if j >= p - left or j < kept_keys. */
    int32_t position;
    /** No key outside [key_begin, key_end) is seen or read, nor is its page id. It may be empty. */
    int32_t key_begin, key_end;
    /** The result goes to partial row `partial` + r, or to `out` and `lse` if this is negative. */
    int32_t partial;
    int32_t gap, kv_len;
    uint32_t unused[2];
} hiptile_prefill_tile;
HIPTILE_CHECK_SIZE(hiptile_prefill_tile, 64);

/** Row r's partial results: partial rows first + r + i * stride, for i below `count`. */
typedef struct hiptile_prefill_parts {
    uint32_t first, stride, count;
} hiptile_prefill_parts;

/** Consecutive rows of `out`, numbered as a tile's are, to be merged from their parts in order. */
typedef struct hiptile_prefill_merge {
    uint32_t first_token, first_head, rows;
    /** Those of a shared prefix, then those of the sequence's own keys. */
    hiptile_prefill_parts parts[2];
} hiptile_prefill_merge;
HIPTILE_CHECK_SIZE(hiptile_prefill_merge, 36);

/** The part of a plan that differs from batch to batch. */
typedef struct hiptile_prefill_list {
    /** Addresses of arrays. */
    uint64_t tiles, merges;
    /** Work is numbered [pass, tile, head in the pass], so that keys are reused while they are cached. */
    hiptile_divisor pass_work, pass_heads;
    /** Tiles times `kv_heads`. */
    uint32_t work_count;
    uint32_t merge_count;
    /** What the batch needs of q and of the caches. Later tokens get rows of 0 and an LSE of -inf. */
    uint32_t tokens, pages;
} hiptile_prefill_list;
HIPTILE_CHECK_SIZE(hiptile_prefill_list, 56);

/** A float for each head, or for each page and head. Strides are in bytes, and may be 0. */
typedef struct hiptile_prefill_factors {
    /** 0 if there are none. */
    uint64_t address;
    int64_t page_stride, head_stride;
    /** A hiptile_format of 16 or 32 bits. */
    uint32_t format;
    uint32_t unused;
} hiptile_prefill_factors;
HIPTILE_CHECK_SIZE(hiptile_prefill_factors, 32);

/** What only the CPU and the kernels that have options take. */
typedef struct hiptile_prefill_options {
    /** For each query head. `q_scale` is indexed [KV head, head in its group], as if those were page and head. */
    hiptile_prefill_factors q_scale, alibi_slopes;
    /** For each page and KV head. */
    hiptile_prefill_factors k_scale;
    /** The address of the mask's bytes, or 0. */
    uint64_t mask;
    /** Five-dimensional caches: K's column c lies (c >> block_shift) * k_block_stride bytes further than
     * its strides say, and V's slot s lies (s >> block_shift) * v_block_stride further. Else both are 0. */
    int64_t k_block_stride, v_block_stride;
    uint32_t block_shift;
    /** The hiptile_format of q and of the caches: that of `out`, or one of 8 bits. */
    uint32_t q_format, cache_format;
    /** 1 if each 8 columns from a multiple of 8 on are adjacent, and aligned to their size. */
    uint32_t q_is_chunks, k_is_chunks, v_is_chunks;
    int32_t kept_keys;
    /** 1 if a logit is x = q.k * prescale * q_scale * k_scale, then soft_cap * tanh(x / soft_cap) unless
     * `soft_cap` is 0, less slope * |P - J|; `scale` is then 1. If 0, none of these is present. */
    uint32_t shapes_logits;
    float prescale, soft_cap;
} hiptile_prefill_options;
HIPTILE_CHECK_SIZE(hiptile_prefill_options, 160);

/** The one parameter of every prefill kernel. */
typedef struct hiptile_prefill_args {
    /** [tokens, query heads, head_dim] and [tokens, query heads, value_dim]. */
    hiptile_strided4 q, out;
    /** [pages, page_size, kv_heads, head_dim or value_dim]. */
    hiptile_strided4 k, v;
    /** f32 or f64 [tokens, query heads]; its origin is 0 if it is not requested. */
    hiptile_strided4 lse;
    /** If `stored_list` is not 0, kernels take the list at that address, and this one only bounds the grids.
     * A stored batch may be too large for the tensors, which the hiptile_table_error at `errors` then says. */
    hiptile_prefill_list list;
    uint64_t stored_list, errors;
    /** The address of uint32_t: checked page ids, and gathered tokens. */
    uint64_t ids;
    /** f32 [kv_heads, partial_rows, value_dim], normalised, and [kv_heads, partial_rows, 2]: `max` and `sum`
     * of the softmax denominator sum * 2^max. */
    uint64_t partial_out, partial_lse;
    /** The address of the uint32_t that Hopper's workgroups claim work from. It is 0 between launches. */
    uint64_t next_work;
    hiptile_divisor group, page_size;
    /** The work of workgroup 0, on AMD, where each workgroup does one. */
    uint32_t first_work;
    uint32_t partial_rows;
    uint32_t kv_heads, head_dim, value_dim;
    /** The lengths of q and of the caches. */
    uint32_t tokens, pages;
    uint32_t lse_is_f64;
    /** Window sides; an unbounded one is large enough never to bind, and small enough to add. */
    int32_t left, right;
    /** What q.k is multiplied by: positive, and of ordinary size. */
    float scale;
    /** What the outputs are multiplied by, besides `v_scale`. */
    float out_scale;
    /** The `Features` bits of src/ops/prefill/features.rs, by which the host selects a kernel. */
    uint32_t features;
    /** 1 if the rows of `out` are aligned 16-byte vectors. */
    uint32_t out_is_vectors;
    /** A logit for each query head, which counts once in a row's final softmax and has no value. */
    hiptile_prefill_factors sinks;
    /** For each page and KV head. It multiplies the outputs if `page_stride` is 0, else V as it is read,
     * which needs options. */
    hiptile_prefill_factors v_scale;
    hiptile_prefill_options options;
} hiptile_prefill_args;
HIPTILE_CHECK_SIZE(hiptile_prefill_args, 688);

#endif

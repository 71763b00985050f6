// Paged prefill: the basic attention kernels, every kernel's traits, and the split-KV merge kernels.
#include "prefill/merge.hpp"

#if HIPTILE_NVIDIA
#include "prefill/hopper/kernel.hpp"
#else
#include "prefill/amd/kernel.hpp"
#endif

using namespace hiptile;
using namespace hiptile::prefill;

// Generated from src/ops/prefill/kernel_table.rs.
#include <prefill_kernels.inc>

#define MERGE_KERNEL(Element)                                                                                \
    HIPTILE_KERNEL(HIPTILE_PREFILL_MERGE_THREADS, HIPTILE_PREFILL_MERGE_BLOCKS_PER_UNIT)                     \
    hiptile_prefill_merge_##Element(HIPTILE_PARAMETER Args args) {                                           \
        merge_and_pad<Element>(args, list_of(args), block_count());                                          \
    }

MERGE_KERNEL(bf16)
MERGE_KERNEL(f16)

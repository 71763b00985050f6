// Hopper's asynchronous copies and the barriers that order them. Shared memory goes by 32-bit address.
#pragma once

#include <hiptile/math.hpp>
#include <hiptile/wave.hpp>

namespace hiptile::hopper {

/// Four warps, which issue a matrix instruction together.
constexpr int warpgroup_threads = 128;

HIPTILE_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class T> HIPTILE_DEVICE T& shared_at(uint32_t address) {
    return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Under a branch in C++, the compiler would take the warp as divergent and give up its uniform registers.
#define HIPTILE_ONE_LANE(instruction) "{ .reg .pred one; elect.sync _|one, ~0; @one " instruction "; }"

/// A barrier in shared memory whose phase flips each time its count of arrivals is reached.
class PhaseBarrier {
public:
    HIPTILE_DEVICE void init(uint32_t arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    HIPTILE_DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /// The warp arrives as `threads` threads. It must have synchronised if its lanes' stores are to be seen.
    HIPTILE_DEVICE void arrive_once(uint32_t threads = 1) {
        asm volatile(HIPTILE_ONE_LANE("mbarrier.arrive.shared.b64 _, [%0], %1")
                     ::"r"(shared_address(this)), "r"(threads) : "memory");
    }

    /// The warp makes the phase last until the copy engine has brought `bytes` more.
    HIPTILE_DEVICE void expect(uint32_t bytes) {
        asm volatile(HIPTILE_ONE_LANE("mbarrier.expect_tx.shared.b64 [%0], %1")
                     ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    /// Arrives once this thread's earlier `copy_async` calls are done. Products may then read the data
    /// with no further fence, as they do in FlashAttention-3's paged kernel.
    HIPTILE_DEVICE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /// The warp waits until the phase of this parity is over. A new barrier has just ended one of parity 1.
    HIPTILE_DEVICE void wait(uint32_t parity) {
        asm volatile("{\n"
                     ".reg .pred done;\n"
                     "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
                     "@!done bra.uni again;\n"
                     "}" ::"r"(shared_address(this)), "r"(parity) : "memory");
    }

    /// Whether the warp would not have to `wait`.
    HIPTILE_DEVICE bool is_over(uint32_t parity) {
        uint32_t over;
        asm volatile("{ .reg .pred over; mbarrier.test_wait.parity.shared.b64 over, [%1], %2;\n"
                     "selp.u32 %0, 1, 0, over; }"
                     : "=r"(over) : "r"(shared_address(this)), "r"(parity) : "memory");
        // This leaves the answer in a uniform register.
        return __reduce_and_sync(~0u, over);
    }

private:
    uint64_t state;
};

/// Starts a copy of 8 or 16 bytes to shared memory. If not `valid` it writes zeros and reads nothing.
/// Past the L1 cache, lanes share a sector only if they also write side by side.
template <int bytes = 16, bool is_cached = bytes != 16>
HIPTILE_DEVICE void copy_async(uint32_t to, uint64_t from, bool valid) {
    if constexpr (!is_cached) {
        asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n"
                     "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }"
                     ::"r"(to), "l"(from), "r"(uint32_t(valid)) : "memory");
    } else {
        asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n"
                     "cp.async.ca.shared.global.L2::128B [%0], [%1], %3, skip; }"
                     ::"r"(to), "l"(from), "r"(uint32_t(valid)), "n"(bytes) : "memory");
    }
}

/// The warp has the copy engine bring the box at `corner` of a rank-4 tensor map in the kernel's parameter.
HIPTILE_DEVICE void copy_box(uint32_t to, const void* map, Vector<uint32_t, 4> corner, PhaseBarrier& done) {
    asm volatile(HIPTILE_ONE_LANE("cp.async.bulk.tensor.4d.shared::cluster.global"
                                  ".mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6]")
                 ::"r"(to), "l"(map), "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]),
                   "r"(corner.at[3]), "r"(shared_address(&done)) : "memory");
}

/// The warp counts a word up, from `last` round to 0. Its first lane gets what the word was.
HIPTILE_DEVICE void count_up(uint64_t address, uint32_t last, uint32_t& was) {
    asm volatile("{ .reg .pred one; setp.eq.u32 one, %3, 0; @one atom.global.inc.u32 %0, [%1], %2; }"
                 : "+r"(was) : "l"(address), "r"(last), "r"(lane_index()) : "memory");
}

#undef HIPTILE_ONE_LANE

HIPTILE_DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

/// Lets the copy engine use the barriers that this thread has initialised.
HIPTILE_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// The warp stores four 8 x 8 matrices of 16-bit elements, transposed. Lane l has the pair l % 4
/// of row l / 4 of each, and names where column l % 8 of matrix l / 8 goes.
HIPTILE_DEVICE void store_transposed(uint32_t to, Vector<uint32_t, 4> pairs) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(to), "r"(pairs.at[0]), "r"(pairs.at[1]), "r"(pairs.at[2]), "r"(pairs.at[3])
                 : "memory");
}

/// Starts bringing the line that holds `address` into the L2 cache.
HIPTILE_DEVICE void prefetch(uint64_t address, bool valid) {
    asm volatile("{ .reg .pred valid; setp.ne.u32 valid, %1, 0; @valid prefetch.global.L2 [%0]; }"
                 ::"l"(address), "r"(uint32_t(valid)));
}

/// Groups this thread's `copy_async` calls since the last commit. The group may be empty.
HIPTILE_DEVICE void commit_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most the latest `pending_count` of this thread's groups are incomplete.
template <int pending_count> HIPTILE_DEVICE void wait_for_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending_count) : "memory");
}

/// Waits for this thread's copies.
HIPTILE_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Lets matrix instructions see the writes to shared memory that this thread has made or observed.
HIPTILE_DEVICE void fence_for_matrix_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Moves registers between warpgroups: each of this one's threads then has `count`.
template <int count> HIPTILE_DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}
template <int count> HIPTILE_DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

} // namespace hiptile::hopper

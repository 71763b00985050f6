// A thread's place in the launch, and what the lanes of a wave do together.
#pragma once

#include <hiptile/platform.hpp>

namespace hiptile {

#if HIPTILE_AMD

HIPTILE_DEVICE uint32_t thread_index() { return __builtin_amdgcn_workitem_id_x(); }
HIPTILE_DEVICE uint32_t block_index() { return __builtin_amdgcn_workgroup_id_x(); }
HIPTILE_DEVICE uint32_t block_count() {
    return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x();
}

/// Waits for the wave's accesses to LDS. A fence is not enough: at the top of a loop, clang 22 can drop
/// its wait although the stores of the last turn are pending.
HIPTILE_DEVICE void wait_for_lds() {
#if defined(__GFX12__)
    asm volatile("s_wait_dscnt 0" ::: "memory");
#else
    asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#endif
}

/// A barrier for the workgroup, which also orders its accesses to LDS.
HIPTILE_DEVICE void sync_block() {
    wait_for_lds();
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

/// Orders the memory accesses of a wave's lanes. Every lane must call it.
HIPTILE_DEVICE void sync_wave() {
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
    __builtin_amdgcn_wave_barrier();
}

/// Whether `condition` holds in any lane. Every lane must call it.
HIPTILE_DEVICE bool any_lane(bool condition) { return __builtin_amdgcn_ballot_w64(condition) != 0; }

/// Tells the compiler that `value` is the same in every lane.
HIPTILE_DEVICE uint32_t uniform(uint32_t value) { return __builtin_amdgcn_readfirstlane(value); }

/// The `value` of the lane whose number differs in the bits of `mask`. Every lane must call it.
HIPTILE_DEVICE uint32_t shuffle_xor(uint32_t value, int mask) {
    return __builtin_amdgcn_ds_bpermute((thread_index() % wave_size ^ mask) * 4, value);
}

/// The `value` of another lane. Every lane must call it.
HIPTILE_DEVICE float shuffle(float value, uint32_t lane) {
    return bit_cast<float>(__builtin_amdgcn_ds_bpermute(lane * 4, bit_cast<uint32_t>(value)));
}

/// Needed before touching memory in a kernel launched with `Grid::programmatic_dependent_launch`.
HIPTILE_DEVICE void wait_for_previous_kernel() {}
/// Lets a kernel launched next with `Grid::programmatic_dependent_launch` be set up while this one runs.
HIPTILE_DEVICE void let_next_kernel_start() {}

#elif HIPTILE_NVIDIA

HIPTILE_DEVICE uint32_t thread_index() { return threadIdx.x; }
HIPTILE_DEVICE uint32_t block_index() { return blockIdx.x; }
HIPTILE_DEVICE uint32_t block_count() { return gridDim.x; }
HIPTILE_DEVICE void sync_block() { __syncthreads(); }
HIPTILE_DEVICE void sync_wave() { __syncwarp(); }
HIPTILE_DEVICE bool any_lane(bool condition) { return __any_sync(~0u, condition); }
HIPTILE_DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }
HIPTILE_DEVICE uint32_t shuffle_xor(uint32_t value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
HIPTILE_DEVICE float shuffle(float value, uint32_t lane) { return __shfl_sync(~0u, value, lane); }
HIPTILE_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
HIPTILE_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

#endif

HIPTILE_DEVICE float shuffle_xor(float value, int mask) {
    return bit_cast<float>(shuffle_xor(bit_cast<uint32_t>(value), mask));
}

/// Keeps the compiler from working out ahead of a loop, and holding in registers, what follows from `value`.
HIPTILE_DEVICE uint32_t unhoisted(uint32_t value) {
#if HIPTILE_AMD
    asm volatile("" : "+v"(value));
#else
    asm volatile("" : "+r"(value));
#endif
    return value;
}

/// The lane's number in its wave.
HIPTILE_DEVICE uint32_t lane_index() { return thread_index() % wave_size; }
/// The wave's number in its workgroup.
HIPTILE_DEVICE uint32_t wave_index() { return uniform(thread_index() / wave_size); }

} // namespace hiptile

// Kernels that depend on which code object is loaded, and on the size of the register file.
#include "common.hpp"

KERNEL(is_generic, unused) {
#if defined(__gfx11_generic__) || defined(__gfx12_generic__)
    data[0] = 1;
#else
    data[0] = 0;
#endif
}

// A workgroup has 8 waves on each SIMD, so the compiler allows 192 VGPRs on gfx1100.
#ifdef __gfx1100__
extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 1024))) void use_192_vgprs(u32*, u32) {
    asm volatile("" ::: "v191");
}
#endif

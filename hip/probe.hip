// The host loads this module when it opens a GPU, to find out which target the runtime selects, if any.
#include <hiptile/platform.hpp>

#ifdef HIPTILE_AMD
HIPTILE_CONSTANT char hiptile_arch_name[32] = __amdgcn_processor__;
#endif

// `Gpu::fence_upload` launches this for the cache invalidation of its dispatch.
HIPTILE_KERNEL(64, 1) hiptile_probe() {}

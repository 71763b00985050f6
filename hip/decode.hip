// The decode kernels. They are a separate module, which is loaded by the first batch that needs it.
#include <hiptile/platform.hpp>

#if HIPTILE_NVIDIA
#include "prefill/hopper/decode/kernel.hpp"

using namespace hiptile;
using namespace hiptile::prefill;
#endif

// Generated from src/ops/prefill/kernel_table.rs.
#include <decode_kernels.inc>

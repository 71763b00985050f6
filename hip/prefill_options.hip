// The attention kernels that support every option. They are a separate module, so that it compiles in
// parallel with prefill.hip and is loaded only on demand. Their traits are defined in prefill.hip.
#include <hiptile/platform.hpp>

#if HIPTILE_NVIDIA
#include "prefill/hopper/kernel.hpp"
#else
#include "prefill/amd/kernel.hpp"
#endif

using namespace hiptile;
using namespace hiptile::prefill;

// Generated from src/ops/prefill/kernel_table.rs.
#include <prefill_options_kernels.inc>

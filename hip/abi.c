/* Every struct that Rust shares with kernels. bindgen reads this file, and each build compiles it, so
 * that the size checks hold for the host's C ABI as they do for the GPUs'. */
#include <hiptile/abi.h>
#include <hiptile/layout_abi.h>

#include "append/abi.h"
#include "buffer/abi.h"
#include "merge/abi.h"
#include "prefill/abi.h"
#include "prefill/hopper/abi.h"
#include "prefill/planner/abi.h"
#include "table/abi.h"
#include "views/abi.h"

// Hopper's warpgroup matrix instruction: 64 x N floats += (64 x 16) (16 x N in shared memory).
#pragma once

#include <hiptile/hopper/async.hpp>

namespace hiptile::hopper {

/// A warp's 16 x 16 of a left operand.
struct RegisterOperand {
    uint32_t at[4];
};

/// An operand in shared memory.
struct SharedOperand {
    uint64_t descriptor;
};

/// 16-bit data in shared memory: 128-byte rows under the 128-byte swizzle, in panels of 64 columns.
class SharedMatrix {
public:
    SharedMatrix() = default;
    HIPTILE_DEVICE SharedMatrix(uint32_t address, uint32_t panel_bytes)
        : low(uniform(address / 16 + (panel_bytes / 16 << 16))) {}

    /// The operand that starts `offset` bytes in.
    HIPTILE_DEVICE SharedOperand at(uint32_t offset) const {
        constexpr uint32_t eight_rows = 1024, swizzle_128 = 1, high = eight_rows / 16 | swizzle_128 << 30;
        uint64_t descriptor;
        asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low + offset / 16), "n"(high));
        return {descriptor};
    }

private:
    uint32_t low;
};

/// Lane l names row l % 16, from column l / 16 * 8 on.
HIPTILE_DEVICE void load_operand(RegisterOperand& a, uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a.at[0]), "=r"(a.at[1]), "=r"(a.at[2]), "=r"(a.at[3]) : "r"(address) : "memory");
}

#define HIPTILE_SUMS_8(i)                                                                                    \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]),              \
        "+f"(d[i + 6]), "+f"(d[i + 7])
#define HIPTILE_SUMS_16(i) HIPTILE_SUMS_8(i), HIPTILE_SUMS_8(i + 8)
#define HIPTILE_SUMS_32(i) HIPTILE_SUMS_16(i), HIPTILE_SUMS_16(i + 16)
#define HIPTILE_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define HIPTILE_FIRST_32                                                                                     \
    HIPTILE_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HIPTILE_FIRST_48                                                                                     \
    HIPTILE_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define HIPTILE_FIRST_64                                                                                     \
    HIPTILE_FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define HIPTILE_WGMMA_TYPED(type, n, sums, a0, a_all, b_and_adds, transposes, ...)                           \
    if constexpr (sizeof(a) == sizeof(SharedOperand)) {                                                      \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" sums "}, " a0      \
                     ", " b_and_adds ", 1, 1, 0, " transposes ";"                                            \
                     : __VA_ARGS__                                                                           \
                     : "l"(a.descriptor), "n"(0), "n"(0), "n"(0), "l"(b.descriptor), "n"(int(adds)),         \
                       "n"(int(rows_are_k)));                                                                \
    } else {                                                                                                 \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" sums "}, {" a_all  \
                     "}, " b_and_adds ", 1, 1, " transposes ";"                                              \
                     : __VA_ARGS__                                                                           \
                     : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b.descriptor),            \
                       "n"(int(adds)), "n"(int(rows_are_k)));                                                \
    }
#define HIPTILE_WGMMA(...)                                                                                   \
    if constexpr (Element::is_bf16) {                                                                        \
        HIPTILE_WGMMA_TYPED("bf16", __VA_ARGS__)                                                             \
    } else {                                                                                                 \
        HIPTILE_WGMMA_TYPED("f16", __VA_ARGS__)                                                              \
    }

/// Starts d = a b, or d += a b if it `adds`. `a` is a RegisterOperand or a SharedOperand. The rows of
/// `b` run along k or along n.
template <class Element, int n, bool rows_are_k, bool adds, class Left>
HIPTILE_DEVICE void start_product(float* d, const Left& a, SharedOperand b) {
    if constexpr (n == 32) {
        HIPTILE_WGMMA(32, HIPTILE_FIRST_16, "%16", "%16, %17, %18, %19", "%20, %21", "%22", HIPTILE_SUMS_16(0))
    } else if constexpr (n == 64) {
        HIPTILE_WGMMA(64, HIPTILE_FIRST_32, "%32", "%32, %33, %34, %35", "%36, %37", "%38", HIPTILE_SUMS_32(0))
    } else if constexpr (n == 96) {
        HIPTILE_WGMMA(96, HIPTILE_FIRST_48, "%48", "%48, %49, %50, %51", "%52, %53", "%54", HIPTILE_SUMS_32(0),
                      HIPTILE_SUMS_16(32))
    } else {
        static_assert(n == 128);
        HIPTILE_WGMMA(128, HIPTILE_FIRST_64, "%64", "%64, %65, %66, %67", "%68, %69", "%70",
                      HIPTILE_SUMS_32(0), HIPTILE_SUMS_32(32))
    }
}

#undef HIPTILE_SUMS_8
#undef HIPTILE_SUMS_16
#undef HIPTILE_SUMS_32
#undef HIPTILE_FIRST_16
#undef HIPTILE_FIRST_32
#undef HIPTILE_FIRST_48
#undef HIPTILE_FIRST_64
#undef HIPTILE_WGMMA_TYPED
#undef HIPTILE_WGMMA

/// Opens a group of products, after the last ordinary use of their registers.
HIPTILE_DEVICE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HIPTILE_DEVICE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until only the latest `pending` groups are unfinished.
template <int pending> HIPTILE_DEVICE void finish_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

/// Keeps the compiler from moving uses of registers across this point: it takes products as instant.
template <int count> HIPTILE_DEVICE void pin(float* registers) {
    HIPTILE_UNROLL
    for (int i = 0; i < count; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

/// Tells the compiler that registers which a product overwrites hold nothing that it has to keep.
template <int count> HIPTILE_DEVICE void forget(float* registers) {
    HIPTILE_UNROLL
    for (int i = 0; i < count; ++i) asm volatile("" : "=f"(registers[i]));
}

} // namespace hiptile::hopper

// C[m, n] = A[m, k] * B[n, k], f16 to f32, for matrices of any size and any strides.
#include <hiptile/window.hpp>
#include <tiles.hpp>

using namespace hiptile;
using tiles::tile;
template <class T, int Count> using Packed = T __attribute__((ext_vector_type(Count)));

#if defined(__gfx90a__)
using namespace tiles::gfx90a;
#elif defined(__gfx942__)
using namespace tiles::gfx942;
#elif defined(__gfx950__)
using namespace tiles::gfx950;
#elif defined(__gfx1100__)
using namespace tiles::gfx1100;
#elif defined(__gfx1201__)
using namespace tiles::gfx1201;
#elif defined(__gfx11_generic__)
using namespace tiles::gfx11_generic;
#else
using namespace tiles::gfx12_generic;
#endif

// A wave's share is `blocks` by `blocks` instructions, each taken `steps` times along k.
constexpr int blocks = tile / 2 / side, steps = tile / 16;
using Operand = Packed<_Float16, A::registers / blocks / steps>;
using Sums = Packed<float, C::registers / blocks / blocks>;

HIPTILE_DEVICE Sums multiply_add(Operand a, Operand b, Sums sums) {
#if defined(__gfx950__)
    return __builtin_amdgcn_mfma_f32_32x32x16_f16(a, b, sums, 0, 0, 0);
#elif defined(__GFX9__)
    sums = __builtin_amdgcn_mfma_f32_32x32x8f16(a.lo, b.lo, sums, 0, 0, 0);
    return __builtin_amdgcn_mfma_f32_32x32x8f16(a.hi, b.hi, sums, 0, 0, 0);
#elif defined(__GFX11__)
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, sums);
#else
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, sums);
#endif
}

/// Memory, and a layout that the host built.
template <class Data, class Layout> struct Argument {
    hiptile_memory memory;
    Data layout;

    template <class T> HIPTILE_DEVICE auto view() const {
        return make_tensor_view<T>(memory, Layout{layout});
    }
};
using Matrix = Argument<hiptile_strided, Strided<2>>;
using ChainedMatrix = Argument<hiptile_chain, Chain<2>>;

template <class Left> struct Arguments {
    Left a;
    Matrix b, c;
};

// Threads, and the side of the tile of C that they compute.
HIPTILE_CONSTANT const uint32_t matmul_geometry[2] = {4 * wave_size, tile};

template <class Left> HIPTILE_DEVICE void multiply(const Arguments<Left>& args) {
    HIPTILE_SHARED Vector<_Float16, 8> lds[2][tile * tile / 8];
    const LdsView<_Float16, Lds> a_lds{lds[0]->values}, b_lds{lds[1]->values};

    const uint32_t across = (args.c.layout.lengths[1] + tile - 1) / tile;
    const int64_t row = int64_t(block_index() / across) * tile;
    const int64_t column = int64_t(block_index() % across) * tile;
    auto a = make_tile_window<Copy>(args.a.template view<_Float16>(), {row, 0});
    auto b = make_tile_window<Copy>(args.b.template view<_Float16>(), {column, 0});

    struct { Sums of[blocks][blocks]; } sums{};
    struct Operands { Operand of[blocks][steps]; };
    for (int64_t k = 0; k < args.a.layout.lengths[1]; k += tile) {
        make_tile_window<Copy>(a_lds, {}).store(a.load());
        make_tile_window<Copy>(b_lds, {}).store(b.load());
        a.move({0, tile});
        b.move({0, tile});
        sync_block();
        const auto left = bit_cast<Operands>(make_tile_window<A>(a_lds, {}).load());
        const auto right = bit_cast<Operands>(make_tile_window<B>(b_lds, {}).load());
        sync_block();
        static_for<steps * blocks * blocks>([&](auto at) {
            const int step = at / blocks / blocks, m = at / blocks % blocks, n = at % blocks;
            sums.of[m][n] = multiply_add(left.of[m][step], right.of[n][step], sums.of[m][n]);
        });
    }
    const auto c = make_tile_window<C>(args.c.template view<float>(), {row, column});
    c.store(bit_cast<Tile<float, C>>(sums));
}

HIPTILE_KERNEL(4 * wave_size, 1) matmul(HIPTILE_PARAMETER Arguments<Matrix> args) { multiply(args); }
HIPTILE_KERNEL(4 * wave_size, 1) chained(HIPTILE_PARAMETER Arguments<ChainedMatrix> args) { multiply(args); }

// K's and V's tiles in LDS. Their layouts come from hip/layouts/amd.rs, which proves them.
#pragma once

#include <hiptile/amd/matrix.hpp>
#include <layouts.hpp>

namespace hiptile::prefill {

using namespace amd;

#if defined(__gfx90a__)
namespace target = layouts::amd::gfx90a;
using Instruction = layouts::Mfma32x32x16;
#elif defined(__gfx942__)
namespace target = layouts::amd::gfx942;
using Instruction = layouts::Mfma32x32x16;
#elif defined(__gfx950__)
namespace target = layouts::amd::gfx950;
using Instruction = layouts::Mfma32x32x16;
#elif defined(__GFX11__)
namespace target = layouts::amd::gfx1100;
using Instruction = layouts::WmmaGfx11;
#elif defined(__GFX12__)
namespace target = layouts::amd::gfx1201;
using Instruction = layouts::WmmaGfx12;
#endif

/// A layout whose offsets have an exclusive or in these `bits`.
template <class Chain, int bits> struct Swizzled : Chain {
    static constexpr int swizzle = bits;
};

template <int dim> struct Layouts;

#define HIPTILE_LAYOUTS(dim)                                                                                 \
    template <> struct Layouts<dim> {                                                                        \
        static constexpr int key_elements = target::d##dim::key_elements;                                    \
        using Keys = Swizzled<target::d##dim::Keys, target::d##dim::key_swizzle>;                            \
        using KeySlots = Swizzled<target::d##dim::KeySlots, target::d##dim::key_swizzle>;                    \
        using Values = Swizzled<target::d##dim::Values, 0>;                                                  \
        using ValueSlots = Swizzled<target::d##dim::ValueSlots, 0>;                                          \
        using ColumnOfSlot = target::d##dim::ColumnOfSlot;                                                   \
        using Copy = target::d##dim::Copy;                                                                   \
    };
HIPTILE_LAYOUTS(64)
HIPTILE_LAYOUTS(128)
HIPTILE_LAYOUTS(256)
#undef HIPTILE_LAYOUTS

/// The elements in 16 bytes.
constexpr int chunk = 8;
constexpr int waves = Layouts<128>::Copy::waves;
template <int dim> constexpr int keys_in_step = Layouts<dim>::Copy::length(0);
constexpr int key_alignment = 16;

/// One step of K and of V. From head size 128 on, that is half of a gfx942 compute unit's LDS.
template <int dim> struct Shared {
    Bytes16 keys[Layouts<dim>::key_elements / chunk], values[keys_in_step<dim> * dim / chunk];
};

/// A thread's accesses to a tile, at constant distances from the element that `Lanes` gives it first.
///
/// An offset is the thread's part plus the constant's, which goes into the instruction. Only the bits that
/// the layout's `swizzle` changes combine by exclusive or, at a register for each pattern.
template <class Layout, class Lanes> class TileAccess {
public:
    HIPTILE_DEVICE explicit TileAccess(Bytes16* tile, uint32_t first_row = 0)
        : tile(reinterpret_cast<uint16_t*>(tile)) {
        const auto first = Lanes::element(thread_index() / wave_size, lane_index(), 0);
        own = Layout::offset(first_row + first[0], first[1]);
    }

    template <class T> HIPTILE_DEVICE T& at(int row, int column) const {
        const int distance = Layout::offset(row, column);
        return *reinterpret_cast<T*>(tile + (own ^ (distance & Layout::swizzle)) +
                                     (distance & ~Layout::swizzle));
    }

private:
    uint16_t* tile;
    uint32_t own;
};

/// The product of a tile in LDS, `parts` instructions high and `depths` deep, with operands in registers.
/// Reads start with the constructor, and stay far enough ahead to cover their latency.
template <class Tile, int parts, int depths> class Product {
    static constexpr int ahead = 4 / operand_chunks;

public:
    HIPTILE_DEVICE explicit Product(const Tile& tile) : tile(tile) {
        HIPTILE_UNROLL
        for (int n = 0; n < ahead; ++n) read(n);
    }

    /// Adds the product with the B operands of which this half wave holds the chunks `right`.
    template <class Element>
    HIPTILE_DEVICE void add_to(Accumulator (&sums)[parts], const Bytes16 (&right)[depths]) {
        static_for<depths>([&](auto k) {
            const Operand b = operand_from_halves(right[k]);
            static_for<parts>([&](auto part) {
                constexpr int n = k * parts + part;
                keep_order();
                sums[part] = multiply<Element>(operands[n % ahead], b, sums[part]);
                if (n + ahead < depths * parts) read(n + ahead);
            });
        });
    }

private:
    const Tile& tile;
    Operand operands[ahead];

    HIPTILE_DEVICE void read(int n) {
        HIPTILE_UNROLL
        for (int i = 0; i < operand_chunks; ++i)
            operands[n % ahead].chunks[i] =
                tile.template at<Bytes16>(n % parts * side, n / parts * depth + i * chunk);
    }
};

} // namespace hiptile::prefill

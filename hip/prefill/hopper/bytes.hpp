// Loading a warp's share of rows of 8-bit floats, and widening it in place.
#pragma once

#include "rows.hpp"

namespace hiptile::prefill {

/// The bytes of 128 columns wait in the first of the two panels that they become. They lie there in
/// adjacent pairs of 16, as the copies are otherwise not joined into whole sectors.
template <class Element, class Buffer> class ByteCopy : RowCopy<Element, Buffer> {
    using Base = RowCopy<Element, Buffer>;
    using Base::chunk, Base::lane, Base::share, Base::turns;

public:
    using Base::Base;

    /// The rows must be chunks. `is_aligned` says that they are whole 16-byte vectors, side by side.
    HIPTILE_DEVICE void start(const RowLayout& layout, bool is_aligned) const {
        if (is_aligned) start_by<16>(layout);
        else start_by<8>(layout);
    }

    /// Waits for the copies, and widens them. `scales`, if given, has a factor where each address was.
    HIPTILE_DEVICE void finish(uint32_t format, const float* scales) const {
        finish_copies();
        __syncwarp();
        if (!scales && format == HIPTILE_FORMAT_E4M3FN) return widen_exactly<HIPTILE_FORMAT_E4M3FN>();
        if (!scales && format == HIPTILE_FORMAT_E5M2) return widen_exactly<HIPTILE_FORMAT_E5M2>();
        widen_by<2>([&](auto& chunks, int turn) {
            widen_all<Element>(chunks, format, scales ? scales[lane / 8 * 8 + turn] : 1);
        });
    }

private:
    /// Where a column's byte waits. Odd rows have their halves swapped, which keeps reads off each other's
    /// banks.
    HIPTILE_DEVICE uint32_t waiting(int turn, int panel, uint32_t column) const {
        const uint32_t first =
            lane / 8 * Buffer::row_bytes + (column ^ (panel % 2 * 64) ^ (lane / 8 % 2 * 64));
        return share + first + turn * 4 * Buffer::row_bytes + panel / 2 * 2 * Buffer::panel_bytes;
    }

    template <int bytes> HIPTILE_DEVICE void start_by(const RowLayout& layout) const {
        const uint32_t column = chunk() * 16;
        const int64_t offset = layout.offset(column), pair_stride = layout.offset(unhoisted(128));
        this->for_each_row([&](int turn, uint64_t row) {
            HIPTILE_UNROLL
            for (int panel = 0; panel < Buffer::count; panel += 2) {
                HIPTILE_UNROLL
                for (int half = 0; half < 16; half += bytes) {
                    copy_async<bytes>(waiting(turn, panel, column) + half,
                                      row + offset + panel / 2 * pair_stride + half,
                                      row != 0 && panel * 64 + column + half < layout.columns);
                }
            }
        });
    }

    /// Calls `widen(a row's chunks, turn)` for every turn, `batch` turns at a time.
    template <int batch, class Widen> HIPTILE_DEVICE void widen_by(Widen widen) const {
#pragma unroll 1
        for (int first = 0; first < turns; first += batch) {
            __builtin_assume(first % 2 == 0);
            Chunk8 chunks[batch][Buffer::count];
            HIPTILE_UNROLL
            for (int i = 0; i < batch * Buffer::count; ++i) {
                const int turn = i / Buffer::count, panel = i % Buffer::count;
                const auto bytes = shared_at<Vector<uint32_t, 2>>(waiting(first + turn, panel, chunk() * 8));
                chunks[turn][panel] = {bytes.at[0], bytes.at[1]};
            }
            __syncwarp();
            HIPTILE_UNROLL
            for (int turn = 0; turn < batch; ++turn) {
                widen(chunks[turn], first + turn);
                HIPTILE_UNROLL
                for (int panel = 0; panel < Buffer::count; ++panel)
                    this->place(first + turn, panel) = chunks[turn][panel];
            }
        }
    }

    template <hiptile_format format> HIPTILE_DEVICE void widen_exactly() const {
        widen_by<Buffer::count <= 2 ? 4 : 2>([](auto& chunks, int) {
            HIPTILE_UNROLL
            for (Chunk8& chunk : chunks) {
                if constexpr (Element::is_bf16) {
                    chunk = widen<Element>(chunk, format, 1);
                } else {
                    const uint32_t low = chunk.at[0], high = chunk.at[1];
                    chunk = {fp8_as_f16<format>(low), fp8_as_f16<format>(low >> 16), fp8_as_f16<format>(high),
                             fp8_as_f16<format>(high >> 16)};
                }
            }
        });
    }
};

} // namespace hiptile::prefill

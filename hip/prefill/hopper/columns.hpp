// Loading a warp's share of a V whose slots are adjacent, not its columns, as in five-dimensional caches.
#pragma once

#include "rows.hpp"

namespace hiptile::prefill {

/// A lane copies one column of eight keys, and the warp then transposes what it has copied in place.
template <class Element, class Buffer> class ColumnCopy {
    using Share = WarpShare<Buffer::row_count>;
    /// A part is eight rows of a panel. The warp takes it in turns of 32 columns.
    static constexpr uint32_t octets = Share::rows / 8, parts = octets * Buffer::count, turns = 2;

public:
    /// `slot` and `address` are of the lane's `addressed_row`. The share's rows from `begin` to `end` exist.
    HIPTILE_DEVICE ColumnCopy(const Args& args, Buffer& buffer, uint32_t warp, uint32_t lane, Slot slot,
                              uint64_t address, int32_t begin, int32_t end)
        : args(args), share(Share::of(buffer, warp)), lane(lane), begin(begin), end(end) {
        const uint32_t row = Share::addressed_row(lane), bytes = is_narrow() ? 1 : 2;
        const uint64_t own = slot.valid ? address - row % 8 * bytes : 0;
        octet_address = __shfl_sync(~0u, own, owner_of(row / 8));
        const bool is_whole = own == octet_address && slot.slot % 8 == row % 8 &&
                              (uint32_t(own | args.v.strides[3]) & (8 * bytes - 1)) == 0;
        is_possible = args.v.strides[1] == bytes && args.page_size.divisor % 8 == 0 &&
                      !any_lane(slot.valid && !is_whole);
    }

    /// Whether every eight keys are adjacent and aligned. Only then can they be copied.
    bool is_possible;

    HIPTILE_DEVICE void start() const {
#pragma unroll 1
        for (uint32_t part = 0; part < parts; ++part) {
            const uint32_t octet = part % octets;
            const uint64_t address = __shfl_sync(~0u, octet_address, Share::lane_of(octet * 8));
            HIPTILE_UNROLL
            for (uint32_t turn = 0; turn < turns; ++turn) {
                const uint32_t in_panel = turn * wave_size + lane, column = part / octets * 64 + in_panel;
                const uint64_t from = address + column * args.v.strides[3];
                const bool exists = address != 0 && column < args.value_dim;
                if (is_narrow()) copy_async<8>(waiting(part, in_panel), from, exists);
                else copy_async<16>(waiting(part, in_panel), from, exists);
            }
        }
    }

    /// Waits for the copies, and turns them into rows of 16-bit elements. `scales`, if given, has each
    /// lane's.
    HIPTILE_DEVICE void finish(const float* scales) const {
        finish_copies();
        __syncwarp();
#pragma unroll 1
        for (uint32_t part = 0; part < parts; ++part) {
            const int32_t octet = part % octets;
            Chunk8 chunks[turns];
            HIPTILE_UNROLL
            for (uint32_t turn = 0; turn < turns; ++turn)
                chunks[turn] = shared_at<Chunk8>(waiting(part, turn * 8 + lane % 4 * 16 + lane / 4));
            if (is_narrow() || scales)
                widen_all<Element>(chunks, args.options.cache_format, scales ? scales[owner_of(octet)] : 1);
            // Slots that the tile does not want came along, and may hold NaN.
            const auto exists = [&](int32_t key) {
                return octet * 8 + key >= begin && octet * 8 + key < end;
            };
            if (!exists(0) || !exists(7)) {
                HIPTILE_UNROLL
                for (int pair = 0; pair < 4; ++pair) {
                    const uint32_t kept =
                        (exists(2 * pair) ? 0xffff : 0) | (exists(2 * pair + 1) ? ~0xffffu : 0);
                    HIPTILE_UNROLL
                    for (Chunk8& chunk : chunks) chunk.at[pair] &= kept;
                }
            }
            __syncwarp();
            HIPTILE_UNROLL
            for (uint32_t turn = 0; turn < turns; ++turn) store_transposed(place(part, turn), chunks[turn]);
        }
    }

private:
    const Args& args;
    const uint32_t share, lane;
    const int32_t begin, end;
    /// That of the eight keys around the lane's row.
    uint64_t octet_address;

    /// The lane that addresses an octet's first row that exists, if any does.
    HIPTILE_DEVICE uint32_t owner_of(int32_t octet) const {
        return Share::lane_of(min(max(octet * 8, begin), octet * 8 + 7));
    }

    HIPTILE_DEVICE bool is_narrow() const { return is_fp8(args.options.cache_format); }

    HIPTILE_DEVICE uint32_t start_of(uint32_t part) const {
        return share + part % octets * 8 * Buffer::row_bytes + part / octets * Buffer::panel_bytes;
    }

    /// Where a column of a part waits to be transposed, off the banks of those that are read with it.
    HIPTILE_DEVICE uint32_t waiting(uint32_t part, uint32_t column) const {
        return start_of(part) + (column ^ column / 16 * 2) * sizeof(Chunk8);
    }

    /// The chunk that a lane names to `store_transposed`. A turn has every other chunk, for the banks again.
    HIPTILE_DEVICE uint32_t place(uint32_t part, uint32_t turn) const {
        return start_of(part) + Buffer::offset(lane / 8 * 2 + lane % 2, lane % 8 / 2 * 2 + turn);
    }
};

} // namespace hiptile::prefill

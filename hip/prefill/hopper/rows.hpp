// Copying rows, each at its own 64-bit address, into a buffer. Each warp of a loading group has a quarter.
#pragma once

#include "../chunk.hpp"
#include "shared.hpp"

namespace hiptile::prefill {

/// A warp's share of a buffer's rows. Eight lanes copy a row, so the warp copies four in a turn. Every
/// lane finds the address of one of the rows that its eight will copy.
template <int all_rows, int warp_count = 4> struct WarpShare {
    static constexpr uint32_t rows = all_rows / warp_count, turns = rows / 4;

    static HIPTILE_DEVICE uint32_t copied_row(uint32_t lane, uint32_t turn) { return turn * 4 + lane / 8; }
    static HIPTILE_DEVICE uint32_t addressed_row(uint32_t lane) { return copied_row(lane, lane % turns); }
    /// A lane that addresses this row.
    static HIPTILE_DEVICE uint32_t lane_of(uint32_t row) { return row % 4 * 8 + row / 4; }

    /// The address of a warp's share.
    template <class Buffer> static HIPTILE_DEVICE uint32_t of(Buffer& buffer, uint32_t warp) {
        return unhoisted(shared_address(&buffer) + warp * rows * Buffer::row_bytes);
    }
};

/// Passes on what this thread has stored itself.
HIPTILE_DEVICE void publish_stores(PhaseBarrier& full) {
    fence_for_matrix_reads();
    full.arrive();
}

/// Widens several chunks, under one test of their format.
template <class Element, int count>
HIPTILE_DEVICE void widen_all(Chunk8 (&chunks)[count], uint32_t format, float scale) {
    const auto widen_as = [&](uint32_t known) {
        HIPTILE_UNROLL
        for (Chunk8& chunk : chunks) chunk = widen<Element>(chunk, known, scale);
    };
    if (format == HIPTILE_FORMAT_E4M3FN) widen_as(HIPTILE_FORMAT_E4M3FN);
    else if (format == HIPTILE_FORMAT_E5M2) widen_as(HIPTILE_FORMAT_E5M2);
    else if (format == HIPTILE_FORMAT_E4M3FNUZ) widen_as(HIPTILE_FORMAT_E4M3FNUZ);
    else widen_as(HIPTILE_FORMAT_BF16);
}

/// Copies a chunk of eight columns a lane. The lanes swap their rows' addresses through shared memory.
template <class Element, class Buffer, class Share = WarpShare<Buffer::row_count>> class RowCopy {
protected:
    static constexpr int turns = Share::turns;
    /// The chunks that a thread copies.
    static constexpr int pieces = turns * Buffer::count;

public:
    /// `table` is the warp's. A row at address 0 becomes zeros, as do the columns that a row lacks.
    HIPTILE_DEVICE RowCopy(Buffer& buffer, uint32_t warp, uint32_t lane, uint64_t* table, uint64_t address)
        : share(Share::of(buffer, warp)), lane(lane), table(table), lacks_rows(any_lane(address == 0)) {
        __syncwarp();
        table[lane] = address;
        __syncwarp();
    }

    /// Starts copying rows of aligned 16-bit vectors.
    HIPTILE_DEVICE void vectors(uint32_t columns) const {
        if (lacks_rows || columns < Buffer::count * 64) start<true>(columns);
        else start<false>(columns);
    }

    /// Starts copying rows of any layout, each chunk as it is stored, to where it will end up.
    HIPTILE_DEVICE void stored(const RowLayout& layout) const {
        if (!layout.is_chunks) {
#pragma unroll 1
            for (int piece = 0; piece < pieces; ++piece) {
                const int turn = piece % turns, panel = piece / turns;
                const bool exists = addresses()[turn] != 0 && column(panel) < layout.columns;
                place(turn, panel) =
                    exists ? layout.gather(addresses()[turn] + layout.offset(column(panel))) : Chunk8{};
            }
        } else if (is_fp8(layout.format) || layout.block_stride != 0) {
            start_across_rows(layout);
        } else {
            vectors(layout.columns);
        }
    }

    /// Turns the chunks that were `stored` into 16-bit elements, if they are not yet.
    /// `scales`, if given, has a factor where each address was.
    HIPTILE_DEVICE void convert(uint32_t format, const float* scales) const {
        if (!is_fp8(format) && scales == nullptr) return;
        finish_copies();
        __syncwarp();
#pragma unroll 1
        for (int turn = 0; turn < turns; ++turn) {
            Chunk8 chunks[Buffer::count];
            HIPTILE_UNROLL
            for (int panel = 0; panel < Buffer::count; ++panel) chunks[panel] = place(turn, panel);
            widen_all<Element>(chunks, format, scales ? scales[lane / 8 * 8 + turn] : 1);
            HIPTILE_UNROLL
            for (int panel = 0; panel < Buffer::count; ++panel) place(turn, panel) = chunks[panel];
        }
    }

    /// Tells the computing warps when what was `stored` and converted is there.
    static HIPTILE_DEVICE void publish(const RowLayout& layout, const float* scales, PhaseBarrier& full) {
        if (layout.is_chunks && !is_fp8(layout.format) && scales == nullptr)
            return full.arrive_after_copies();
        publish_stores(full);
    }

protected:
    const uint32_t share, lane;
    const uint64_t* const table;
    const bool lacks_rows;

    /// Those of the rows that this lane copies, turn by turn.
    HIPTILE_DEVICE const uint64_t* addresses() const { return table + lane / 8 * 8; }
    HIPTILE_DEVICE uint32_t chunk() const { return lane % 8; }
    HIPTILE_DEVICE uint32_t column(int panel) const { return panel * 64 + chunk() * 8; }

    HIPTILE_DEVICE uint32_t destination(uint32_t turn, uint32_t panel) const {
        // The swizzle repeats every eight rows.
        return share + Buffer::offset(Share::copied_row(lane, turn % 2), chunk()) +
               turn / 2 * 8 * Buffer::row_bytes + panel * Buffer::panel_bytes;
    }
    HIPTILE_DEVICE Chunk8& place(uint32_t turn, uint32_t panel) const {
        return shared_at<Chunk8>(destination(turn, panel));
    }

    /// Calls `copy(turn, its row's address)`. A copy that follows a read of shared memory is slow, so the
    /// addresses are read four at a time.
    template <class Copy> HIPTILE_DEVICE void for_each_row(Copy copy) const {
        struct alignas(16) {
            uint64_t at[4];
        } rows;
        HIPTILE_UNROLL
        for (int turn = 0; turn < turns; ++turn) {
            if (turn % 4 == 0) rows = reinterpret_cast<const decltype(rows)*>(addresses())[turn / 4];
            copy(turn, rows.at[turn % 4]);
        }
    }

    template <bool is_guarded> HIPTILE_DEVICE void start(uint32_t columns) const {
        for_each_row([&](int turn, uint64_t row) {
            HIPTILE_UNROLL
            for (int panel = 0; panel < Buffer::count; ++panel) {
                const bool exists = !is_guarded || (row != 0 && column(panel) < columns);
                copy_async(destination(turn, panel), row + chunk() * 16 + panel * 128, exists);
            }
        });
    }

    /// Lanes take one chunk of many rows, as those are adjacent in a five-dimensional K.
    HIPTILE_DEVICE void start_across_rows(const RowLayout& layout) const {
        const uint32_t row = lane % Share::rows;
        const uint64_t address = table[Share::lane_of(row)];
#pragma unroll 4
        for (uint32_t chunk = 0; chunk < Buffer::count * 8; chunk += wave_size / Share::rows) {
            const uint32_t own = chunk + lane / Share::rows, to = share + Buffer::offset(row, own);
            const uint64_t from = address + layout.offset(own * 8);
            const bool exists = address != 0 && own * 8 < layout.columns;
            if (is_fp8(layout.format)) copy_async<8>(to, from, exists);
            else copy_async<16, true>(to, from, exists);
        }
    }
};

} // namespace hiptile::prefill

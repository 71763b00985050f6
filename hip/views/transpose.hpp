// Copies between views that are dense along different dimensions, through a tile in LDS.
#pragma once

#include "runs.hpp"

namespace hiptile::views {

/// One tensor's part of a tile.
template <int N> struct TileSide {
    const hiptile_transpose_side& side;
    uint64_t corner;
    /// How much of the tile is inside the tensor.
    uint32_t length, lines;

    struct Run {
        uint32_t line, place, mask;
        uint64_t address;
    };

    /// Whether runs are aligned vectors of this size.
    HIPTILE_DEVICE bool has_vectors(uint32_t size) const {
        const uint32_t steps = corner | (side.is_flat ? 0 : side.tensor.axis_stride);
        return steps % size == 0 && side.tensor.run_stride == size / N;
    }

    /// The run that starts at an element of the tile, counted line by line.
    HIPTILE_DEVICE Run run(uint32_t element) const {
        const auto [line, place] = divide(element, side.line);
        const int32_t left = side.is_flat ? lines * length - element : line < lines ? length - place : 0;
        const uint64_t address = corner + line * side.tensor.axis_stride + place * side.tensor.run_stride;
        return {line, place, mask_of_first<N>(left), address};
    }
};

template <int bytes, int N> HIPTILE_DEVICE void transpose(const hiptile_transpose_args& args) {
    using Run = Raw<bytes, N>;
    constexpr int batch = 4, turn = HIPTILE_VIEWS_THREADS * N;
    // In the order of `out`, with runs swapped so that the elements of a run of `x` meet different banks.
    HIPTILE_SHARED typename Run::Piece tile[HIPTILE_TRANSPOSE_BYTES / Run::size];
    const auto swizzled = [&](uint32_t run) HIPTILE_LAMBDA { return run ^ (run >> args.swizzle_shift & 7); };
    const auto held = [&](uint32_t element) HIPTILE_LAMBDA -> typename Run::Bits& {
        return ((typename Run::Bits*)tile)[swizzled(element / N) * N + element % N];
    };

    const auto item = locate<4>(args.walk, args.walk.first_block + block_index());
    const uint32_t x_length = min<uint64_t>(args.x.length - item.offsets[2], args.x.line.divisor);
    const uint32_t out_length = min<uint64_t>(args.out.length - item.offsets[3], args.out.line.divisor);
    const TileSide<N> x{args.x, args.x.tensor.origin + item.offsets[0], x_length, out_length};
    const TileSide<N> out{args.out, args.out.tensor.origin + item.offsets[1], out_length, x_length};

    HIPTILE_ROLLED
    for (uint32_t element = thread_index() * N; element < args.elements;) {
        // Other runs are loaded one after another.
        if (!x.has_vectors(Run::size)) {
            HIPTILE_ROLLED
            for (int at = 1; at < batch; ++at) {
                const auto run = x.run(element + at * turn);
                if (run.mask != 0) prefetch(run.address);
            }
        }
        Array<Run, batch> raws;
        HIPTILE_EACH(at, batch) {
            const auto run = x.run(element + at * turn);
            raws.at[at] = fetch<bytes, N>(args.x.tensor, run.address, run.mask);
        }
        HIPTILE_ROLLED
        for (int at = 0; at < batch && element < args.elements; ++at, element += turn, raws.shift({})) {
            auto [line, place] = divide(element, args.x.line);
            HIPTILE_EACH(k, N) {
                const uint32_t to = place * args.out.line.divisor + line;
                held(to) = raws.at[0].get(k);
                if (++place == args.x.line.divisor) place = 0, ++line;
            }
        }
    }
    sync_block();
    if (!out.has_vectors(Run::size)) {
        // Neighbouring lanes store neighbouring elements.
        const uint32_t bits = args.out.is_flat ? 8 : min(args.out.line.shift, 5u), lanes = 1u << bits;
        const uint32_t lines = args.out.is_flat ? 1 : out.lines, lane = thread_index() & (lanes - 1);
        const uint32_t length = args.out.is_flat ? out.lines * out.length : out.length;
        const auto& tensor = args.out.tensor;
        static_assert(HIPTILE_VIEWS_THREADS == 1 << 8);
        HIPTILE_ROLLED
        for (uint32_t line = thread_index() >> bits; line < lines; line += HIPTILE_VIEWS_THREADS >> bits) {
            uint64_t to = out.corner + line * tensor.axis_stride + lane * tensor.run_stride;
            const uint32_t first = line * args.out.line.divisor;
#pragma unroll 2
            for (uint32_t at = first + lane; at < first + length;
                 at += lanes, to += lanes * tensor.run_stride) {
                element_at<typename Run::Bits>(to) = held(at);
            }
        }
        return;
    }
    HIPTILE_ROLLED
    for (uint32_t element = thread_index() * N; element < args.elements; element += turn) {
        const auto run = out.run(element);
        const auto piece = tile[swizzled(element / N)];
        put(args.out.tensor, run.address, run.mask, bit_cast<Run>(piece));
    }
}

} // namespace hiptile::views

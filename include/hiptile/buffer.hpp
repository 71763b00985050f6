// Loads and stores that cannot leave their buffer. AMD GPUs go through SRDs; elsewhere the same checks
// predicate 64-bit accesses. A value has 1, 2, 4, 8 or 16 bytes, and its address is a multiple of its size.
#pragma once

#include <hiptile/platform.hpp>

#if HIPTILE_AMD && !(defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__) ||                    \
                     defined(__gfx1100__) || defined(__gfx11_generic__) || defined(__gfx1201__) ||           \
                     defined(__gfx12_generic__))
#error "hiptile knows the SRDs of gfx90a, gfx942, gfx950, gfx1100, gfx1201 and gfx11/12-generic only"
#endif

namespace hiptile {

/// The widest value that one instruction moves.
#if HIPTILE_AMD
using Bytes16 = uint32_t __attribute__((ext_vector_type(4)));
#else
struct alignas(16) Bytes16 {
    uint32_t words[4];
};
#endif

/// Up to 4 GiB - 1 bytes of memory. A load outside them gives 0, and a store is dropped.
///
/// No value may lie partly inside: AMD checks each of its dwords alone, so load tails at element width.
class Srd {
public:
    /// The most bytes for which `masked_offset` is outside.
    static constexpr uint32_t window_bytes = 1u << 31;
    /// Select this offset to mask a lane. Never add it: the sum can wrap back into range.
    static constexpr uint32_t masked_offset = 1u << 31;

#if HIPTILE_AMD
    /// Both arguments must be the same in all lanes, and known to be, or each access becomes a loop.
    HIPTILE_DEVICE Srd(uint64_t base, uint32_t bytes)
        : resource(__builtin_amdgcn_make_buffer_rsrc((void*)base, 0, bytes, config)) {}

    /// The value `offset` bytes from the base.
    template <class T> HIPTILE_DEVICE T load(uint32_t offset) const {
        if constexpr (sizeof(T) == 1)
            return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b8(resource, offset, 0, 0));
        else if constexpr (sizeof(T) == 2)
            return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b16(resource, offset, 0, 0));
        else if constexpr (sizeof(T) == 4)
            return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b32(resource, offset, 0, 0));
        else if constexpr (sizeof(T) == 8)
            return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b64(resource, offset, 0, 0));
        else
            return bit_cast<T>(__builtin_amdgcn_raw_buffer_load_b128(resource, offset, 0, 0));
    }

    /// Writes `value` `offset` bytes from the base.
    template <class T> HIPTILE_DEVICE void store(uint32_t offset, T value) const {
        using Bytes8 = uint32_t __attribute__((ext_vector_type(2)));
        if constexpr (sizeof(T) == 1)
            __builtin_amdgcn_raw_buffer_store_b8(bit_cast<uint8_t>(value), resource, offset, 0, 0);
        else if constexpr (sizeof(T) == 2)
            __builtin_amdgcn_raw_buffer_store_b16(bit_cast<uint16_t>(value), resource, offset, 0, 0);
        else if constexpr (sizeof(T) == 4)
            __builtin_amdgcn_raw_buffer_store_b32(bit_cast<uint32_t>(value), resource, offset, 0, 0);
        else if constexpr (sizeof(T) == 8)
            __builtin_amdgcn_raw_buffer_store_b64(bit_cast<Bytes8>(value), resource, offset, 0, 0);
        else
            __builtin_amdgcn_raw_buffer_store_b128(bit_cast<Bytes16>(value), resource, offset, 0, 0);
    }

private:
    /// The fourth word of a raw SRD, on CDNA and on RDNA.
    static constexpr uint32_t config = wave_size == 64 ? 0x00020000 : 0x31004000;
    __amdgpu_buffer_rsrc_t resource;
#else
    HIPTILE_DEVICE Srd(uint64_t base, uint32_t bytes) : base(base), bytes(bytes) {}

    template <class T> HIPTILE_DEVICE T load(uint32_t offset) const {
        if (uint64_t(offset) + sizeof(T) > bytes) return T{};
        return *global<const T>(base + offset);
    }

    template <class T> HIPTILE_DEVICE void store(uint32_t offset, T value) const {
        if (uint64_t(offset) + sizeof(T) <= bytes) *global<T>(base + offset) = value;
    }

private:
    uint64_t base;
    uint32_t bytes;
#endif
};

/// Memory of any size. A lane that is not `valid`, or whose address is outside, loads 0 and stores nothing.
///
/// On AMD each access rebases an SRD to the window of the wave's first valid lane. Windows are the aligned
/// 2 GiB blocks of the address space, trimmed to the buffer, so none crosses a multiple of 4 GiB. Lanes in
/// other windows use 64-bit accesses.
class BufferView {
public:
    /// The addresses in [begin, end), which must be the same in all lanes.
    HIPTILE_DEVICE BufferView(uint64_t begin, uint64_t end) : begin(begin), end(end) {}

    /// The value at `address`. Pass a padded coordinate as not `valid`: its address may hold real data.
    template <class T> HIPTILE_DEVICE T load(uint64_t address, bool valid = true) const {
        valid = valid && holds<T>(address);
        T value{};
#if HIPTILE_AMD
        const Window window = window_for(address, valid);
        value = window.srd.load<T>(window.offset);
        valid = valid && window.offset == Srd::masked_offset;
#endif
        if (valid) value = *global<const T>(address);
        return value;
    }

    /// Writes `value` at `address`.
    template <class T> HIPTILE_DEVICE void store(uint64_t address, T value, bool valid = true) const {
        valid = valid && holds<T>(address);
#if HIPTILE_AMD
        const Window window = window_for(address, valid);
        window.srd.store(window.offset, value);
        valid = valid && window.offset == Srd::masked_offset;
#endif
        if (valid) *global<T>(address) = value;
    }

private:
    template <class T> HIPTILE_DEVICE bool holds(uint64_t address) const {
        return address >= begin && address < end && end - address >= sizeof(T);
    }

#if HIPTILE_AMD
    struct Window {
        Srd srd;
        uint32_t offset;
    };

    HIPTILE_DEVICE Window window_for(uint64_t address, bool valid) const {
        const auto block_of = [](uint64_t at) { return uint32_t(at / Srd::window_bytes); };
        const uint64_t lanes = __builtin_amdgcn_ballot_w64(valid);
        const uint32_t block =
            lanes ? __builtin_amdgcn_readlane(block_of(address), __builtin_ctzll(lanes)) : block_of(begin);
        // Blocks are compared, not addresses: the scalar unit has no 64-bit minimum.
        const uint64_t start = uint64_t(block) * Srd::window_bytes;
        const uint64_t base = block == block_of(begin) ? begin : start;
        const uint64_t limit = block == block_of(end) ? end : start + Srd::window_bytes;
        const bool reached = valid && block_of(address) == block;
        return {Srd(base, uint32_t(limit - base)), reached ? uint32_t(address - base) : Srd::masked_offset};
    }
#endif

    uint64_t begin, end;
};

} // namespace hiptile

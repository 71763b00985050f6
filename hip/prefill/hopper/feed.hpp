// Claiming a workgroup's next tile and bringing it to shared memory. One loading warp does it.
#pragma once

#include "shared.hpp"

namespace hiptile::prefill {

/// The last warp of a loading group has the least to load of a short tile.
constexpr uint32_t feeding_warp = warpgroup_threads / wave_size - 1;

/// The first lane gets the number of claims before this one. Each tile makes one, so the counter wraps to 0
/// with the last.
HIPTILE_DEVICE void claim_work(const Args& args, const List& list, uint32_t& earlier_claims) {
    count_up(args.next_work, list.work_count - 1, earlier_claims);
}

/// The KV head of what follows a workgroup's last work.
constexpr uint32_t no_head = ~0u;
HIPTILE_DEVICE bool is_end(const Work& work) { return work.kv_head == no_head; }

/// A work on its way, a word a lane.
template <Design design> class FetchedWork {
public:
    HIPTILE_DEVICE FetchedWork(const Parameter& parameter, const List& list, uint32_t number) {
        const WorkPlace place = find_work(list, number);
        const bool exists = number < list.work_count;
        kv_head = exists ? place.kv_head : no_head;
        word = exists ? global<const int32_t>(place.tile)[index()] : 0;
        if constexpr (design.has_options && design.head_dim == 64) take_rows(parameter.first_row);
    }

    HIPTILE_DEVICE void publish(Post& post) const {
        reinterpret_cast<int32_t*>(&post.work.tile)[index()] = word;
        post.work.kv_head = kv_head;
        post.posted.arrive();
    }

private:
    int32_t word;
    uint32_t kv_head;

    static HIPTILE_DEVICE uint32_t index() { return unhoisted(lane_index()) % (sizeof(Tile) / 4); }

    /// Cuts the tile down to the rows from `first` on that this kernel has room for. There may be none.
    HIPTILE_DEVICE void take_rows(int32_t first) {
        const auto is = [](size_t offset) { return index() == offset / 4; };
        const int32_t all_rows = __shfl_sync(~0u, word, offsetof(Tile, rows) / 4);
        const int32_t rows = min<int32_t>(max(all_rows - first, 0), design.groups * group_rows);
        if (is(offsetof(Tile, first_head)) || (is(offsetof(Tile, partial)) && word >= 0)) word += first;
        if (is(offsetof(Tile, rows))) word = rows;
        if (is(offsetof(Tile, key_end)) && rows == 0) word = 0;
    }
};

} // namespace hiptile::prefill

//! Checks that a schedule makes each row attend to exactly its unmasked cache slots, in order.

use std::collections::HashMap;

use fastrand::Rng;

use super::*;
use crate::kv_cache::batch::KvCacheShape;
use crate::{DType, PageTable, PlanOptions};

/// Maps (token, head in the GQA group) to the (page, slot) pairs that it attends to.
type AttendedSlots = HashMap<(u32, u32), Vec<(u32, u32)>>;

struct Case {
    scheduler: Scheduler,
    options: PlanOptions<'static>,
    /// Each sequence's q_len, kv_len and pages.
    sequences: Vec<(i32, i32, Vec<i32>)>,
}

fn generate_case(rng: &mut Rng) -> Case {
    let page_size = [1, 5, 16, 200][rng.usize(..4)];
    let generate_window_side = |rng: &mut Rng| (rng.u8(..4) == 0).then(|| rng.u64(..1200));
    let options = PlanOptions::default()
        .causal(rng.bool())
        .window(generate_window_side(rng), generate_window_side(rng))
        .kept_tokens(rng.u64(..2) * rng.u64(..300))
        .batch_invariant(rng.u8(..8) == 0);
    let shape = ProblemShape {
        out_dtype: DType::BF16,
        q_dtype: DType::BF16,
        cache_dtype: DType::BF16,
        kv_head_count: rng.u32(1..4),
        gqa_group_size: [1, 3, 8, 40][rng.usize(..4)],
        head_dim: 64,
        head_dim_v: 64,
        page_size,
    };
    let traits = KernelTraits {
        tile_rows: 32,
        row_granule: 8,
        least_tile_rows: 8,
        step_keys: 64,
        key_alignment: [1, 16][rng.usize(..2)],
        streaming_rows: 100,
        ..KernelTraits::default()
    };
    let mut next_page = 10_000..;
    let sequences = (0..rng.usize(..7)).map(|_| {
        let kv_len = if rng.u8(..4) == 0 {
            rng.i32(0..5)
        } else {
            rng.i32(0..1400)
        };
        // Each sequence takes a random number of leading pages from one of two shared prefixes.
        let (prefix_base_page, shared_page_count) =
            (rng.i32(0..2) * 5000, rng.i32(400..1600) / page_size as i32);
        let pages = (0..(kv_len as u32).div_ceil(page_size) as i32).map(|page| {
            if page < shared_page_count {
                prefix_base_page + page
            } else {
                next_page.next().unwrap()
            }
        });
        (rng.i32(0..6), kv_len, pages.collect())
    });
    let sequences = sequences.collect();
    let scheduler = Scheduler {
        shape,
        window: options.get_attention_window(),
        traits,
        worker_count: rng.u32(1..100),
        batch_invariant: options.batch_invariant,
    };
    Case {
        scheduler,
        options,
        sequences,
    }
}

fn build_schedule(case: &Case) -> Schedule {
    let page_size = case.scheduler.shape.page_size;
    let (mut qo_indptr, mut kv_indptr, mut kv_indices, mut kv_last_page_len) =
        (vec![0], vec![0], vec![], vec![]);
    for (q_len, kv_len, pages) in &case.sequences {
        qo_indptr.push(qo_indptr.last().unwrap() + q_len);
        kv_indices.extend_from_slice(pages);
        kv_indptr.push(kv_indices.len() as i32);
        kv_last_page_len.push((kv_len - 1) % page_size as i32 + 1);
    }
    let (table, cache_shape) = (
        PageTable::csr(&kv_indptr, &kv_indices, &kv_last_page_len),
        KvCacheShape {
            page_size,
            page_count: 1 << 20,
        },
    );
    let batch = Batch::from_page_table(
        (&qo_indptr).into(),
        &table,
        cache_shape,
        case.scheduler.window,
    )
    .unwrap();
    PlannerScratch::with_thread_local(|scratch| {
        scratch.batch = batch;
        case.scheduler.build_schedule(scratch, true).unwrap();
        scratch.finish_schedule().clone()
    })
}

/// Applies the documented masking rules directly to `case`.
fn compute_expected_slots(case: &Case) -> AttendedSlots {
    let ProblemShape {
        gqa_group_size,
        page_size,
        ..
    } = case.scheduler.shape;
    let PlanOptions {
        causal,
        window: (left, right),
        kept_tokens,
        ..
    } = case.options;
    let mut slots = AttendedSlots::new();
    let mut tokens = 0..;
    for (q_len, kv_len, pages) in &case.sequences {
        for (position, token) in (kv_len - q_len..*kv_len).zip(&mut tokens) {
            let is_unmasked = |&key: &i32| {
                let distance = i64::from(key - position);
                !(causal && distance > 0)
                    && left.is_none_or(|left| -distance <= left as i64 || key < kept_tokens as i32)
                    && right.is_none_or(|right| distance <= right as i64)
            };
            let get_slot = |key| {
                (
                    pages[key as usize / page_size as usize] as u32,
                    key as u32 % page_size,
                )
            };
            let attended: Vec<_> = (0..*kv_len).filter(is_unmasked).map(get_slot).collect();
            slots.extend((0..gqa_group_size).map(|head| ((token, head), attended.clone())));
        }
    }
    slots
}

/// Returns the slots that a kernel implementing `hip/prefill/abi.h` would read.
fn simulate_schedule(case: &Case, schedule: &Schedule) -> AttendedSlots {
    let Scheduler {
        shape:
            ProblemShape {
                gqa_group_size,
                page_size,
                ..
            },
        window: attention_window,
        traits,
        ..
    } = case.scheduler;
    let (mut slots, mut partials) = (AttendedSlots::new(), HashMap::new());
    for tile in &schedule.tiles {
        assert!((1..=traits.tile_rows).contains(&tile.rows));
        let get_slot = |key| {
            let key = if key < attention_window.sink_token_count {
                key
            } else {
                key + tile.gap
            };
            (
                schedule.page_indices
                    [(tile.first_page + i64::from(key as u32 / page_size)) as usize],
                key as u32 % page_size,
            )
        };
        for row in 0..tile.rows {
            let (token_offset, head) = (
                (tile.first_head + row) / gqa_group_size,
                (tile.first_head + row) % gqa_group_size,
            );
            let (token, position) = (
                tile.first_token + token_offset,
                tile.position + token_offset as i32,
            );
            let token = if tile.gathered != 0 {
                schedule.page_indices[token as usize]
            } else {
                token
            };
            let window =
                position - attention_window.window_left..=position + attention_window.window_right;
            let attended: Vec<_> = (tile.key_begin..tile.key_end)
                .filter(|key| {
                    window.contains(key)
                        || (*key < attention_window.sink_token_count && key <= window.end())
                })
                .map(get_slot)
                .collect();
            match u32::try_from(tile.partial) {
                Ok(partial) => assert!(
                    partials
                        .insert(partial + row, ((token, head), attended))
                        .is_none()
                ),
                Err(_) => assert!(slots.insert((token, head), attended).is_none()),
            }
        }
    }
    assert!(partials.keys().all(|&row| row < schedule.partial_row_count));
    for merge in &schedule.merges {
        for row in 0..merge.rows {
            let query = (
                merge.first_token + (merge.first_head + row) / gqa_group_size,
                (merge.first_head + row) % gqa_group_size,
            );
            let partial_rows = merge.parts.iter().flat_map(|splits| {
                (0..splits.count).map(|i| splits.first + row + i * splits.stride)
            });
            let split_results: Vec<_> = partial_rows
                .map(|row| partials.remove(&row).unwrap())
                .collect();
            assert!(split_results.iter().all(|(owner, _)| *owner == query));
            assert!(
                slots
                    .insert(
                        query,
                        split_results
                            .into_iter()
                            .flat_map(|(_, attended)| attended)
                            .collect()
                    )
                    .is_none()
            );
        }
    }
    assert!(partials.is_empty());
    slots
}

#[test]
fn schedule_covers_exactly_the_unmasked_slots() {
    let (mut split_case_count, mut shared_prefix_case_count) = (0, 0);
    for seed in 0..300 {
        let case = generate_case(&mut Rng::with_seed(seed));
        let schedule = build_schedule(&case);
        assert!(
            simulate_schedule(&case, &schedule) == compute_expected_slots(&case),
            "seed {seed}"
        );
        split_case_count +=
            usize::from(schedule.merges.iter().any(|merge| merge.parts[1].count > 1));
        shared_prefix_case_count +=
            usize::from(schedule.tiles.iter().any(|tile| tile.gathered != 0));
    }
    assert!(
        split_case_count > 50 && shared_prefix_case_count > 20,
        "only {split_case_count} cases split and {shared_prefix_case_count} shared a prefix"
    );
}

#[test]
fn shared_prefix_is_read_once() {
    let mut case = generate_case(&mut Rng::with_seed(0));
    case.options = PlanOptions::default().causal(true);
    (case.scheduler.window, case.scheduler.batch_invariant) =
        (case.options.get_attention_window(), false);
    (
        case.scheduler.shape.gqa_group_size,
        case.scheduler.shape.page_size,
    ) = (4, 1);
    case.sequences = (1..=8)
        .map(|i| (1, 2010, (0..2000).chain(i * 5000..i * 5000 + 10).collect()))
        .collect();
    let schedule = build_schedule(&case);
    // The last term is the token index and the position of each query.
    assert_eq!(schedule.page_indices.len(), 2000 + 8 * 10 + 8 * 2);
    let key_count: i32 = schedule
        .tiles
        .iter()
        .map(|tile| tile.key_end - tile.key_begin)
        .sum();
    assert_eq!(key_count, 2000 + 8 * 10);
}

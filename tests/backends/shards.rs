//! Merging the results of pages sharded over ranks equals the unsharded result.

use fastrand::Rng;
use hiptile::check::{Case, Fixture, MaskPattern, read_floats};
use hiptile::{
    Attention, Backend, DType, PageTable, PlanOptions, RunOptions, Shard, Stream, Tensor, prefill,
};

use crate::{create_stream, make_constant_rows, view_qkv};

fn sample_case(rng: &mut Rng) -> Case {
    let mut sample_window_side = |max_size| rng.bool().then(|| rng.u64(..max_size));
    let window = (sample_window_side(400), sample_window_side(300));
    let sample_lengths = |_| {
        let q_len = [0, 1, rng.usize(..40), rng.usize(..600)][rng.usize(..4)];
        (q_len, [q_len, rng.usize(..700)][rng.usize(..2)])
    };
    let sequences: Vec<_> = (0..3).map(sample_lengths).collect();
    Case {
        dtype: DType::F16,
        heads: (2, 1),
        head_dims: (8, 8),
        page_size: [1, 7, 16, 300][rng.usize(..4)],
        causal: rng.bool(),
        window,
        kept_tokens: [0, 4, rng.u64(..100)][rng.usize(..3)],
        mask: (rng.u8(..4) == 0).then_some(MaskPattern::Random),
        padding_token_count: 1,
        seed: rng.u64(..),
        ..Case::new(&sequences)
    }
}

/// Each row of `out` multiplied by its softmax denominator, followed by that denominator.
fn compute_unnormalized_rows(attention: &Attention) -> Vec<f64> {
    let [out, lse] =
        [&attention.out, &attention.lse].map(|tensor| read_floats(tensor.view()).unwrap());
    let unnormalize_row = |(values, &lse): (&[f32], &f32)| {
        let values = values.iter().map(|&value| f64::from(value)).chain([1.0]);
        values
            .map(|value| value * f64::from(lse).exp())
            .collect::<Vec<_>>()
    };
    out.chunks(8).zip(&lse).flat_map(unnormalize_row).collect()
}

on_every_backend! {
    fn merged_shards_match_the_unsharded_result(backend: Backend) {
        let (stream, rng, run_options) =
            (create_stream(backend), &mut Rng::with_seed(1), RunOptions::default());
        for _ in 0..if backend == Backend::Rocm { 8 } else { 150 } {
            let case = sample_case(rng);
            let fixture = Fixture::new(&stream, &case).unwrap();
            let (qkv, tables) =
                (fixture.view_qkv().unwrap(), fixture.upload_indices(fixture.indices()).unwrap());
            let (table, options) = (tables.page_table(), fixture.get_plan_options(&tables));
            let mut result =
                prefill(&qkv, tables.qo_indptr(), &table, &options, &run_options).unwrap();
            let unsharded = compute_unnormalized_rows(&result);

            let (ranks, pages_per_stripe) = (rng.u32(1..5), rng.usize(1..20));
            let table_entries = 0..fixture.indices().kv_indices.len();
            let owners: Vec<_> = table_entries
                .map(|index| (index / pages_per_stripe) as i32 % ranks as i32)
                .collect();
            let mut merged = vec![0.0; unsharded.len()];
            for rank in 0..ranks {
                let shard = Shard { owners: (&owners).into(), rank, ranks };
                for mut plan in shard.plans(&qkv, tables.qo_indptr(), &table, &options).unwrap() {
                    let (mut out, mut lse) =
                        (result.out.view_mut().unwrap(), result.lse.view_mut().unwrap());
                    plan.run(&qkv, &run_options, &mut out, Some(&mut lse)).unwrap();
                    merged
                        .iter_mut()
                        .zip(compute_unnormalized_rows(&result))
                        .for_each(|(sum, partial)| *sum += partial);
                }
            }
            for (row, (actual, expected)) in merged.chunks(9).zip(unsharded.chunks(9)).enumerate() {
                let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 4e-3 * expected[8];
                assert!(
                    actual.iter().zip(expected).all(is_close),
                    "row {row} of {ranks} ranks: {case}"
                );
            }
        }
    }
}

#[test]
fn a_rank_checks_every_owner_and_only_its_own_ids() {
    let tensors: [Tensor; 3] =
        [1, 2, 2].map(|length| make_constant_rows(Stream::cpu(), &[length, 1, 8], |_| 1.0));
    let get_error_message = |page_ids: [i32; 2], owners: [i32; 2]| {
        let shard = Shard {
            owners: (&owners).into(),
            rank: 0,
            ranks: 2,
        };
        let table = PageTable::csr_tokens(&[0, 2], &page_ids);
        let plans = shard.plans(
            &view_qkv(&tensors),
            &[0, 1],
            &table,
            &PlanOptions::default(),
        );
        plans.err().map(|error| error.to_string())
    };
    assert_eq!(get_error_message([1, -5], [0, 1]), None);
    let invalid_id_message = "sequence 0: its page 1 has id 2, but the pool has 2 pages";
    assert_eq!(
        get_error_message([1, 2], [1, 0]).unwrap(),
        invalid_id_message
    );
    let invalid_owner_message = "sequence 0: its page 1 is on rank 2, but there are 2 ranks";
    assert_eq!(
        get_error_message([1, 0], [0, 2]).unwrap(),
        invalid_owner_message
    );
}

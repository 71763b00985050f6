//! Prefill with closed-form results, and the reuse of plans.

use hiptile::check::{Case, Fixture, InputDistribution, PagePlacement, read_floats};
use hiptile::{Attention, Backend, PlanOptions, Qkv, Stream, Tensor};

use crate::{create_stream, make_constant_rows, run_unpaged_prefill, view_qkv};

fn make_causal_options() -> PlanOptions<'static> {
    PlanOptions::default().causal(true)
}

/// One head of 64. All logits are 0, so a query's output is the mean of its unmasked V rows.
fn make_uniform_qkv(
    stream: &Stream,
    q_len: i64,
    kv_len: i64,
    get_row_value: fn(i64) -> f32,
) -> [Tensor; 3] {
    let make_zeros = |tokens| make_constant_rows(stream, &[tokens, 1, 64], |_| 0.0);
    [
        make_zeros(q_len),
        make_zeros(kv_len),
        make_constant_rows(stream, &[kv_len, 1, 64], get_row_value),
    ]
}

/// Asserts that each row of `out` is constant. Returns those constants and `lse`.
fn read_results(attention: &Attention) -> (Vec<f32>, Vec<f32>) {
    let out = read_floats(attention.out.view()).unwrap();
    assert!(out.chunks(64).all(|row| row == [row[0]; 64]), "{out:?}");
    (
        out.into_iter().step_by(64).collect(),
        attention.lse.to_vec().unwrap(),
    )
}

/// Returns the hash of the results.
fn run_and_verify(fixture: &mut Fixture, plan: &mut hiptile::PrefillPlan) -> u64 {
    fixture.run(plan).unwrap();
    let verification = fixture.verify().unwrap();
    assert_eq!(verification.failure, None);
    verification.result_hash
}

fn create_plan(fixture: &Fixture) -> hiptile::PrefillPlan {
    fixture
        .create_plan(&fixture.upload_indices(fixture.indices()).unwrap())
        .unwrap()
}

on_every_backend! {
    fn window_of_two_averages_adjacent_values(backend: Backend) {
        let tensors = make_uniform_qkv(&create_stream(backend), 4, 4, |token| token as f32);
        let attention =
            run_unpaged_prefill(&view_qkv(&tensors), &make_causal_options().window(Some(1), None))
                .unwrap();
        assert_eq!(read_results(&attention).0, [0.0, 0.5, 1.5, 2.5]);
    }

    fn queries_before_the_first_key_give_zero(backend: Backend) {
        let tensors = make_uniform_qkv(&create_stream(backend), 34, 1, |_| 1.0);
        let (out, lse) = read_results(
            &run_unpaged_prefill(&view_qkv(&tensors), &make_causal_options()).unwrap(),
        );
        assert_eq!((&out[..33], out[33]), (&[0.0; 33][..], 1.0));
        assert_eq!(lse[..33], [f32::NEG_INFINITY; 33]);
        assert!(lse[33].abs() < 1e-6, "{lse:?}");
    }

    fn broadcast_inputs_match_materialized_inputs(backend: Backend) {
        let [q, k, v] = make_uniform_qkv(&create_stream(backend), 1, 1, |_| 3.0);
        let [q, k_cache, v_cache] = [(&q, [5, 4]), (&k, [90, 2]), (&v, [90, 2])].map(
            |(tensor, [token_count, head_count])| {
                tensor
                    .view()
                    .map(|layout| layout.broadcast(&[token_count, head_count, 64]))
                    .unwrap()
            },
        );
        let attention =
            run_unpaged_prefill(&Qkv { q, k_cache, v_cache }, &PlanOptions::default()).unwrap();
        let (out, lse) = read_results(&attention);
        assert_eq!(out, [3.0; 20]);
        assert!(lse.iter().all(|lse| (lse - 90f32.ln()).abs() < 1e-4), "{lse:?}");
    }

    fn merged_prefix_and_suffix_match_a_single_pass(backend: Backend) {
        let stream = create_stream(backend);
        let prefix_len = 3072;
        let make_sinusoid = |token_count, frequency: f32| {
            make_constant_rows(&stream, &[token_count, 1, 64], |row| {
                (row as f32 * frequency).sin() / 2.0 + 0.6
            })
        };
        let tensors = [
            make_sinusoid(64, 0.7),
            make_sinusoid(prefix_len + 64, 1.3),
            make_sinusoid(prefix_len + 64, 0.01),
        ];
        let run_key_range = |start, end, options: &PlanOptions| {
            let mut qkv = view_qkv(&tensors);
            for cache in [&mut qkv.k_cache, &mut qkv.v_cache] {
                *cache = cache.map(|layout| layout.slice(0, start, end)).unwrap();
            }
            run_unpaged_prefill(&qkv, options).unwrap()
        };
        let prefix = run_key_range(0, prefix_len, &PlanOptions::default());
        let (suffix, single_pass) = (
            run_key_range(prefix_len, prefix_len + 64, &make_causal_options()),
            run_key_range(0, prefix_len + 64, &make_causal_options()),
        );
        let merged = hiptile::merge_states(&prefix.state(), &suffix.state()).unwrap();
        let (merged, single_pass) = (read_results(&merged), read_results(&single_pass));
        for row in 0..64 {
            assert!((merged.0[row] / single_pass.0[row] - 1.0).abs() < 1e-2, "row {row}");
            assert!((merged.1[row] - single_pass.1[row]).abs() < 1e-3, "row {row}");
        }
    }

    fn updated_plan_is_bitwise_equal_to_a_new_plan(backend: Backend) {
        let stream = create_stream(backend);
        let create_fixture = |sequences: &[_]| {
            let case = Case {
                heads: (2, 1),
                page_placement: PagePlacement::Scattered(128),
                ..Case::new(sequences)
            };
            Fixture::new(&stream, &case).unwrap()
        };
        let mut updated_plan = create_plan(&create_fixture(&[(3, 3)]));
        for sequences in [&[(2, 1500), (9, 9)][..], &[], &[(40, 70)], &[(1, 1100)]] {
            let mut fixture = create_fixture(sequences);
            let (mut new_plan, mut indices) = (create_plan(&fixture), fixture.indices().clone());
            let tables = fixture.upload_indices(&indices).unwrap();
            updated_plan.update(tables.qo_indptr(), &tables.page_table()).unwrap();
            // A rejected update leaves the plan unchanged.
            indices.qo_indptr[0] = -1;
            let tables = fixture.upload_indices(&indices).unwrap();
            updated_plan.update(tables.qo_indptr(), &tables.page_table()).unwrap_err();

            let result_hash = run_and_verify(&mut fixture, &mut updated_plan);
            fixture.poison_outputs().unwrap();
            assert_eq!(run_and_verify(&mut fixture, &mut new_plan), result_hash, "{sequences:?}");
        }
    }

    fn threads_on_shared_and_separate_streams_agree(backend: Backend) {
        let shared_stream = create_stream(backend);
        let run_case = |stream: Stream| {
            let case = Case { heads: (2, 1), ..Case::new(&[(20, 150), (1, 9)]) };
            let mut fixture = Fixture::new(&stream, &case).unwrap();
            let mut plan = create_plan(&fixture);
            run_and_verify(&mut fixture, &mut plan)
        };
        let streams =
            [shared_stream.clone(), shared_stream, create_stream(backend), create_stream(backend)];
        let hashes = std::thread::scope(|scope| {
            streams
                .map(|stream| scope.spawn(move || run_case(stream)))
                .map(|thread| thread.join().unwrap())
        });
        assert_eq!(hashes, [hashes[0]; 4]);
    }

    /// `q_len * kv_len` is 2^24 for the smaller batch and 2^32 for the larger.
    fn workspace_is_independent_of_pair_count_and_pool_size(backend: Backend) {
        let get_workspace_bytes = |token_count, pool_page_count| {
            let case = Case {
                heads: (1, 1),
                head_dims: (8, 8),
                distribution: InputDistribution::Repeating,
                page_placement: PagePlacement::Scattered(pool_page_count),
                ..Case::new(&[(token_count, token_count)])
            };
            create_plan(&Fixture::new(&create_stream(backend), &case).unwrap()).workspace_bytes()
        };
        let baseline_bytes = get_workspace_bytes(4096, 4096);
        assert_eq!(get_workspace_bytes(4096, 1 << 20), baseline_bytes);
        assert!(
            get_workspace_bytes(65_536, 4096) <= (16 * baseline_bytes).max(1 << 20),
            "{baseline_bytes}"
        );
    }
}

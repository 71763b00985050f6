//! `append_kv` and `merge_states` together with prefill, and their invalid arguments.

use hiptile::check::{lock_error_record, read_floats};
use hiptile::{
    AppendOptions, Backend, DType, Error, PageTable, PlanOptions, Qkv, Result, RunOptions, Slots,
    State, Stream, Tensor, View, append_kv, check_errors, merge_states, prefill,
};

use crate::{create_stream, make_constant_rows, view_qkv};

/// Appends tokens with values 1, 2, 3... to zeroed caches of 3 pages of 4. Returns the value of each V slot.
fn append_and_read_slots(
    stream: &Stream,
    token_count: i64,
    slots: &Slots<'_>,
) -> (Result<()>, Vec<f32>) {
    let new_tokens = make_constant_rows(stream, &[token_count, 1, 8], |token| (token + 1) as f32);
    let [mut k, mut v] = [(); 2].map(|()| make_constant_rows(stream, &[3, 4, 1, 8], |_| 0.0));
    let (k_cache, v_cache) = (&mut k.view_mut().unwrap(), &mut v.view_mut().unwrap());
    let result = append_kv(
        &new_tokens.view(),
        &new_tokens.view(),
        k_cache,
        v_cache,
        slots,
        &AppendOptions::default(),
    );
    (
        result,
        read_floats(v.view())
            .unwrap()
            .into_iter()
            .step_by(8)
            .collect(),
    )
}

/// `[slots]` or `[qo_indptr, kv_indptr, kv_indices, kv_last_page_len]`; the error message; the V slots on a GPU.
type InvalidIndices = (&'static [&'static [i64]], &'static str, [f32; 12]);

const INVALID_INDICES: [InvalidIndices; 7] = [
    (
        &[&[1, 12, -1]],
        "`slots` is 12 for token 1, but the caches have 12 slots",
        expect_first_token_in(1),
    ),
    (
        &[&[1, 1 << 34]],
        "17179869184 for token 1",
        expect_first_token_in(1),
    ),
    (
        &[&[0, 1, 3], &[0, 1, 2], &[1, 3], &[1, 2]],
        "sequence 1: its page 0 has id 3",
        expect_first_token_in(4),
    ),
    (
        &[&[0, 1, 3], &[0, 1, 2], &[1, -1], &[1, 2]],
        "sequence 1: its page 0 has id -1",
        expect_first_token_in(4),
    ),
    (
        &[&[0, 1, 1, 3], &[0, 1, 1, 2], &[1, 2], &[1, 0, 1]],
        "sequence 2: it has 2 new tokens, but 1 keys",
        expect_first_token_in(4),
    ),
    (
        &[&[0, 1, 4], &[0, 1, 2], &[1, 2], &[1, 4]],
        "sequence 1: `qo_indptr` reaches 4, but there are 3",
        expect_first_token_in(4),
    ),
    (
        &[&[0, 1, 3], &[0, 1, 2], &[1, 2], &[1, 5]],
        "sequence 1: `kv_last_page_len` is 5",
        expect_first_token_in(4),
    ),
];

const fn expect_first_token_in(slot: usize) -> [f32; 12] {
    let mut slots = [0.0; 12];
    slots[slot] = 1.0;
    slots
}

on_every_backend! {
    fn invalid_slots_and_tables_are_reported_and_not_written(backend: Backend) {
        let (stream, _error_record_lock) = (create_stream(backend), lock_error_record());
        for (indices, message, expected_on_gpu) in INVALID_INDICES {
            for index_stream in [Stream::cpu(), &stream] {
                let upload =
                    |values: &&[i64]| Tensor::upload(index_stream, View::from(*values)).unwrap();
                let tensors = Vec::from_iter(indices.iter().map(upload));
                let slots = match &tensors[..] {
                    [qo_indptr, kv_indptr, kv_indices, kv_last_page_len] => Slots::Last {
                        qo_indptr: qo_indptr.view(),
                        table: PageTable::csr(kv_indptr, kv_indices, kv_last_page_len),
                    },
                    _ => Slots::Listed(tensors[0].view()),
                };
                let (result, written) = append_and_read_slots(&stream, 3, &slots);
                let (error, expected) = match index_stream.device().is_cpu() {
                    true => (result, [0.0; 12]),
                    false => {
                        result.unwrap();
                        (check_errors(stream.device()), expected_on_gpu)
                    }
                };
                let error = error.unwrap_err().to_string();
                assert!(error.contains(message), "{error}");
                assert_eq!(written, expected, "{message}");
            }
        }
    }

    fn u32_indices_are_read_as_unsigned(backend: Backend) {
        const ABOVE_I32_MAX: u32 = 3_000_000_000;
        let (stream, _error_record_lock) = (create_stream(backend), lock_error_record());
        for index_stream in [Stream::cpu(), &stream] {
            let upload = |values: &[u32]| Tensor::upload(index_stream, View::from(values)).unwrap();
            let get_message = |result: Result<()>| {
                result.and_then(|()| check_errors(stream.device())).unwrap_err().to_string()
            };

            let (result, written) =
                append_and_read_slots(&stream, 1, &Slots::Listed(upload(&[7]).view()));
            result.unwrap();
            assert_eq!(written, expect_first_token_in(7));
            let message = get_message(
                append_and_read_slots(&stream, 1, &Slots::Listed(upload(&[ABOVE_I32_MAX]).view()))
                    .0,
            );
            assert!(message.contains("`slots` is 3000000000"), "{message}");

            // Each page of V is filled with its page id, and the sequence has one key.
            let tensors = [
                make_constant_rows(&stream, &[1, 1, 8], |_| 0.0),
                make_constant_rows(&stream, &[3, 4, 1, 8], |_| 0.0),
                make_constant_rows(&stream, &[3, 4, 1, 8], |slot| (slot / 4) as f32),
            ];
            let run_prefill = |page_id| {
                let [indptr, page_ids, last_page_len] = [&[0, 1][..], &[page_id], &[1]].map(upload);
                let table = PageTable::csr(&indptr, &page_ids, &last_page_len);
                prefill(
                    &view_qkv(&tensors),
                    &indptr,
                    &table,
                    &PlanOptions::default(),
                    &RunOptions::default(),
                )
            };
            assert_eq!(read_floats(run_prefill(2).unwrap().out.view()).unwrap(), [2.0; 8]);
            let message = get_message(run_prefill(ABOVE_I32_MAX).map(drop));
            assert!(message.contains("has id 3000000000"), "{message}");
        }
    }

    fn duplicate_slot_receives_one_of_its_tokens(backend: Backend) {
        // Enough tokens for several threads.
        let slots = Vec::from_iter((0..40_000).map(|token| if token < 200 { 5 } else { -1 }));
        let (result, mut written) = append_and_read_slots(
            &create_stream(backend),
            40_000,
            &Slots::Listed(View::from(&slots)),
        );
        result.unwrap();
        let min_value = if backend == Backend::Cpu { 200.0 } else { 1.0 };
        assert!((min_value..=200.0).contains(&written.remove(5)));
        assert_eq!(written, [0.0; 11]);
    }

    fn prefill_reads_tokens_appended_to_an_interleaved_fp8_pool(backend: Backend) {
        let stream = create_stream(backend);
        let (k, v) = (
            make_constant_rows(&stream, &[3, 1, 8], |_| 0.0),
            make_constant_rows(&stream, &[3, 1, 8], |token| token as f32),
        );
        let mut pool = Tensor::zeros(&stream, DType::F8E4M3Fn, &[2, 2, 2, 1, 8]).unwrap();
        let (qo_indptr, table) = (View::from(&[0, 3]), PageTable::csr(&[0, 2], &[1, 0], &[1]));
        let [mut k_cache, mut v_cache] = pool.view_mut().unwrap().split_pair(1).unwrap();
        let (slots, append_options) =
            (Slots::Last { qo_indptr, table }, AppendOptions::default().v_scale(0.25));
        append_kv(&k.view(), &v.view(), &mut k_cache, &mut v_cache, &slots, &append_options)
            .unwrap();

        let qkv = Qkv { q: k.view(), k_cache: k_cache.view(), v_cache: v_cache.view() };
        let (plan_options, run_options) =
            (PlanOptions::default().causal(true), RunOptions::default().v_scale(0.25));
        let out = prefill(&qkv, qo_indptr, &table, &plan_options, &run_options).unwrap().out;
        assert_eq!(read_floats(out.view()).unwrap(), [[0.0; 8], [0.5; 8], [1.0; 8]].as_flattened());
        assert_eq!(k_cache.view().as_bytes().to_vec::<u8>().unwrap(), [0; 32]);
        assert!(
            k_cache.map(|layout| layout.with_offset(16)).is_err(),
            "the K view reached the V view"
        );
    }

    fn errors_name_the_mismatched_tensor(backend: Backend) {
        let stream = create_stream(backend);
        let make_zeros = |dtype, lengths: &[i64]| Tensor::zeros(&stream, dtype, lengths).unwrap();
        let get_argument_name = |result: Result<()>| match result.unwrap_err() {
            Error::Shape { name, .. } | Error::Type { name, .. } | Error::Argument { name, .. } => {
                name
            }
            other => panic!("{other:?}"),
        };
        let (source, cache, fp8) =
            ((DType::BF16, &[2, 1, 8][..]), (DType::BF16, &[3, 4, 1, 8][..]), DType::F8E5M2);
        let invalid_calls: [(_, &[i32], _, _); 9] = [
            ([(DType::I32, source.1), source, cache, cache], &[0], 1.0, "k"),
            ([(source.0, &[2, 2, 8]), source, cache, cache], &[0], 1.0, "k"),
            ([source, (source.0, &[1, 1, 8]), cache, cache], &[0], 1.0, "v"),
            ([source, (source.0, &[2, 1, 16]), cache, cache], &[0], 1.0, "v"),
            ([source, source, (DType::F16, cache.1), cache], &[0], 1.0, "k_cache"),
            ([source, source, cache, (cache.0, &[2, 4, 1, 8])], &[0], 1.0, "v_cache"),
            ([(fp8, source.1), (fp8, source.1), (fp8, cache.1), (fp8, cache.1)], &[0], 2.0, "k"),
            ([source, source, cache, cache], &[0], 0.0, "k_scale"),
            ([source, source, cache, cache], &[0, 1, 2], 1.0, "slots"),
        ];
        for (tensors, slots, scale, name) in invalid_calls {
            let [k, v, mut k_cache, mut v_cache] =
                tensors.map(|(dtype, lengths)| make_zeros(dtype, lengths));
            let (k_cache, v_cache) =
                (&mut k_cache.view_mut().unwrap(), &mut v_cache.view_mut().unwrap());
            let (slots, options) =
                (Slots::Listed(slots.into()), AppendOptions::default().k_scale(scale));
            assert_eq!(
                get_argument_name(append_kv(
                    &k.view(),
                    &v.view(),
                    k_cache,
                    v_cache,
                    &slots,
                    &options
                )),
                name
            );
        }

        let lse = (DType::F32, &[2, 1][..]);
        for (tensors, name) in [
            ([(fp8, source.1), lse, source, lse], "out_a"),
            ([(source.0, &[2, 1, 12]), lse, source, lse], "out_a"),
            ([source, (lse.0, &[1, 2]), source, lse], "lse_a"),
            ([source, lse, (DType::F16, source.1), lse], "out_b"),
            ([source, lse, (source.0, &[1, 1, 8]), lse], "out_b"),
            ([source, lse, source, (DType::BF16, lse.1)], "lse_b"),
        ] {
            let tensors = tensors.map(|(dtype, lengths)| make_zeros(dtype, lengths));
            let [a, b] = [0, 2]
                .map(|index| State { out: tensors[index].view(), lse: tensors[index + 1].view() });
            assert_eq!(get_argument_name(merge_states(&a, &b).map(drop)), name);
        }
    }
}

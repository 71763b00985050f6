//! Invalid prefill calls, which must return a typed error before any launch.

use hiptile::check::read_floats;
use hiptile::{
    Backend, DType, Error, PageTable, PlanOptions, PrefillPlan, Qkv, RunOptions, Stream, Tensor,
    View,
};
use rstest::rstest;

use crate::{create_stream, make_constant_rows, run_unpaged_prefill, view_qkv};

/// Asserts that `$result` is an error that matches `$pattern`.
macro_rules! assert_rejected {
    ($result:expr, $pattern:pat) => {{
        let error = $result.map(drop).expect_err("the call was accepted");
        assert!(matches!(error, $pattern), "{error:?}");
    }};
}

/// Three queries of 4/2 heads, and a pool of 5 pages of 4.
const SHAPES: [&[i64]; 3] = [&[3, 4, 64], &[5, 4, 2, 64], &[5, 4, 2, 64]];

fn make_qkv(stream: &Stream, shapes: [&[i64]; 3]) -> [Tensor; 3] {
    shapes.map(|lengths| make_constant_rows(stream, lengths, |_| 1.0))
}

fn create_plan<'a>(
    qkv: &Qkv<'_>,
    qo_indptr: impl Into<View<'a>>,
    table: &PageTable<'_>,
) -> hiptile::Result<PrefillPlan> {
    PrefillPlan::new(qkv, qo_indptr, table, &PlanOptions::default())
}

/// Plans one sequence of 3 queries and 6 keys.
fn create_default_plan(qkv: &Qkv<'_>) -> hiptile::Result<PrefillPlan> {
    create_plan(qkv, &[0, 3], &PageTable::csr(&[0, 2], &[4, 1], &[2]))
}

on_every_backend! {
    fn shape_errors_name_the_tensor(backend: Backend) {
        let (stream, [q, k, v]) = (create_stream(backend), SHAPES);
        let invalid_shapes: [([&[i64]; 3], _); 8] = [
            ([&[3, 256], k, v], "q"),
            ([&[3, 3, 64], k, v], "q"),
            ([&[2, 4, 64], k, v], "q"),
            ([&[3, 4, 60], &[5, 4, 2, 60], v], "q"),
            ([q, &[5, 4, 2, 32], v], "k_cache"),
            ([q, &[5, 4, 2, 8, 8], v], "k_cache"),
            ([q, k, &[4, 4, 2, 64]], "v_cache"),
            ([q, k, &[5, 4, 1, 64]], "v_cache"),
        ];
        for (shapes, expected_name) in invalid_shapes {
            let error = create_default_plan(&view_qkv(&make_qkv(&stream, shapes))).unwrap_err();
            assert!(
                matches!(error, Error::Shape { name, .. } if name == expected_name),
                "{error:?}"
            );
        }
    }

    fn type_errors_name_the_tensor(backend: Backend) {
        let stream = create_stream(backend);
        let make_zeros = |dtypes: [DType; 3]| {
            [0, 1, 2].map(|index| Tensor::zeros(&stream, dtypes[index], SHAPES[index]).unwrap())
        };
        let mixed = make_zeros([DType::BF16, DType::BF16, DType::F16]);
        assert_rejected!(
            create_default_plan(&view_qkv(&mixed)),
            Error::Type { name: "v_cache", dtype: DType::F16, .. }
        );
        assert_rejected!(
            create_default_plan(&view_qkv(&make_zeros([DType::I32; 3]))),
            Error::Type { name: "q", .. }
        );
        assert_eq!(
            create_default_plan(&view_qkv(&make_zeros([DType::F32; 3]))).is_ok(),
            backend == Backend::Cpu
        );
        let (valid, float_table) =
            (make_zeros([DType::F16; 3]), PageTable::csr(&[0, 2], &[4f32, 1.0], &[2]));
        assert_rejected!(
            create_plan(&view_qkv(&valid), &[0, 3], &float_table),
            Error::Type { name: "kv_indices", .. }
        );
    }

    fn out_of_range_page_id_is_reported(backend: Backend) {
        let tensors = make_qkv(&create_stream(backend), SHAPES);
        // The last two would be valid if truncated to 32 bits.
        for id in [-1, 5, i64::MAX, i64::MIN, (1 << 32) + 1] {
            let page_ids = [0, 1, 2, id];
            let table = PageTable::blocks(View::packed(&page_ids, &[2, 2]).unwrap(), &[8, 5]);
            let error = create_plan(&view_qkv(&tensors), &[0, 1, 3], &table).unwrap_err();
            assert_eq!(error, Error::PageId { sequence: 1, page: 1, id, page_count: 5 });
        }
    }

    fn out_of_bounds_table_entries_are_rejected(backend: Backend) {
        let tensors = make_qkv(&create_stream(backend), SHAPES);
        let plan_table = |table| create_plan(&view_qkv(&tensors), &[0, 3], &table);
        let row = View::packed(&[0, 1], &[1, 2]).unwrap();
        assert_rejected!(
            plan_table(PageTable::csr(&[0, 3], &[4, 1], &[2])),
            Error::Sequence { sequence: 0, .. }
        );
        assert_rejected!(
            plan_table(PageTable::csr(&[-1, 1], &[4, 1], &[2])),
            Error::Sequence { sequence: 0, .. }
        );
        assert_rejected!(
            plan_table(PageTable::blocks(row, &[9])),
            Error::Sequence { sequence: 0, .. }
        );
        assert_rejected!(
            plan_table(PageTable::blocks(row, &[-1])),
            Error::Sequence { sequence: 0, .. }
        );
        assert_rejected!(
            plan_table(PageTable::csr(&[0], &[4, 1], &[2])),
            Error::Shape { name: "kv_indptr", .. }
        );
        assert_rejected!(
            plan_table(PageTable::csr_tokens(&[0, 2], &[4, 1])),
            Error::Argument { .. }
        );
    }

    fn sizes_above_a_limit_are_rejected_before_allocation(backend: Backend) {
        let element = make_constant_rows(&create_stream(backend), &[1], |_| 0.0);
        let run_prefill = |q_len, kv_len, head_dim| {
            let [q, k_cache] = [q_len, kv_len].map(|token_count| {
                element.view().map(|layout| layout.broadcast(&[token_count, 1, head_dim])).unwrap()
            });
            run_unpaged_prefill(&Qkv { q, k_cache, v_cache: k_cache }, &PlanOptions::default())
        };
        assert_rejected!(run_prefill(1, 1, 264), Error::Limit { value: 264, .. });
        assert_rejected!(run_prefill(1 << 40, 1, 8), Error::Limit { .. });
        assert_rejected!(run_prefill(1, 1 << 40, 8), Error::Limit { .. });
        assert_rejected!(run_prefill(1, 1 << 30, 8), Error::Sequence { sequence: 0, .. });
    }

    fn run_that_mismatches_its_plan_writes_nothing(backend: Backend) {
        let (stream, [q, k, v]) = (create_stream(backend), SHAPES);
        let mut plan = create_default_plan(&view_qkv(&make_qkv(&stream, SHAPES))).unwrap();
        let mut run = |shapes, out_lengths: &[i64], lse: Option<Tensor>, scale| {
            let (inputs, mut out, mut lse) =
                (make_qkv(&stream, shapes), make_constant_rows(&stream, out_lengths, |_| 7.0), lse);
            let (mut lse, options) = (
                lse.as_mut().map(|lse| lse.view_mut().unwrap()),
                RunOptions::default().scale(scale),
            );
            let result =
                plan.run(&view_qkv(&inputs), &options, &mut out.view_mut().unwrap(), lse.as_mut());
            let expected = if result.is_ok() { 1.0 } else { 7.0 };
            assert!(read_floats(out.view()).unwrap().iter().all(|&value| value == expected));
            result
        };
        let make_lse = |dtype, lengths| Some(Tensor::zeros(&stream, dtype, lengths).unwrap());
        let (fewer_pages, smaller_pages) = (&[4, 4, 2, 64][..], &[5, 1, 2, 64][..]);
        assert_rejected!(
            run([q, fewer_pages, fewer_pages], q, None, 1.0),
            Error::Shape { name: "k_cache", .. }
        );
        assert_rejected!(
            run([q, smaller_pages, smaller_pages], q, None, 1.0),
            Error::Shape { name: "k_cache", .. }
        );
        assert_rejected!(
            run([&[2, 4, 64], k, v], &[2, 4, 64], None, 1.0),
            Error::Shape { name: "q", .. }
        );
        assert_rejected!(
            run([&[3, 2, 64], k, v], &[3, 2, 64], None, 1.0),
            Error::Shape { name: "q", .. }
        );
        assert_rejected!(run(SHAPES, &[2, 4, 64], None, 1.0), Error::Shape { name: "out", .. });
        assert_rejected!(
            run(SHAPES, q, make_lse(DType::F32, &[4, 3]), 1.0),
            Error::Shape { name: "lse", .. }
        );
        assert_rejected!(
            run(SHAPES, q, make_lse(DType::BF16, &[3, 4]), 1.0),
            Error::Type { name: "lse", .. }
        );
        assert_rejected!(run(SHAPES, q, None, f32::NAN), Error::Argument { name: "scale", .. });
        run(SHAPES, q, make_lse(DType::F32, &[3, 4]), 1.0).unwrap();
    }
}

#[rstest]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
#[case::rocm(Backend::Rocm)]
#[ignore = "needs an NVIDIA Hopper GPU"]
#[case::cuda(Backend::Cuda)]
fn tensors_of_another_device_or_stream_are_rejected(#[case] backend: Backend) {
    let streams = [
        create_stream(backend),
        create_stream(backend),
        create_stream(Backend::Cpu),
    ];
    let [same_stream, other_stream, host] =
        streams.each_ref().map(|stream| make_qkv(stream, SHAPES));
    let plan_with_v_from = |tensors: &[Tensor; 3]| {
        create_default_plan(&Qkv {
            v_cache: tensors[2].view(),
            ..view_qkv(&same_stream)
        })
    };
    assert_rejected!(
        plan_with_v_from(&host),
        Error::WrongDevice {
            name: "v_cache",
            ..
        }
    );
    assert_rejected!(
        plan_with_v_from(&other_stream),
        Error::WrongStream {
            name: "v_cache",
            ..
        }
    );

    let (mut plan, mut out) = (
        plan_with_v_from(&same_stream).unwrap(),
        make_constant_rows(&streams[2], SHAPES[0], |_| 0.0),
    );
    let mut run = |inputs| {
        plan.run(
            &view_qkv(inputs),
            &RunOptions::default(),
            &mut out.view_mut()?,
            None,
        )
    };
    assert_rejected!(run(&same_stream), Error::WrongDevice { name: "out", .. });
    assert_rejected!(run(&other_stream), Error::WrongStream { name: "q", .. });
}

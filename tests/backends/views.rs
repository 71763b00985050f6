//! Invalid arguments of the view operations, and properties that the reference checks do not cover.

use hiptile::descriptor::DynDescriptor;
use hiptile::views::{
    Elementwise, Operand, Reduction, Scan, ScanOptions, cast, split, split_sizes,
};
use hiptile::{Backend, DType, Error, Result, Stream, Tensor, View, ViewMut};

use crate::create_stream;

fn make_zeros(dtype: DType, lengths: &[i64]) -> Tensor {
    Tensor::zeros(Stream::cpu(), dtype, lengths).unwrap()
}

#[track_caller]
fn assert_rejected<T: std::fmt::Debug>(result: Result<T>, expected_message: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected_message), "{message}");
}

#[test]
fn invalid_operands_are_rejected_by_name() {
    use Elementwise::*;

    let (x, bytes) = (
        &make_zeros(DType::F32, &[2, 3]),
        &make_zeros(DType::U8, &[3]),
    );
    assert_rejected(Add.run(&[x.into()]), "add takes a, b");
    assert_rejected(
        Add.run(&[x.into(), bytes.into()]),
        "`b` is u8, but `a` is f32",
    );
    assert_rejected(
        Add.run(&[x.into(), (&make_zeros(DType::F32, &[2])).into()]),
        "broadcast with [2, 3]",
    );
    assert_rejected(Add.run(&[x.into(), Operand::Out]), "no `out`");
    assert_rejected(Add.run(&[bytes.into(), 256.into()]), "`b` is 256");
    assert_rejected(Add.run(&[bytes.into(), 0.5.into()]), "`b` is 0.5");
    assert_rejected(Exp.run(&[bytes.into()]), "exp takes f16, bf16, f32, f64");
    assert_rejected(Neg.run(&[true.into()]), "`x` is bool");
    assert_rejected(Where.run(&[x.into(); 3]), "`condition` is f32");
    assert_rejected(cast(x.view(), DType::F8E5M2), "`out` is e5m2");
    let negate_into = |dtype, lengths: &[i64]| {
        Neg.run_into(&[x.into()], &mut make_zeros(dtype, lengths).view_mut()?)
    };
    assert_rejected(negate_into(DType::F64, &[2, 3]), "`out` is f64");
    assert_rejected(negate_into(DType::F32, &[3]), "broadcast to `out`");
}

#[test]
fn invalid_axes_are_rejected() {
    let (mut x, empty) = (
        make_zeros(DType::I32, &[2, 3]),
        make_zeros(DType::I32, &[0, 3]),
    );
    assert_rejected(
        Reduction::Sum.run(x.view(), Some(&[-3]), false),
        "`axis` is -3",
    );
    assert_rejected(Reduction::Sum.run(x.view(), Some(&[1, -1]), false), "twice");
    assert_rejected(
        Reduction::ArgMax.run(x.view(), Some(&[0, 1]), false),
        "one axis",
    );
    assert_rejected(
        Reduction::Max.run(empty.view(), Some(&[0]), false),
        "empty axis",
    );
    assert_rejected(
        Reduction::LogSumExp.run(x.view(), None, false),
        "`x` is i32",
    );
    assert_rejected(
        Scan::Sum.run(x.view(), i64::MIN, ScanOptions::default()),
        "has 2 axes",
    );
    assert_rejected(split::<2>(x.view(), 1), "2 equal parts");
    assert_rejected(split_sizes(x.view(), 1, &[4, -1]), "[4, -1]");
    assert_rejected(
        Scan::Sum.run_in_place(&mut x.view_mut().unwrap(), 0, ScanOptions::default()),
        "must be i64",
    );
}

#[test]
fn results_have_numpys_shapes_and_types() {
    let (column, row) = (
        &make_zeros(DType::Bool, &[4, 1, 1]),
        &make_zeros(DType::F16, &[0, 3]),
    );
    let outlines = [
        (
            Elementwise::Where.outline(&[column.into(), 1.into(), row.into()]),
            DType::F16,
            &[4, 0, 3][..],
        ),
        (
            Elementwise::Where.outline(&[column.into(), 1.5.into(), 2.into()]),
            DType::F64,
            &[4, 1, 1],
        ),
        (
            Reduction::Sum.outline(column.view(), Some(&[]), false),
            DType::I64,
            &[4, 1, 1],
        ),
        (
            Reduction::Mean.outline(column.view(), None, true),
            DType::F64,
            &[1, 1, 1],
        ),
        (
            Reduction::Max.outline(row.view(), Some(&[1]), false),
            DType::F16,
            &[0],
        ),
        (
            Reduction::Any.outline(row.view(), None, false),
            DType::Bool,
            &[],
        ),
    ];
    for (outline, dtype, lengths) in outlines {
        let outline = outline.unwrap();
        assert_eq!((outline.dtype, outline.lengths()), (dtype, lengths));
    }
}

#[test]
fn results_are_bitwise_independent_of_thread_count() {
    let mut rng = fastrand::Rng::with_seed(0);
    let values = Vec::from_iter((0..1 << 20).map(|_| rng.f64() - 0.5));
    let results = [1, 3].map(|thread_count| {
        hiptile::set_num_threads(thread_count).unwrap();
        [[1, 1 << 20], [1 << 14, 64]].map(|lengths| {
            let (x, axis) = (
                View::packed(&values, &lengths).unwrap(),
                i64::from(lengths[0] == 1),
            );
            let sum = Reduction::Sum.run(x, Some(&[axis]), false);
            [sum, Scan::Sum.run(x, axis, ScanOptions::default())]
                .map(|out| out.unwrap().to_vec::<f64>().unwrap())
        })
    });
    assert!(results[0] == results[1]);
}

on_every_backend! {
    fn out_must_be_identical_to_or_disjoint_from_an_input(backend: Backend) {
        let stream = create_stream(backend);
        let x = Tensor::from_slice(&stream, &[1, 2, 3, 4, 5, 6, 7, 8], &[8]).unwrap();
        let negate = |source, destination| {
            let [source, destination] = [source, destination]
                .map(|offset| DynDescriptor::strided(&[2, 2], &[4, 1])?.with_offset(offset));
            // SAFETY: only this test accesses `x`, and an accepted call orders its reads before its writes.
            let mut out = unsafe {
                ViewMut::from_raw_parts(&stream, x.view().base(), 32, DType::I32, destination?)?
            };
            Elementwise::Neg.run_into(&[x.view().map(|_| source)?.into()], &mut out)
        };
        assert!(matches!(negate(0, 1), Err(Error::Argument { name: "out", .. })));
        negate(0, 2).unwrap();
        negate(0, 0).unwrap();
        assert_eq!(x.to_vec::<i32>().unwrap(), [-1, -2, -1, -2, -5, -6, -5, -6]);
    }

    fn any_nonzero_byte_is_true(backend: Backend) {
        let bytes = Tensor::from_slice(&create_stream(backend), &[0_u8, 1, 2, 255], &[4]).unwrap();
        let x = Tensor::from_buffer(
            bytes.into_buffer(),
            DType::Bool,
            DynDescriptor::packed(&[4]).unwrap(),
        )
        .unwrap();
        assert_eq!(
            Reduction::Sum.run(x.view(), None, false).unwrap().to_vec::<i64>().unwrap(),
            [3]
        );
        assert_eq!(
            cast(x.view(), DType::F32).unwrap().to_vec::<f32>().unwrap(),
            [0.0, 1.0, 1.0, 1.0]
        );
    }
}

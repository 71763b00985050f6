//! Inputs on which other libraries overflowed, at full size. Every output element is checked.

use fastrand::Rng;

use super::call::Op;
use super::guarded_tensor::HostTensor;
use super::number::Number::{Float, Int};
use super::number::{encode_values, find_first_mismatch};
use super::regressions::SPLIT_VIEW_OPS;
use crate::check::{Check, DeviceClass, Outcome};
use crate::descriptor::DynDescriptor;
use crate::device::Buffer;
use crate::views::{Operand, Reduction, Scan, ScanOptions, split};
use crate::{DType, Error, Result, Stream, Tensor, View, bf16};

/// The period of the input in rows. It divides no power of two, so a wrapped offset reads a different value.
const ROW_PERIOD: i64 = 61;

type CheckFn = fn(&Stream, &mut Rng) -> Result<Option<String>>;

pub(super) fn list_checks(device_class: DeviceClass, seed: u64) -> Vec<Check> {
    let cases: [(_, u64, CheckFn); 5] = [
        ("split-view-of-78166-by-28672", 6_800, check_split_view),
        (
            "reductions-of-32769-by-65536",
            2_200,
            check_sliced_reductions,
        ),
        (
            "scan-of-309504-by-1-by-16384",
            10_200,
            check_unit_length_scan,
        ),
        ("scan-of-2^30-and-one", 12_900, check_long_scan),
        ("sums-that-would-drift", 600, check_sum_accuracy),
    ];
    let make_check = |(name, megabytes, run_case): (&str, u64, CheckFn)| {
        Check::new(format!("large/{name}"), move |stream| {
            if device_class == DeviceClass::Emulated {
                return Ok(Outcome::Skipped(
                    "the input is too large for an emulator".into(),
                ));
            }
            check_available_memory(stream, megabytes * 1_000_000)?;
            let failure = run_case(stream, &mut Rng::with_seed(seed))?;
            Ok(failure.map_or(Outcome::Passed("every element".into()), Outcome::Failed))
        })
    };
    cases.map(make_check).into()
}

/// Linux overcommits: an allocation succeeds, and the OOM killer ends the process when it is written.
fn check_available_memory(stream: &Stream, bytes: u64) -> Result<()> {
    let (device, meminfo) = (
        stream.device(),
        std::fs::read_to_string("/proc/meminfo").unwrap_or_default(),
    );
    let mut words = meminfo
        .split_whitespace()
        .skip_while(|&word| word != "MemAvailable:");
    match words.nth(1).and_then(|kib| kib.parse::<u64>().ok()) {
        Some(kib) if device.is_cpu() && kib * 1024 < bytes + bytes / 8 => Err(Error::OutOfMemory {
            device,
            bytes: bytes.into(),
        }),
        _ => Ok(()),
    }
}

/// A row-major tensor filled with repetitions of the bytes `pattern`.
fn make_periodic_tensor(
    stream: &Stream,
    dtype: DType,
    lengths: &[i64],
    pattern: &[u8],
) -> Result<Tensor> {
    let mut buffer = Tensor::empty(stream, dtype, lengths)?.into_buffer();
    buffer.write(0, pattern)?;
    let mut filled_bytes = pattern.len();
    while filled_bytes < buffer.len() {
        let bytes = filled_bytes.min(buffer.len() - filled_bytes);
        buffer.copy_within(0..bytes, filled_bytes)?;
        filled_bytes += bytes;
    }
    Tensor::from_buffer(buffer, dtype, DynDescriptor::packed(lengths)?)
}

/// Reads up to `count` bytes at the offset `start`.
fn read_bytes(buffer: &Buffer, start: usize, count: usize) -> Result<std::borrow::Cow<'_, [u8]>> {
    let layout = DynDescriptor::packed(&[count.min(buffer.len() - start) as i64])?;
    buffer
        .view(DType::U8, layout.with_offset(start as i64)?)?
        .read_to_host()
}

/// Describes the first period of `buffer` that differs from `pattern`.
fn find_period_mismatch(buffer: &Buffer, pattern: &[u8]) -> Result<Option<String>> {
    for offset in (0..buffer.len()).step_by(pattern.len()) {
        if !pattern.starts_with(&read_bytes(buffer, offset, pattern.len())?) {
            return Ok(Some(format!("the rows from byte {offset} on are wrong")));
        }
    }
    Ok(None)
}

fn make_random_rows(rng: &mut Rng, dtype: DType, column_count: i64) -> Result<HostTensor> {
    let layout = DynDescriptor::packed(&[ROW_PERIOD, column_count])?;
    Ok(HostTensor::new(dtype, layout, |_| {
        Float(rng.f64() * 8.0 - 4.0)
    }))
}

fn check_split_view(stream: &Stream, rng: &mut Rng) -> Result<Option<String>> {
    const HALF_WIDTH: i64 = 14_336;

    let halves = [
        make_random_rows(rng, DType::BF16, HALF_WIDTH)?,
        make_random_rows(rng, DType::BF16, HALF_WIDTH)?,
    ];
    let [gate_rows, up_rows] = halves
        .each_ref()
        .map(|half| half.values.chunks(HALF_WIDTH as usize));
    let rows: Vec<_> = gate_rows
        .zip(up_rows)
        .flat_map(|(gate, up)| [gate, up].concat())
        .collect();
    let x = make_periodic_tensor(
        stream,
        DType::BF16,
        &[78_166, 2 * HALF_WIDTH],
        &encode_values(DType::BF16, &rows),
    )?;
    let [gate, up] = split(x.view(), 1)?;
    let span = gate.descriptor().element_space_size();
    if span != 2_241_161_216 {
        return Ok(Some(format!(
            "`gate` spans {span} elements, expected 2241161216"
        )));
    }
    for op in SPLIT_VIEW_OPS {
        let operands = [gate, up, gate].map(Operand::View);
        let out = op.run(&operands[..op.operand_names().len()])?.into_buffer();
        let expected = Op::Elementwise(op, DType::BF16, vec![ROW_PERIOD, HALF_WIDTH], [false; 3])
            .compute_expected(&halves);
        let first_period = read_bytes(&out, 0, expected.len() * size_of::<bf16>())?;
        if let Some(failure) = find_first_mismatch(DType::BF16, &first_period, &expected)
            .or(find_period_mismatch(&out, &first_period)?)
        {
            return Ok(Some(format!("{}: {failure}", op.name())));
        }
    }
    Ok(None)
}

fn check_sliced_reductions(stream: &Stream, _: &mut Rng) -> Result<Option<String>> {
    const ROW_COUNT: i64 = 32_769;
    const SLICE_WIDTH: i64 = 65_536 - 7;

    let pattern = Vec::from_iter((0..251).map(|row| vec![row; 65_536])).concat();
    let x = make_periodic_tensor(stream, DType::U8, &[ROW_COUNT, 65_536], &pattern)?;
    let x = x.view().map(|layout| layout.slice(1, 7, 65_536))?;
    let rows = Vec::from_iter((0..ROW_COUNT).map(|row| row % 251));
    let (total, column_count): (i64, _) = (rows.iter().sum(), SLICE_WIDTH as usize);
    let cases: [(_, Option<&[i64]>, _); 6] = [
        (Reduction::Max, Some(&[0]), vec![250; column_count]),
        (Reduction::Max, None, vec![250]),
        (Reduction::Sum, Some(&[0]), vec![total; column_count]),
        (
            Reduction::Sum,
            Some(&[1]),
            rows.iter().map(|value| value * SLICE_WIDTH).collect(),
        ),
        (Reduction::Sum, None, vec![total * SLICE_WIDTH]),
        (Reduction::Max, Some(&[1]), rows),
    ];
    for (op, axes, expected) in cases {
        let (out, expected) = (
            op.run(x, axes, false)?.into_buffer(),
            Vec::from_iter(expected.into_iter().map(Int)),
        );
        if read_bytes(&out, 0, out.len())? != encode_values(op.result_type(DType::U8), &expected) {
            return Ok(Some(format!("{} over axes {axes:?} is wrong", op.name())));
        }
    }
    Ok(None)
}

/// Runs in place, because two such tensors need 20 GB. The exclusive scan proves that every element is written.
fn check_unit_length_scan(stream: &Stream, rng: &mut Rng) -> Result<Option<String>> {
    let pattern = encode_values(
        DType::F16,
        &make_random_rows(rng, DType::F16, 16_384)?.values,
    );
    let mut x = make_periodic_tensor(stream, DType::F16, &[309_504, 1, 16_384], &pattern)?;
    let layout = *x.view().descriptor();
    for (inclusive, expected) in [(true, &pattern), (false, &vec![0; pattern.len()])] {
        Scan::Sum.run_in_place(
            &mut x.view_mut()?,
            1,
            ScanOptions {
                inclusive,
                reverse: false,
            },
        )?;
        let buffer = x.into_buffer();
        if let Some(failure) = find_period_mismatch(&buffer, expected)? {
            return Ok(Some(failure));
        }
        x = Tensor::from_buffer(buffer, DType::F16, layout)?;
    }
    Ok(None)
}

/// Describes the first element of the 1-D tensor `x` that fails `is_expected(index, value)`.
fn find_first_unexpected<T: crate::Element>(
    x: View<'_>,
    is_expected: impl Fn(i64, T) -> bool,
) -> Result<Option<String>> {
    const CHUNK_LENGTH: i64 = 1 << 22;

    let length = x.lengths()[0];
    for chunk_start in (0..length).step_by(CHUNK_LENGTH as usize) {
        let chunk = x
            .map(|layout| layout.slice(0, chunk_start, length.min(chunk_start + CHUNK_LENGTH)))?
            .read_to_host::<T>()?;
        if let Some((index, _)) = (chunk_start..)
            .zip(chunk.iter())
            .find(|&(index, &value)| !is_expected(index, value))
        {
            return Ok(Some(format!("element {index} is wrong")));
        }
    }
    Ok(None)
}

fn check_long_scan(stream: &Stream, _: &mut Rng) -> Result<Option<String>> {
    let x = make_periodic_tensor(stream, DType::I32, &[(1 << 30) + 1], &1_i32.to_le_bytes())?;
    let out = Scan::Sum.run(x.view(), 0, ScanOptions::default())?;
    find_first_unexpected(out.view(), |index, sum: i64| sum == index + 1)
}

/// A sequential f32 sum of 0.1 stops growing at 2^21, and has an error of 1% long before that.
fn check_sum_accuracy(stream: &Stream, _: &mut Rng) -> Result<Option<String>> {
    const LENGTH: i64 = 1 << 25;

    let is_close = |count: i64, sum: f32| {
        (f64::from(sum) / (count as f64 * f64::from(0.1_f32)) - 1.0).abs() < 1e-5
    };
    for (lengths, axis) in [([2, LENGTH], 1), ([LENGTH, 2], 0)] {
        let mut x = make_periodic_tensor(stream, DType::F32, &lengths, &0.1_f32.to_le_bytes())?;
        let sums = Reduction::Sum.run(x.view(), Some(&[axis]), false)?;
        Scan::Sum.run_in_place(&mut x.view_mut()?, axis, ScanOptions::default())?;
        let scanned = x.view().map(|layout| layout.select(1 - axis as usize, 1))?;
        let failure = find_first_unexpected(sums.view(), |_, sum| is_close(LENGTH, sum))?;
        if let Some(failure) = failure.or(find_first_unexpected(scanned, |index, sum| {
            is_close(index + 1, sum)
        })?) {
            return Ok(Some(format!("along axis {axis}, {failure}")));
        }
    }
    Ok(None)
}

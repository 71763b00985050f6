//! Random operations on random views.

use hiptile::DType::{self, *};
use hiptile::descriptor::DynDescriptor;
use hiptile::views::{Elementwise, Reduction, Scan};

use super::{Sampler, SizeClass};
use crate::cli::Result;
use crate::cli::workloads::views::ViewWorkload;

/// The maximum input elements per output element. Longer axes make the f64 reference slow, and also
/// the baseline libraries, some of which scan an axis with one thread.
const MAX_REDUCTION_LENGTH: i64 = 1 << 24;
const MAX_SCAN_LENGTH: i64 = 1 << 16;

/// How a view is derived from a packed base tensor. Variant names appear in workload names.
#[derive(Debug, Clone, Copy, PartialEq)]
enum ViewKind {
    Packed,
    /// Without the first few elements of each row.
    Misaligned,
    /// One half of each row.
    Half,
    /// Every second or third index of a dimension.
    Stepped,
    Reversed,
    Transposed,
    Broadcast,
}

use ViewKind::*;

pub(super) fn sample_workload(
    sampler: &mut Sampler,
    size: SizeClass,
    workload_index: u32,
) -> Result<ViewWorkload> {
    let sample_operation: fn(&mut Sampler, &mut ViewWorkload, &[i64]) -> OperandSpec = sampler
        .choose_without_replacement(
            "family",
            &[
                sample_elementwise,
                sample_elementwise,
                sample_reduction,
                sample_reduction,
                sample_scan,
            ],
        );
    let max_bytes = match size {
        SizeClass::Gpu => 1e9,
        SizeClass::Cpu => 1e8,
        SizeClass::Tiny => 1e5,
    };
    let element_count = max_bytes * sampler.sample_work_fraction() / 4.0;
    let (lengths, mut workload) = (
        sample_shape(sampler, element_count),
        ViewWorkload::default(),
    );
    let OperandSpec {
        arity,
        lengths,
        supports_dtype,
    } = sample_operation(sampler, &mut workload, &lengths);
    let mut view_kinds = vec![sampler.choose_without_replacement(
        "view kind",
        &[
            Packed, Packed, Misaligned, Misaligned, Half, Stepped, Reversed, Transposed, Transposed,
        ],
    )];
    if view_kinds[0] == Transposed && lengths.len() == 1 {
        view_kinds[0] = Packed;
    }
    for _ in 1..arity {
        view_kinds.push(sampler.choose_without_replacement(
            "other view kind",
            &[view_kinds[0], view_kinds[0], Packed, Broadcast],
        ));
    }
    // Only NumPy and CuPy have negative strides, and they lack bf16.
    let is_allowed =
        |dtype: &DType| supports_dtype(*dtype) && (*dtype != BF16 || view_kinds[0] != Reversed);
    let mut dtypes = std::iter::repeat_with(|| sampler.choose_without_replacement("type", &DTYPES));
    let dtype = dtypes.find(is_allowed).expect("the iterator is infinite");
    if workload.op == Elementwise::Copy.name()
        && sampler.choose_without_replacement("converts", &[true, false])
    {
        workload.out_dtype = Some(if dtype == F32 { F16 } else { F32 }.to_string());
    }
    let mut base_offset = 0;
    for &view_kind in &view_kinds {
        let (view, base_element_count) = sample_view(sampler, view_kind, &lengths)?;
        workload
            .inputs
            .push(view.with_offset(base_offset + view.offset())?.into());
        // Each operand's tensor starts at a multiple of 256 elements, as an allocation would.
        base_offset += (base_element_count + 255) / 256 * 256;
    }
    view_kinds.dedup();
    let view_kinds: Vec<_> = view_kinds
        .iter()
        .map(|view_kind| format!("{view_kind:?}"))
        .collect();
    workload.name = format!(
        "{workload_index}-{}-{}",
        workload.op,
        view_kinds.join("-").to_lowercase()
    );
    workload.dtype = dtype.to_string();
    Ok(workload)
}

const DTYPES: [DType; 13] = [
    F32, F32, F32, F32, BF16, BF16, BF16, F16, F64, I32, I64, U8, Bool,
];

/// An operation's operand count, operand shape and supported dtypes.
struct OperandSpec {
    arity: usize,
    lengths: Vec<i64>,
    supports_dtype: Box<dyn Fn(DType) -> bool>,
}

fn sample_elementwise(
    sampler: &mut Sampler,
    workload: &mut ViewWorkload,
    lengths: &[i64],
) -> OperandSpec {
    let op = sampler.choose_without_replacement(
        "elementwise",
        &[Elementwise::ALL, &[Elementwise::Copy; 6]].concat(),
    );
    workload.op = op.name().into();
    OperandSpec {
        arity: op.operand_names().len(),
        lengths: lengths.into(),
        // No baseline library has arithmetic on bool.
        supports_dtype: Box::new(move |dtype| {
            op.supports_dtype(dtype) && (dtype != Bool || op == Elementwise::Copy)
        }),
    }
}

fn sample_reduction(
    sampler: &mut Sampler,
    workload: &mut ViewWorkload,
    lengths: &[i64],
) -> OperandSpec {
    let op = sampler.choose_without_replacement(
        "reduction",
        &[Reduction::ALL, &[Reduction::Sum; 3]].concat(),
    );
    let mut axes: Vec<_> = (0..lengths.len()).collect();
    sampler.rng.shuffle(&mut axes);
    let axis_count = sampler.choose_without_replacement("axes", &[1, 1, 1, 2, usize::MAX]);
    axes.truncate(if op.returns_index() && axis_count == 2 {
        1
    } else {
        axis_count
    });
    axes.sort_unstable();
    workload.op = op.name().into();
    workload.axes =
        (axes.len() < lengths.len()).then(|| axes.iter().map(|&axis| axis as i64).collect());
    OperandSpec {
        arity: 1,
        lengths: clamp_lengths(lengths, &axes, MAX_REDUCTION_LENGTH),
        supports_dtype: Box::new(move |dtype| {
            op.supports_dtype(dtype) && (dtype != Bool || !op.returns_index())
        }),
    }
}

fn sample_scan(sampler: &mut Sampler, workload: &mut ViewWorkload, lengths: &[i64]) -> OperandSpec {
    let op = sampler.choose_without_replacement("scan", &[Scan::ALL, &[Scan::Sum; 4]].concat());
    let axis = sampler.rng.usize(..lengths.len());
    (workload.op, workload.axes) = (op.name().into(), Some(vec![axis as i64]));
    let forward_inclusive = (false, false);
    (workload.exclusive, workload.reverse) = sampler.choose_without_replacement(
        "direction",
        &[
            forward_inclusive,
            forward_inclusive,
            forward_inclusive,
            (true, false),
            (false, true),
        ],
    );
    let max_length = if lengths.len() == 1 {
        1 << 22
    } else {
        MAX_SCAN_LENGTH
    };
    OperandSpec {
        arity: 1,
        lengths: clamp_lengths(lengths, &[axis], max_length),
        supports_dtype: Box::new(move |dtype| op.reduction().supports_dtype(dtype)),
    }
}

/// Halves `axes` until their product is at most `max_length`, doubling another axis each time.
fn clamp_lengths(lengths: &[i64], axes: &[usize], max_length: i64) -> Vec<i64> {
    let mut lengths = lengths.to_vec();
    let other_axis = (0..lengths.len()).find(|axis| !axes.contains(axis));
    while axes.iter().map(|&axis| lengths[axis]).product::<i64>() > max_length {
        let longest_axis = axes.iter().max_by_key(|&&axis| lengths[axis]);
        lengths[*longest_axis.expect("there is an axis")] /= 2;
        other_axis.into_iter().for_each(|axis| lengths[axis] *= 2);
    }
    lengths
}

/// Samples a shape of about `element_count` elements, often with one short axis.
fn sample_shape(sampler: &mut Sampler, element_count: f64) -> Vec<i64> {
    let rank = sampler.choose_without_replacement("rank", &[1, 2, 2, 2, 2, 3, 3, 3, 4, 5]);
    let is_power_of_two = sampler.choose_without_replacement("power of two", &[true, false]);
    let (mut lengths, mut remaining_element_count) = (Vec::new(), element_count);
    for remaining_rank in (0..rank).rev() {
        let mean_length = remaining_element_count.powf(1.0 / f64::from(remaining_rank + 1));
        let length = match remaining_rank {
            0 => remaining_element_count,
            _ if sampler.choose_without_replacement("short", &[true, false, false, false]) => {
                sampler.sample_log_uniform(2.0, 17.0)
            }
            _ => sampler.sample_log_uniform(mean_length.powf(0.6), mean_length.powf(1.4)),
        };
        let length = length.max(2.0) as i64;
        lengths.push(if is_power_of_two {
            1 << length.ilog2()
        } else {
            length
        });
        remaining_element_count /= lengths[lengths.len() - 1] as f64;
    }
    sampler.rng.shuffle(&mut lengths);
    lengths
}

/// Returns a view with `lengths`, and the element count of its base tensor.
fn sample_view(
    sampler: &mut Sampler,
    view_kind: ViewKind,
    lengths: &[i64],
) -> Result<(DynDescriptor, i64)> {
    let (rank, last_dim) = (lengths.len(), lengths.len() - 1);
    let (mut base_lengths, dim) = (lengths.to_vec(), sampler.rng.usize(..rank));
    let mut permutation: Vec<_> = (0..rank).collect();
    match view_kind {
        Packed | Reversed => {}
        Misaligned => base_lengths[last_dim] += sampler.rng.i64(1..8),
        Half => base_lengths[last_dim] *= 2,
        Stepped => base_lengths[dim] *= sampler.rng.i64(2..4),
        Transposed => {
            permutation.swap(dim.min(last_dim - 1), last_dim);
            base_lengths = permutation.iter().map(|&dim| lengths[dim]).collect();
        }
        Broadcast => base_lengths[dim] = 1,
    }
    let base = DynDescriptor::packed(&base_lengths)?;
    let view = match view_kind {
        Packed | Broadcast => base,
        Misaligned | Half => base.slice(
            last_dim,
            base_lengths[last_dim] - lengths[last_dim],
            base_lengths[last_dim],
        )?,
        Stepped => base.step(dim, base_lengths[dim] / lengths[dim])?,
        Reversed => base.step(dim, -1)?,
        Transposed => base.permute(&permutation)?,
    };
    Ok((view, base.elements()))
}

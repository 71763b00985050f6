//! Exact tests of whether two strided views share memory.

use super::{View, ViewMut};
use crate::{Error, Result};

/// Overlap detection is a bounded knapsack problem, so the search gives up after this many steps.
const MAX_SEARCH_STEPS: u32 = 1 << 20;

impl ViewMut<'_> {
    /// Fails if either output may overlap one of `inputs` or the other output. Each view is paired with its
    /// argument name, for the error message.
    pub(crate) fn check_outputs_disjoint(
        (name, first): (&'static str, &ViewMut<'_>),
        (second_name, second): (&'static str, Option<&ViewMut<'_>>),
        inputs: &[(&str, Option<&View<'_>>)],
    ) -> Result<()> {
        for &(input_name, input) in inputs {
            let Some(input) = input else { continue };
            first.check_disjoint(name, input_name, input)?;
            second.map_or(Ok(()), |second| {
                second.check_disjoint(second_name, input_name, input)
            })?;
        }
        second.map_or(Ok(()), |second| {
            first.check_disjoint(name, second_name, &second.view())
        })
    }

    fn check_disjoint(&self, name: &'static str, other_name: &str, other: &View<'_>) -> Result<()> {
        let view = self.view();
        if view.device() != other.device() || find_overlap(&view, other).is_none() {
            return Ok(());
        }
        let (output_span, other_span) = (view.span(), other.span());
        let expected = format!("it must not overlap `{other_name}`, which is at {other_span:#x?}");
        Err(Error::Argument {
            name,
            value: format!("at {output_span:#x?}"),
            expected,
        })
    }
}

/// Fails unless `out` is the same view as `input` or shares no byte with it. Neither may be empty.
pub(crate) fn check_same_or_disjoint(
    name: &'static str,
    input: &View<'_>,
    out: &View<'_>,
) -> Result<()> {
    let Some(relation) = find_overlap(input, out).filter(|_| !is_same_view(input, out)) else {
        return Ok(());
    };
    let (input_span, out_span) = (input.span(), out.span());
    Err(Error::Argument {
        name: "out",
        value: format!("{out:?} at {out_span:#x?}"),
        expected: format!("it {relation} `{name}` at {input_span:#x?} without being exactly it"),
    })
}

/// Returns `None` if `a` and `b`, which are on one device, share no byte. Otherwise returns the relation for an
/// error message: "overlaps", or "may overlap" if the search reached `MAX_SEARCH_STEPS`.
pub(crate) fn find_overlap(a: &View<'_>, b: &View<'_>) -> Option<&'static str> {
    let (a_span, b_span) = (a.span(), b.span());
    if a_span.start.max(b_span.start) >= a_span.end.min(b_span.end) {
        return None;
    }
    // The views overlap if a byte offset from the start of `a` and one from the end of `b` add up to this distance.
    let mut remaining_steps = MAX_SEARCH_STEPS;
    let is_overlapping = has_solution(
        &collect_terms([a, b]),
        b_span.end - 1 - a_span.start,
        &mut remaining_steps,
    );
    is_overlapping.then_some(if remaining_steps == 0 {
        "may overlap"
    } else {
        "overlaps"
    })
}

fn is_same_view(a: &View<'_>, b: &View<'_>) -> bool {
    let strides = a
        .descriptor()
        .strides()
        .iter()
        .zip(b.descriptor().strides());
    a.span() == b.span()
        && a.dtype().bytes() == b.dtype().bytes()
        && a.lengths() == b.lengths()
        && strides
            .zip(a.lengths())
            .all(|((a, b), &length)| a == b || length == 1)
}

/// A term `stride * count` of a byte offset: the stride in bytes, and the maximum count.
type Term = (u64, u64);

/// The terms of both views by ascending stride. Terms whose sums form one gapless progression are merged.
fn collect_terms(views: [&View<'_>; 2]) -> Vec<Term> {
    let mut terms = Vec::new();
    for view in views {
        let bytes = view.dtype().bytes() as u64;
        terms.push((1, bytes - 1));
        let dims = view.lengths().iter().zip(view.descriptor().strides());
        let non_broadcast_dims = dims.filter(|&(&length, &stride)| length > 1 && stride != 0);
        terms.extend(
            non_broadcast_dims
                .map(|(&length, stride)| (stride.unsigned_abs() * bytes, length as u64 - 1)),
        );
    }
    terms.sort_unstable();
    terms.dedup_by(
        |&mut (stride, max_count), (smaller_stride, smaller_max_count)| {
            let can_merge =
                stride % *smaller_stride == 0 && stride / *smaller_stride <= *smaller_max_count + 1;
            if can_merge {
                *smaller_max_count += stride / *smaller_stride * max_count;
            }
            can_merge
        },
    );
    terms
}

/// Whether some choice of counts makes `terms` sum to `target`. Also true once `remaining_steps` is 0.
fn has_solution(terms: &[Term], target: u64, remaining_steps: &mut u32) -> bool {
    let Some((&(stride, max_count), smaller_terms)) = terms.split_last() else {
        return target == 0;
    };
    let max_remainder = smaller_terms
        .iter()
        .map(|(stride, max_count)| stride * max_count)
        .sum();
    (target.saturating_sub(max_remainder).div_ceil(stride)..=max_count.min(target / stride)).any(
        |count| {
            *remaining_steps -= 1;
            *remaining_steps == 0
                || has_solution(smaller_terms, target - count * stride, remaining_steps)
        },
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::DType;
    use crate::descriptor::DynDescriptor;

    #[test]
    fn overlap_check_matches_byte_enumeration() {
        let (memory, mut rng) = ([0_u64; 256], fastrand::Rng::with_seed(0));
        let collect_bytes = |view: &View<'_>| -> BTreeSet<_> {
            let size = view.dtype().bytes() as i64;
            view.descriptor()
                .offsets()
                .flat_map(|offset| offset * size..(offset + 1) * size)
                .collect()
        };
        let mut outcome_counts = [0; 2];
        for _ in 0..20_000 {
            let [a, b] = [(); 2].map(|()| {
                let dtype = rng.choice([DType::U8, DType::F16, DType::F32]).unwrap();
                let [lengths, strides] =
                    [1..5, -12..13].map(|range| [(); 3].map(|()| rng.i64(range.clone())));
                let layout = DynDescriptor::strided(&lengths, &strides).unwrap();
                let layout = layout
                    .with_offset(rng.i64(600..640) / dtype.bytes() as i64)
                    .unwrap();
                View::from_bytes(bytemuck::cast_slice(&memory), dtype, layout).unwrap()
            });
            let is_allowed =
                is_same_view(&a, &b) || collect_bytes(&a).is_disjoint(&collect_bytes(&b));
            assert_eq!(
                check_same_or_disjoint("x", &a, &b).is_ok(),
                is_allowed,
                "{a:?} and {b:?}"
            );
            outcome_counts[usize::from(is_allowed)] += 1;
        }
        assert!(
            outcome_counts.iter().all(|&count| count > 1000),
            "{outcome_counts:?}"
        );
    }
}

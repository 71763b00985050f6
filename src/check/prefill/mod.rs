//! Checks of paged attention: a `Case` generates a `Fixture`, whose results are compared with `reference`.

mod capacity;
mod case;
mod cases;
mod device_plan;
mod fixture;
mod host_batch;
mod indices;
mod invalid_tables;
mod option_tensors;
mod options;
mod reference;
mod verify;

pub use case::{Case, InputDistribution, PagePlacement, TableFormat};
pub(super) use cases::large_offsets::list_checks as list_large_offset_checks;
pub use fixture::Fixture;
pub use indices::{BatchIndices, IndexTensors};
pub use option_tensors::{MaskPattern, ScaleGranularity};
pub use verify::Verification;

use super::{Check, DeviceClass, Layout, Outcome};
use crate::{Result, Stream};

pub(super) fn list_checks(
    device_class: DeviceClass,
    seed: u64,
    random_case_count: u32,
) -> impl Iterator<Item = Check> {
    let named_cases = cases::list_cases(device_class)
        .into_iter()
        .map(|(name, case)| (name.to_owned(), Case { seed, ..case }));
    let random_cases = (0..random_case_count.into()).map(|index| {
        let seed = seed.wrapping_add(index);
        (
            format!("random/{seed}"),
            cases::random::sample_case(device_class, seed),
        )
    });
    let mut prefill_cases: Vec<_> = named_cases.chain(random_cases).collect();
    if device_class == DeviceClass::Gpu {
        let converted_cases: Vec<_> = prefill_cases
            .iter()
            .filter_map(|(name, case)| {
                Some((
                    format!("decode/{name}"),
                    cases::decode::convert_to_decode(case)?,
                ))
            })
            .collect();
        let decode_cases = cases::decode::list_cases()
            .into_iter()
            .map(|(name, case)| (name.to_owned(), Case { seed, ..case }));
        prefill_cases.extend(decode_cases.chain(converted_cases));
    }
    prefill_cases
        .into_iter()
        .map(|(name, case)| Check::prefill(name, case))
        .chain(invalid_tables::list_checks(seed))
        .chain(capacity::list_checks(device_class, seed))
        .chain(device_plan::list_checks(
            device_class,
            seed,
            random_case_count,
        ))
}

impl Check {
    /// Checks that `case` matches the reference, writes nothing out of bounds, and is bitwise reproducible.
    /// With [`PagePlacement::Explicit`], the second run uses a pool with no unused pages.
    pub fn prefill(name: impl Into<String>, case: Case) -> Self {
        Self::new(name, move |stream| {
            Ok(match check_prefill(stream, &case)? {
                Outcome::Failed(failure) => Outcome::Failed(format!("{failure}\n{case}")),
                outcome => outcome,
            })
        })
    }
}

fn check_prefill(stream: &Stream, case: &Case) -> Result<Outcome> {
    let run_case = |case| -> Result<_> {
        let mut fixture = Fixture::new(stream, case)?;
        let mut plan = fixture.create_plan(&fixture.upload_indices(fixture.indices())?)?;
        fixture.run(&mut plan)?;
        Ok((fixture, plan))
    };
    let (mut fixture, mut plan) = run_case(case)?;
    let verification = fixture.verify()?;
    if let Some(failure) = verification.failure {
        return Ok(Outcome::Failed(failure));
    }
    for sequence in (0..case.sequences.len()).filter(|_| case.batch_invariant) {
        if !fixture.is_batch_invariant(sequence)? {
            return Ok(Outcome::Failed(format!(
                "the results of sequence {sequence} differ bitwise in a batch of one"
            )));
        }
    }
    let (second_hash, description) = if let PagePlacement::Explicit(..) = case.page_placement {
        let mut small_pool_case = Case {
            page_placement: PagePlacement::Shuffled,
            ..case.clone()
        };
        small_pool_case.layouts[1..3].fill(Layout::Packed);
        (
            run_case(&small_pool_case)?.0.hash_results()?,
            "a small pool with the same pages",
        )
    } else {
        fixture.poison_outputs()?;
        fixture.run(&mut plan)?;
        (fixture.hash_results()?, "a second run of the plan")
    };
    Ok(match second_hash == verification.result_hash {
        true => Outcome::Passed(verification.comparison.to_string()),
        false => Outcome::Failed(format!("the results of {description} differ bitwise")),
    })
}

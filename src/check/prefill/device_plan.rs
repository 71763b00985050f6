//! The one-shot call with index tensors on the device, where a kernel validates and plans the batch.

use fastrand::Rng;

use super::cases::random;
use super::invalid_tables::corrupt_random_entry;
use crate::check::{
    BatchIndices, Case, Check, DeviceClass, Fixture, InputDistribution, MaskPattern, Outcome,
    TableFormat, lock_error_record,
};
use crate::kv_cache::errors;
use crate::{Error, Result, Stream, abi, check_errors};

pub(super) fn list_checks(
    device_class: DeviceClass,
    seed: u64,
    random_case_count: u32,
) -> Vec<Check> {
    let named_cases =
        list_cases(device_class).map(|(name, case)| (name.to_string(), Case { seed, ..case }));
    let seeds = (0..random_case_count
        .div_ceil(device_class.select_size(1, 4))
        .into())
        .map(|index| !seed.wrapping_add(index));
    let random_cases = seeds.map(|seed| {
        (
            format!("random-{}", !seed),
            random::sample_case(device_class, seed),
        )
    });
    let valid_checks = named_cases
        .into_iter()
        .chain(random_cases)
        .map(|(name, case)| {
            let case = Case {
                tables_on_device: true,
                ..case
            };
            Check::new(format!("resident/{name}"), move |stream| {
                Ok(match check_valid_table(stream, &case)? {
                    Outcome::Failed(failure) => Outcome::Failed(format!("{failure}\n{case}")),
                    outcome => outcome,
                })
            })
        });
    let formats = [
        ("csr", TableFormat::Csr, 4, None, 20),
        ("blocks", TableFormat::Blocks, 4, None, 20),
        ("ragged", TableFormat::Ragged, 1, None, 20),
        ("masked", TableFormat::Csr, 4, Some(MaskPattern::Random), 20),
        ("split", TableFormat::Csr, 256, None, 4200),
    ];
    let corrupt_checks = formats.map(|(name, table_format, page_size, mask, max_kv_len)| {
        let case = Case {
            table_format,
            page_size,
            mask,
            distribution: InputDistribution::Repeating,
            batch_invariant: true,
            tables_on_device: true,
            padding_token_count: 1,
            seed,
            ..make_case(&[(2, max_kv_len), (3, 7), (1, 5)])
        };
        Check::new(format!("resident/corrupt-{name}"), move |stream| {
            check_corrupt_tables(stream, &case, device_class.select_size(200, 16))
        })
    });
    valid_checks.chain(corrupt_checks).collect()
}

fn make_case(sequences: &[(usize, usize)]) -> Case {
    Case {
        heads: (2, 1),
        head_dims: (16, 16),
        ..Case::new(sequences)
    }
}

fn list_cases(device_class: DeviceClass) -> [(&'static str, Case); 8] {
    let long_kv_len = device_class.select_size(70_000, 9000);
    // More sequences than the planner's workgroup processes in one iteration.
    let many_sequences = (0..device_class.select_size(5000, 1100)).map(|index| {
        match index % device_class.select_size(2, 20) {
            0 => (1 + index % 7, 9 + index % 50),
            _ => (0, index % 3),
        }
    });
    let many_sequences: Vec<_> = many_sequences.collect();
    let one_long_sequence = make_case(&[(1, 40), (3, long_kv_len), (0, 5), (9, 0), (70, 300)]);
    [
        (
            "no-sequences",
            Case {
                padding_token_count: 3,
                ..make_case(&[])
            },
        ),
        ("no-keys", make_case(&[(4, 0)])),
        ("many-sequences", make_case(&many_sequences)),
        (
            "many-masks",
            Case {
                mask: Some(MaskPattern::Random),
                table_format: TableFormat::Blocks,
                ..make_case(&many_sequences)
            },
        ),
        (
            "split",
            Case {
                page_size: 1,
                ..one_long_sequence.clone()
            },
        ),
        (
            "split-with-kept-tokens",
            Case {
                window: (Some(3000), None),
                kept_tokens: 70,
                ..one_long_sequence.clone()
            },
        ),
        (
            "batch-invariant",
            Case {
                batch_invariant: true,
                ..one_long_sequence
            },
        ),
        (
            "two-passes",
            Case {
                heads: (16, 16),
                ..make_case(&[(1, 9); 4].repeat(device_class.select_size(50, 1)))
            },
        ),
    ]
}

/// The results must match the reference, and be bitwise equal for strided index tensors on the host or
/// the device. With `batch_invariant`, they must also be bitwise equal to those of a host plan.
fn check_valid_table(stream: &Stream, case: &Case) -> Result<Outcome> {
    let _error_record_lock = lock_error_record();
    let mut fixture = Fixture::new(stream, case)?;
    let tables = fixture.upload_indices(fixture.indices())?;
    fixture.run_one_shot(&tables)?;
    let verification = fixture.verify()?;
    if let Some(failure) = verification.failure {
        return Ok(Outcome::Failed(failure));
    }
    if case.batch_invariant {
        fixture.run(&mut fixture.create_plan(&tables)?)?;
        if fixture.hash_results()? != verification.result_hash {
            return Ok(Outcome::Failed(
                "the results of a host plan differ bitwise".into(),
            ));
        }
    }
    fixture.poison_outputs()?;
    fixture.run_one_shot(&tables.into_strided(&mut Rng::with_seed(case.seed))?)?;
    check_errors(stream.device())?;
    Ok(match fixture.hash_results()? == verification.result_hash {
        true => Outcome::Passed(verification.comparison.to_string()),
        false => Outcome::Failed("the results with strided index tensors differ bitwise".into()),
    })
}

/// Corrupts random entries, and compares the device's error with that of the host's validation.
fn check_corrupt_tables(stream: &Stream, case: &Case, trial_count: usize) -> Result<Outcome> {
    let _error_record_lock = lock_error_record();
    let (rng, mut reported_count) = (&mut Rng::with_seed(case.seed), 0);
    for has_i64_indices in [false, true] {
        let case = Case {
            has_i64_indices,
            ..case.clone()
        };
        let mut fixture = Fixture::new(stream, &case)?;
        let valid_tables = fixture.upload_indices(fixture.indices())?;
        for _ in 0..trial_count / 2 {
            let mut indices = fixture.indices().clone();
            (0..rng.u8(1..=2)).for_each(|_| {
                corrupt_random_entry(rng, &mut indices, case.table_format, has_i64_indices)
            });
            // Overwrites the NaN rows of the previous trial.
            fixture.run_one_shot(&valid_tables)?;
            let tables = fixture.upload_indices(&indices)?;
            let launch_error = fixture.run_one_shot(&tables).err();
            let error = launch_error.clone().or(check_errors(stream.device()).err());
            reported_count += usize::from(error.is_some());
            let expected = fixture.create_plan(&tables).err();
            let expected = match stream.device().is_cpu() {
                true => expected,
                false => expected.map(|error| convert_to_device_error(error, &case, &indices)),
            };
            let failure = if error != expected {
                Some(format!(
                    "the device reported {error:?}, expected {expected:?}"
                ))
            } else if launch_error.is_none() {
                find_wrong_nan_row(&fixture, &case, &indices, error.is_some())?
            } else {
                None
            };
            if let Some(failure) = failure.or(fixture.find_out_of_bounds_write()?) {
                return Ok(Outcome::Failed(format!("{failure}\n{indices:?}")));
            }
        }
    }
    Ok(Outcome::Passed(format!(
        "{reported_count} of {trial_count} rejected, with the same errors as on the host"
    )))
}

/// The error that a GPU must report for a table that the host rejected with `host_error`. They are equal,
/// except for the sizes of `q` and the mask, which the host checks after the whole table.
fn convert_to_device_error(host_error: Error, case: &Case, indices: &BatchIndices) -> Error {
    let (qo_indptr, token_count) = (&indices.qo_indptr, case.count_tokens() as i64);
    let host_sequence = match host_error {
        Error::Sequence { sequence, .. } | Error::PageId { sequence, .. } => sequence,
        _ => usize::MAX,
    };
    let overflowing_sequence = qo_indptr[1..].iter().position(|&end| end > token_count);
    match (overflowing_sequence, host_error) {
        (Some(sequence), _) if sequence <= host_sequence && qo_indptr[0] == 0 => {
            let values = [qo_indptr[sequence + 1], token_count, 0];
            errors::make_table_error(abi::HIPTILE_FAULT_TOKENS, sequence, values)
        }
        (
            _,
            Error::Shape {
                name: "mask",
                lengths,
                expected,
            },
        ) => Error::Argument {
            name: "mask",
            value: format!("{} elements long", lengths[0]),
            expected: expected.trim_end_matches(" elements").into(),
        },
        (_, host_error) => host_error,
    }
}

/// A token's rows must be all NaN if its sequence is invalid, and otherwise contain no NaN.
fn find_wrong_nan_row(
    fixture: &Fixture,
    case: &Case,
    indices: &BatchIndices,
    has_error: bool,
) -> Result<Option<String>> {
    let mut expected = vec![Some(false); case.count_tokens()];
    let mut next_token = 0;
    for (sequence, token_range) in indices.qo_indptr.windows(2).enumerate() {
        if token_range[0] != next_token as i64
            || !(token_range[0]..=case.count_tokens() as i64).contains(&token_range[1])
        {
            expected[next_token..].fill(Some(true));
            break;
        }
        let single_sequence = BatchIndices {
            masks: None,
            ..indices.select_sequence(sequence)
        };
        let is_rejected = fixture
            .create_plan(&fixture.upload_indices(&single_sequence)?)
            .is_err();
        expected[next_token..token_range[1] as usize].fill(Some(is_rejected));
        next_token = token_range[1] as usize;
    }
    if has_error && case.mask.is_some() {
        // A corrupt length shifts the mask of every later sequence, so a valid sequence may be NaN too.
        expected
            .iter_mut()
            .for_each(|is_nan| *is_nan = is_nan.filter(|&is_nan| is_nan));
    }
    for (token, expected) in expected.into_iter().enumerate() {
        let values = fixture.read_token_results(token)?;
        let is_nan = expected.unwrap_or(values[0].is_nan());
        if values.iter().any(|value| value.is_nan() != is_nan) {
            let expectation = if is_nan { "should" } else { "should not" };
            return Ok(Some(format!("token {token} {expectation} be NaN")));
        }
    }
    Ok(None)
}

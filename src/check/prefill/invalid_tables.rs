//! Invalid page tables, which must be rejected before any page is accessed.

use fastrand::Rng;

use crate::check::{BatchIndices, Case, Check, Fixture, Outcome, TableFormat};
use crate::{Error, Result, Stream};

pub(super) fn list_checks(seed: u64) -> impl Iterator<Item = Check> {
    // Each corrupts sequence 1, which owns `kv_indices[2..5]`. The pool has 6 pages.
    let corruptions: [(_, fn(&mut BatchIndices)); 6] = [
        ("refuse/last-page-of-17", |indices| {
            indices.kv_last_page_len[1] = 17
        }),
        ("refuse/last-page-of-minus-1", |indices| {
            indices.kv_last_page_len[1] = -1
        }),
        ("refuse/page-id-minus-1", |indices| {
            indices.kv_indices[3] = -1
        }),
        ("refuse/page-id-out-of-range", |indices| {
            indices.kv_indices[4] = 6
        }),
        ("refuse/kv-indptr-decreases", |indices| {
            indices.kv_indptr[2] = 1
        }),
        ("refuse/qo-indptr-decreases", |indices| {
            indices.qo_indptr[2] = 1
        }),
    ];
    let named_checks = corruptions.into_iter().map(|(name, corrupt)| {
        Check::new(name, move |stream| {
            let fixture = Fixture::new(stream, &Case::new(&[(2, 20), (3, 40), (1, 5)]))?;
            let mut indices = fixture.indices().clone();
            corrupt(&mut indices);
            match fixture.create_plan(&fixture.upload_indices(&indices)?) {
                Err(
                    error @ (Error::Sequence { sequence: 1, .. }
                    | Error::PageId { sequence: 1, .. }),
                ) => Ok(Outcome::Passed(error.to_string())),
                Err(error) => Err(error),
                Ok(_) => Ok(Outcome::Failed("the table was accepted".into())),
            }
        })
    });
    let formats = [
        ("csr", TableFormat::Csr, 4),
        ("blocks", TableFormat::Blocks, 4),
        ("ragged", TableFormat::Ragged, 1),
    ];
    named_checks.chain(formats.map(|(name, table_format, page_size)| {
        let case = Case {
            table_format,
            page_size,
            heads: (2, 1),
            head_dims: (16, 16),
            seed,
            ..Case::new(&[(2, 20), (3, 7), (1, 5)])
        };
        Check::new(format!("refuse/corrupt-{name}"), move |stream| {
            check_corrupt_tables(stream, &case)
        })
    }))
}

/// Corrupts random entries. A table with an out-of-bounds entry must be rejected. One that stays in
/// bounds may run, but must not write outside `out` and `lse`.
fn check_corrupt_tables(stream: &Stream, case: &Case) -> Result<Outcome> {
    const TRIAL_COUNT: usize = 200;
    let (rng, mut rejected_count) = (&mut Rng::with_seed(case.seed), 0);
    for has_i64_indices in [false, true] {
        let mut fixture = Fixture::new(
            stream,
            &Case {
                has_i64_indices,
                ..case.clone()
            },
        )?;
        for _ in 0..TRIAL_COUNT / 2 {
            let mut indices = fixture.indices().clone();
            (0..rng.u8(1..=2)).for_each(|_| {
                corrupt_random_entry(rng, &mut indices, case.table_format, has_i64_indices)
            });
            let result = fixture
                .create_plan(&fixture.upload_indices(&indices)?)
                .and_then(|mut plan| fixture.run(&mut plan));
            let failure = match result {
                Ok(()) if !is_in_bounds(case, &indices) => {
                    Some("an invalid table was accepted".into())
                }
                Ok(()) => fixture.find_out_of_bounds_write()?,
                Err(
                    Error::Sequence { .. }
                    | Error::PageId { .. }
                    | Error::Shape { .. }
                    | Error::Limit { .. },
                ) => {
                    rejected_count += 1;
                    None
                }
                Err(error) => Some(error.to_string()),
            };
            if let Some(failure) = failure {
                return Ok(Outcome::Failed(format!("{failure}\n{indices:?}")));
            }
        }
    }
    Ok(Outcome::Passed(format!(
        "{rejected_count} of {TRIAL_COUNT} rejected; the others stayed in bounds"
    )))
}

pub(super) fn corrupt_random_entry(
    rng: &mut Rng,
    indices: &mut BatchIndices,
    table_format: TableFormat,
    has_i64_indices: bool,
) {
    let entries = match (table_format, rng.u8(..4)) {
        (_, 0) => &mut indices.qo_indptr,
        (TableFormat::Blocks, 1) => &mut indices.seq_lens,
        (TableFormat::Ragged, _) | (TableFormat::Csr, 1) => &mut indices.kv_indptr,
        (TableFormat::Csr, 2) => &mut indices.kv_last_page_len,
        _ => &mut indices.kv_indices,
    };
    let index = rng.usize(..entries.len());
    let deltas = [
        1,
        -1,
        rng.i64(-40..40),
        1 << rng.u8(..64),
        1 << 31,
        1 << 32,
        i64::MAX - 9,
        rng.i64(..),
    ];
    let value = entries[index].wrapping_add(deltas[rng.usize(..deltas.len())]);
    entries[index] = if has_i64_indices {
        value
    } else {
        (value as i32).into()
    };
}

/// Whether every query and attended key is within the case's tensors. The pool has no unused pages.
fn is_in_bounds(case: &Case, indices: &BatchIndices) -> bool {
    let pool_page_count: usize = case
        .sequences
        .iter()
        .map(|lengths| lengths.1.div_ceil(case.page_size))
        .sum();
    let is_monotonic_within = |indptr: &[i64], max_offset: usize| {
        indptr.is_sorted() && indptr[0] >= 0 && indptr[indptr.len() - 1] <= max_offset as i64
    };
    let has_valid_pages = |sequence: usize| {
        let (indptr, page_size) = (&indices.kv_indptr[sequence..][..2], case.page_size as i64);
        let mut page_ids = &indices.kv_indices[indptr[0] as usize..indptr[1] as usize];
        let kv_len = indices.seq_lens[sequence];
        match case.table_format {
            TableFormat::Blocks if !(0..=page_ids.len() as i64 * page_size).contains(&kv_len) => {
                return false;
            }
            TableFormat::Blocks => {
                page_ids = &page_ids[..(kv_len as usize).div_ceil(case.page_size)]
            }
            _ if !page_ids.is_empty()
                && !(1..=page_size).contains(&indices.kv_last_page_len[sequence]) =>
            {
                return false;
            }
            _ => {}
        }
        page_ids
            .iter()
            .all(|id| (0..pool_page_count as i64).contains(id))
    };
    let mut sequences_with_queries = (0..case.sequences.len())
        .filter(|&index| indices.qo_indptr[index] != indices.qo_indptr[index + 1]);
    is_monotonic_within(&indices.qo_indptr, case.count_tokens())
        && sequences_with_queries.all(|sequence| {
            is_monotonic_within(&indices.kv_indptr[sequence..][..2], pool_page_count)
                && has_valid_pages(sequence)
        })
}

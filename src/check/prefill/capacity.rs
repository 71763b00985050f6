//! Plans with a `Capacity`: a batch within it reuses the initial workspace, and a larger one is rejected.

use crate::check::{
    BatchIndices, Case, Check, DeviceClass, Fixture, MaskPattern, Outcome, TableFormat,
};
use crate::{Capacity, Error, PrefillPlan, Result, Stream};

pub(super) fn list_checks(device_class: DeviceClass, seed: u64) -> impl Iterator<Item = Check> {
    let make_case = |sequences: &[(usize, usize)]| Case {
        heads: (4, 1),
        head_dims: (16, 16),
        seed,
        ..Case::new(sequences)
    };
    let ragged_case = make_case(&[(1, 40), (3, 9000), (0, 5), (70, 300)]);
    // More rows share the prefix than the workspace has partial-result rows for.
    let many_sequences = make_case(&vec![(25, 560); device_class.select_size(1000, 30)]);
    let cases = [
        ("split", ragged_case.clone()),
        (
            "masked",
            Case {
                mask: Some(MaskPattern::Random),
                ..ragged_case.clone()
            },
        ),
        (
            "batch-invariant",
            Case {
                batch_invariant: true,
                table_format: TableFormat::Blocks,
                ..ragged_case
            },
        ),
        (
            "prefix",
            Case {
                shared_page_count: 33,
                ..make_case(&[(2, 600); 5])
            },
        ),
        (
            "prefix-exceeds-partial-rows",
            Case {
                shared_page_count: 33,
                ..many_sequences
            },
        ),
    ];
    cases.into_iter().map(|(name, case)| {
        Check::new(format!("capacity/{name}"), move |stream| {
            check_capacity(stream, &case)
        })
    })
}

fn check_capacity(stream: &Stream, case: &Case) -> Result<Outcome> {
    let mut fixture = Fixture::new(stream, case)?;
    let sequences_with_queries = case.sequences.iter().filter(|lengths| lengths.0 > 0);
    let exact_capacity = Capacity {
        tokens: case.count_tokens() as u64,
        sequences: case.sequences.len() as u64,
        pages: sequences_with_queries
            .map(|lengths| lengths.1.div_ceil(case.page_size) as u64)
            .sum(),
    };
    let first_sequence_tables = fixture.upload_indices(&fixture.indices().select_sequence(0))?;
    let create_plan = |capacity| {
        let options = fixture
            .get_plan_options(&first_sequence_tables)
            .capacity(capacity);
        PrefillPlan::new(
            &fixture.view_qkv()?,
            first_sequence_tables.qo_indptr(),
            &first_sequence_tables.page_table(),
            &options,
        )
    };
    let update_plan = |plan: &mut PrefillPlan, indices: &BatchIndices| {
        let tables = fixture.upload_indices(indices)?;
        plan.update_masked(tables.qo_indptr(), &tables.page_table(), tables.mask())
    };
    for insufficient in [
        Capacity {
            tokens: exact_capacity.tokens - 1,
            ..exact_capacity
        },
        Capacity {
            sequences: exact_capacity.sequences - 1,
            ..exact_capacity
        },
        Capacity {
            pages: exact_capacity.pages - 1,
            ..exact_capacity
        },
    ] {
        match update_plan(&mut create_plan(insufficient)?, fixture.indices()) {
            Err(Error::Argument {
                name: "capacity", ..
            }) => {}
            other => {
                return Ok(Outcome::Failed(format!(
                    "{insufficient:?} returned {other:?}, expected a capacity error"
                )));
            }
        }
    }

    let mut plan = create_plan(exact_capacity)?;
    let get_workspace = |plan: &PrefillPlan| (plan.get_workspace_address(), plan.workspace_bytes());
    let initial_workspace = get_workspace(&plan);
    update_plan(&mut plan, fixture.indices())?;
    let updated_workspace = get_workspace(&plan);
    if !stream.device().is_cpu() && updated_workspace != initial_workspace {
        return Ok(Outcome::Failed(format!(
            "the update changed the workspace's (address, bytes) from {initial_workspace:?} to {updated_workspace:?}"
        )));
    }
    fixture.run(&mut plan)?;
    let verification = fixture.verify()?;
    Ok(match verification.failure {
        Some(failure) => Outcome::Failed(failure),
        None => Outcome::Passed(verification.comparison.to_string()),
    })
}

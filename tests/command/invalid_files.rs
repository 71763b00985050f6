//! `hiptile prefill` with invalid case files and unwritable output paths.

use std::collections::BTreeSet;
use std::fs;

use hiptile::Backend;
use rstest::rstest;
use safetensors::Dtype;

use crate::case_files::{CaseContents, CaseDirectory, create_tiny_case, read_real_layer};
use crate::{run_command, run_hiptile};

#[rstest]
#[case::empty(Vec::new(), "only 0 bytes")]
#[case::text(b"version https://git-lfs".to_vec(), "not a safetensors file")]
#[case::truncated_header(read_real_layer()[..100].to_vec(), "ends inside its header")]
#[case::truncated_data(read_real_layer()[..400_000].to_vec(), "truncated")]
#[case::appended([read_real_layer(), vec![0]].concat(), "bytes appended")]
#[case::invalid_json([&read_real_layer()[..8], b"?", &read_real_layer()[9..]].concat(), "header is invalid")]
#[case::no_q(CaseContents::edit_real_layer(|file| drop(file.remove_indices("q"))), "no tensor `q`")]
#[case::no_table(CaseContents::edit_real_layer(|file| drop(file.remove_indices("kv_indptr"))), "no page table")]
#[case::no_last_page(CaseContents::edit_real_layer(|file| drop(file.remove_indices("kv_last_page_len"))), "kv_last_page_len")]
#[case::two_tables(CaseContents::edit_real_layer(|file| file.insert_indices("seq_lens", &[1], &[1])), "[\"seq_lens\"]")]
#[case::unknown_tensor(CaseContents::edit_real_layer(|file| file.insert_indices("bias", &[9], &[0; 9])), "[\"bias\"]")]
#[case::integer_sinks(CaseContents::edit_real_layer(|file| file.insert_indices("sinks", &[9], &[0; 9])), "`sinks` is i64")]
#[case::two_scales(CaseContents::edit_real_layer(|file| { file.insert_constant("k_scale", &[], 2.0); file.set_metadata("k_scale", "2") }), "`k_scale` is given both")]
#[case::unknown_option(CaseContents::edit_real_layer(|file| file.set_metadata("sm_scale", "3")), "\"sm_scale\" is \"3\"")]
#[case::transposed_layout(CaseContents::edit_real_layer(|file| file.set_metadata("kv_format", "HND")), "\"kv_format\" is \"HND\"")]
#[case::unsupported_dtype(CaseContents::edit_real_layer(|file| file.tensor_mut("q").0 = Dtype::U16), "`q` is U16")]
#[case::mixed_types(CaseContents::edit_real_layer(|file| file.tensor_mut("v_cache").0 = Dtype::F16), "`v_cache` is f16")]
#[case::invalid_page_id(CaseContents::edit_real_layer(|file| file.tensor_mut("kv_indices").2[0] = 30), "sequence 0: its page 0 has id 30")]
#[case::transposed_lse(CaseContents::edit_real_layer(|file| file.tensor_mut("expected_lse").1.reverse()), "shape [9, 118]")]
fn an_invalid_file_is_rejected_with_the_reason_and_nothing_is_written(
    #[case] case: Vec<u8>,
    #[case] expected_message: &str,
) {
    let directory = CaseDirectory::new(&case);
    let output = directory.run_prefill(Backend::Cpu, &["-o", "out"]);
    output.assert_failure(1, expected_message);
    assert!(output.stderr.starts_with("error: case: "), "{output:#?}");
    assert_eq!(directory.read_file("out"), b"old");
}

#[rstest]
#[case("./case", "it is the case file")]
#[case(".", "not a regular file")]
#[case("missing/out", "cannot create a file in")]
fn an_invalid_output_path_is_rejected(#[case] path: &str, #[case] expected_message: &str) {
    let directory = CaseDirectory::new(&read_real_layer());
    directory
        .run_prefill(Backend::Cpu, &["-o", path])
        .assert_failure(1, expected_message);
    assert!(directory.read_file("case") == read_real_layer());
}

#[test]
fn a_partial_write_preserves_the_existing_file() {
    let directory = CaseDirectory::new(&read_real_layer());
    let mut size_limited_command = std::process::Command::new("sh");
    let script = "trap '' XFSZ; ulimit -f 20; exec \"$0\" prefill case --device cpu -o out";
    size_limited_command
        .args(["-c", script, env!("CARGO_BIN_EXE_hiptile")])
        .current_dir(&directory.0);
    run_command(&mut size_limited_command).assert_failure(1, "error: out: File too large");
    assert_eq!(
        (
            directory.read_file("out"),
            fs::read_dir(&directory.0).unwrap().count()
        ),
        (b"old".to_vec(), 2)
    );
}

#[rstest]
#[case("no-such-file", "No such file")]
#[case(".", "not a regular file")]
fn a_case_path_that_is_not_a_regular_file_is_rejected(
    #[case] path: &str,
    #[case] expected_message: &str,
) {
    run_hiptile(&["prefill", path, "--device", "cpu"]).assert_failure(1, expected_message);
}

/// `HIPTILE_MUTATIONS` sets the number of files, for a longer run.
#[test]
fn a_mutated_file_runs_or_is_rejected_but_never_crashes() {
    const BOUNDARY_VALUES: [&str; 8] = [
        "0",
        "1",
        "3",
        "8",
        "-1",
        "4294967296",
        "9223372036854775807",
        "18446744073709551615",
    ];
    let mutation_count = std::env::var("HIPTILE_MUTATIONS")
        .map_or(200, |mutation_count| mutation_count.parse().unwrap());
    let with_options = create_tiny_case(|file| {
        file.set_metadata("window", "1,0");
        file.insert_indices("kv_indices", &[3], &[2, 0, 1]);
        file.insert_constant("k_scale", &[3, 1], 0.5);
        file.insert_constant("expected_lse", &[3, 1], 4.0);
        file.insert_constant("expected_out", &[3, 1, 8], 1.0);
    });
    let (originals, mut distinct_errors) = ([read_real_layer(), with_options], BTreeSet::new());
    for seed in 0..mutation_count {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let original = &originals[seed as usize % 2];
        let (header, data) =
            original[8..].split_at(bytemuck::pod_read_unaligned::<u64>(&original[..8]) as usize);
        let (mut header, mut data) = (header.to_vec(), data.to_vec());
        let (offset, number) = (
            rng.usize(..header.len()),
            BOUNDARY_VALUES[rng.usize(..BOUNDARY_VALUES.len())],
        );
        let digit_offset = (offset..header.len())
            .find(|&offset| header[offset].is_ascii_digit())
            .unwrap_or(offset);
        let mut contents = CaseContents::parse(original);
        let (_, shape, bytes) = rng.choice(contents.tensors.values_mut()).unwrap();
        let mutation_kind = rng.u8(..8);
        match mutation_kind {
            0 => header[offset] = rng.u8(..),
            1 => drop(header.splice(digit_offset..=digit_offset, number.bytes())),
            2 => data.truncate(rng.usize(..data.len())),
            // The remaining mutations keep the safetensors container valid, to exercise tensor validation.
            3 => rng.shuffle(shape),
            4 => shape.insert(rng.usize(..=shape.len()), 1),
            5 => {
                let dim = rng.usize(..shape.len());
                (shape[dim], *bytes) = (0, Vec::new());
                let other_dim = rng.usize(..shape.len());
                shape[other_dim] *= 1 << rng.u8(..50);
            }
            _ => *rng.choice(bytes.iter_mut()).unwrap() = rng.u8(..),
        }
        let case = match mutation_kind {
            ..3 => [&(header.len() as u64).to_le_bytes(), &header[..], &data].concat(),
            _ => CaseContents::edit_real_layer(|file| *file = contents),
        };
        let output = CaseDirectory::new(&case).run_prefill(Backend::Cpu, &["-o", "out"]);
        let is_rejected = output.exit_code == Some(1) && output.stderr.starts_with("error: ");
        assert!(
            output.exit_code == Some(0) || is_rejected,
            "seed {seed}: {output:#?}"
        );
        distinct_errors.insert(output.stderr.replace(|c: char| !c.is_alphabetic(), ""));
    }
    assert!(
        distinct_errors.len() > 20,
        "too few distinct errors: {distinct_errors:#?}"
    );
}

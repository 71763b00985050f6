//! `hiptile prefill` on the real layer and on modified copies of it.

use hiptile::Backend;
use rstest::rstest;
use safetensors::Dtype;

use crate::case_files::{CaseContents, CaseDirectory, create_tiny_case, read_real_layer};
use crate::{create_command, run_command};

/// Runs `case` on the CPU, asserts that it matches its expected tensors, and returns the output file.
fn compute_cpu_output(case: &[u8], args: &[&str]) -> Vec<u8> {
    let directory = CaseDirectory::new(case);
    directory
        .run_prefill(Backend::Cpu, &[&["-o", "out"], args].concat())
        .assert_success();
    directory.read_file("out")
}

on_every_backend! {
    fn the_real_layer_is_within_tolerance_and_is_written(backend: Backend) {
        let directory = CaseDirectory::new(&read_real_layer());
        let report = directory.run_prefill(backend, &["-o", "out"]).assert_success();
        assert!(report.contains(&format!("device {backend}")) && report.ends_with(": ok\n"), "{report}");

        let mut written = CaseContents::parse(&directory.read_file("out"));
        let shapes: Vec<_> = written.tensors.iter().map(|(name, tensor)| (&**name, tensor.0, &*tensor.1)).collect();
        assert_eq!(shapes, [("lse", Dtype::F32, &[118, 9][..]), ("out", Dtype::BF16, &[118, 9, 64])]);
        let out: Vec<hiptile::bf16> = bytemuck::pod_collect_to_vec(&written.tensor_mut("out").2);
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&CaseContents::parse(&read_real_layer()).tensor_mut("expected_out").2);
        let error: f32 = out.iter().zip(&expected).map(|(actual, expected)| (actual.to_f32() - expected).powi(2)).sum();
        assert!(error.sqrt() < 4e-3 * expected.iter().map(|value| value * value).sum::<f32>().sqrt());
    }
}

#[rstest]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
#[case::rocm(Backend::Rocm)]
#[ignore = "needs an NVIDIA Hopper GPU"]
#[case::cuda(Backend::Cuda)]
fn an_f32_case_falls_back_to_the_cpu_only_with_device_auto(#[case] backend: Backend) {
    let directory = CaseDirectory::new(&CaseContents::edit_real_layer(|file| {
        for name in ["q", "k_cache", "v_cache"] {
            let (dtype, _, data) = file.tensor_mut(name);
            *dtype = Dtype::F32;
            *data = data
                .chunks(2)
                .flat_map(|bf16| [0, 0, bf16[0], bf16[1]])
                .collect();
        }
    }));
    directory
        .run_prefill(backend, &[])
        .assert_failure(1, "`q` is f32");
    let report = run_command(create_command(&["prefill", "case"]).current_dir(&directory.0))
        .assert_success();
    assert!(
        report.contains("cannot run this case") && report.contains("\ndevice cpu ("),
        "{report}"
    );
    assert!(
        report.contains("(tolerance 1.0e-5)") && report.ends_with(": ok\n"),
        "{report}"
    );
}

#[test]
fn unaligned_tensors_give_the_same_bits() {
    let mut bytes = read_real_layer();
    let header_size = u64::from_le_bytes(bytes[..8].try_into().unwrap());
    bytes.insert(8 + header_size as usize, b' ');
    bytes[..8].copy_from_slice(&(header_size + 1).to_le_bytes());
    assert!(compute_cpu_output(&bytes, &[]) == compute_cpu_output(&read_real_layer(), &[]));
}

#[test]
fn a_block_table_gives_the_same_bits() {
    let blocks = CaseContents::edit_real_layer(|file| {
        let [indptr, ids, last_page_len] =
            ["kv_indptr", "kv_indices", "kv_last_page_len"].map(|name| file.remove_indices(name));
        let (mut table, mut lengths) = ([[-1; 30]; 3], [0; 3]);
        for (sequence, range) in indptr.windows(2).enumerate() {
            let ids = &ids[range[0] as usize..range[1] as usize];
            table[sequence]
                .iter_mut()
                .zip(ids)
                .for_each(|(entry, &id)| *entry = id.into());
            lengths[sequence] = (ids.len() as i64 - 1) * 16 + i64::from(last_page_len[sequence]);
        }
        file.insert_indices("block_table", &[3, 30], table.as_flattened());
        file.insert_indices("seq_lens", &[3], &lengths);
    });
    assert!(compute_cpu_output(&blocks, &[]) == compute_cpu_output(&read_real_layer(), &[]));
}

#[rstest]
#[case("causal", "false", "--causal=false", "--causal")]
#[case("scale", "-0.125", "--scale=-0.125", "--scale=0.125")]
#[case("window", "(3, None)", "--window=3,none", "--window=none,none")]
fn an_option_is_read_from_metadata_or_a_flag_and_the_flag_takes_precedence(
    #[case] key: &str,
    #[case] value: &str,
    #[case] equivalent_flag: &str,
    #[case] overriding_flag: &str,
) {
    let modified_case = CaseContents::edit_real_layer(|file| file.set_metadata(key, value));
    let written = [
        (&modified_case, &["-o", "out"][..]),
        (&read_real_layer(), &["-o", "out", equivalent_flag]),
    ]
    .map(|(case, args)| {
        let directory = CaseDirectory::new(case);
        directory
            .run_prefill(Backend::Cpu, args)
            .assert_failure(1, "`out` exceeds the tolerance");
        directory.read_file("out")
    });
    assert!(written[0] == written[1] && written[0] != b"old");
    assert!(
        compute_cpu_output(&modified_case, &[overriding_flag])
            == compute_cpu_output(&read_real_layer(), &[])
    );
}

#[rstest]
#[case("expected_out", 5 * 576 + 2 * 64 + 7, "sequence 0, token 5, head 2, dimension 7")]
#[case("expected_lse", 5 * 9 + 2, "`lse` exceeds the tolerance at sequence 0, token 5, head 2")]
fn one_wrong_value_fails_with_its_coordinate(
    #[case] name: &str,
    #[case] element_index: usize,
    #[case] expected_message: &str,
) {
    let case = CaseContents::edit_real_layer(|file| {
        file.tensor_mut(name).2[4 * element_index..][..4].copy_from_slice(&99f32.to_le_bytes())
    });
    CaseDirectory::new(&case)
        .run_prefill(Backend::Cpu, &[])
        .assert_failure(1, expected_message);
}

#[test]
fn unrelated_metadata_does_not_change_the_output() {
    let case = CaseContents::edit_real_layer(|file| {
        file.set_metadata("capture_date", "2025-01-31");
        file.set_metadata("properties", "true");
        file.set_metadata("kv_format", "NHD");
    });
    assert!(compute_cpu_output(&case, &[]) == compute_cpu_output(&read_real_layer(), &[]));
}

/// `q` and the caches are f32, so the tolerances are far below the rounding error of `dtype`.
#[rstest]
#[case::bf16(Dtype::BF16, 2f32.powi(-7))]
#[case::f16(Dtype::F16, 2f32.powi(-10))]
fn a_16_bit_expected_value_passes_unless_it_is_wrong(
    #[case] dtype: Dtype,
    #[case] epsilon: f32,
    #[values("out", "lse")] name: &str,
) {
    let run_with_factor = |factor: f32| {
        let case = CaseContents::edit_real_layer(|file| {
            for name in ["q", "k_cache", "v_cache"] {
                let (stored_dtype, _, data) = file.tensor_mut(name);
                *stored_dtype = Dtype::F32;
                *data = data
                    .chunks(2)
                    .flat_map(|bf16| [0, 0, bf16[0], bf16[1]])
                    .collect();
            }
            let (stored_dtype, _, data) = file.tensor_mut(&format!("expected_{name}"));
            let values: Vec<f32> = bytemuck::pod_collect_to_vec(data);
            let encode = |value: f32| match dtype {
                Dtype::BF16 => hiptile::bf16::from_f32(value * factor).to_le_bytes(),
                _ => hiptile::f16::from_f32(value * factor).to_le_bytes(),
            };
            (*stored_dtype, *data) = (dtype, values.into_iter().flat_map(encode).collect());
        });
        CaseDirectory::new(&case).run_prefill(Backend::Cpu, &[])
    };
    assert!(run_with_factor(1.0).assert_success().ends_with(": ok\n"));
    run_with_factor(1.0 + epsilon).assert_failure(1, &format!("`{name}` exceeds the tolerance"));
}

on_every_backend! {
    fn each_option_reaches_the_kernel(backend: Backend) {
        let (mean, ln) = (7.0 / 3.0, f32::ln);
        let mask = (Dtype::BOOL, vec![9], vec![1, 1, 1, 1, 1, 1, 0, 1, 1]);
        let with_metadata = |key, value| create_tiny_case(|file| file.set_metadata(key, value));
        let with_tensor = |name, shape, value| create_tiny_case(|file| file.insert_constant(name, shape, value));
        // (case file, flags, the last query's expected output value, its expected LSE).
        let cases: [(Vec<u8>, &[&str], f32, f32); 14] = [
            (create_tiny_case(|_| ()), &["--batch-invariant"], mean, 8.0 + ln(3.0)),
            (with_metadata("soft_cap", "0.5"), &[], mean, 0.5 + ln(3.0)),
            (with_metadata("soft_cap", "0.5"), &["--soft-cap", "1"], mean, 1.0 + ln(3.0)),
            (with_metadata("kept_tokens", "1"), &["--window", "0,0"], 2.5, 8.0 + ln(2.0)),
            (with_metadata("window", "0,0"), &["--kept-tokens", "1"], 2.5, 8.0 + ln(2.0)),
            (with_metadata("q_scale", "0.5"), &["--k-scale", "-0.5", "--v-scale", "3"], 7.0, ln(3.0) - 2.0),
            (with_metadata("k_scale", "0.5"), &["--q-scale", "0.25"], mean, 1.0 + ln(3.0)),
            (with_metadata("v_scale", "-3"), &[], -7.0, 8.0 + ln(3.0)),
            (with_tensor("q_scale", &[], 0.5), &[], mean, 4.0 + ln(3.0)),
            (with_tensor("k_scale", &[3, 1], 0.25), &[], mean, 2.0 + ln(3.0)),
            (with_tensor("v_scale", &[1], 3.0), &[], 7.0, 8.0 + ln(3.0)),
            (with_tensor("sinks", &[1], 8.0), &[], 1.75, 8.0 + ln(4.0)),
            (with_tensor("alibi_slopes", &[1], ln(2.0)), &[], 3.0, 8.0 + ln(1.75)),
            (create_tiny_case(|file| drop(file.tensors.insert("mask".into(), mask))), &[], 3.0, 8.0 + ln(2.0)),
        ];
        for (index, (case, flags, expected_value, expected_lse)) in cases.into_iter().enumerate() {
            let directory = CaseDirectory::new(&case);
            directory.run_prefill(backend, &[&["-o", "out"], flags].concat()).assert_success();
            let mut written = CaseContents::parse(&directory.read_file("out"));
            let actual_value = bytemuck::pod_read_unaligned::<hiptile::bf16>(&written.tensor_mut("out").2[46..]).to_f32();
            let actual_lse: f32 = bytemuck::pod_read_unaligned(&written.tensor_mut("lse").2[8..]);
            let is_close = (actual_value / expected_value - 1.0).abs() < 8e-3 && (actual_lse - expected_lse).abs() < 1e-3;
            assert!(is_close, "case {index}: out {actual_value}, lse {actual_lse}; expected {expected_value}, {expected_lse}");
        }
    }
}

//! `hiptile bench`.

use hiptile::Backend;
use rstest::rstest;
use serde_json::{Value, json};

use crate::{CommandOutput, run_hiptile};

/// Two sequences whose 4 queries each attend to 10 keys, with `overrides` applied.
fn create_workload(overrides: Value) -> Value {
    let row = json!({
        "name": "tiny", "group": "serving", "q_heads": 4, "kv_heads": 2, "head_dim": 64,
        "page_size": 16, "window_left": 9, "seqs": [[2, 4, 50]],
    });
    apply_overrides(row, overrides)
}

fn apply_overrides(mut row: Value, overrides: Value) -> Value {
    row.as_object_mut()
        .unwrap()
        .extend(overrides.as_object().unwrap().clone());
    row
}

fn run_bench(text: &str, args: &[&str]) -> CommandOutput {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    run_hiptile(
        &[
            &["bench", file.path().to_str().unwrap(), "--runs", "1"],
            args,
        ]
        .concat(),
    )
}

on_every_backend! {
    fn throughput_is_derived_from_the_time(backend: Backend) {
        let rows = json!([create_workload(json!({"pool_pages": 100_000})), create_workload(json!({"name": "other"}))]);
        let stdout = run_bench(&rows.to_string(), &["--device", backend.name(), "--json", "--only", "tiny"]).assert_success();
        let report: Value = serde_json::from_str(&stdout).unwrap();
        let [row] = &report["workloads"].as_array().unwrap()[..] else { panic!("{stdout}") };
        let get_metric = |name: &str| row[name].as_f64().unwrap();
        assert_eq!((get_metric("tflops") * get_metric("time_us") * 1e6).round(), f64::from(4 * 80 * 4 * 64));
        assert_eq!((get_metric("gbps") * get_metric("time_us") * 1e3).round(), f64::from(4 * 64 * (8 * 4 + 26 * 2)));
        assert!(get_metric("plan_us") > 0.0 && (1e-4..4e-3).contains(&get_metric("error")), "{stdout}");
    }

    fn views_are_timed_and_checked(backend: Backend) {
        let rows = match backend {
            Backend::Cpu => "cumsum-128x256,cumsum-32x32x1024",
            _ => "cumsum-128x256,cumsum-128x256-guarded,cumsum-tall,cumsum-flat,transpose,nchw-to-nhwc",
        };
        let args = ["bench", "--views", "--runs", "1", "--json", "--device", backend.name(), "--only", rows];
        let report: Value = serde_json::from_str(&run_hiptile(&args).assert_success()).unwrap();
        let get_metric = |row: usize, name: &str| report["workloads"][row][name].as_f64().unwrap();
        assert_eq!((get_metric(0, "gbps") * get_metric(0, "time_us") * 1e3).round(), f64::from(2 * 4 * 128 * 256));
        match report["fast_scan_gain"].as_f64() {
            Some(speedup) => assert!((speedup * get_metric(0, "time_us") / get_metric(1, "time_us") - 1.0).abs() < 1e-9),
            None => assert_eq!(backend, Backend::Cpu),
        }
    }
}

/// The 4 queries of a sequence are at positions 46 to 49 of its 50 keys.
#[rstest]
#[case(json!({"window_left": -1}), 47 + 48 + 49 + 50)]
#[case(json!({"window_left": null, "causal": false}), 4 * 50)]
#[case(json!({"window_right": 1, "causal": false}), 3 * 11 + 10)]
#[case(json!({"kept_tokens": 2, "scale": 0.25, "v_scale": 2, "causal": null}), 4 * 12)]
fn workload_options_select_the_attended_keys(
    #[case] overrides: Value,
    #[case] expected_pair_count: u32,
) {
    let rows = json!([create_workload(overrides)]).to_string();
    let stdout = run_bench(&rows, &["--device", "cpu", "--json"]).assert_success();
    let report: Value = serde_json::from_str(&stdout).unwrap();
    let get_metric = |name: &str| report["workloads"][0][name].as_f64().unwrap();
    let flop_count = (get_metric("tflops") * get_metric("time_us") * 1e6).round();
    assert_eq!(flop_count, f64::from(2 * expected_pair_count * 4 * 4 * 64));
}

#[test]
fn a_file_with_a_bom_and_crlf_is_parsed() {
    let text = format!("\u{feff}{:#}\n", json!([create_workload(json!({}))])).replace('\n', "\r\n");
    assert!(
        run_bench(&text, &["--device", "cpu"])
            .assert_success()
            .contains("\ntiny ")
    );
}

#[test]
fn a_row_that_cannot_run_fails_the_command_but_not_the_next_row() {
    let rows = json!([
        create_workload(json!({"name": "odd", "q_heads": 3})),
        create_workload(json!({}))
    ]);
    let output = run_bench(&rows.to_string(), &["--device", "cpu"]);
    output.assert_failure(1, "failed: odd\n");
    assert!(
        output.stdout.contains("multiple of the 2 KV heads") && output.stdout.contains("\ntiny "),
        "{output:#?}"
    );
}

#[rstest]
#[case(json!({"dropout": 0.1}), "unknown field `dropout`")]
#[case(json!({"soft_cap": "30"}), r#"`soft_cap` is "30", but it must be a finite number"#)]
#[case(json!({"window_left": 1.5}), "`window_left` is 1.5, but it must be an integer")]
#[case(json!({"kv_scales": "head", "k_scale": 2}), "`kv_scales` cannot be combined")]
#[case(json!({"seqs": [[1, 4]]}), "length 3")]
#[case(json!({"seqs": [[1, -4, 4]]}), "-4")]
#[case(json!({"head_dim": "64"}), r#""head_dim":"64""#)]
#[case(json!({"seqs": []}), "no queries")]
#[case(json!({"seqs": [[4_000_000_000u32, 1, 1]]}), "past the limit")]
#[case(json!({"page_size": 0}), "`page_size` is 0")]
#[case(json!({"pool_pages": 7}), "`pool_pages` is 7, but it must be from 8")]
#[case(json!({"shared_prefix": 64}), "a sequence has 50 keys")]
#[case(json!({"dtype": "i32"}), "`dtype` is i32")]
fn an_invalid_workload_is_rejected_with_the_reason(
    #[case] overrides: Value,
    #[case] expected_message: &str,
) {
    run_bench(
        &json!([create_workload(overrides)]).to_string(),
        &["--device", "cpu"],
    )
    .assert_failure(1, expected_message);
}

#[rstest]
#[case(json!({"table": "ragged"}), "needs a `page_size` of 1")]
#[case(json!({"layout": "blocked", "page_size": 12}), "multiples of 8")]
#[case(json!({"layout": "NHWC"}), "expected one of `nhd`")]
#[case(json!({"mask": "tree", "seqs": [[1, 40_000, 40_000]]}), "1600000000 entries")]
fn options_incompatible_with_the_batch_are_rejected(
    #[case] overrides: Value,
    #[case] expected_message: &str,
) {
    let rows = json!([create_workload(overrides)]).to_string();
    run_bench(&rows, &["--device", "cpu"]).assert_failure(1, expected_message);
}

#[rstest]
#[case(json!({"op": "median"}), "no view operation")]
#[case(json!({"op": "add"}), "`inputs` has 1 entries, but add takes 2")]
#[case(json!({"op": "cumsum"}), "needs `axes` with one entry")]
#[case(json!({"reverse": true}), "sum takes no `reverse`")]
#[case(json!({"inputs": [{"lengths": [4, 4], "strides": [1]}]}), r#"workload "tiny""#)]
#[case(json!({"inputs": [{"lengths": [4], "strides": [-1]}]}), "failed: tiny")]
#[case(json!({"inputs": [{"lengths": [1_i64 << 50]}]}), "failed: tiny")]
#[case(json!({"axes": [2]}), "failed: tiny")]
#[case(json!({"dtype": "e5m2"}), "failed: tiny")]
fn an_invalid_view_workload_is_rejected(#[case] overrides: Value, #[case] expected_message: &str) {
    let row = json!({"name": "tiny", "op": "sum", "dtype": "f32", "inputs": [{"lengths": [4, 4]}]});
    let rows = json!([apply_overrides(row, overrides)]).to_string();
    run_bench(&rows, &["--views", "--device", "cpu"]).assert_failure(1, expected_message);
}

fn run_draw(args: &[&str]) -> String {
    run_hiptile(&[&["draw"], args].concat()).assert_success()
}

#[rstest]
#[case::prefill(&[], 24 + 9)]
#[case::views(&["--views"], 24)]
fn random_workloads_run_and_pass_verification(
    #[case] family_flags: &[&str],
    #[case] expected_row_count: usize,
) {
    let workloads = run_draw(&[family_flags, &["--size", "tiny", "--count", "24"]].concat());
    let stdout = run_bench(
        &workloads,
        &[family_flags, &["--device", "cpu", "--json"]].concat(),
    )
    .assert_success();
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(
        report["workloads"].as_array().unwrap().len(),
        expected_row_count
    );
}

#[test]
fn draw_is_deterministic_and_each_seed_covers_every_option() {
    let [first, repeated, other] = ["1", "1", "2"].map(|seed| run_draw(&["--seed", seed]));
    assert!(first == repeated && first != other);
    let expected_words = r#"window_left window_right kept_tokens "tree" "random" soft_cap sinks alibi
        batch_invariant lse shared_prefix gpu_tables e4m3fn e5m2 "f16" hnd interleaved blocks
        "head_dim":80, "head_dim":256, "page_size":1, "page_size":1024,"#;
    for word in expected_words.split_whitespace() {
        assert!(first.contains(word) && other.contains(word), "{word}");
    }
}

//! `hiptile describe`, as a user runs it.

use std::fs;

use rstest::rstest;
use serde_json::{Value, json};

use super::{CommandOutput, run_hiptile};

fn run_describe(arguments: &[&str]) -> CommandOutput {
    run_hiptile(&[&["describe"], arguments].concat())
}

fn describe_as_json(arguments: &[&str]) -> Value {
    serde_json::from_str(
        &run_describe(&[arguments, &["--dtype", "bf16", "--json"]].concat()).assert_success(),
    )
    .unwrap()
}

#[rstest]
#[case(&["--lengths", "8401239,8,64", "--strides", "512,64,1"])]
#[case(&["--lengths", "(8_401_239, 8, 64,)"])]
#[case(&["--lengths", " [8401239, 8, 64] "])]
fn the_srd_range_is_clamped_past_4_gib(#[case] arguments: &[&str]) {
    let expected = json!({
        "elements": 4_301_434_368_i64, "element_space_size": 4_301_434_368_i64, "bytes": 8_602_868_736_i64,
        "srd_range": u32::MAX, "srd_clamped": true, "index_bits": 64, "first_index_past_i32": [4_194_304, 0, 0],
    });
    assert_eq!(describe_as_json(arguments), expected);
}

#[rstest]
#[case::reversed("2,65", "-65,1", 130, 130)]
#[case::broadcast("7,3", "0,1", 21, 3)]
#[case::empty("5,0", "9,1", 0, 0)]
#[case::scalar("", "", 1, 1)]
fn the_span_starts_at_the_lowest_offset(
    #[case] lengths: &str,
    #[case] strides: &str,
    #[case] elements: i64,
    #[case] span: i64,
) {
    let expected = json!({
        "elements": elements, "element_space_size": span, "bytes": 2 * span,
        "srd_range": 2 * span, "srd_clamped": false, "index_bits": 32, "first_index_past_i32": null,
    });
    assert_eq!(
        describe_as_json(&["--lengths", lengths, "--strides", strides]),
        expected
    );
}

#[test]
fn text_and_svg_report_the_first_i32_overflow() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("gate.svg");
    let output = run_describe(&[
        "--lengths",
        "78166,14336",
        "--strides",
        "28672,1",
        "--dtype",
        "f16",
        "--svg",
        path.to_str().unwrap(),
    ]);
    let stdout = output.assert_success();
    for expected in [
        "2,241,161,216 elements",
        "first fails at index [74898, 8192], although",
        "misses index [74898, 8191]",
        "16-byte loads",
    ] {
        assert!(stdout.contains(expected), "{expected}: {stdout}");
    }
    assert!(fs::read_to_string(path).unwrap().contains(">2147483648<"));
}

#[rstest]
#[case("--lengths 4,-2", 1, "negative length -2")]
#[case(
    "--lengths 3 --strides 4611686018427387904",
    1,
    "span exceeds 2^63 - 1"
)]
#[case("--lengths 4611686018427387904", 1, "exceeds 2^63 - 1 bytes")]
#[case("--lengths 1,1,1,1,1,1,1,1,1", 1, "rank 9")]
#[case("--lengths 4 --svg no/such/directory/a.svg", 1, "no/such/directory")]
#[case("--lengths 4,2 --strides 1", 2, "--strides has 1")]
#[case("--lengths 4,,2", 2, "not a 64-bit integer")]
#[case("--lengths 9223372036854775808", 2, "too large")]
fn invalid_input_is_rejected_with_the_reason(
    #[case] arguments: &str,
    #[case] exit_code: i32,
    #[case] expected_message: &str,
) {
    let output = run_describe(
        &arguments
            .split(' ')
            .chain(["--dtype", "f32"])
            .collect::<Vec<_>>(),
    );
    output.assert_failure(exit_code, expected_message);
    assert_eq!(output.stdout, "");
}

//! The JSON workload files of `hiptile bench`.

pub mod prefill;
pub mod views;

use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::{Result, prefix_with_path};

/// One entry of a workload file.
pub trait WorkloadSpec: DeserializeOwned {
    /// The test case that the entry describes.
    type Case;

    fn name(&self) -> &str;

    fn to_case(&self) -> Result<Self::Case>;
}

/// Reads a JSON workload file, and returns each workload's name and case.
pub fn read_workloads<R: WorkloadSpec>(path: &Path) -> Result<Vec<(String, R::Case)>> {
    let text = fs::read_to_string(path).map_err(prefix_with_path(path))?;
    Ok(parse_workloads::<R>(&text).map_err(prefix_with_path(path))?)
}

fn parse_workloads<R: WorkloadSpec>(text: &str) -> Result<Vec<(String, R::Case)>> {
    let text = text.trim_start_matches('\u{feff}');
    let workloads: Vec<R> =
        serde_json::from_str(text).map_err(|error| format_json_error(&error, text))?;
    if workloads.is_empty() {
        return Err("the list of workloads is empty".into());
    }
    let to_named_case = |workload: R| match workload.to_case() {
        Ok(case) => Ok((workload.name().into(), case)),
        Err(error) => Err(format!("workload {:?}: {error}", workload.name()).into()),
    };
    workloads.into_iter().map(to_named_case).collect()
}

/// serde reports a line and column but no field name, so the text around that position is quoted.
fn format_json_error(error: &serde_json::Error, text: &str) -> String {
    let line = text
        .lines()
        .nth(error.line().saturating_sub(1))
        .unwrap_or("");
    let excerpt: String = line
        .chars()
        .skip(error.column().saturating_sub(30))
        .take(40)
        .collect();
    let prefix = if error.is_data() {
        ""
    } else {
        "it is not valid JSON: "
    };
    format!("{prefix}{error}, near `{}`", excerpt.trim())
}

/// For `skip_serializing_if`.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

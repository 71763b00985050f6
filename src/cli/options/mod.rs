//! Prefill's scalar options, shared by flags, case file metadata and workload files.
//!
//! Names and types come from `PlanOptions::FIELDS` and `RunOptions::FIELDS`.

mod flags;
mod json;
mod metadata;
mod unsupported;

use std::collections::BTreeMap;
use std::fmt;

use hiptile::options::{OptionField, OptionKind, OptionValue};
use hiptile::{PlanOptions, RunOptions, View};

use super::Result;

/// The value of an option that is not a tensor.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ScalarValue {
    Flag(bool),
    Count(u64),
    Float(f32),
    /// The left and right bounds. `None` is unbounded.
    Window(Option<u64>, Option<u64>),
}

/// The options that were given explicitly, by name. An explicit default still overrides in [`Self::merge_with_fallback`].
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Options(BTreeMap<&'static str, ScalarValue>);

impl Options {
    pub fn get(&self, name: &str) -> Option<ScalarValue> {
        self.0.get(name).copied()
    }

    pub fn set(&mut self, name: &'static str, value: ScalarValue) {
        self.0.insert(name, value);
    }

    /// Fails if `name` already has another value, as when a file spells its key in two ways.
    fn set_once(&mut self, name: &'static str, value: ScalarValue) -> Result<(), String> {
        if *self.0.entry(name).or_insert(value) != value {
            return Err("another entry gives that option a different value".into());
        }
        Ok(())
    }

    /// Returns these options, with those of `fallback` where these are not set.
    pub fn merge_with_fallback(&self, mut fallback: Self) -> Self {
        fallback.0.extend(&self.0);
        fallback
    }

    /// Converts these options and the named `tensors` to the library's options.
    pub fn to_library_options<'a>(
        &self,
        tensors: impl IntoIterator<Item = (&'static str, View<'a>)>,
    ) -> Result<(PlanOptions<'a>, RunOptions<'a>)> {
        let (mut plan_options, mut run_options) = (PlanOptions::default(), RunOptions::default());
        let mut set_option = |name: &'static str, value: OptionValue<'a>| {
            if PlanOptions::FIELDS.iter().any(|field| field.name == name) {
                plan_options.set(name, value)
            } else {
                run_options.set(name, value)
            }
        };
        for (name, &value) in &self.0 {
            set_option(name, value.into())?;
        }
        for (name, tensor) in tensors {
            if let Some(value) = self.get(name) {
                return Err(format!("`{name}` is given both as a tensor and as {value}").into());
            }
            set_option(name, OptionValue::Tensor(tensor))?;
        }
        Ok((plan_options, run_options))
    }
}

impl From<ScalarValue> for OptionValue<'_> {
    fn from(value: ScalarValue) -> Self {
        match value {
            ScalarValue::Flag(flag) => Self::Flag(flag),
            ScalarValue::Count(count) => Self::Count(count),
            ScalarValue::Float(float) => Self::Float(float),
            ScalarValue::Window(left, right) => Self::Window(left, right),
        }
    }
}

/// The inverse of [`ScalarKind::parse`].
impl fmt::Display for ScalarValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Flag(flag) => write!(f, "{flag}"),
            Self::Count(count) => write!(f, "{count}"),
            Self::Float(float) => write!(f, "{float:?}"),
            Self::Window(left, right) => {
                let [left, right] = [left, right]
                    .map(|bound| bound.map_or("none".into(), |bound| bound.to_string()));
                write!(f, "{left},{right}")
            }
        }
    }
}

/// Always states `causal`, since omitting it is the most common cause of a mismatch.
impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = self.merge_with_fallback(Self([("causal", ScalarValue::Flag(false))].into()));
        let entries = list_scalar_fields().filter_map(|(OptionField { name, .. }, _)| {
            Some(match options.get(name)? {
                ScalarValue::Flag(true) => name.to_string(),
                ScalarValue::Flag(false) => format!("not {name}"),
                value => format!("{name} {value}"),
            })
        });
        f.write_str(&entries.collect::<Vec<_>>().join(", "))
    }
}

/// The variant of [`ScalarValue`] that an option takes.
#[derive(Clone, Copy, PartialEq)]
enum ScalarKind {
    Flag,
    Count,
    Float,
    Window,
}

impl ScalarKind {
    fn parse(self, text: &str) -> Result<ScalarValue, &'static str> {
        match self {
            Self::Flag => parse_boolean(text)
                .map(ScalarValue::Flag)
                .ok_or("it must be true or false"),
            Self::Count => text
                .parse()
                .map(ScalarValue::Count)
                .or(Err("it must be a non-negative integer")),
            Self::Float => text
                .parse()
                .ok()
                .filter(|float: &f32| float.is_finite())
                .map(ScalarValue::Float)
                .ok_or("it must be a finite number, such as 0.125"),
            Self::Window => parse_window(text).ok_or(
                "it must be LEFT,RIGHT, each a number of keys or `none`; a window of W tokens has LEFT = W - 1",
            ),
        }
    }
}

fn list_fields() -> impl Iterator<Item = &'static OptionField> {
    PlanOptions::FIELDS.iter().chain(RunOptions::FIELDS)
}

fn list_scalar_fields() -> impl Iterator<Item = (&'static OptionField, ScalarKind)> {
    list_fields().filter_map(|field| {
        let kind = match field.kind {
            OptionKind::Flag => ScalarKind::Flag,
            OptionKind::Count => ScalarKind::Count,
            OptionKind::Float | OptionKind::Scale => ScalarKind::Float,
            OptionKind::Window => ScalarKind::Window,
            // A capacity matters only to a plan that is updated with other batches.
            OptionKind::Tensor | OptionKind::Capacity => return None,
        };
        Some((field, kind))
    })
}

/// Lists the options that a case file may store as tensors.
pub fn list_tensor_options() -> impl Iterator<Item = &'static str> {
    list_fields()
        .filter(|field| matches!(field.kind, OptionKind::Tensor | OptionKind::Scale))
        .map(|field| field.name)
}

/// Whether `text` is Python's `None` or JSON's `null`.
fn is_null_literal(text: &str) -> bool {
    text.eq_ignore_ascii_case("none") || text.eq_ignore_ascii_case("null")
}

fn parse_boolean(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Some(true),
        "false" | "0" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Parses `LEFT,RIGHT`, optionally in brackets or parentheses as Python or JSON prints a pair.
fn parse_window(text: &str) -> Option<ScalarValue> {
    let parse_bound = |text: &str| match text.trim() {
        text if text.is_empty() || text == "-1" || is_null_literal(text) => Some(None),
        text => text.parse().ok().map(Some),
    };
    let (left, right) = text.trim_matches(['(', ')', '[', ']']).split_once(',')?;
    Some(ScalarValue::Window(parse_bound(left)?, parse_bound(right)?))
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn every_scalar_option_reaches_the_library_from_a_flag_metadata_and_json() {
        for (OptionField { name, .. }, kind) in list_scalar_fields() {
            let text = match kind {
                ScalarKind::Flag => "true",
                ScalarKind::Count => "3",
                ScalarKind::Float => "0.3",
                ScalarKind::Window => "3,5",
            };
            let flag = format!("--{}={text}", name.replace('_', "-"));
            let matches =
                Options::augment_args(Command::new("test")).get_matches_from(["test", &flag]);
            let options = Options::from_arg_matches(&matches).unwrap();
            assert_eq!(options.get(name).unwrap().to_string(), text);

            let metadata = [(name.to_string(), text.into())].into();
            assert_eq!(Options::from_metadata(&metadata).unwrap(), options);
            let json = serde_json::to_string(&options).unwrap();
            assert_eq!(serde_json::from_str::<Options>(&json).unwrap(), options);

            let (plan_options, run_options) = options.to_library_options([]).unwrap();
            let value = plan_options.get(name).or(run_options.get(name));
            assert!(value.is_some(), "`{name}` is still at its default");
        }
    }
}

//! Options as keys of a workload's JSON object. A window `name` has the keys `name_left` and `name_right`.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Error, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::{Options, ScalarKind, ScalarValue, list_scalar_fields};

fn format_window_keys(name: &str) -> [String; 2] {
    [format!("{name}_left"), format!("{name}_right")]
}

impl Serialize for Options {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (name, value) in &self.0 {
            match value {
                ScalarValue::Flag(flag) => map.serialize_entry(name, flag)?,
                ScalarValue::Count(count) => map.serialize_entry(name, count)?,
                ScalarValue::Float(float) => map.serialize_entry(name, float)?,
                ScalarValue::Window(left, right) => {
                    for (key, bound) in format_window_keys(name).iter().zip([left, right]) {
                        if let Some(bound) = bound {
                            map.serialize_entry(key, bound)?;
                        }
                    }
                }
            }
        }
        map.end()
    }
}

/// Rejects unknown keys, which `deny_unknown_fields` cannot do for a struct that flattens `Options`.
impl<'de> Deserialize<'de> for Options {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(OptionsVisitor)
    }
}

struct OptionsVisitor;

impl<'de> Visitor<'de> for OptionsVisitor {
    type Value = Options;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("prefill options, as an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Options, A::Error> {
        let mut entries = BTreeMap::new();
        while let Some((key, value)) = map.next_entry::<String, Value>()? {
            if entries.insert(key.clone(), value).is_some() {
                return Err(Error::custom(format!("duplicate field `{key}`")));
            }
        }
        parse_entries(entries).map_err(Error::custom)
    }
}

fn parse_entries(mut entries: BTreeMap<String, Value>) -> Result<Options, String> {
    let mut take_value = |key: &str| entries.remove(key).filter(|value| !value.is_null());
    let mut options = Options::default();
    for (field, kind) in list_scalar_fields() {
        let name = field.name;
        if kind == ScalarKind::Window {
            let [left, right] = format_window_keys(name)
                .map(|key| take_value(&key).map_or(Ok(None), |value| parse_bound(&key, &value)));
            let (left, right) = (left?, right?);
            if left.is_some() || right.is_some() {
                options.set(name, ScalarValue::Window(left, right));
            }
        } else if let Some(value) = take_value(name) {
            let format_error = |reason| format!("`{name}` is {value}, but {reason}");
            options.set(name, kind.parse(&value.to_string()).map_err(format_error)?);
        }
    }
    match entries.keys().next() {
        Some(key) => Err(format!(
            "unknown field `{key}` (docs/command.md lists a workload's keys)"
        )),
        None => Ok(options),
    }
}

/// A negative window bound is unbounded, as in FlashAttention.
fn parse_bound(key: &str, value: &Value) -> Result<Option<u64>, String> {
    match value.as_i64() {
        Some(bound) => Ok(bound.try_into().ok()),
        None => Err(format!("`{key}` is {value}, but it must be an integer")),
    }
}

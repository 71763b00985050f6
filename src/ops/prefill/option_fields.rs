//! Access to options by name, and the macro that declares an options struct.

use super::{Capacity, Scale};
use crate::{Error, View};

/// Describes one field of [`PlanOptions`](crate::PlanOptions) or [`RunOptions`](crate::RunOptions).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OptionField {
    /// The field's name, which every binding uses.
    pub name: &'static str,
    /// The values that it accepts.
    pub kind: OptionKind,
    /// Its doc comment as one line. The first sentence is a self-contained summary.
    pub doc: &'static str,
}

/// The type of an option. Each kind but `Scale` accepts the [`OptionValue`] of the same name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OptionKind {
    /// `bool`.
    Flag,
    /// `u64`.
    Count,
    /// `Option<f32>`.
    Float,
    /// `(Option<u64>, Option<u64>)`.
    Window,
    /// `Option<View>`.
    Tensor,
    /// `Option<Scale>`, which accepts [`OptionValue::Float`] or [`OptionValue::Tensor`].
    Scale,
    /// `Option<Capacity>`.
    Capacity,
}

/// The value of an option that is accessed by name.
#[derive(Debug, Clone, Copy)]
#[allow(
    clippy::large_enum_variant,
    reason = "a value is a short-lived stack temporary"
)]
pub enum OptionValue<'a> {
    /// A boolean.
    Flag(bool),
    /// A non-negative integer.
    Count(u64),
    /// A floating-point number.
    Float(f32),
    /// The left and right window sizes. `None` is unbounded.
    Window(Option<u64>, Option<u64>),
    /// A tensor.
    Tensor(View<'a>),
    /// The batch limits of a plan.
    Capacity(Capacity),
}

impl OptionKind {
    fn describe(self) -> &'static str {
        match self {
            Self::Flag => "a boolean",
            Self::Count => "an integer",
            Self::Float => "a float",
            Self::Window => "a window",
            Self::Tensor => "a tensor",
            Self::Scale => "a float or a tensor",
            Self::Capacity => "a capacity",
        }
    }
}

impl OptionValue<'_> {
    pub(super) fn kind(&self) -> OptionKind {
        match self {
            Self::Flag(_) => OptionKind::Flag,
            Self::Count(_) => OptionKind::Count,
            Self::Float(_) => OptionKind::Float,
            Self::Window(..) => OptionKind::Window,
            Self::Tensor(_) => OptionKind::Tensor,
            Self::Capacity(_) => OptionKind::Capacity,
        }
    }
}

impl<'a> From<Scale<'a>> for OptionValue<'a> {
    fn from(scale: Scale<'a>) -> Self {
        match scale {
            Scale::Value(value) => Self::Float(value),
            Scale::Tensor(view) => Self::Tensor(view),
        }
    }
}

#[cold]
pub(super) fn make_kind_error(name: &'static str, kind: OptionKind, found: OptionKind) -> Error {
    Error::Argument {
        name,
        value: found.describe().into(),
        expected: format!("it must be {}", kind.describe()),
    }
}

#[cold]
pub(super) fn make_unknown_option_error(name: &str, fields: &[OptionField]) -> Error {
    let names: Vec<_> = fields.iter().map(|field| field.name).collect();
    Error::Argument {
        name: "option",
        value: format!("{name:?}"),
        expected: format!("it must be one of {}", names.join(", ")),
    }
}

/// Declares a struct whose fields are written `name: Kind`, for an [`OptionKind`]. It generates a builder
/// method for each field, `FIELDS`, `set`, `get` and `list_tensors`. The names of this module must be in scope.
macro_rules! declare_options {
    (
        $(#[$attribute:meta])*
        pub struct $options:ident<$a:lifetime> {
            $($(#[doc = $doc:literal])+ $field:ident: $kind:ident,)+
        }
    ) => {
        $(#[$attribute])*
        #[derive(Debug, Clone, Default)]
        #[non_exhaustive]
        pub struct $options<$a> {
            $($(#[doc = $doc])+ pub $field: declare_options!(@type $kind $a),)+
        }

        impl<$a> $options<$a> {
            /// Every option, in declaration order.
            pub const FIELDS: &'static [OptionField] = &[$(OptionField {
                name: stringify!($field),
                kind: OptionKind::$kind,
                doc: concat!($($doc),+).trim_ascii(),
            }),+];

            $(declare_options!(@builder $kind $field $a);)+

            /// Sets the option `name`. Fails if there is no such option, or `value` is of another kind.
            #[inline]
            pub fn set(&mut self, name: &str, value: OptionValue<$a>) -> $crate::Result<()> {
                match name {
                    $(stringify!($field) => {
                        let make_error =
                            || make_kind_error(stringify!($field), OptionKind::$kind, value.kind());
                        self.$field = declare_options!(@from_value $kind value).ok_or_else(make_error)?;
                    })+
                    _ => return Err(make_unknown_option_error(name, Self::FIELDS)),
                }
                Ok(())
            }

            /// Returns the option `name`, or `None` if there is no such option or it has its default value.
            pub fn get(&self, name: &str) -> Option<OptionValue<$a>> {
                match name {
                    $(stringify!($field) => declare_options!(@to_value $kind self.$field),)+
                    _ => None,
                }
            }

            /// Each option's name, and its value if that is a tensor.
            #[allow(dead_code, reason = "a plan copies its tensors, so only a run's are listed")]
            #[inline]
            pub(super) fn list_tensors(
                &self,
            ) -> [(&'static str, Option<&View<$a>>); [$(stringify!($field)),+].len()] {
                [$((stringify!($field), declare_options!(@tensor $kind self.$field))),+]
            }
        }
    };

    (@type Flag $a:lifetime) => { bool };
    (@type Count $a:lifetime) => { u64 };
    (@type Float $a:lifetime) => { Option<f32> };
    (@type Window $a:lifetime) => { (Option<u64>, Option<u64>) };
    (@type Tensor $a:lifetime) => { Option<View<$a>> };
    (@type Scale $a:lifetime) => { Option<Scale<$a>> };
    (@type Capacity $a:lifetime) => { Option<Capacity> };

    (@builder Flag $field:ident $a:lifetime) => {
        declare_options!(@method $field($field: bool) $field);
    };
    (@builder Count $field:ident $a:lifetime) => {
        declare_options!(@method $field($field: u64) $field);
    };
    (@builder Float $field:ident $a:lifetime) => {
        declare_options!(@method $field($field: f32) Some($field));
    };
    (@builder Window $field:ident $a:lifetime) => {
        declare_options!(@method $field(left: Option<u64>, right: Option<u64>) (left, right));
    };
    (@builder Tensor $field:ident $a:lifetime) => {
        declare_options!(@method $field($field: impl Into<View<$a>>) Some($field.into()));
    };
    (@builder Scale $field:ident $a:lifetime) => {
        declare_options!(@method $field($field: impl Into<Scale<$a>>) Some($field.into()));
    };
    (@builder Capacity $field:ident $a:lifetime) => {
        declare_options!(@method $field($field: Capacity) Some($field));
    };
    (@method $field:ident($($parameter:ident: $type:ty),+) $value:expr) => {
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, $($parameter: $type),+) -> Self {
            self.$field = $value;
            self
        }
    };

    (@from_value Flag $value:ident) => { declare_options!(@extract $value Flag(flag) => flag) };
    (@from_value Count $value:ident) => { declare_options!(@extract $value Count(count) => count) };
    (@from_value Window $value:ident) => {
        declare_options!(@extract $value Window(left, right) => (left, right))
    };
    (@from_value Scale $value:ident) => {
        declare_options!(@extract $value
            Float(number) => Some(number.into()),
            Tensor(view) => Some(view.into()))
    };
    (@from_value $kind:ident $value:ident) => { declare_options!(@extract $value $kind(inner) => Some(inner)) };
    (@extract $value:ident $($variant:ident($($binding:ident),+) => $result:expr),+) => {
        match $value {
            $(OptionValue::$variant($($binding),+) => Some($result),)+
            _ => None,
        }
    };

    (@to_value Flag $value:expr) => { $value.then_some(OptionValue::Flag(true)) };
    (@to_value Count $value:expr) => { ($value != 0).then_some(OptionValue::Count($value)) };
    (@to_value Window $value:expr) => {
        ($value != (None, None)).then_some(OptionValue::Window($value.0, $value.1))
    };
    (@to_value Scale $value:expr) => { $value.map(OptionValue::from) };
    (@to_value $kind:ident $value:expr) => { $value.map(OptionValue::$kind) };

    (@tensor Tensor $value:expr) => { $value.as_ref() };
    (@tensor Scale $value:expr) => { $value.as_ref().and_then(Scale::tensor) };
    (@tensor $kind:ident $value:expr) => { None };
}
pub(super) use declare_options;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{PlanOptions, RunOptions};

    fn list_sample_values(kind: OptionKind) -> Vec<OptionValue<'static>> {
        let tensor = OptionValue::Tensor(View::from(&[1f32, 2.0]));
        match kind {
            OptionKind::Flag => vec![OptionValue::Flag(true)],
            OptionKind::Count => vec![OptionValue::Count(7)],
            OptionKind::Float => vec![OptionValue::Float(0.5)],
            OptionKind::Window => vec![OptionValue::Window(Some(3), None)],
            OptionKind::Tensor => vec![tensor],
            OptionKind::Scale => vec![OptionValue::Float(0.5), tensor],
            OptionKind::Capacity => vec![OptionValue::Capacity(Capacity {
                tokens: 1,
                sequences: 2,
                pages: 3,
            })],
        }
    }

    #[test]
    fn set_changes_only_the_named_option() {
        macro_rules! check_fields {
            ($options:ident) => {
                for field in $options::FIELDS {
                    for value in list_sample_values(field.kind) {
                        let mut options = $options::default();
                        options.set(field.name, value).unwrap();
                        for (other, (name, tensor)) in
                            $options::FIELDS.iter().zip(options.list_tensors())
                        {
                            let expected = (other == field).then_some(value);
                            assert_eq!(format!("{:?}", options.get(name)), format!("{expected:?}"));
                            assert_eq!(
                                tensor.is_some(),
                                matches!(expected, Some(OptionValue::Tensor(_)))
                            );
                        }
                    }
                }
            };
        }
        check_fields!(PlanOptions);
        check_fields!(RunOptions);
    }

    #[test]
    fn set_rejects_an_unknown_name_or_a_wrong_kind() {
        let mut options = RunOptions::default().k_scale(2.0);
        let mut get_error = |name| {
            options
                .set(name, OptionValue::Flag(true))
                .unwrap_err()
                .to_string()
        };
        assert_eq!(
            get_error("k_scale"),
            "`k_scale` is a boolean, but it must be a float or a tensor"
        );
        assert!(
            get_error("causal")
                .starts_with("`option` is \"causal\", but it must be one of scale, ")
        );
        assert!(matches!(
            options.get("k_scale"),
            Some(OptionValue::Float(2.0))
        ));
    }
}

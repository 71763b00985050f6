//! One command-line flag per scalar option.

use clap::{Arg, ArgMatches, Command, Error};

use super::{Options, ScalarKind, list_scalar_fields};

impl clap::Args for Options {
    fn augment_args(command: Command) -> Command {
        command.args(list_scalar_fields().map(|(field, kind)| {
            let summary = get_first_sentence(field.doc);
            let help = match kind {
                ScalarKind::Window => format!("{summary}; a side may be `none`"),
                _ => summary,
            };
            let flag = Arg::new(field.name)
                .long(field.name.replace('_', "-"))
                .help(help)
                .help_heading("Options that override the file's metadata")
                .value_parser(move |text: &str| kind.parse(text));
            match kind {
                ScalarKind::Flag => flag
                    .value_name("BOOL")
                    .num_args(0..=1)
                    .require_equals(true)
                    .default_missing_value("true"),
                ScalarKind::Count => flag.value_name("COUNT"),
                ScalarKind::Float => flag.value_name("NUMBER").allow_hyphen_values(true),
                ScalarKind::Window => flag.value_name("LEFT,RIGHT").allow_hyphen_values(true),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Options {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let entries = list_scalar_fields()
            .filter_map(|(field, _)| Some((field.name, *matches.get_one(field.name)?)));
        Ok(Self(entries.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

/// Returns the first sentence of a doc comment, on one line and without its period.
fn get_first_sentence(doc: &str) -> String {
    let text = doc.split_whitespace().collect::<Vec<_>>().join(" ");
    let sentence = text.split_once(". ").map_or(&*text, |(first, _)| first);
    sentence.trim_end_matches('.').into()
}

//! `hiptile check`.

use std::env::consts::{ARCH, OS};
use std::io::{self, Write};
use std::time::Instant;

use hiptile::check::{Outcome, list_checks};

use super::{DeviceArg, Result, UsageError, format_device};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArg,
    /// Run only the checks whose names contain one of these
    #[arg(long, value_name = "TEXT,...", value_delimiter = ',')]
    only: Vec<String>,
    /// Skip the checks whose names contain one of these
    #[arg(long, value_name = "TEXT,...", value_delimiter = ',')]
    skip: Vec<String>,
    /// The random seed. The check random/N is the first random check of seed N
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The number of random cases
    #[arg(long, value_name = "COUNT", default_value_t = 100, value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    random: u32,
    /// Print the checks' names without running them
    #[arg(long)]
    list: bool,
}

pub fn run_checks(args: Args) -> Result {
    let stream = args.device.create_stream()?;
    let mut checks = list_checks(stream.device(), args.seed, args.random);
    checks.retain(|check| {
        let matches_any = |patterns: &[String]| {
            patterns
                .iter()
                .any(|pattern| check.name().contains(pattern.trim()))
        };
        (args.only.is_empty() || matches_any(&args.only)) && !matches_any(&args.skip)
    });
    let mut stdout = io::stdout();
    let Some(name_width) = checks.iter().map(|check| check.name().len()).max() else {
        return Err(UsageError("no check's name matches; `--list` shows them".into()).into());
    };
    if args.list {
        return Ok(checks
            .iter()
            .try_for_each(|check| writeln!(stdout, "{}", check.name()))?);
    }

    let (version, device) = (env!("CARGO_PKG_VERSION"), format_device(stream.device()));
    writeln!(
        stdout,
        "hiptile {version} on {ARCH} {OS}, device {device}, seed {}",
        args.seed
    )?;
    let (start, mut failed_names, mut skipped_count) = (Instant::now(), Vec::new(), 0);
    for check in &checks {
        // The name is flushed first, so that a hang or a crash identifies the check.
        write!(stdout, "{:name_width$}  ", check.name())?;
        stdout.flush()?;
        let check_start = Instant::now();
        let (status, details) = match check.run(&stream) {
            Outcome::Passed(details) => ("ok", details),
            Outcome::Failed(details) => {
                failed_names.push(check.name());
                ("FAILED", details.replace('\n', "\n    "))
            }
            Outcome::Skipped(details) => {
                skipped_count += 1;
                ("skipped", details)
            }
        };
        writeln!(
            stdout,
            "{status:7} {:5.2} s  {details}",
            check_start.elapsed().as_secs_f64()
        )?;
    }
    let (passed_count, seconds) = (
        checks.len() - failed_names.len() - skipped_count,
        start.elapsed().as_secs_f64(),
    );
    writeln!(
        stdout,
        "{passed_count} passed, {} failed, {skipped_count} skipped, in {seconds:.1} s",
        failed_names.len()
    )?;
    if failed_names.is_empty() {
        Ok(())
    } else {
        Err(format!("failed: {}", failed_names.join(", ")).into())
    }
}

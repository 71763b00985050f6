//! `hiptile bench`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use hiptile::Stream;
use hiptile::check::{Case, Fixture, ViewCase, ViewFixture, is_emulated};
use hiptile::views::with_guarded_scans;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::timing::Timer;
use super::workloads::views::GUARDED_SUFFIX;
use super::workloads::{prefill, read_workloads, views};
use super::{DeviceArg, Result, UsageError, format_device};

#[derive(clap::Args)]
pub struct Args {
    /// A JSON list of workloads [default: the built-in workloads for the device]
    #[arg(value_name = "WORKLOADS.json")]
    workloads: Option<PathBuf>,
    /// Time the view operations instead of prefill
    #[arg(long, conflicts_with = "gpu_tables")]
    views: bool,
    #[command(flatten)]
    device: DeviceArg,
    /// Run only these workloads, in this order
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    only: Vec<String>,
    /// Report the median of this many runs [default: 15, or 1 on an emulated device]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    runs: Option<u32>,
    /// Keep the index tensors on the device, and time the one-shot call, including device-side planning
    #[arg(long)]
    gpu_tables: bool,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    device: String,
    device_name: &'static str,
    emulated: bool,
    runs: u32,
    workloads: Vec<ReportRow>,
    /// The geometric mean of guarded scan time / fast scan time.
    #[serde(skip_serializing_if = "Option::is_none")]
    fast_scan_gain: Option<f64>,
}

enum WorkloadCase {
    Prefill(Box<Case>),
    View(ViewCase),
}

type Workload = (String, WorkloadCase);

#[derive(Serialize)]
struct ReportRow {
    name: String,
    #[serde(flatten)]
    measurements: Option<Measurements>,
    /// The launch error or the verification failure.
    failure: Option<String>,
}

#[derive(Serialize)]
struct Measurements {
    time_us: f64,
    /// Prefill only, like `plan_us`.
    tflops: Option<f64>,
    gbps: f64,
    plan_us: Option<f64>,
    call_us: f64,
    error: f64,
}

pub fn run_bench(args: Args) -> Result {
    let stream = args.device.create_stream()?;
    let device = stream.device();
    let workload_path = args.workloads.as_deref();
    let all_workloads: Vec<_> = if args.views {
        let cases = workload_path.map_or_else(
            || views::create_builtin_workloads(device),
            read_workloads::<views::ViewWorkload>,
        )?;
        let to_workload = |(name, case)| (name, WorkloadCase::View(case));
        cases.into_iter().map(to_workload).collect()
    } else {
        let cases = workload_path.map_or_else(
            || prefill::load_builtin_workloads(device),
            read_workloads::<prefill::PrefillWorkload>,
        )?;
        let to_workload = |(name, case)| (name, WorkloadCase::Prefill(Box::new(case)));
        cases.into_iter().map(to_workload).collect()
    };
    let workloads = select_workloads(&all_workloads, &args.only)?;
    let emulated = is_emulated(device);
    let runs = args.runs.unwrap_or(if emulated { 1 } else { 15 });
    let timer = Timer::new(&stream, runs)?;

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
    let progress = ProgressBar::new(workloads.len() as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let print_line = |line: String| {
        if args.json {
            Ok(())
        } else {
            progress.suspend(|| writeln!(io::stdout(), "{line}"))
        }
    };
    let name_width = workloads
        .iter()
        .map(|(name, _)| name.chars().count())
        .fold(8, usize::max);
    let emulation_note = if emulated {
        "; the times are the emulator's, not a GPU's"
    } else {
        ""
    };
    print_line(format!(
        "device {}, median of {runs}{emulation_note}",
        format_device(device)
    ))?;
    print_line(format!(
        "{:name_width$}     time us   TFLOP/s      GB/s   plan us     call us    error",
        "workload"
    ))?;
    let mut rows = Vec::new();
    for (name, case) in workloads {
        progress.set_message(name.clone());
        let result = match case {
            WorkloadCase::Prefill(case) => measure_prefill(&stream, &timer, case, args.gpu_tables),
            WorkloadCase::View(case) if name.ends_with(GUARDED_SUFFIX) => {
                with_guarded_scans(|| measure_view(&stream, &timer, case))
            }
            WorkloadCase::View(case) => measure_view(&stream, &timer, case),
        };
        let (measurements, failure) = match result {
            Ok((measurements, failure)) => (Some(measurements), failure),
            Err(error) => (None, Some(error.to_string())),
        };
        let row = ReportRow {
            name: name.clone(),
            measurements,
            failure,
        };
        print_line(row.format_line(name_width))?;
        rows.push(row);
        progress.inc(1);
    }
    let fast_scan_gain = compute_fast_scan_speedup(&rows);
    if let Some(speedup) = fast_scan_gain {
        print_line(format!(
            "the fast scan is {speedup:.3} times as fast as the guarded one (geometric mean)"
        ))?;
    }
    drop(progress);

    let report = Report {
        device: device.to_string(),
        device_name: device.name(),
        emulated,
        runs,
        workloads: rows,
        fast_scan_gain,
    };
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    }
    let failed_names: Vec<_> = report
        .workloads
        .iter()
        .filter(|row| row.failure.is_some())
        .map(|row| &*row.name)
        .collect();
    if failed_names.is_empty() {
        Ok(())
    } else {
        Err(format!("failed: {}", failed_names.join(", ")).into())
    }
}

fn select_workloads<'a>(
    all_workloads: &'a [Workload],
    requested_names: &[String],
) -> Result<Vec<&'a Workload>, UsageError> {
    let find_workload = |requested_name: &String| {
        all_workloads
            .iter()
            .find(|(name, _)| name == requested_name.trim())
            .ok_or_else(|| {
                let names: Vec<_> = all_workloads
                    .iter()
                    .map(|(name, _)| name.as_str())
                    .collect();
                UsageError(format!(
                    "no workload is named {requested_name:?}; there are {}",
                    names.join(", ")
                ))
            })
    };
    if requested_names.is_empty() {
        Ok(all_workloads.iter().collect())
    } else {
        requested_names.iter().map(find_workload).collect()
    }
}

/// Returns the measurements, and the verification failure of the timed runs' output, if any.
fn measure_prefill(
    stream: &Stream,
    timer: &Timer,
    case: &Case,
    gpu_tables: bool,
) -> Result<(Measurements, Option<String>)> {
    let gpu_tables = gpu_tables || case.tables_on_device;
    let case = &Case {
        tables_on_device: gpu_tables,
        ..case.clone()
    };
    let mut fixture = Fixture::new(stream, case)?;
    let tables = fixture.upload_indices(fixture.indices())?;
    let mut plan = (!gpu_tables)
        .then(|| fixture.create_plan(&tables))
        .transpose()?;
    let plan_time = match &mut plan {
        Some(plan) => timer.measure_wall_time(|| {
            plan.update_masked(tables.qo_indptr(), &tables.page_table(), tables.mask())
        })?,
        None => Duration::ZERO,
    };
    let mut run_prefill = |fixture: &mut Fixture| match &mut plan {
        Some(plan) => fixture.run(plan),
        None => fixture.run_one_shot(&tables),
    };
    // The warm-up run loads the kernels and faults in pages. Its output is poisoned, so that
    // verification checks the timed runs.
    run_prefill(&mut fixture)?;
    fixture.poison_outputs()?;
    let seconds = timer
        .measure_device_time(|| run_prefill(&mut fixture))?
        .as_secs_f64();
    let verification = fixture.verify()?;
    let call_time = timer.measure_wall_time(|| fixture.run_one_shot(&tables))?;
    let measurements = Measurements {
        time_us: seconds * 1e6,
        tflops: Some(case.count_flops() / seconds / 1e12),
        gbps: case.count_bytes() / seconds / 1e9,
        plan_us: Some(plan_time.as_secs_f64() * 1e6),
        call_us: call_time.as_secs_f64() * 1e6,
        error: verification.comparison.compute_max_out_error(),
    };
    Ok((measurements, verification.failure))
}

fn measure_view(
    stream: &Stream,
    timer: &Timer,
    case: &ViewCase,
) -> Result<(Measurements, Option<String>)> {
    let mut fixture = ViewFixture::new(stream, case)?;
    fixture.run()?;
    let call_time = timer.measure_wall_time(|| fixture.run())?;
    fixture.poison_output()?;
    let seconds = timer.measure_device_time(|| fixture.run())?.as_secs_f64();
    let (error, failure) = fixture.verify()?;
    let measurements = Measurements {
        time_us: seconds * 1e6,
        tflops: None,
        gbps: fixture.count_bytes()? / seconds / 1e9,
        plan_us: None,
        call_us: call_time.as_secs_f64() * 1e6,
        error,
    };
    Ok((measurements, failure))
}

fn compute_fast_scan_speedup(rows: &[ReportRow]) -> Option<f64> {
    let compute_log_speedup = |guarded_row: &ReportRow| {
        let name = guarded_row.name.strip_suffix(GUARDED_SUFFIX)?;
        let fast_row = rows.iter().find(|row| row.name == name)?;
        Some(
            (guarded_row.measurements.as_ref()?.time_us / fast_row.measurements.as_ref()?.time_us)
                .ln(),
        )
    };
    let log_speedups: Vec<_> = rows.iter().filter_map(compute_log_speedup).collect();
    (!log_speedups.is_empty())
        .then(|| (log_speedups.iter().sum::<f64>() / log_speedups.len() as f64).exp())
}

impl Measurements {
    fn format_columns(&self) -> String {
        let Self {
            time_us,
            tflops,
            gbps,
            plan_us,
            call_us,
            error,
        } = self;
        let tflops = tflops.map_or("-".into(), |tflops| format!("{tflops:.3}"));
        let plan_us = plan_us.map_or("-".into(), |plan_us| format!("{plan_us:.1}"));
        format!(" {time_us:11.1} {tflops:>9} {gbps:9.1} {plan_us:>9} {call_us:11.1} {error:8.1e}")
    }
}

impl ReportRow {
    fn format_line(&self, name_width: usize) -> String {
        let measurements = self.measurements.as_ref().map(Measurements::format_columns);
        let failure = self
            .failure
            .as_ref()
            .map(|failure| format!("  FAILED: {failure}"));
        format!(
            "{:name_width$}{}{}",
            self.name,
            measurements.unwrap_or_default(),
            failure.unwrap_or_default()
        )
    }
}

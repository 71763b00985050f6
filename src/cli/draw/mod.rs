//! `hiptile draw`: generates random workloads for `hiptile bench`.

mod prefill;
mod views;

use std::collections::HashMap;
use std::io::{self, Write};

use fastrand::Rng;
use serde::Serialize;

use super::Result;

#[derive(clap::Args)]
pub struct Args {
    /// Generate view operations instead of prefill batches
    #[arg(long)]
    views: bool,
    /// The random seed, which determines every workload
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The number of workloads
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    count: u32,
    /// The device class that the largest workloads are sized for
    #[arg(long, value_enum, default_value = "gpu")]
    size: SizeClass,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum SizeClass {
    Gpu,
    Cpu,
    /// The emulator, or a quick test
    Tiny,
}

pub fn print_random_workloads(args: Args) -> Result {
    let mut sampler = Sampler {
        rng: Rng::with_seed(args.seed),
        remaining_indices: HashMap::new(),
    };
    if args.views {
        let workloads = (0..args.count)
            .map(|workload_index| views::sample_workload(&mut sampler, args.size, workload_index));
        print_workloads(&workloads.collect::<Result<Vec<_>>>()?)
    } else {
        let workloads = (0..args.count).map(|workload_index| {
            prefill::sample_workload(&mut sampler, args.size, workload_index)
        });
        let workloads: Vec<_> = workloads.collect();
        print_workloads(
            &[
                workloads,
                prefill::sample_scaling_workloads(&mut sampler, args.size),
            ]
            .concat(),
        )
    }
}

/// Prints a JSON list with one workload per line.
fn print_workloads(workloads: &[impl Serialize]) -> Result {
    let lines: Result<Vec<_>, _> = workloads.iter().map(serde_json::to_string).collect();
    Ok(writeln!(io::stdout(), "[\n{}\n]", lines?.join(",\n"))?)
}

/// Samples without replacement, so that a few dozen workloads cover every choice.
struct Sampler {
    rng: Rng,
    /// For each `key` of `choose_without_replacement`, the indices of the choices not yet returned.
    remaining_indices: HashMap<&'static str, Vec<usize>>,
}

impl Sampler {
    /// Returns one of `choices`. For a given `key`, none repeats until all have been returned.
    fn choose_without_replacement<T: Copy>(&mut self, key: &'static str, choices: &[T]) -> T {
        let remaining = self.remaining_indices.entry(key).or_default();
        if remaining.is_empty() {
            remaining.extend(0..choices.len());
        }
        choices[remaining.swap_remove(self.rng.usize(..remaining.len()))]
    }

    fn sample_log_uniform(&mut self, low: f64, high: f64) -> f64 {
        low * (high / low).powf(self.rng.f64())
    }

    /// Samples a workload's cost as a fraction of the size class's limit: usually large, rarely tiny.
    fn sample_work_fraction(&mut self) -> f64 {
        let max_fractions = [1.0, 1.0, 0.5, 0.25, 0.25, 0.12, 0.06, 0.03, 4e-3, 2e-4];
        self.choose_without_replacement("work fraction", &max_fractions)
            * self.sample_log_uniform(0.5, 1.0)
    }
}

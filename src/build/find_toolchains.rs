//! A program that finds the GPU toolchains for `pip install`. The last line of its standard output has
//! the Cargo features that can be built, and its standard error has the report for the user.

#![allow(dead_code, reason = "only part of the library is needed here")]

#[path = "mod.rs"]
mod build;
#[path = "../descriptor/arch.rs"]
mod descriptor;

use build::Targets;
use descriptor::AmdArch;

fn main() -> Result<(), build::BuildError> {
    let amd_targets = Targets {
        amd: build::read_amd_archs(&AmdArch::ALL)?,
        hopper: false,
    };
    let nvidia_targets = Targets {
        amd: Vec::new(),
        hopper: true,
    };
    let rocm = build::find_hip_include_dir().and_then(|_| amd_targets.describe_compilers());
    let cuda = nvidia_targets.describe_compilers();

    let mut features = Vec::new();
    for (feature, compilers) in [("rocm", rocm), ("cuda", cuda)] {
        match compilers {
            Ok(compilers) => {
                eprintln!("hiptile: building with {feature}:\n{compilers}");
                features.push(feature);
            }
            Err(error) => eprintln!("hiptile: building without {feature}: {error}"),
        }
    }
    println!("{}", features.join(","));
    Ok(())
}

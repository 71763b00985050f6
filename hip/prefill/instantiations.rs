//! Generates the C++ definitions of the kernels in `src/ops/prefill/kernel_table.rs`.

use std::collections::HashSet;

use crate::kernel_table::{ArchFamily, KERNELS, KernelModule, KernelSpec};

/// Returns the source that the `.hip` file of `module` includes.
pub fn generate_source(module: KernelModule) -> String {
    let mut lines = vec!["// Generated from src/ops/prefill/kernel_table.rs.".to_owned()];
    for specs in KERNELS.chunk_by(|a, b| a.family == b.family) {
        lines.push(match specs[0].family {
            ArchFamily::Amd => "#if HIPTILE_AMD".into(),
            ArchFamily::Sm90a => "#if HIPTILE_NVIDIA".into(),
        });
        let mut defined_traits = HashSet::new();
        for spec in specs {
            if module == spec.get_traits_module() && defined_traits.insert(spec.traits) {
                let (symbol, traits) = (spec.format_traits_symbol(), spec.traits);
                lines.push(format!(
                    "HIPTILE_CONSTANT hiptile_prefill_geometry {symbol} = {traits};"
                ));
            }
            if spec.module == Some(module) {
                lines.extend(spec.dtypes.iter().map(|dtype| format_kernel(spec, dtype)));
            }
        }
        lines.push("#endif\n".into());
    }
    lines.join("\n")
}

fn format_kernel(spec: &KernelSpec, dtype: &str) -> String {
    let (symbol, traits) = (spec.format_kernel_symbol(dtype), spec.traits);
    let function = spec.function.replace("Element", dtype);
    let threads = match spec.module {
        Some(KernelModule::Options) => "options_threads",
        _ => "threads",
    };
    let parameter = match spec.module {
        Some(KernelModule::Decode) => "Args",
        _ => "Parameter",
    };
    format!(
        "HIPTILE_KERNEL(({traits}.{threads}), ({traits}.blocks_per_unit))\n\
         {symbol}(HIPTILE_PARAMETER {parameter} args) {{ {function}(args); }}"
    )
}

//! Selects kernels from the kernel table.

use std::cmp::Reverse;

use super::features::Features;
use super::kernel_table::{ArchFamily, KernelModule, KernelSpec, list_kernels};
use super::shape::ProblemShape;
use crate::device::Arch;
use crate::{Error, Result};

/// Selects the kernel whose traits a plan is scheduled for. A run uses it or one of its
/// [fallbacks](list_fallback_chain), unless a decode kernel applies.
pub(super) fn select_plan_kernel(
    arch: Arch,
    shape: &ProblemShape,
    plan_features: Features,
) -> Result<&'static KernelSpec> {
    let is_prefill = |spec: &&KernelSpec| spec.module != Some(KernelModule::Decode);
    select_narrowest(arch, shape, plan_features, is_prefill).ok_or_else(|| Error::Argument {
        name: "q",
        value: format!(
            "{} with head sizes {} and {}",
            shape.out_dtype, shape.head_dim, shape.head_dim_v
        ),
        expected: format!("no prefill kernel for {arch} supports that"),
    })
}

/// Selects the kernel for a batch whose tiles all have few rows, if one supports `plan_features`.
pub(super) fn select_decode_kernel(
    arch: Arch,
    shape: &ProblemShape,
    plan_features: Features,
) -> Option<&'static KernelSpec> {
    select_narrowest(arch, shape, plan_features, |spec| {
        spec.module == Some(KernelModule::Decode) && spec.supported_features.contains(plan_features)
    })
}

/// Of the rows that satisfy `predicate`, the one with the smallest head sizes that fit `shape`, and of those
/// the most specialized.
fn select_narrowest(
    arch: Arch,
    shape: &ProblemShape,
    plan_features: Features,
    predicate: impl Fn(&&KernelSpec) -> bool,
) -> Option<&'static KernelSpec> {
    let family = match arch {
        Arch::Amd(_) => Some(ArchFamily::Amd),
        Arch::Sm90a => Some(ArchFamily::Sm90a),
        Arch::Cpu => None,
    };
    let (head_dim, head_dim_v, dtype) = (shape.head_dim, shape.head_dim_v, shape.out_dtype.name());
    let fits_shape = |spec: &&KernelSpec| {
        let [max_head_dim, max_head_dim_v] = spec.max_head_dims;
        head_dim <= max_head_dim && head_dim_v <= max_head_dim_v && spec.dtypes.contains(&dtype)
    };
    // A specialized kernel's traits only pay off if it runs, so it must support the plan itself.
    let fits_features = |spec: &&KernelSpec| {
        spec.required_features.is_empty()
            || (plan_features.contains(spec.required_features)
                && spec.supported_features.contains(plan_features))
    };
    let candidates = family.into_iter().flat_map(list_kernels);
    candidates
        .filter(predicate)
        .filter(fits_shape)
        .filter(fits_features)
        .min_by_key(|spec| {
            let required_count = spec.required_features.bits().count_ones();
            let supported_count = spec.supported_features.bits().count_ones();
            (spec.max_head_dims, Reverse(required_count), supported_count)
        })
}

/// `spec` and its transitive fallbacks, in order of preference. Rows without a kernel are omitted.
pub(super) fn list_fallback_chain(
    spec: &'static KernelSpec,
) -> impl Iterator<Item = &'static KernelSpec> {
    let find_fallback = |spec: &&'static KernelSpec| {
        let name = spec.fallback?;
        list_kernels(spec.family).find(|other| other.name == name)
    };
    std::iter::successors(Some(spec), find_fallback).filter(|spec| spec.module.is_some())
}

/// Returns the index of the first of `supported_sets` that contains all of `features`.
#[inline]
pub(super) fn select_run_kernel(
    arch: Arch,
    supported_sets: impl IntoIterator<Item = Features>,
    features: Features,
) -> Result<usize> {
    let mut unsupported = features;
    for (index, supported) in supported_sets.into_iter().enumerate() {
        unsupported = features - supported;
        if unsupported.is_empty() {
            return Ok(index);
        }
    }
    Err(Error::Argument {
        name: "options",
        value: format!("{unsupported:?}"),
        expected: format!("no prefill kernel for {arch} supports that at these head sizes"),
    })
}

/// Fails unless the CPU kernel, which takes any dtype and head size, supports `features`.
pub(super) fn check_cpu_features(features: Features) -> Result<()> {
    select_run_kernel(Arch::Cpu, [Features::GENERAL], features).map(drop)
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::super::kernel_table::KERNELS;
    use super::super::shape::{HEAD_DIM_ALIGNMENT, MAX_HEAD_DIM};
    use super::*;
    use crate::DType;
    use crate::descriptor::AmdArch;

    const GFX942: Arch = Arch::Amd(AmdArch::Gfx942);
    const NO_FEATURES: Features = Features::empty();

    fn make_shape(dtype: DType, [head_dim, head_dim_v]: [u32; 2]) -> ProblemShape {
        ProblemShape {
            out_dtype: dtype,
            q_dtype: dtype,
            cache_dtype: dtype,
            kv_head_count: 1,
            gqa_group_size: 1,
            head_dim,
            head_dim_v,
            page_size: 16,
        }
    }

    /// Returns the rows that a plan and then a run select.
    fn select_kernels(
        arch: Arch,
        shape: &ProblemShape,
        plan_features: Features,
        run_features: Features,
    ) -> Result<[&'static KernelSpec; 2]> {
        let planned = select_plan_kernel(arch, shape, plan_features)?;
        let supported_sets = list_fallback_chain(planned).map(|spec| spec.supported_features);
        let index = select_run_kernel(arch, supported_sets, plan_features | run_features)?;
        Ok([planned, list_fallback_chain(planned).nth(index).unwrap()])
    }

    #[test]
    fn every_arch_head_size_and_feature_has_a_kernel() {
        let step = HEAD_DIM_ALIGNMENT as usize;
        let head_dims = || (step as u32..=MAX_HEAD_DIM).step_by(step);
        let pairs = || head_dims().flat_map(|qk| head_dims().map(move |v| [qk, v]));
        let feature_sets: Vec<_> = Features::all()
            .iter()
            .chain([NO_FEATURES, Features::all()])
            .collect();
        let mut is_selected = vec![false; KERNELS.len()];
        for arch in AmdArch::ALL.map(Arch::Amd).into_iter().chain([Arch::Sm90a]) {
            for (dtype, dims) in pairs().flat_map(|dims| [(DType::BF16, dims), (DType::F16, dims)])
            {
                for &features in &feature_sets {
                    let specs =
                        select_kernels(arch, &make_shape(dtype, dims), features, NO_FEATURES)
                            .unwrap();
                    let KernelSpec {
                        max_head_dims,
                        dtypes,
                        supported_features,
                        ..
                    } = specs[1];
                    assert!(dims[0] <= max_head_dims[0] && dims[1] <= max_head_dims[1]);
                    assert!(
                        dtypes.contains(&dtype.name()) && supported_features.contains(features)
                    );
                    let decode_spec =
                        select_decode_kernel(arch, &make_shape(dtype, dims), features);
                    for spec in specs.into_iter().chain(decode_spec) {
                        is_selected[KERNELS.element_offset(spec).unwrap()] = true;
                    }
                }
            }
        }
        for (spec, is_selected) in KERNELS.iter().zip(is_selected) {
            assert!(is_selected, "no call selects {spec:?}");
        }
    }

    #[rstest]
    #[case(GFX942, [64, 64], NO_FEATURES, NO_FEATURES, "d64", "d64_pages")]
    #[case(GFX942, [64, 64], Features::SHORT_WINDOW, Features::SCATTERED_KV, "d64", "d64")]
    #[case(GFX942, [64, 64], Features::CUSTOM_MASK, NO_FEATURES, "d64", "d128_options")]
    #[case(GFX942, [64, 72], NO_FEATURES, NO_FEATURES, "d128", "d128_pages")]
    #[case(GFX942, [256, 128], NO_FEATURES, NO_FEATURES, "d192", "d256")]
    #[case(GFX942, [136, 8], Features::FP8_KV, NO_FEATURES, "d192", "d256_options")]
    #[case(GFX942, [8, 136], NO_FEATURES, NO_FEATURES, "d256", "d256")]
    #[case(Arch::Sm90a, [64, 64], NO_FEATURES, NO_FEATURES, "d64", "d64")]
    #[case(Arch::Sm90a, [64, 64], Features::SHORT_WINDOW, NO_FEATURES, "d64_windowed", "d64_windowed")]
    #[case(Arch::Sm90a, [64, 64], Features::SHORT_WINDOW, Features::LOGITS_TRANSFORM, "d64_windowed", "d64_options")]
    #[case(Arch::Sm90a, [64, 64], Features::SHORT_WINDOW | Features::SINK_TOKENS, NO_FEATURES, "d64", "d64_options")]
    #[case(Arch::Sm90a, [72, 64], Features::SHORT_WINDOW, NO_FEATURES, "d96", "d96")]
    #[case(Arch::Sm90a, [96, 96], Features::CUSTOM_MASK, NO_FEATURES, "d96", "d128_options")]
    #[case(Arch::Sm90a, [96, 104], NO_FEATURES, NO_FEATURES, "d128", "d128")]
    #[case(Arch::Sm90a, [192, 128], NO_FEATURES, Features::BLOCKED_KV, "d192", "d192_options")]
    #[case(Arch::Sm90a, [8, 136], NO_FEATURES, Features::QK_SCALE_TENSOR, "d192_square", "d256_options")]
    #[case(Arch::Sm90a, [200, 128], NO_FEATURES, NO_FEATURES, "d256", "d256")]
    fn selection_prefers_the_narrowest_specialized_kernel(
        #[case] arch: Arch,
        #[case] head_dims: [u32; 2],
        #[case] plan_features: Features,
        #[case] run_features: Features,
        #[case] expected_traits: &str,
        #[case] expected_kernel: &str,
    ) {
        let shape = make_shape(DType::BF16, head_dims);
        let [planned, launched] =
            select_kernels(arch, &shape, plan_features, run_features).unwrap();
        let expected_symbol = format!("hiptile_prefill_geometry_{expected_traits}");
        assert_eq!(planned.format_traits_symbol(), expected_symbol);
        assert_eq!(launched.name, expected_kernel);
    }

    #[test]
    fn unsupported_feature_or_shape_is_an_error() {
        let unknown_feature = Features::from_bits_retain(1 << 31);
        assert_eq!(check_cpu_features(Features::all()), Ok(()));
        assert!(check_cpu_features(unknown_feature).is_err());
        for arch in [GFX942, Arch::Sm90a] {
            let get_error = |dtype, head_dim, features| {
                let shape = make_shape(dtype, [head_dim; 2]);
                select_kernels(arch, &shape, Features::CAUSAL, features)
                    .unwrap_err()
                    .to_string()
            };
            assert!(get_error(DType::BF16, 64, unknown_feature).contains("(0x80000000)"));
            assert!(
                get_error(DType::F32, 64, NO_FEATURES).contains("f32 with head sizes 64 and 64")
            );
            assert!(get_error(DType::F16, 1024, NO_FEATURES).contains("head sizes 1024 and 1024"));
        }
    }
}

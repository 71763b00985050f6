//! The table of GPU attention kernels. `dispatch.rs` selects from it, and the build script generates the
//! C++ instantiations from it (`hip/prefill/instantiations.rs`).

use self::ArchFamily::{Amd, Sm90a};
use self::KernelModule::{Basic, Decode, Options};
use super::features::Features;

/// Every attention kernel, in instantiation order. See [`KernelSpec`] for the columns.
#[rustfmt::skip]
pub static KERNELS: &[KernelSpec] = &[
    make_spec(Amd,   "d64",          [64, 64],   "run_tiles<Element, 64>",                 "geometry<64>").with_fallback("d128_options"),
    make_spec(Amd,   "d128",         [128, 128], "run_tiles<Element, 128>",                "geometry<128>").with_fallback("d128_options"),
    make_spec(Amd,   "d256",         [256, 256], "run_tiles<Element, 256>",                "geometry<256>").with_fallback("d256_options"),
    // The d256 kernels take twice the rows when V has at most 128 columns.
    make_spec(Amd,   "d192",         [256, 128], "",                                       "geometry<192>").with_fallback("d256").without_module(),
    make_spec(Amd,   "d64_pages",    [64, 64],   "run_tiles<Element, 64, PageRows>",       "geometry<64>").with_fallback("d64").with_supported_features(Features::SRD_PAGES),
    make_spec(Amd,   "d128_pages",   [128, 128], "run_tiles<Element, 128, PageRows>",      "geometry<128>").with_fallback("d128").with_supported_features(Features::SRD_PAGES),
    make_spec(Amd,   "d128_options", [128, 128], "run_tiles<Element, 128, OptionRows>",    "geometry<128>").with_options_module(),
    make_spec(Amd,   "d256_options", [256, 256], "run_tiles<Element, 256, OptionRows>",    "geometry<256>").with_options_module(),

    make_spec(Sm90a, "d64",          [64, 64],   "run_tiles<Element, 64>",                 "geometry<64>").with_fallback("d64_options"),
    make_spec(Sm90a, "d128",         [128, 128], "run_tiles<Element, 128>",                "geometry<128>").with_fallback("d128_options"),
    make_spec(Sm90a, "d256",         [256, 256], "run_tiles<Element, 256>",                "geometry<256>").with_fallback("d256_options"),
    make_spec(Sm90a, "d96",          [96, 96],   "run_tiles<Element, 96>",                 "geometry<96>").with_fallback("d128_options"),
    make_spec(Sm90a, "d192",         [192, 128], "run_tiles<Element, 192>",                "geometry<192>").with_fallback("d192_options"),
    make_spec(Sm90a, "d64_windowed", [64, 64],   "run_tiles<Element, 64, Kind::windowed>", "geometry<64, Kind::windowed>").with_fallback("d64_options").with_required_features(Features::SHORT_WINDOW),
    make_spec(Sm90a, "d192_square",  [192, 192], "run_tiles<Element, 192, Kind::square>",  "geometry<192, Kind::square>").with_fallback("d256_options"),
    make_spec(Sm90a, "d128_options", [128, 128], "run_tiles<Element, 128, Kind::options>", "geometry<128>").with_options_module(),
    make_spec(Sm90a, "d256_options", [256, 256], "run_tiles<Element, 256, Kind::options>", "geometry<256>").with_options_module(),
    make_spec(Sm90a, "d64_options",  [64, 64],   "run_tiles<Element, 64, Kind::options>",  "geometry<64>").with_options_module(),
    make_spec(Sm90a, "d192_options", [192, 128], "run_tiles<Element, 192, Kind::options>", "geometry<192>").with_options_module(),

    make_spec(Sm90a, "d64_decode",      [64, 64],   "run_decode_tile<Element, 64, false>",     "decode_traits<64, false>").with_decode_module(Features::empty()),
    make_spec(Sm90a, "d128_decode",     [128, 128], "run_decode_tile<Element, 128, false>",    "decode_traits<128, false>").with_decode_module(Features::empty()),
    make_spec(Sm90a, "d256_decode",     [256, 256], "run_decode_tile<Element, 256, false>",    "decode_traits<256, false>").with_decode_module(Features::empty()),
    make_spec(Sm90a, "d64_decode_fp8",  [64, 64],   "run_decode_tile<Element, 64, true>",      "decode_traits<64, true>").with_decode_module(Features::FP8_KV),
    make_spec(Sm90a, "d128_decode_fp8", [128, 128], "run_decode_tile<Element, 128, true>",     "decode_traits<128, true>").with_decode_module(Features::FP8_KV),
    make_spec(Sm90a, "d256_decode_fp8", [256, 256], "run_decode_tile<Element, 256, true>",     "decode_traits<256, true>").with_decode_module(Features::FP8_KV),
];

/// The architectures that share a kernel's source code and launch parameters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ArchFamily {
    Amd,
    Sm90a,
}

/// The translation unit that contains a kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KernelModule {
    /// `hip/prefill.hip`, which is loaded when a plan is made.
    Basic,
    /// `hip/prefill_options.hip`, which is loaded by the first run that needs it.
    Options,
    /// `hip/decode.hip`, which is loaded by the first batch whose tiles all have few rows.
    Decode,
}

/// One kernel template instantiation for each of `dtypes`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KernelSpec {
    pub family: ArchFamily,
    /// The suffix of the kernel's symbol. It is unique within `family`.
    pub name: &'static str,
    /// The largest head size of Q and K, and of V. Smaller ones are zero-padded.
    pub max_head_dims: [u32; 2],
    /// The C++ device function that is the kernel's body, in terms of the type `Element`.
    #[allow(dead_code, reason = "only the build script reads it")]
    pub function: &'static str,
    /// The C++ constant with its `KernelTraits`: tile sizes for the planner, and launch bounds.
    pub traits: &'static str,
    /// The output dtypes, each as both its `DType::name` and its C++ type.
    pub dtypes: &'static [&'static str],
    pub supported_features: Features,
    /// Plan features without which the kernel is not selected.
    pub required_features: Features,
    /// The kernel that runs a call with other features. It must work with this kernel's `traits`.
    pub fallback: Option<&'static str>,
    /// `None` if the row only provides `traits`, and `fallback` runs every call.
    pub module: Option<KernelModule>,
}

const fn make_spec(
    family: ArchFamily,
    name: &'static str,
    max_head_dims: [u32; 2],
    function: &'static str,
    traits: &'static str,
) -> KernelSpec {
    KernelSpec {
        family,
        name,
        max_head_dims,
        function,
        traits,
        dtypes: &["bf16", "f16"],
        supported_features: Features::BASIC,
        required_features: Features::empty(),
        fallback: None,
        module: Some(Basic),
    }
}

impl KernelSpec {
    const fn with_fallback(mut self, name: &'static str) -> Self {
        self.fallback = Some(name);
        self
    }

    const fn with_supported_features(mut self, features: Features) -> Self {
        self.supported_features = features;
        self
    }

    const fn with_required_features(mut self, features: Features) -> Self {
        self.required_features = features;
        self
    }

    const fn with_options_module(mut self) -> Self {
        self.module = Some(Options);
        self.with_supported_features(Features::GENERAL)
    }

    /// `cache_features` is `FP8_KV` for the kernel that reads an fp8 cache, and else empty.
    const fn with_decode_module(mut self, cache_features: Features) -> Self {
        self.module = Some(Decode);
        self.with_supported_features(Features::DECODE.union(cache_features))
            .with_required_features(cache_features)
    }

    const fn without_module(mut self) -> Self {
        self.module = None;
        self
    }

    pub fn format_kernel_symbol(&self, dtype: &str) -> String {
        format!("hiptile_prefill_{dtype}_{}", self.name)
    }

    #[allow(dead_code, reason = "only the build script calls it")]
    pub fn get_traits_module(&self) -> KernelModule {
        match self.module {
            Some(Decode) => Decode,
            Some(Basic | Options) | None => Basic,
        }
    }

    /// The constant that holds `traits`. It is named after the first row that uses it.
    pub fn format_traits_symbol(&self) -> String {
        let first_spec = list_kernels(self.family).find(|spec| spec.traits == self.traits);
        format!(
            "hiptile_prefill_geometry_{}",
            first_spec.unwrap_or(self).name
        )
    }
}

pub fn list_kernels(family: ArchFamily) -> impl Iterator<Item = &'static KernelSpec> {
    KERNELS.iter().filter(move |spec| spec.family == family)
}

//! Prefill workloads.

use hiptile::check::{
    Case, InputDistribution, Layout, MaskPattern, PagePlacement, ScaleGranularity, TableFormat,
    is_emulated,
};
use hiptile::{DType, Device};
use serde::{Deserialize, Serialize};

use super::{Result, is_default, parse_workloads};
use crate::cli::options::{Options, ScalarValue};

/// The maximum sequence count, and the maximum page table entry count, of a workload.
const MAX_TABLE_ENTRIES: u128 = 1 << 25;
const MAX_MASK_ENTRIES: u128 = 1 << 30;

/// A prefill entry of a workload file. docs/command.md lists the keys.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(expecting = "a workload, as an object")]
pub struct PrefillWorkload {
    pub name: String,
    pub q_heads: u16,
    pub kv_heads: u16,
    pub head_dim: u16,
    pub page_size: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dtype: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub kv_dtype: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub v_head_dim: Option<u16>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub pool_pages: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub layout: CacheLayout,
    #[serde(default, skip_serializing_if = "is_default")]
    pub table: PageTableFormat,
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpu_tables: bool,
    #[serde(flatten)]
    pub options: Options,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mask: Option<MaskKind>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sinks: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub alibi: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub kv_scales: Option<KvScaleKind>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lse: bool,
    /// In tokens, rounded down to whole pages.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared_prefix: Option<u32>,
    /// `[count, q_len, kv_len]`.
    pub seqs: Vec<[u32; 3]>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CacheLayout {
    #[default]
    Nhd,
    Hnd,
    /// K and V are the halves of `[pages, 2, ...]`.
    Interleaved,
    /// aiter's 5-D layout.
    Blocked,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PageTableFormat {
    #[default]
    Csr,
    Blocks,
    Ragged,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MaskKind {
    Random,
    Tree,
}

/// The granularity of `k_scale` and `v_scale`.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum KvScaleKind {
    Tensor,
    Head,
    Page,
}

pub fn load_builtin_workloads(device: Device) -> Result<Vec<(String, Case)>> {
    parse_workloads::<PrefillWorkload>(match device.is_cpu() {
        true => include_str!("cpu.json"),
        false if is_emulated(device) => include_str!("emulated.json"),
        false => include_str!("gpu.json"),
    })
}

impl super::WorkloadSpec for PrefillWorkload {
    type Case = Case;

    fn name(&self) -> &str {
        &self.name
    }

    fn to_case(&self) -> Result<Case> {
        let case = self.apply_options(self.create_batch()?)?;
        let mask_sizes = case
            .sequences
            .iter()
            .map(|&(q_len, kv_len)| q_len as u128 * kv_len as u128);
        if let Some(size @ MAX_MASK_ENTRIES..) = self.mask.map(|_| mask_sizes.sum()) {
            return Err(format!("its mask has {size} entries, but must have under 2^30").into());
        }
        if self.table == PageTableFormat::Ragged
            && (self.page_size != 1 || case.shared_page_count != 0)
        {
            return Err("a ragged table needs a `page_size` of 1 and no `shared_prefix`".into());
        }
        let vector_length = 16 / case.get_dtypes()[1].bytes();
        let is_divisible = case.page_size.is_multiple_of(vector_length)
            && case.head_dims.0.is_multiple_of(vector_length);
        if self.layout == CacheLayout::Blocked && !is_divisible {
            return Err(
                format!("with the blocked layout, `page_size` and `head_dim` must be multiples of {vector_length}").into(),
            );
        }
        Ok(case)
    }
}

impl PrefillWorkload {
    fn apply_options(&self, batch: Case) -> Result<Case> {
        let mut defaults = Options::default();
        defaults.set("causal", ScalarValue::Flag(true));
        let (plan_options, run_options) = self
            .options
            .merge_with_fallback(defaults)
            .to_library_options([])?;
        if self.kv_scales.is_some() && run_options.k_scale.or(run_options.v_scale).is_some() {
            return Err("`kv_scales` cannot be combined with `k_scale` or `v_scale`".into());
        }
        let [k, v] = match self.layout {
            CacheLayout::Nhd => [Layout::Packed; 2],
            CacheLayout::Hnd => [Layout::HeadsFirst; 2],
            CacheLayout::Interleaved => [Layout::InterleavedKv(0), Layout::InterleavedKv(1)],
            CacheLayout::Blocked => [Layout::BlockedKeys, Layout::BlockedValues],
        };
        let granularity = self.kv_scales.map(|scales| match scales {
            KvScaleKind::Tensor => ScaleGranularity::PerTensor,
            KvScaleKind::Head => ScaleGranularity::PerKvHead,
            KvScaleKind::Page => ScaleGranularity::PerPage,
        });
        let create_per_head_values = |is_enabled: bool, compute_value: &dyn Fn(f32) -> f32| {
            let heads = 1..=if is_enabled { self.q_heads } else { 0 };
            heads
                .map(|head| compute_value(f32::from(head) / f32::from(self.q_heads)))
                .collect()
        };
        let case = Case {
            layouts: [Layout::Packed, k, v, Layout::Packed],
            table_format: match self.table {
                PageTableFormat::Csr => TableFormat::Csr,
                PageTableFormat::Blocks => TableFormat::Blocks,
                PageTableFormat::Ragged => TableFormat::Ragged,
            },
            tables_on_device: self.gpu_tables,
            mask: self.mask.map(|mask| match mask {
                MaskKind::Random => MaskPattern::Random,
                MaskKind::Tree => MaskPattern::Tree,
            }),
            sinks: create_per_head_values(self.sinks, &|head_fraction| head_fraction),
            alibi_slopes: create_per_head_values(self.alibi, &|head_fraction| {
                (-8.0 * head_fraction).exp2()
            }),
            scales: [None, granularity, granularity],
            return_lse: self.lse,
            ..batch
        };
        Ok(case.with_scalar_options(&plan_options, &run_options))
    }

    /// Creates a case with this workload's shapes, dtypes and pages, and default options.
    fn create_batch(&self) -> Result<Case> {
        let parse_float_dtype = |key, name: &Option<String>| match name
            .as_deref()
            .map(str::parse::<DType>)
            .transpose()?
        {
            Some(dtype)
                if !dtype.is_fp8() && ![DType::BF16, DType::F16, DType::F32].contains(&dtype) =>
            {
                Result::<_>::Err(
                    format!("`{key}` is {dtype}, but it must be bf16, f16, f32 or an fp8 type")
                        .into(),
                )
            }
            dtype => Ok(dtype),
        };
        if self.page_size == 0 {
            return Err("`page_size` is 0".into());
        }
        let prefix_len = self.shared_prefix.unwrap_or(0);
        if let Some([_, _, kv_len]) = self.seqs.iter().find(|seq| seq[2] < prefix_len) {
            return Err(format!(
                "`shared_prefix` is {prefix_len}, but a sequence has {kv_len} keys"
            )
            .into());
        }
        let sum_over_sequences = |count_per_sequence: &dyn Fn(u32) -> u32| -> u128 {
            self.seqs
                .iter()
                .map(|&[count, _, kv_len]| {
                    u128::from(count) * u128::from(count_per_sequence(kv_len))
                })
                .sum()
        };
        let (sequence_count, entry_count) = (
            sum_over_sequences(&|_| 1),
            sum_over_sequences(&|kv_len| kv_len.div_ceil(self.page_size)),
        );
        if sequence_count.max(entry_count) > MAX_TABLE_ENTRIES {
            let size = format!("{sequence_count} sequences on {entry_count} pages");
            return Err(
                format!("it has {size}, past the limit of {MAX_TABLE_ENTRIES} for each").into(),
            );
        }
        let shared_page_count = prefix_len / self.page_size;
        let used_page_count =
            entry_count - sequence_count.saturating_sub(1) * u128::from(shared_page_count);
        let page_placement = match self.pool_pages {
            Some(pool_page_count)
                if u128::from(pool_page_count) < used_page_count
                    || pool_page_count > i32::MAX as u32 =>
            {
                return Err(format!(
                    "`pool_pages` is {pool_page_count}, but it must be from {used_page_count} to 2^31 - 1"
                )
                .into());
            }
            Some(pool_page_count) => PagePlacement::Scattered(pool_page_count as usize),
            None => PagePlacement::Shuffled,
        };
        let expand_sequences = |&[count, q_len, kv_len]: &[u32; 3]| {
            std::iter::repeat_n((q_len as usize, kv_len as usize), count as usize)
        };
        let case = Case {
            sequences: self.seqs.iter().flat_map(expand_sequences).collect(),
            dtype: parse_float_dtype("dtype", &self.dtype)?.unwrap_or(DType::BF16),
            cache_dtype: parse_float_dtype("kv_dtype", &self.kv_dtype)?,
            heads: (self.q_heads.into(), self.kv_heads.into()),
            head_dims: (
                self.head_dim.into(),
                self.v_head_dim.unwrap_or(self.head_dim).into(),
            ),
            page_size: self.page_size as usize,
            page_placement,
            shared_page_count: shared_page_count as usize,
            distribution: InputDistribution::Repeating,
            ..Case::new(&[])
        };
        if case.count_tokens() == 0 {
            Err("it has no queries".into())
        } else {
            Ok(case)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In microseconds, for an H100 at 800 TFLOP/s and 3 TB/s.
    #[test]
    fn gpu_workloads_have_the_expected_roofline_times() {
        let compute_roofline_us = |(_, case): &(String, Case)| {
            (case.count_flops() / 800e6)
                .max(case.count_bytes() / 3e6)
                .round()
        };
        let workloads = parse_workloads::<PrefillWorkload>(include_str!("gpu.json")).unwrap();
        let roofline_times: Vec<_> = workloads[..11].iter().map(compute_roofline_us).collect();
        assert_eq!(
            roofline_times,
            [
                2749., 2749., 1289., 634., 685., 120., 482., 359., 203., 87., 101.
            ]
        );
    }
}

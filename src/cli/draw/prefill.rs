//! Random prefill batches that model an inference server's traffic.

use super::{Sampler, SizeClass};
use crate::cli::options::ScalarValue::{Count, Flag, Float, Window};
use crate::cli::workloads::prefill::{
    CacheLayout, KvScaleKind, MaskKind, PageTableFormat, PrefillWorkload,
};

const MAX_SEQUENCE_COUNT: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum BatchKind {
    /// Prompts of equal length.
    Uniform,
    Ragged,
    /// Prompt chunks, which attend to the cached keys of the earlier chunks.
    ChunkedPrefill,
    Decode,
    /// A few draft tokens per sequence.
    Speculative,
    /// One prefill chunk and many decode sequences.
    Mixed,
}

use BatchKind::*;

/// Enables an option. The second argument is a random token count, for a window or a prefix.
type ApplyOption = fn(&mut PrefillWorkload, u32);

/// (name suffix, function that enables the option, batch kind that the option requires).
const OPTIONS: [(&str, ApplyOption, Option<BatchKind>); 14] = [
    (
        "not-causal",
        |workload, _| workload.options.set("causal", Flag(false)),
        None,
    ),
    ("window", set_left_window, None),
    ("window", set_left_window, Some(ChunkedPrefill)),
    ("two-sided", set_two_sided_window, Some(Ragged)),
    ("kept", set_window_with_sink_tokens, None),
    (
        "soft-cap",
        |workload, _| workload.options.set("soft_cap", Float(30.0)),
        None,
    ),
    ("sinks", |workload, _| workload.sinks = true, None),
    ("alibi", |workload, _| workload.alibi = true, None),
    (
        "tree",
        |workload, _| workload.mask = Some(MaskKind::Tree),
        Some(Speculative),
    ),
    (
        "mask",
        |workload, _| workload.mask = Some(MaskKind::Random),
        None,
    ),
    (
        "invariant",
        |workload, _| workload.options.set("batch_invariant", Flag(true)),
        None,
    ),
    ("lse", |workload, _| workload.lse = true, None),
    (
        "prefix",
        |workload, token_count| workload.shared_prefix = Some(4 * token_count),
        None,
    ),
    ("gpu-tables", |workload, _| workload.gpu_tables = true, None),
];

fn set_left_window(workload: &mut PrefillWorkload, window_size: u32) {
    workload
        .options
        .set("window", Window(Some(window_size.into()), None));
}

fn set_two_sided_window(workload: &mut PrefillWorkload, window_size: u32) {
    let bound = Some(window_size.into());
    workload.options.set("window", Window(bound, bound));
    workload.options.set("causal", Flag(false));
}

fn set_window_with_sink_tokens(workload: &mut PrefillWorkload, window_size: u32) {
    set_left_window(workload, window_size);
    workload.options.set("kept_tokens", Count(4));
}

/// Returns a workload's maximum flop count, byte count and `kv_len`.
fn get_size_limits(size: SizeClass) -> [f64; 3] {
    match size {
        SizeClass::Gpu => [1.5e12, 3e9, 131072.0],
        SizeClass::Cpu => [8e9, 1.5e8, 8192.0],
        SizeClass::Tiny => [2e7, 1e6, 256.0],
    }
}

pub(super) fn sample_workload(
    sampler: &mut Sampler,
    size: SizeClass,
    workload_index: u32,
) -> PrefillWorkload {
    let mut workload = sample_head_config(sampler, size);
    sample_cache_config(sampler, size, &mut workload);
    let kinds = [
        Uniform,
        Ragged,
        Ragged,
        ChunkedPrefill,
        Decode,
        Speculative,
        Mixed,
    ];
    let (mut kind, mut option_suffix) = (
        sampler.choose_without_replacement("kind", &kinds),
        String::new(),
    );
    if sampler.choose_without_replacement("has option", &[true, false]) {
        let (name, apply_option, required_kind) =
            sampler.choose_without_replacement("option", &OPTIONS);
        let token_count =
            sampler.sample_log_uniform(32.0, get_size_limits(size)[2].sqrt() * 8.0) as u32;
        apply_option(&mut workload, token_count);
        (kind, option_suffix) = (required_kind.unwrap_or(kind), format!("-{name}"));
    }
    if workload.page_size == 1
        && workload.shared_prefix.is_none()
        && sampler.choose_without_replacement("unpaged", &[true, false, false])
    {
        workload.table = PageTableFormat::Ragged;
    }
    let work_fraction = sampler.sample_work_fraction();
    sample_sequences(sampler, &mut workload, kind, size, work_fraction);
    workload.name = format!("{workload_index}-{}{option_suffix}", kind.name());
    workload
}

/// Samples three batches, each with two variants: 10x the sequences, and 10x the page pool.
pub(super) fn sample_scaling_workloads(
    sampler: &mut Sampler,
    size: SizeClass,
) -> Vec<PrefillWorkload> {
    let create_variants = |kind: BatchKind| {
        let mut workload = sample_head_config(sampler, size);
        (workload.page_size, workload.group) = (16, Some("scaling".into()));
        workload.name = format!("scaling-{}", kind.name());
        sample_sequences(sampler, &mut workload, kind, size, 0.05);
        let (mut larger_batch, mut larger_pool) = (workload.clone(), workload.clone());
        larger_batch.name += "-batch-x10";
        larger_batch
            .seqs
            .iter_mut()
            .for_each(|[count, ..]| *count *= 10);
        larger_pool.name += "-pool-x10";
        let count_pages =
            |[count, _, kv_len]: &[u32; 3]| count * kv_len.div_ceil(workload.page_size);
        larger_pool.pool_pages = Some(10 * workload.seqs.iter().map(count_pages).sum::<u32>());
        [workload, larger_batch, larger_pool]
    };
    [Ragged, Decode, Mixed]
        .into_iter()
        .flat_map(create_variants)
        .collect()
}

/// Samples the head counts and head dimensions.
fn sample_head_config(sampler: &mut Sampler, size: SizeClass) -> PrefillWorkload {
    let head_dims = [
        64, 64, 72, 80, 96, 128, 128, 128, 128, 160, 192, 192, 256, 256,
    ];
    let head_dim = sampler.choose_without_replacement("head size", &head_dims);
    let gqa_group_size =
        sampler.choose_without_replacement("group", &[1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16]);
    let kv_heads = match (size, gqa_group_size) {
        (SizeClass::Tiny, _) => 1,
        (SizeClass::Gpu, 1) => {
            sampler.choose_without_replacement("ungrouped heads", &[8, 12, 32, 40])
        }
        _ => sampler.choose_without_replacement("KV heads", &[1, 2, 3, 4, 8, 8]),
    };
    PrefillWorkload {
        q_heads: kv_heads * gqa_group_size,
        kv_heads,
        head_dim,
        v_head_dim: (head_dim == 192 && sampler.choose_without_replacement("V", &[true, false]))
            .then_some(128),
        ..PrefillWorkload::default()
    }
}

/// Samples the dtypes, page size, cache layout and page table format.
fn sample_cache_config(sampler: &mut Sampler, size: SizeClass, workload: &mut PrefillWorkload) {
    use CacheLayout::*;

    let default_dtype = if size == SizeClass::Cpu {
        "f32"
    } else {
        "bf16"
    };
    let (q_dtype, kv_dtype) = sampler.choose_without_replacement(
        "types",
        &[
            (default_dtype, None),
            (default_dtype, None),
            (default_dtype, None),
            ("bf16", None),
            ("bf16", None),
            ("bf16", None),
            ("f16", None),
            ("f16", None),
            ("f16", None),
            ("bf16", Some("e4m3fn")),
            ("f16", Some("e5m2")),
            ("e4m3fn", Some("e4m3fn")),
        ],
    );
    (workload.dtype, workload.kv_dtype) = (
        Some(q_dtype.into()),
        kv_dtype
            .filter(|&kv_dtype| kv_dtype != q_dtype)
            .map(Into::into),
    );
    let scales = [
        KvScaleKind::Tensor,
        KvScaleKind::Tensor,
        KvScaleKind::Head,
        KvScaleKind::Page,
    ];
    workload.kv_scales = kv_dtype.map(|_| sampler.choose_without_replacement("scales", &scales));
    let page_sizes = [
        1, 1, 1, 2, 5, 8, 16, 16, 16, 32, 48, 64, 128, 256, 1000, 1024,
    ];
    workload.page_size = sampler.choose_without_replacement("page size", &page_sizes);
    workload.layout =
        sampler.choose_without_replacement("layout", &[Nhd, Nhd, Nhd, Nhd, Nhd, Hnd, Interleaved]);
    let supports_blocked_layout =
        workload.page_size.is_multiple_of(16) && workload.head_dim.is_multiple_of(16);
    if supports_blocked_layout
        && sampler.choose_without_replacement("blocked", &[true, false, false, false, false, false])
    {
        workload.layout = Blocked;
    }
    workload.table = sampler
        .choose_without_replacement("table", &[PageTableFormat::Csr, PageTableFormat::Blocks]);
}

/// Adds sequences until the workload reaches `work_fraction` of the flop limit or the byte limit.
fn sample_sequences(
    sampler: &mut Sampler,
    workload: &mut PrefillWorkload,
    kind: BatchKind,
    size: SizeClass,
    work_fraction: f64,
) {
    let [max_flop, max_bytes, kv_len_limit] = get_size_limits(size);
    let prefix_len = workload.shared_prefix.unwrap_or(0);
    let head_dim = f64::from(workload.head_dim);
    let estimate_cost = |q_len: u32, kv_len: u32| {
        let slot_count = f64::from(kv_len.next_multiple_of(workload.page_size));
        let [query_count, key_count] = [q_len, kv_len].map(f64::from);
        let attended_key_count = match workload.options.get("window") {
            Some(Window(Some(window_left), _)) => 2.0 * window_left as f64,
            _ => key_count,
        };
        let row_count = query_count * f64::from(workload.q_heads);
        let costs = [
            4.0 * head_dim * row_count * attended_key_count.min(key_count - query_count / 2.0)
                / max_flop,
            // The remaining terms bound the time to verify `out` and to build the page table and mask.
            4.0 * head_dim * (4.0 * row_count + slot_count * f64::from(workload.kv_heads))
                / max_bytes,
            4096.0 * slot_count / f64::from(workload.page_size) / max_bytes,
            workload
                .mask
                .map_or(0.0, |_| 100.0 * query_count * key_count / max_bytes),
        ];
        costs.into_iter().fold(0.0, f64::max) / work_fraction
    };
    let mut max_kv_len = sampler.sample_log_uniform(kv_len_limit / 128.0 + 16.0, kv_len_limit);
    let draft_token_count =
        sampler.sample_log_uniform(2.0, if workload.mask.is_some() { 64.0 } else { 9.0 }) as u32;
    let (mut total_cost, mut seqs) = (0.0, Vec::<[u32; 3]>::new());
    for _ in 0..MAX_SEQUENCE_COUNT {
        let context_len = sampler
            .sample_log_uniform(max_kv_len / 16.0, max_kv_len)
            .ceil() as u32;
        let chunk_len = sampler.sample_log_uniform(32.0, 2048.0) as u32;
        let (q_len, kv_len) = match kind {
            Uniform => (max_kv_len as u32, max_kv_len as u32),
            Ragged => (context_len, context_len),
            ChunkedPrefill => (chunk_len.min(context_len), context_len),
            Mixed if seqs.is_empty() => (chunk_len.min(context_len), context_len),
            Decode | Mixed => (1, context_len),
            Speculative => (draft_token_count, context_len + draft_token_count),
        };
        let (kv_len, cost) = (
            kv_len + prefix_len,
            estimate_cost(q_len, kv_len + prefix_len),
        );
        match seqs.last_mut() {
            None if cost > 0.7 && max_kv_len > 32.0 => {
                max_kv_len *= 0.7;
                continue;
            }
            Some(_) if total_cost + cost > 1.0 => break,
            Some([count, lengths @ ..]) if *lengths == [q_len, kv_len] => *count += 1,
            _ => seqs.push([1, q_len, kv_len]),
        }
        total_cost += cost;
    }
    workload.seqs = seqs;
}

impl BatchKind {
    fn name(self) -> &'static str {
        match self {
            Uniform => "uniform",
            Ragged => "ragged",
            ChunkedPrefill => "chunks",
            Decode => "decode",
            Speculative => "speculative",
            Mixed => "mixed",
        }
    }
}

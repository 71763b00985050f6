//! `append_kv`: writes the keys and values of new tokens into a paged KV cache.

mod cpu;
mod gpu;
pub(super) mod scales;
mod slots;

pub use slots::Slots;

use super::{nhd_shape, per_head_tensor};
use crate::abi::{hiptile_append_args as AppendArgs, hiptile_append_side};
use crate::descriptor::{MagicDivisor, MagicDivisor64};
use crate::kv_cache::batch::KvCacheShape;
use crate::kv_cache::layout::{KvCacheLayout, is_vectorizable};
use crate::{DType, Error, Result, Scale, View, ViewMut};

/// The quantization scales of the caches, as passed to [`RunOptions`](crate::RunOptions). The stored
/// value is the input divided by its scale.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct AppendOptions<'a> {
    /// Divides `k`.
    pub k_scale: Option<Scale<'a>>,
    /// Divides `v`.
    pub v_scale: Option<Scale<'a>>,
}

impl<'a> AppendOptions<'a> {
    /// Sets [`k_scale`](field@Self::k_scale).
    #[must_use]
    pub fn k_scale(self, k_scale: impl Into<Scale<'a>>) -> Self {
        Self {
            k_scale: Some(k_scale.into()),
            ..self
        }
    }

    /// Sets [`v_scale`](field@Self::v_scale).
    #[must_use]
    pub fn v_scale(self, v_scale: impl Into<Scale<'a>>) -> Self {
        Self {
            v_scale: Some(v_scale.into()),
            ..self
        }
    }

    /// Fails if a cache may overlap an input or the other cache. The borrow checker rules that out, except
    /// for views of foreign pointers.
    pub fn check_apart(
        &self,
        k: &View<'_>,
        v: &View<'_>,
        k_cache: &ViewMut<'_>,
        v_cache: &ViewMut<'_>,
    ) -> Result<()> {
        let inputs = [
            ("k", Some(k)),
            ("v", Some(v)),
            ("k_scale", self.k_scale.as_ref().and_then(Scale::tensor)),
            ("v_scale", self.v_scale.as_ref().and_then(Scale::tensor)),
        ];
        ViewMut::check_outputs_disjoint(("k_cache", k_cache), ("v_cache", Some(v_cache)), &inputs)
    }
}

/// Enqueues the copy of `k` and `v`, each [tokens, KV heads, head size], into their caches.
///
/// The caches have any layout that [`Qkv`](crate::Qkv) accepts, and the dtype of `k` or fp8. Values are
/// rounded to nearest, and saturate in fp8. Invalid slots in host memory are rejected before anything is
/// written. Invalid slots in GPU memory are skipped, and [`check_errors`](crate::check_errors) reports them.
///
/// Where a scale tensor holds 0, the values must be 0 and are stored as 0. Any other value, or a scale
/// that is not finite, is an error: the CPU writes nothing, and a GPU stores 0 and reports it to `check_errors`.
///
/// ```
/// use hiptile::{AppendOptions, PageTable, Slots, View, ViewMut, append_kv};
///
/// // `kv_len` is 3, on pages 1 and 0 with a page size of 2. The last two tokens are new.
/// let new = [[1f32; 8], [2.0; 8]];
/// let new = View::packed(new.as_flattened(), &[2, 1, 8])?;
/// let (mut k_cache, mut v_cache) = ([[0f32; 8]; 4], [0f32; 4 * 8]);
/// let slots = Slots::Last {
///     qo_indptr: View::from(&[0, 2]),
///     table: PageTable::csr(&[0, 2], &[1, 0], &[1]),
/// };
/// append_kv(
///     &new,
///     &new,
///     &mut ViewMut::packed(k_cache.as_flattened_mut(), &[2, 2, 1, 8])?,
///     &mut ViewMut::packed(&mut v_cache, &[2, 2, 1, 8])?,
///     &slots,
///     &AppendOptions::default(),
/// )?;
/// assert_eq!(k_cache.map(|key| key[0]), [2.0, 0.0, 0.0, 1.0]);
/// # Ok::<(), hiptile::Error>(())
/// ```
pub fn append_kv(
    k: &View<'_>,
    v: &View<'_>,
    k_cache: &mut ViewMut<'_>,
    v_cache: &mut ViewMut<'_>,
    slots: &Slots<'_>,
    options: &AppendOptions<'_>,
) -> Result<()> {
    let (k_cache, v_cache, stream) = (k_cache.view(), v_cache.view(), k.stream());
    let dtypes @ [source_dtype, cache_dtype] = check_dtypes(k, &k_cache)?;
    for (name, view, dtype) in [
        ("v", v, source_dtype),
        ("k_cache", &k_cache, cache_dtype),
        ("v_cache", &v_cache, cache_dtype),
    ] {
        view.check_stream(name, stream)?;
        view.check_dtype(name, dtype)?;
    }
    let (k_layout, v_layout) = (
        KvCacheLayout::from_k_cache(&k_cache)?,
        KvCacheLayout::from_v_cache(&v_cache)?,
    );
    k_layout.check_matches_v(&v_layout, &k_cache, &v_cache)?;
    let [page_count, page_size, kv_head_count, _] = k_layout.lengths;
    Error::check_limit("the number of pages", page_count as u128, u32::MAX.into())?;
    Error::check_limit("the page size", page_size as u128, u32::MAX.into())?;
    let cache_shape = KvCacheShape {
        page_size: page_size as u32,
        page_count: page_count as u32,
    };
    let [token_count, ..] = nhd_shape::validate_nhd_shape("k", k)?;

    let lower_operand = |[name, scale_name]: [&'static str; 2],
                         view: &View<'_>,
                         cache_layout: &KvCacheLayout,
                         scale: Option<Scale<'_>>| {
        let [_, head_count, head_dim] = nhd_shape::validate_nhd_shape(name, view)?;
        view.check_lengths(
            name,
            &[token_count.into(), kv_head_count, cache_layout.lengths[3]],
        )?;
        if source_dtype.is_fp8() && scale.is_some() {
            return Err(view.make_dtype_error(
                name,
                format!("fp8 input is stored without scaling, so `{scale_name}` must be omitted"),
            ));
        }
        let (scale, scales) = per_head_tensor::lower_scale(scale_name, &scale, |view| {
            per_head_tensor::lower_per_page(
                scale_name,
                view,
                [cache_shape.page_count, head_count],
                stream,
            )
        })?;
        if scale == 0.0 {
            return Err(Error::Argument {
                name: scale_name,
                value: scale.to_string(),
                expected: "it must be non-zero, as the values are divided by it".into(),
            });
        }
        let make_divisor = |count| {
            MagicDivisor::new(count)
                .expect("head_dim and the head count are positive")
                .into()
        };
        Ok(hiptile_append_side {
            source: view.make_strided4(),
            cache: cache_layout.lowered,
            scales,
            head_chunks: make_divisor(head_dim / 8),
            token_chunks: make_divisor(head_count * head_dim / 8),
            scale,
            converts: (source_dtype != cache_dtype || scale != 1.0 || scales.address != 0).into(),
            source_is_chunks: is_vectorizable(view, 2).into(),
            cache_is_chunks: cache_layout.is_vectorizable.into(),
            ..Default::default()
        })
    };
    let mut operands = [
        lower_operand(["k", "k_scale"], k, &k_layout, options.k_scale)?,
        lower_operand(["v", "v_scale"], v, &v_layout, options.v_scale)?,
    ];
    (
        operands[0].column_block_stride,
        operands[1].slot_block_stride,
    ) = (k_layout.block_stride, v_layout.block_stride);
    let [source_format, cache_format] = dtypes.map(|dtype| {
        dtype
            .to_abi_format()
            .expect("check_dtypes accepts only float formats")
    });
    let args = AppendArgs {
        sides: operands,
        page_size: MagicDivisor64::new(page_size as u64)
            .expect("page_size is positive")
            .into(),
        source_format,
        cache_format,
        kv_heads: kv_head_count as u32,
        block_shift: KvCacheLayout::compute_block_shift(cache_dtype.bytes()),
        ..AppendArgs::default()
    };
    // SAFETY: the tensors have matching shapes and belong to `stream`, and the caches are exclusive.
    unsafe {
        if stream.device().is_cpu() {
            let slots = slots.resolve_on_host(token_count, cache_shape)?;
            scales::check_on_host(&args, source_dtype, &slots)?;
            cpu::append(&args, dtypes, &slots)
        } else {
            gpu::append(stream, args, slots, token_count, cache_shape)
        }
    }
}

fn check_dtypes(k: &View<'_>, k_cache: &View<'_>) -> Result<[DType; 2]> {
    let (source_dtype, cache_dtype) = (k.dtype(), k_cache.dtype());
    if source_dtype.to_abi_format().is_none()
        || (source_dtype == DType::F32 && !k.device().is_cpu())
    {
        return Err(k.make_dtype_error("k", "it must be bf16, f16 or fp8, or f32 on the CPU"));
    }
    if cache_dtype != source_dtype && (source_dtype.is_fp8() || !cache_dtype.is_fp8()) {
        let fp8_suffix = if source_dtype.is_fp8() { "" } else { " or fp8" };
        return Err(k_cache.make_dtype_error(
            "k_cache",
            format!("`k` is {source_dtype}, so the caches must be {source_dtype}{fp8_suffix}"),
        ));
    }
    Ok([source_dtype, cache_dtype])
}

//! The input tensors of a call, and validation of their shapes and dtypes.

use super::RunOptions;
use crate::kv_cache::MAX_TOKENS;
use crate::kv_cache::layout::KvCacheLayout;
use crate::{DType, Error, Result, View, ViewMut};

/// Head sizes are multiples of this, so that a row of 16-bit elements consists of 16-byte vectors.
pub(super) const HEAD_DIM_ALIGNMENT: i64 = 8;
pub(super) const MAX_HEAD_DIM: u32 = 256;
const MAX_HEADS: u32 = 1 << 16;

/// One layer's queries and KV cache. Strides define the layout: an HND cache is a permuted view.
#[derive(Debug, Clone, Copy)]
pub struct Qkv<'a> {
    /// [tokens, query heads, head size]: bf16 or f16, f32 on the CPU, or fp8 with fp8 caches.
    pub q: View<'a>,
    /// [pages, page size, KV heads, head size], or without the page size if that is 1; of the type of
    /// `q`, or fp8. Also aiter's [pages, KV heads, head size / x, page size, x], where x elements are 16 bytes.
    pub k_cache: View<'a>,
    /// As `k_cache`, but its head size may differ. aiter's is [pages, KV heads, page size / x, head size, x].
    pub v_cache: View<'a>,
}

/// The dtypes and dimensions that a plan fixes. Token and page counts may change between runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct ProblemShape {
    /// Also the input dtype of the matrix multiplications.
    pub out_dtype: DType,
    pub q_dtype: DType,
    pub cache_dtype: DType,
    pub kv_head_count: u32,
    /// Query heads per KV head.
    pub gqa_group_size: u32,
    pub head_dim: u32,
    pub head_dim_v: u32,
    pub page_size: u32,
}

/// A [`Qkv`] whose streams, dtypes and shapes are consistent.
pub(super) struct ValidatedQkv<'a> {
    pub qkv: &'a Qkv<'a>,
    pub k: KvCacheLayout,
    pub v: KvCacheLayout,
    pub shape: ProblemShape,
    pub token_count: u32,
    pub page_count: u32,
}

impl Qkv<'_> {
    /// The shape of `out`: [tokens, query heads, V's head size].
    pub fn out_lengths(&self) -> Result<[i64; 3]> {
        Ok(self.validate()?.out_lengths())
    }

    /// The dtype of `out`: that of `q`, or bf16 if `q` is fp8.
    pub fn out_dtype(&self) -> DType {
        if self.q.dtype().is_fp8() {
            DType::BF16
        } else {
            self.q.dtype()
        }
    }

    fn check_dtypes(&self) -> Result<()> {
        let Self {
            q,
            k_cache,
            v_cache,
        } = self;
        let is_f32 = q.device().is_cpu() && q.dtype() == DType::F32;
        if !(is_f32 || matches!(self.out_dtype(), DType::BF16 | DType::F16)) {
            return Err(
                q.make_dtype_error("q", "prefill takes bf16, f16 and fp8, and f32 on the CPU")
            );
        }
        if !k_cache.dtype().is_fp8() && k_cache.dtype() != q.dtype() {
            return Err(k_cache.make_dtype_error(
                "k_cache",
                format!("`q` is {}, and a cache must be that or fp8", q.dtype()),
            ));
        }
        if v_cache.dtype() != k_cache.dtype() {
            return Err(
                v_cache.make_dtype_error("v_cache", format!("`k_cache` is {}", k_cache.dtype()))
            );
        }
        Ok(())
    }

    /// Fails if `out` or `lse` may overlap an input or each other. The borrow checker already prevents
    /// that, so this is needed only for views of foreign pointers.
    pub fn check_apart(
        &self,
        options: &RunOptions<'_>,
        out: &ViewMut<'_>,
        lse: Option<&ViewMut<'_>>,
    ) -> Result<()> {
        let inputs = [
            ("q", Some(&self.q)),
            ("k_cache", Some(&self.k_cache)),
            ("v_cache", Some(&self.v_cache)),
        ];
        ViewMut::check_outputs_disjoint(("out", out), ("lse", lse), &inputs)?;
        // The outputs are disjoint from each other, so each is checked alone.
        let option_tensors = options.list_tensors();
        ViewMut::check_outputs_disjoint(("out", out), ("lse", None), &option_tensors)?;
        lse.map_or(Ok(()), |lse| {
            ViewMut::check_outputs_disjoint(("lse", lse), ("out", None), &option_tensors)
        })
    }

    pub(super) fn validate(&self) -> Result<ValidatedQkv<'_>> {
        let Self {
            q,
            k_cache,
            v_cache,
        } = self;
        k_cache.check_stream("k_cache", q.stream())?;
        v_cache.check_stream("v_cache", q.stream())?;
        self.check_dtypes()?;
        let &[token_count, head_count, head_dim] = q.lengths() else {
            return Err(q.make_shape_error("q", "it must be [tokens, heads, head size]"));
        };
        let (k, v) = (
            KvCacheLayout::from_k_cache(k_cache)?,
            KvCacheLayout::from_v_cache(v_cache)?,
        );
        let ([page_count, page_size, kv_head_count, head_dim_k], [.., head_dim_v]) =
            (k.lengths, v.lengths);

        if head_dim_k != head_dim {
            return Err(
                k_cache.make_shape_error("k_cache", format!("the head size of `q` is {head_dim}"))
            );
        }
        k.check_matches_v(&v, k_cache, v_cache)?;
        if head_count == 0 || head_count % kv_head_count != 0 {
            let expected =
                format!("its heads must be a positive multiple of the {kv_head_count} KV heads");
            return Err(q.make_shape_error("q", expected));
        }
        for (name, view, dim) in [("q", q, head_dim), ("v_cache", v_cache, head_dim_v)] {
            if dim == 0 || dim % HEAD_DIM_ALIGNMENT != 0 {
                let expected =
                    format!("its head size must be a positive multiple of {HEAD_DIM_ALIGNMENT}");
                return Err(view.make_shape_error(name, expected));
            }
        }

        let check_head_dim = |dim| check_length("the head size", dim, MAX_HEAD_DIM);
        let shape = ProblemShape {
            out_dtype: self.out_dtype(),
            q_dtype: q.dtype(),
            cache_dtype: k_cache.dtype(),
            gqa_group_size: check_length("the number of query heads", head_count, MAX_HEADS)?
                / kv_head_count as u32,
            kv_head_count: kv_head_count as u32,
            head_dim: check_head_dim(head_dim)?,
            head_dim_v: check_head_dim(head_dim_v)?,
            page_size: check_length("the page size", page_size, u32::MAX)?,
        };
        Ok(ValidatedQkv {
            qkv: self,
            k,
            v,
            shape,
            token_count: check_length("the number of tokens", token_count, MAX_TOKENS)?,
            page_count: check_length("the number of pages", page_count, u32::MAX)?,
        })
    }
}

impl ValidatedQkv<'_> {
    pub fn out_lengths(&self) -> [i64; 3] {
        [
            self.token_count,
            self.shape.kv_head_count * self.shape.gqa_group_size,
            self.shape.head_dim_v,
        ]
        .map(i64::from)
    }

    /// Fails unless `q` has at least `token_count` tokens and the caches have at least `page_count` pages.
    pub fn check_batch_fits(&self, token_count: u32, page_count: u32) -> Result<()> {
        if token_count > self.token_count {
            Err(self
                .qkv
                .q
                .make_shape_error("q", format!("`qo_indptr` ends at token {token_count}")))
        } else if page_count > self.page_count {
            Err(self.qkv.k_cache.make_shape_error(
                "k_cache",
                format!("the page table reaches index {}", page_count - 1),
            ))
        } else {
            Ok(())
        }
    }

    /// Fails unless the dtypes and dimensions equal `planned_shape`.
    pub fn check_matches_plan(&self, planned_shape: &ProblemShape) -> Result<()> {
        let Qkv {
            q,
            k_cache,
            v_cache,
        } = self.qkv;
        let ProblemShape {
            out_dtype: _,
            q_dtype,
            cache_dtype,
            kv_head_count,
            gqa_group_size,
            head_dim,
            head_dim_v,
            page_size,
        } = *planned_shape;
        if self.shape == *planned_shape {
            Ok(())
        } else if q.dtype() != q_dtype {
            Err(q.make_dtype_error("q", format!("the plan was made for {q_dtype}")))
        } else if k_cache.dtype() != cache_dtype {
            Err(k_cache.make_dtype_error("k_cache", format!("the plan was made for {cache_dtype}")))
        } else if q.lengths()[1..] != [kv_head_count * gqa_group_size, head_dim].map(i64::from) {
            Err(q.make_shape_error(
                "q",
                format!(
                    "the plan was made for {} heads of size {head_dim}",
                    kv_head_count * gqa_group_size
                ),
            ))
        } else if self.shape.head_dim_v != head_dim_v {
            Err(v_cache.make_shape_error(
                "v_cache",
                format!("the plan was made for head size {head_dim_v}"),
            ))
        } else {
            let expected =
                format!("the plan was made for page size {page_size} with {kv_head_count} heads");
            Err(k_cache.make_shape_error("k_cache", expected))
        }
    }
}

fn check_length(description: &'static str, length: i64, limit: u32) -> Result<u32> {
    Error::check_limit(description, length as u128, limit.into()).map(|()| length as u32)
}

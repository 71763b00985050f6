//! `merge_states`: combines attention outputs over disjoint sets of keys, using their LSEs.

pub(super) mod cpu;

use super::nhd_shape;
use super::prefill::Attention;
use crate::abi::{
    HIPTILE_MERGE_THREADS as THREADS_PER_BLOCK, hiptile_merge_args as MergeArgs,
    hiptile_merge_state,
};
use crate::descriptor::{MagicDivisor, MagicDivisor64};
use crate::device::{Grid, Module};
use crate::kv_cache::layout::is_vectorizable;
use crate::tensor::overlap;
use crate::{DType, Result, Tensor, View, ViewMut};

/// The attention output and LSE of a set of queries over a subset of their keys.
#[derive(Debug, Clone, Copy)]
pub struct State<'a> {
    /// [tokens, heads, head size]: bf16, f16 or f32.
    pub out: View<'a>,
    /// f32 [tokens, heads], natural log. An LSE of -inf or +inf marks an empty row, whose `out` is ignored.
    pub lse: View<'a>,
}

impl Attention {
    /// Borrows `out` and `lse` as an input of [`merge_states`].
    pub fn state(&self) -> State<'_> {
        State {
            out: self.out.view(),
            lse: self.lse.view(),
        }
    }
}

impl State<'_> {
    /// Fails if the outputs of merging `self` and `other` may overlap each other or an input, unless `out` is
    /// exactly the `out` of a state. This is for views of foreign pointers.
    pub fn check_overlap(
        &self,
        other: &State<'_>,
        out: &ViewMut<'_>,
        lse: &ViewMut<'_>,
    ) -> Result<()> {
        let lses = [("lse_a", Some(&self.lse)), ("lse_b", Some(&other.lse))];
        ViewMut::check_outputs_disjoint(("out", out), ("lse", Some(lse)), &lses)?;
        for (name, input) in [("out_a", &self.out), ("out_b", &other.out)] {
            overlap::check_same_or_disjoint(name, input, &out.view())?;
            ViewMut::check_outputs_disjoint(("lse", lse), ("", None), &[(name, Some(input))])?;
        }
        Ok(())
    }

    /// Validates the stream, dtype and shape against `reference`, the first state's `out`, and lowers the views.
    fn lower(
        &self,
        [out_name, lse_name]: [&'static str; 2],
        reference: &View<'_>,
    ) -> Result<hiptile_merge_state> {
        for (name, view, dtype, rank) in [
            (out_name, self.out, reference.dtype(), 3),
            (lse_name, self.lse, DType::F32, 2),
        ] {
            view.check_stream(name, reference.stream())?;
            view.check_dtype(name, dtype)?;
            view.check_lengths(name, &reference.lengths()[..rank])?;
        }
        Ok(hiptile_merge_state {
            out: self.out.make_strided4(),
            lse: self.lse.make_strided4(),
        })
    }
}

/// Returns the attention over the keys of both states, computed on the stream of their tensors.
///
/// ```
/// use hiptile::{State, View, merge_states};
///
/// // The softmax denominator of `b` is three times that of `a`.
/// let lse = [[0.0], [3f32.ln()]];
/// let a = State { out: View::packed(&[4f32; 8], &[1, 1, 8])?, lse: View::packed(&lse[0], &[1, 1])? };
/// let b = State { out: View::packed(&[8f32; 8], &[1, 1, 8])?, lse: View::packed(&lse[1], &[1, 1])? };
/// let merged = merge_states(&a, &b)?;
/// assert!((merged.out.to_vec::<f32>()?[0] - 7.0).abs() < 1e-5);
/// assert!((merged.lse.to_vec::<f32>()?[0] - 4f32.ln()).abs() < 1e-5);
/// # Ok::<(), hiptile::Error>(())
/// ```
pub fn merge_states(a: &State<'_>, b: &State<'_>) -> Result<Attention> {
    let (stream, lengths) = (a.out.stream(), validate_first_state(&a.out)?.map(i64::from));
    let mut out = Tensor::empty(stream, a.out.dtype(), &lengths)?;
    let mut lse = Tensor::empty(stream, DType::F32, &lengths[..2])?;
    merge_states_into(a, b, &mut out.view_mut()?, &mut lse.view_mut()?)?;
    Ok(Attention { out, lse })
}

/// [`merge_states`], writing to tensors with the shapes and dtypes of the states.
pub fn merge_states_into(
    a: &State<'_>,
    b: &State<'_>,
    out: &mut ViewMut<'_>,
    lse: &mut ViewMut<'_>,
) -> Result<()> {
    static MODULE: Module = crate::include_module!("merge");

    let (reference, merged) = (
        &a.out,
        State {
            out: out.view(),
            lse: lse.view(),
        },
    );
    let lengths @ [token_count, head_count, head_dim] = validate_first_state(reference)?;
    let inputs = [
        a.lower(["out_a", "lse_a"], reference)?,
        b.lower(["out_b", "lse_b"], reference)?,
    ];
    let output = merged.lower(["out", "lse"], reference)?;
    let (stream, dtype) = (reference.stream(), reference.dtype());
    if reference.descriptor().is_empty() {
        return Ok(());
    }
    if stream.device().is_cpu() {
        // SAFETY: these are non-empty host tensors of `dtype` and `lengths`, and the outputs are exclusive.
        return unsafe { cpu::merge(&inputs, &output, dtype, lengths) };
    }

    let is_vectorized = [a, b, &merged]
        .iter()
        .all(|state| is_vectorizable(&state.out, 2));
    let items_per_head = if is_vectorized {
        head_dim * dtype.bytes() as u32 / 16
    } else {
        head_dim
    };
    let items_per_token = u64::from(head_count * items_per_head);
    let item_count = u64::from(token_count) * items_per_token;
    let block_count = item_count
        .div_ceil(THREADS_PER_BLOCK.into())
        .min(Grid::max_block_count(THREADS_PER_BLOCK).into()) as u32;
    let args = MergeArgs {
        parts: inputs,
        merged: output,
        token_pieces: MagicDivisor64::new(items_per_token)
            .expect("the tensors are not empty")
            .into(),
        piece_count: item_count,
        head_pieces: MagicDivisor::new(items_per_head)
            .expect("head_dim is positive")
            .into(),
        format: dtype.to_abi_format().expect("dtype is bf16, f16 or f32"),
        is_vectors: is_vectorized.into(),
        threads: block_count * THREADS_PER_BLOCK,
    };
    let kernel = MODULE.kernel(stream.device(), "hiptile_merge_states")?;
    // SAFETY: `args` is the kernel's parameter type, and its tensors have equal shapes and belong to `stream`.
    unsafe { stream.launch(kernel, Grid::new(block_count, THREADS_PER_BLOCK), &args) }
}

fn validate_first_state(out: &View<'_>) -> Result<[u32; 3]> {
    if !matches!(out.dtype(), DType::BF16 | DType::F16 | DType::F32) {
        return Err(out.make_dtype_error("out_a", "it must be bf16, f16 or f32"));
    }
    nhd_shape::validate_nhd_shape("out_a", out)
}

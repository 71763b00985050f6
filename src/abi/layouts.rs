//! Conversions of views, descriptors and chains to kernel arguments.

use static_assertions::const_assert_eq;

use super::*;
use crate::View;
use crate::descriptor::chain::step::{Op, Step};
use crate::descriptor::{Chain, Descriptor, DynChain, DynDescriptor, MAX_RANK};

const_assert_eq!(Op::Affine as u32, HIPTILE_OP_AFFINE);
const_assert_eq!(Op::Add as u32, HIPTILE_OP_ADD);
const_assert_eq!(Op::Guard as u32, HIPTILE_OP_GUARD);
const_assert_eq!(Op::Divide as u32, HIPTILE_OP_DIVIDE);
const_assert_eq!(Op::Xor as u32, HIPTILE_OP_XOR);
const_assert_eq!(Op::Gather as u32, HIPTILE_OP_GATHER);

fn pad_to_max_rank(values: &[i64]) -> [i64; MAX_RANK] {
    std::array::from_fn(|dim| values.get(dim).copied().unwrap_or(0))
}

impl From<View<'_>> for hiptile_memory {
    fn from(view: View<'_>) -> Self {
        let span = view.span();
        Self {
            base: view.base(),
            begin: span.start,
            end: span.end,
        }
    }
}

impl From<&DynDescriptor> for hiptile_strided {
    fn from(layout: &DynDescriptor) -> Self {
        Self {
            offset: layout.offset(),
            lengths: pad_to_max_rank(layout.lengths()),
            strides: pad_to_max_rank(layout.strides()),
            vector_lengths: std::array::from_fn(|dim| layout.vector_length(dim)),
        }
    }
}

impl<const R: usize> From<&Descriptor<R>> for hiptile_strided {
    fn from(layout: &Descriptor<R>) -> Self {
        layout.as_dyn().into()
    }
}

impl From<&DynChain> for hiptile_chain {
    fn from(chain: &DynChain) -> Self {
        let (linear_strides, linear_mask) = chain.linear_strides_and_mask();
        Self {
            offset: chain.base().offset(),
            base_strides: pad_to_max_rank(chain.base().strides()),
            lengths: pad_to_max_rank(chain.lengths()),
            linear_strides,
            vector_lengths: std::array::from_fn(|dim| chain.vector_length(dim)),
            slots: chain.slots,
            rank: chain.rank() as u16,
            linear_mask,
            step_count: chain.step_count as u32,
            steps: chain.steps.map(
                |Step {
                     op,
                     to,
                     from,
                     shift,
                     a,
                     b,
                 }| hiptile_step {
                    a,
                    b,
                    op: op as u16,
                    to: to.into(),
                    from: from.into(),
                    shift: shift.into(),
                },
            ),
        }
    }
}

impl<const R: usize> From<&Chain<R>> for hiptile_chain {
    fn from(chain: &Chain<R>) -> Self {
        chain.as_dyn().into()
    }
}

//! Conversions between a `Case` and the library's options. Each lists every field of `PlanOptions` or
//! `RunOptions`, so a new option does not compile until the cases have it.

use super::option_tensors::OptionTensors;
use crate::check::test_tensor::TestTensor;
use crate::check::{Case, ScaleGranularity};
use crate::{PlanOptions, Result, RunOptions, Scale, View};

impl Case {
    pub(super) fn to_plan_options<'a>(&self, mask: Option<View<'a>>) -> PlanOptions<'a> {
        PlanOptions {
            causal: self.causal,
            window: self.window,
            kept_tokens: self.kept_tokens,
            mask,
            batch_invariant: self.batch_invariant,
            capacity: None,
        }
    }

    pub(super) fn to_run_options<'a>(&self, tensors: &'a OptionTensors) -> Result<RunOptions<'a>> {
        let view_tensor =
            |tensor: &'a Option<TestTensor>| tensor.as_ref().map(TestTensor::view).transpose();
        let get_scale = |tensor_index: usize| match self.scales[tensor_index] {
            Some(ScaleGranularity::Value(value)) => Ok(Some(Scale::Value(value))),
            _ => view_tensor(&tensors.scales[tensor_index]).map(|view| view.map(Scale::Tensor)),
        };
        Ok(RunOptions {
            scale: self.scale,
            soft_cap: self.soft_cap,
            sinks: view_tensor(&tensors.sinks)?,
            alibi_slopes: view_tensor(&tensors.alibi_slopes)?,
            q_scale: get_scale(0)?,
            k_scale: get_scale(1)?,
            v_scale: get_scale(2)?,
        })
    }

    /// Copies the scalar options, scalar scales included. A case generates its own tensors and has no
    /// capacity, so those options are not copied.
    #[must_use]
    pub fn with_scalar_options(
        mut self,
        plan_options: &PlanOptions<'_>,
        run_options: &RunOptions<'_>,
    ) -> Self {
        let PlanOptions {
            causal,
            window,
            kept_tokens,
            mask: _,
            batch_invariant,
            capacity: _,
        } = *plan_options;
        let RunOptions {
            scale,
            soft_cap,
            sinks: _,
            alibi_slopes: _,
            q_scale,
            k_scale,
            v_scale,
        } = *run_options;
        for (granularity, tensor_scale) in self.scales.iter_mut().zip([q_scale, k_scale, v_scale]) {
            if let Some(Scale::Value(value)) = tensor_scale {
                *granularity = Some(ScaleGranularity::Value(value));
            }
        }
        Self {
            causal,
            window,
            kept_tokens,
            batch_invariant,
            scale,
            soft_cap,
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalar_options_are_copied_and_generated_tensors_are_kept() {
        let case = Case {
            sinks: vec![1.0],
            scales: [
                None,
                Some(ScaleGranularity::PerPage),
                Some(ScaleGranularity::PerPage),
            ],
            ..Case::new(&[(1, 2)])
        };
        let expected = Case {
            causal: false,
            window: (Some(3), Some(4)),
            kept_tokens: 5,
            batch_invariant: true,
            scale: Some(6.0),
            soft_cap: Some(7.0),
            scales: [
                None,
                Some(ScaleGranularity::PerPage),
                Some(ScaleGranularity::Value(8.0)),
            ],
            ..case.clone()
        };
        let run_options = RunOptions::default().scale(6.0).soft_cap(7.0).v_scale(8.0);
        assert_eq!(
            case.with_scalar_options(&expected.to_plan_options(None), &run_options),
            expected
        );
    }
}

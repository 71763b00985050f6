//! `hiptile_prefill` and the `hiptile_prefill_plan` functions.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::arguments::{import_batch, import_batch_for_plan, import_outputs, import_qkv};
use super::bindings::*;
use super::options::OptionArguments;
use super::{catch_errors, require_non_null};
use crate::{PlanOptions, PrefillPlan, Qkv, Result, RunOptions, SharedPlan, Stream, prefill_into};

/// The type behind the opaque `hiptile_prefill_plan`.
type Plan = SharedPlan;

/// Imports `qkv` on `stream` and calls `body` under `catch_errors`.
unsafe fn with_qkv(
    qkv: Option<&hiptile_qkv>,
    stream: *mut c_void,
    body: impl FnOnce(&Qkv<'_>) -> Result<()>,
) -> hiptile_status {
    catch_errors(|| {
        let qkv = require_non_null("qkv", qkv)?;
        // SAFETY: `stream` is null or a stream of `q`'s device, and the tensors are valid for the call.
        unsafe { body(&import_qkv(qkv, &qkv.q.device.import_stream(stream)?)?) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_prefill(
    qkv: Option<&hiptile_qkv>,
    batch: Option<&hiptile_batch>,
    plan_options: Option<&hiptile_plan_options>,
    run_options: Option<&hiptile_run_options>,
    out: Option<&hiptile_tensor>,
    lse: Option<&hiptile_tensor>,
    stream: *mut c_void,
) -> hiptile_status {
    let options = OptionArguments::Structs(plan_options, run_options);
    // SAFETY: the header requires every non-null pointer to be valid for the call.
    unsafe { run_one_shot(qkv, batch, options, out, lse, stream) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_prefill_with_options(
    qkv: Option<&hiptile_qkv>,
    batch: Option<&hiptile_batch>,
    options: *const hiptile_option,
    option_count: u32,
    out: Option<&hiptile_tensor>,
    lse: Option<&hiptile_tensor>,
    stream: *mut c_void,
) -> hiptile_status {
    let options = OptionArguments::Named {
        options,
        option_count,
        accepted_fields: &[PlanOptions::FIELDS, RunOptions::FIELDS],
    };
    // SAFETY: the header requires `option_count` options, and every non-null pointer to be valid for the call.
    unsafe { run_one_shot(qkv, batch, options, out, lse, stream) }
}

unsafe fn run_one_shot(
    qkv: Option<&hiptile_qkv>,
    batch: Option<&hiptile_batch>,
    options: OptionArguments<'_>,
    out: Option<&hiptile_tensor>,
    lse: Option<&hiptile_tensor>,
    stream: *mut c_void,
) -> hiptile_status {
    // SAFETY: the header requires every non-null pointer to be valid for the call.
    unsafe {
        with_qkv(qkv, stream, |qkv| {
            let stream = qkv.q.stream();
            let (mut plan_options, run_options) = options.import(stream)?;
            let (qo_indptr, table) = import_batch_for_plan(batch, &mut plan_options, stream)?;
            let (mut out, mut lse) = import_outputs(qkv, &run_options, out, lse)?;
            prefill_into(
                qkv,
                qo_indptr,
                &table,
                &plan_options,
                &run_options,
                &mut out,
                lse.as_mut(),
            )
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_prefill_plan_create(
    qkv: Option<&hiptile_qkv>,
    batch: Option<&hiptile_batch>,
    options: Option<&hiptile_plan_options>,
    stream: *mut c_void,
    plan: Option<&mut MaybeUninit<Option<Box<Plan>>>>,
) -> hiptile_status {
    let options = OptionArguments::Structs(options, None);
    // SAFETY: the header requires every non-null pointer to be valid for the call.
    unsafe { create_plan(qkv, batch, options, stream, plan) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_prefill_plan_create_with_options(
    qkv: Option<&hiptile_qkv>,
    batch: Option<&hiptile_batch>,
    options: *const hiptile_option,
    option_count: u32,
    stream: *mut c_void,
    plan: Option<&mut MaybeUninit<Option<Box<Plan>>>>,
) -> hiptile_status {
    let options = OptionArguments::Named {
        options,
        option_count,
        accepted_fields: &[PlanOptions::FIELDS],
    };
    // SAFETY: the header requires `option_count` options, and every non-null pointer to be valid for the call.
    unsafe { create_plan(qkv, batch, options, stream, plan) }
}

unsafe fn create_plan(
    qkv: Option<&hiptile_qkv>,
    batch: Option<&hiptile_batch>,
    options: OptionArguments<'_>,
    stream: *mut c_void,
    plan: Option<&mut MaybeUninit<Option<Box<Plan>>>>,
) -> hiptile_status {
    let plan = plan.map(|plan| plan.write(None));
    // SAFETY: the header requires every non-null pointer to be valid for the call.
    unsafe {
        with_qkv(qkv, stream, |qkv| {
            let (plan, stream) = (require_non_null("plan", plan)?, qkv.q.stream());
            let (mut options, _) = options.import(stream)?;
            let (qo_indptr, table) = import_batch_for_plan(batch, &mut options, stream)?;
            let new_plan = PrefillPlan::new(qkv, qo_indptr, &table, &options)?;
            *plan = Some(Box::new(Plan::new(new_plan)));
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_prefill_plan_update(
    plan: Option<&Plan>,
    batch: Option<&hiptile_batch>,
    stream: *mut c_void,
) -> hiptile_status {
    catch_errors(|| {
        let plan = require_non_null("plan", plan)?;
        // SAFETY: `stream` is valid for this call, and each later call on the plan passes its own stream.
        let stream = unsafe { Stream::from_raw(plan.device(), stream) };
        // SAFETY: each pointer of `batch` is null or points to a valid tensor.
        let (qo_indptr, table, mask) = unsafe { import_batch(batch, &stream)? };
        plan.update(&stream, qo_indptr, &table, mask)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_prefill_plan_run(
    plan: Option<&Plan>,
    qkv: Option<&hiptile_qkv>,
    options: Option<&hiptile_run_options>,
    out: Option<&hiptile_tensor>,
    lse: Option<&hiptile_tensor>,
    stream: *mut c_void,
) -> hiptile_status {
    let options = OptionArguments::Structs(None, options);
    // SAFETY: the header requires every non-null pointer to be valid for the call.
    unsafe { run_plan(plan, qkv, options, out, lse, stream) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiptile_prefill_plan_run_with_options(
    plan: Option<&Plan>,
    qkv: Option<&hiptile_qkv>,
    options: *const hiptile_option,
    option_count: u32,
    out: Option<&hiptile_tensor>,
    lse: Option<&hiptile_tensor>,
    stream: *mut c_void,
) -> hiptile_status {
    let options = OptionArguments::Named {
        options,
        option_count,
        accepted_fields: &[RunOptions::FIELDS],
    };
    // SAFETY: the header requires `option_count` options, and every non-null pointer to be valid for the call.
    unsafe { run_plan(plan, qkv, options, out, lse, stream) }
}

unsafe fn run_plan(
    plan: Option<&Plan>,
    qkv: Option<&hiptile_qkv>,
    options: OptionArguments<'_>,
    out: Option<&hiptile_tensor>,
    lse: Option<&hiptile_tensor>,
    stream: *mut c_void,
) -> hiptile_status {
    // SAFETY: the header requires every non-null pointer to be valid for the call.
    unsafe {
        with_qkv(qkv, stream, |qkv| {
            let (_, options) = options.import(qkv.q.stream())?;
            let (mut out, mut lse) = import_outputs(qkv, &options, out, lse)?;
            require_non_null("plan", plan)?.run(qkv, &options, &mut out, lse.as_mut())
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn hiptile_prefill_plan_destroy(plan: Option<Box<Plan>>) {
    catch_errors(|| {
        drop(plan);
        Ok(())
    });
}

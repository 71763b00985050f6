//! `hiptile._core`: converts Python arrays to views, and calls the library without the GIL.

mod allocator;
mod append;
mod array;
mod attention;
mod batch;
mod call;
mod context;
mod error;
mod framework;
mod intern;
mod merge;
mod options;
mod prefill;
mod scale;
mod threads;
mod views;

use hiptile::{PlanOptions, RunOptions};
use pyo3::prelude::*;

type Object<'py> = Bound<'py, PyAny>;

/// The GPU targets whose kernels this build contains, such as "gfx942" and "sm_90a".
#[pyfunction]
fn get_arch_list() -> Vec<&'static str> {
    hiptile::device::get_arch_list()
}

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    hiptile::set_interrupt_hook(Some(threads::run_signal_handlers));
    // pyo3 creates this type under a lock on the first exception, which a fork could leave held.
    module.py().get_type::<pyo3::panic::PanicException>();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add(
        "PLAN_OPTION_KINDS",
        options::export_kinds(module.py(), PlanOptions::FIELDS)?,
    )?;
    module.add(
        "RUN_OPTION_KINDS",
        options::export_kinds(module.py(), RunOptions::FIELDS)?,
    )?;
    module.add_function(wrap_pyfunction!(prefill::prefill, module)?)?;
    module.add_function(wrap_pyfunction!(prefill::create_shard_plans, module)?)?;
    module.add_function(wrap_pyfunction!(append::append_kv, module)?)?;
    module.add_function(wrap_pyfunction!(merge::merge_states, module)?)?;
    module.add_function(wrap_pyfunction!(error::check_errors, module)?)?;
    module.add_function(wrap_pyfunction!(views::elementwise, module)?)?;
    module.add_function(wrap_pyfunction!(views::reduce, module)?)?;
    module.add_function(wrap_pyfunction!(views::scan, module)?)?;
    module.add_function(wrap_pyfunction!(views::get_result_dtype, module)?)?;
    module.add_function(wrap_pyfunction!(threads::set_num_threads, module)?)?;
    module.add_function(wrap_pyfunction!(threads::get_num_threads, module)?)?;
    module.add_function(wrap_pyfunction!(get_arch_list, module)?)?;
    module.add_class::<allocator::Deleter>()?;
    module.add_class::<framework::Framework>()?;
    module.add_class::<prefill::Plan>()
}

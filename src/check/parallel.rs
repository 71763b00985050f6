//! A parallel map on the library's thread pool, for the references.

use std::sync::OnceLock;

use crate::Result;
use crate::cpu::threads::{get_num_threads, parallel_for};

/// Returns `map(0)` to `map(count - 1)` in order, or one of their errors. `map` may call this function.
pub(super) fn parallel_map<T: Send + Sync>(
    count: usize,
    map: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let results = Vec::from_iter((0..count).map(|_| OnceLock::new()));
    parallel_for(get_num_threads(), count, |index| {
        _ = results[index].set(map(index)?);
        Ok(())
    })?;
    let take_result = |result: OnceLock<T>| result.into_inner().expect("every job has run");
    Ok(results.into_iter().map(take_result).collect())
}

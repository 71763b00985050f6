//! Page table error codes, and the per-GPU error record that kernels write them to.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::abi::{self, hiptile_fault as ErrorCode, hiptile_table_error as ErrorRecord};
use crate::device::Buffer;
use crate::fork::ProcessLocal;
use crate::{Device, Error, Result, Stream};

/// One error record for each GPU in use, each on a dedicated stream.
static ERROR_RECORDS: ProcessLocal<Mutex<Vec<Buffer>>> = ProcessLocal::new();

fn lock_error_records() -> MutexGuard<'static, Vec<Buffer>> {
    ERROR_RECORDS
        .get()
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
}

/// Allocates the error record of `device` on first use. Its address is stable for the process.
pub(crate) fn get_error_record_address(device: Device) -> Result<u64> {
    let mut records = lock_error_records();
    if let Some(record) = records
        .iter()
        .find(|buffer| buffer.stream().device() == device)
    {
        return Ok(record.address());
    }
    let mut record = Buffer::new(&Stream::new(device)?, size_of::<ErrorRecord>())?;
    record.write(0, bytemuck::bytes_of(&ErrorRecord::default()))?;
    let address = record.address();
    records.push(record);
    Ok(address)
}

/// Synchronizes `device`, and returns the first error that its kernels detected since the last call: an
/// invalid GPU page table or append scale, or a graph replay whose batch exceeds the captured tensors.
///
/// The CPU rejects such input immediately, so it always returns `Ok`.
pub fn check_errors(device: Device) -> Result<()> {
    device.synchronize()?;
    let mut records = lock_error_records();
    let Some(record_buffer) = records
        .iter_mut()
        .find(|buffer| buffer.stream().device() == device)
    else {
        return Ok(());
    };
    let mut record = ErrorRecord::default();
    // SAFETY: `record_buffer` has the size of `record`, and belongs to this stream.
    unsafe {
        let bytes = bytemuck::bytes_of_mut(&mut record);
        record_buffer
            .stream()
            .download(record_buffer.address(), bytes)?;
    }
    if record.fault == abi::HIPTILE_FAULT_NONE {
        return Ok(());
    }
    record_buffer.write(0, bytemuck::bytes_of(&ErrorRecord::default()))?;
    Err(make_table_error(
        record.fault,
        record.sequence as usize,
        record.values,
    ))
}

/// [`check_errors`] for every GPU that has an error record.
pub fn check_all_errors() -> Result<()> {
    let devices: Vec<_> = lock_error_records()
        .iter()
        .map(|buffer| buffer.stream().device())
        .collect();
    devices.into_iter().try_for_each(check_errors)
}

/// Formats an error code from host or GPU validation. `hip/table/abi.h` defines each code's three values.
pub(crate) fn make_table_error(
    error_code: ErrorCode,
    sequence: usize,
    [a, b, c]: [i64; 3],
) -> Error {
    let make_argument_error = |name, value, expected| Error::Argument {
        name,
        value,
        expected,
    };
    let message = match error_code {
        abi::HIPTILE_FAULT_QO_INDPTR if a < 0 || (sequence == 0 && a != 0) => {
            format!("`qo_indptr` starts at {a}, not at 0")
        }
        abi::HIPTILE_FAULT_QO_INDPTR => format!("`qo_indptr` decreases from {a} to {b}"),
        abi::HIPTILE_FAULT_TOKENS => format!("`qo_indptr` reaches {a}, but there are {b} tokens"),
        abi::HIPTILE_FAULT_KV_INDPTR if a < 0 => format!("`kv_indptr` starts at {a}"),
        abi::HIPTILE_FAULT_KV_INDPTR => format!("`kv_indptr` decreases from {a} to {b}"),
        abi::HIPTILE_FAULT_ENTRIES => {
            format!("`kv_indptr` reaches {a}, but `kv_indices` has {b} entries")
        }
        abi::HIPTILE_FAULT_KEYS => format!("`kv_indptr` reaches {a}, but `k_cache` has {b} tokens"),
        abi::HIPTILE_FAULT_LAST_PAGE => {
            format!("`kv_last_page_len` is {a}, but it must be from {b} to {c}")
        }
        abi::HIPTILE_FAULT_SEQ_LENS => {
            format!(
                "`seq_lens` is {a}, but it must be from 0 to {b}, the capacity of a `block_table` row"
            )
        }
        abi::HIPTILE_FAULT_TOO_LONG => {
            let limit = abi::HIPTILE_MAX_SEQUENCE;
            format!("q_len or kv_len is {a}, past the limit of {limit}")
        }
        abi::HIPTILE_FAULT_PAGE_ID => {
            return Error::PageId {
                sequence,
                page: a,
                id: b,
                page_count: c,
            };
        }
        abi::HIPTILE_FAULT_MASK => {
            let expected = format!("the sequences' q_len * kv_len add up to {b}");
            return make_argument_error("mask", format!("{a} elements long"), expected);
        }
        abi::HIPTILE_FAULT_REPLAY_TOKENS => {
            let expected = format!("the batch that the graph replayed has {b}");
            return make_argument_error("q", format!("captured with {a} tokens"), expected);
        }
        abi::HIPTILE_FAULT_REPLAY_PAGES => {
            let expected = format!("the batch that the graph replayed needs {b}");
            return make_argument_error("k_cache", format!("captured with {a} pages"), expected);
        }
        abi::HIPTILE_FAULT_NEW_TOKENS => {
            format!(
                "it has {a} new tokens, but {b} keys in the table, whose lengths must include them"
            )
        }
        abi::HIPTILE_FAULT_SLOT => {
            let expected = format!("the caches have {c} slots");
            return make_argument_error("slots", format!("{b} for token {a}"), expected);
        }
        abi::HIPTILE_APPEND_INVALID_SCALE => {
            return make_scale_error(sequence, a, b, f32::from_bits(c as u32));
        }
        _ => format!("error code {error_code}, with the values {a}, {b} and {c}"),
    };
    Error::Sequence { sequence, message }
}

/// The error for an invalid append scale of K (`operand_index` 0) or V (1), whether the host or a GPU found it.
pub(crate) fn make_scale_error(operand_index: usize, token: i64, head: i64, scale: f32) -> Error {
    let (name, source) = if operand_index == 0 {
        ("k_scale", "k")
    } else {
        ("v_scale", "v")
    };
    Error::Argument {
        name,
        value: format!("{scale} for token {token}, head {head}"),
        expected: match scale == 0.0 {
            true => format!("`{source}` has a non-zero value there"),
            false => "it must be finite".into(),
        },
    }
}

//! `hiptile prefill`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use hiptile::check::{Comparison, RowCoordinate, read_floats};
use hiptile::{Attention, DType, Error, PageTable, Qkv, Stream, View, prefill};

use super::case_file::{CaseFile, serialize_tensors};
use super::options::{Options, list_tensor_options};
use super::output::{check_writable, write_atomically};
use super::{DeviceArg, Result, format_device, prefix_with_path};

/// A case file's tensors other than options and the page table.
const STANDARD_TENSORS: [&str; 6] = [
    "q",
    "k_cache",
    "v_cache",
    "qo_indptr",
    "expected_out",
    "expected_lse",
];

type PageTableConstructor = for<'a> fn(&[View<'a>]) -> PageTable<'a>;

/// The tensor names of each page table format. The first format whose tensors are all present is used.
const PAGE_TABLE_FORMATS: [(&[&str], PageTableConstructor); 4] = [
    (&["block_table", "seq_lens"], |tensors| {
        PageTable::blocks(tensors[0], tensors[1])
    }),
    (
        &["kv_indptr", "kv_indices", "kv_last_page_len"],
        |tensors| PageTable::csr(tensors[0], tensors[1], tensors[2]),
    ),
    (&["kv_indptr", "kv_indices"], |tensors| {
        PageTable::csr_tokens(tensors[0], tensors[1])
    }),
    (&["kv_indptr"], |tensors| PageTable::ragged(tensors[0])),
];

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "CASE.safetensors", help = format_case_help())]
    case: PathBuf,
    /// Write `out` and `lse` to this file
    #[arg(short, long, value_name = "OUT.safetensors")]
    output: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceArg,
    #[command(flatten)]
    options: Options,
}

fn format_case_help() -> String {
    format!(
        "A file with the tensors q, k_cache, v_cache, qo_indptr, and either kv_indptr, kv_indices and \
         kv_last_page_len, or block_table and seq_lens. Optional tensors: {}. With expected_out or \
         expected_lse, the result is checked",
        Vec::from_iter(list_tensor_options()).join(", ")
    )
}

struct CaseResult {
    /// The effective options, formatted for the report.
    options: String,
    attention: Attention,
    time: Duration,
    /// `None` if the file has neither `expected_out` nor `expected_lse`.
    comparison: Option<Comparison>,
}

pub fn run_prefill(args: Args) -> Result {
    let stream = args.device.create_stream()?;
    let file = CaseFile::open(&args.case).map_err(prefix_with_path(&args.case))?;
    if let Some(path) = &args.output {
        check_writable(path, &args.case)?;
    }
    let mut lines = Vec::new();
    let mut result = run_case(&file, &args.options, &stream);
    // Only the CPU supports f32.
    if let Err(error) = &result
        && let Some(Error::Type {
            dtype: DType::F32, ..
        }) = error.downcast_ref()
        && args.device.is_auto()
        && !stream.device().is_cpu()
    {
        lines.push(format!("{} cannot run this case: {error}", stream.device()));
        result = run_case(&file, &args.options, Stream::cpu());
    }
    let CaseResult {
        options,
        attention,
        time,
        comparison,
    } = result.map_err(prefix_with_path(&args.case))?;

    let Attention { out, lse } = attention;
    let (dtype, lengths, milliseconds) = (
        out.view().dtype(),
        out.view().lengths().to_vec(),
        time.as_secs_f64() * 1e3,
    );
    lines.extend([
        format!("device {}", format_device(out.view().device())),
        format!("out is {dtype} {lengths:?} ({options}), planned and run in {milliseconds:.2} ms"),
    ]);
    if let Some(path) = &args.output {
        write_atomically(path, &serialize_tensors([("out", out), ("lse", lse)])?)?;
        lines.push(format!("wrote out and lse to {}", path.display()));
    } else if comparison.is_none() {
        lines.push("nothing was written: `-o FILE` keeps the result".into());
    }
    let failure = comparison.as_ref().and_then(Comparison::find_failure);
    let status = if failure.is_some() { "FAILED" } else { "ok" };
    lines.extend(comparison.map(|comparison| format!("{comparison}: {status}")));
    writeln!(io::stdout(), "{}", lines.join("\n"))?;
    failure.map_or(Ok(()), |failure| Err(failure.into()))
}

fn run_case(file: &CaseFile, flags: &Options, stream: &Stream) -> Result<CaseResult> {
    let options = flags.merge_with_fallback(Options::from_metadata(&file.read_metadata())?);
    let [q, k, v] = ["q", "k_cache", "v_cache"].map(|name| file.load_tensor(name, stream));
    let (q, k, v, qo_indptr) = (q?, k?, v?, file.load_tensor("qo_indptr", Stream::cpu())?);
    let (names, create_table) = detect_page_table_format(file)?;
    let table_tensors = names
        .iter()
        .map(|name| file.load_tensor(name, Stream::cpu()))
        .collect::<Result<Vec<_>>>()?;
    let table = create_table(
        &table_tensors
            .iter()
            .map(|tensor| tensor.view())
            .collect::<Vec<_>>(),
    );
    let qkv = Qkv {
        q: q.view(),
        k_cache: k.view(),
        v_cache: v.view(),
    };

    let option_tensors = list_tensor_options()
        .filter(|name| file.has_tensor(name))
        .map(|name| Ok((name, file.load_tensor(name, stream)?)))
        .collect::<Result<Vec<_>>>()?;
    let option_views = option_tensors
        .iter()
        .map(|(name, tensor)| (*name, tensor.view()));
    let (plan_options, run_options) = options.to_library_options(option_views)?;
    let options = option_tensors
        .iter()
        .fold(options.to_string(), |text, (name, _)| text + ", " + name);

    let start = Instant::now();
    let attention = prefill(&qkv, qo_indptr.view(), &table, &plan_options, &run_options)?;
    stream.synchronize()?;
    let time = start.elapsed();
    let comparison = compare_with_expected(file, &attention, qkv.q.dtype(), qo_indptr.view())?;
    Ok(CaseResult {
        options,
        attention,
        time,
        comparison,
    })
}

/// Fails if the file has no complete page table, or has a tensor that prefill would not use.
fn detect_page_table_format(
    file: &CaseFile,
) -> Result<(&'static [&'static str], PageTableConstructor)> {
    let format = PAGE_TABLE_FORMATS
        .into_iter()
        .find(|(names, _)| names.iter().all(|name| file.has_tensor(name)));
    let (names, create_table) = format.ok_or(
        "it has no page table: that is `kv_indptr`, `kv_indices` and `kv_last_page_len`, or \
         `block_table` and `seq_lens`",
    )?;
    let mut unused_names = file.list_tensor_names();
    let known_names = [
        &STANDARD_TENSORS[..],
        &Vec::from_iter(list_tensor_options()),
        names,
    ]
    .concat();
    unused_names.retain(|name| !known_names.contains(&name.as_str()));
    if !unused_names.is_empty() {
        let table = names.join(", ");
        return Err(format!(
            "prefill does not support the tensors {unused_names:?} (the page table is {table})"
        )
        .into());
    }
    Ok((names, create_table))
}

fn compare_with_expected(
    file: &CaseFile,
    attention: &Attention,
    q_dtype: DType,
    qo_indptr: View<'_>,
) -> Result<Option<Comparison>> {
    let (out, lse) = (attention.out.view(), attention.lse.view());
    let (expected_out, expected_lse) = (
        load_expected(file, "expected_out", out)?,
        load_expected(file, "expected_lse", lse)?,
    );
    if expected_out.is_none() && expected_lse.is_none() {
        return Ok(None);
    }
    let row_offsets = hiptile::views::cast(qo_indptr, DType::I64)?.to_vec::<i64>()?;
    let [head_count, head_dim_v] = [1, 2].map(|dim| out.lengths()[dim] as usize);
    let [out_dtype, lse_dtype] = [&expected_out, &expected_lse]
        .map(|expected| expected.as_ref().map_or(DType::F64, |&(dtype, _)| dtype));
    let mut comparison = Comparison::new(q_dtype).with_expected_dtypes(out_dtype, lse_dtype);
    if let Some((_, expected)) = expected_out {
        for (row, (actual, expected)) in read_floats(out)?
            .chunks(head_dim_v)
            .zip(expected.chunks(head_dim_v))
            .enumerate()
        {
            comparison.add_out(
                RowCoordinate::from_row_index(&row_offsets, head_count, row),
                actual,
                expected,
            );
        }
    }
    if let Some((_, expected)) = expected_lse {
        for (row, (actual, expected)) in read_floats(lse)?.into_iter().zip(expected).enumerate() {
            comparison.add_lse(
                RowCoordinate::from_row_index(&row_offsets, head_count, row),
                actual,
                expected,
            );
        }
    }
    Ok(Some(comparison))
}

/// Returns the stored dtype and the values of the tensor `name`, which must have the shape of `result`.
fn load_expected(
    file: &CaseFile,
    name: &str,
    result: View<'_>,
) -> Result<Option<(DType, Vec<f64>)>> {
    if !file.has_tensor(name) {
        return Ok(None);
    }
    let tensor = file.load_tensor(name, Stream::cpu())?;
    let (view, result_lengths) = (tensor.view(), result.lengths());
    if view.lengths() != result_lengths {
        return Err(format!(
            "`{name}` has shape {:?}, but the result has {result_lengths:?}",
            view.lengths()
        )
        .into());
    }
    let values = match view.dtype() {
        DType::F64 => view.to_vec()?,
        DType::F32 | DType::F16 | DType::BF16 => {
            read_floats(view)?.into_iter().map(f64::from).collect()
        }
        dtype => {
            return Err(
                format!("`{name}` is {dtype}, but it must be f64, f32, f16 or bf16").into(),
            );
        }
    };
    Ok(Some((view.dtype(), values)))
}

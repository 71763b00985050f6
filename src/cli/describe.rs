//! `hiptile describe`: a layout's span, SRD range and index width.

use std::io::{self, Write};
use std::num::ParseIntError;
use std::path::PathBuf;
use std::str::FromStr;

use hiptile::DType;
use hiptile::descriptor::{DescriptorError, DynDescriptor, Picture, Srd};

use super::output::write_atomically;
use super::{Result, UsageError};

/// The arguments of `hiptile describe`.
#[derive(clap::Args)]
pub struct Args {
    /// The length of each dimension, such as 8401239,8,64
    #[arg(long, allow_hyphen_values = true)]
    lengths: IntegerList,
    /// The stride of each dimension, in elements [default: row-major contiguous]
    #[arg(long, allow_hyphen_values = true)]
    strides: Option<IntegerList>,
    /// The element type, such as bf16
    #[arg(long)]
    dtype: DType,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Draw the offsets into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

/// Comma-separated integers, optionally in brackets or parentheses as Python prints a shape.
#[derive(Clone)]
struct IntegerList(Vec<i64>);

impl FromStr for IntegerList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let items = text
            .trim()
            .trim_start_matches(['[', '('])
            .trim_end_matches([']', ')'])
            .trim();
        let parse_integer = |item: &str| {
            let parsed = item.trim().replace('_', "").parse();
            parsed.map_err(|error: ParseIntError| {
                format!("{item:?} is not a 64-bit integer: {error}")
            })
        };
        items
            .split_terminator(',')
            .map(parse_integer)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

/// Prints the layout's properties, and writes its offset diagram if `--svg` is given.
pub fn run_describe(args: Args) -> Result {
    let layout = match &args.strides {
        Some(strides) => DynDescriptor::strided(&args.lengths.0, &strides.0),
        None => DynDescriptor::packed(&args.lengths.0),
    };
    if let Err(DescriptorError::RankMismatch { given, rank }) = layout {
        return Err(UsageError(format!(
            "--lengths has {rank} values, but --strides has {given}"
        ))
        .into());
    }
    let layout = layout?;
    let bytes = layout.byte_span(args.dtype.bytes())?;
    if let Some(path) = &args.svg {
        write_atomically(path, Picture::offsets(&layout).to_string().as_bytes())?;
    }
    let mut stdout = io::stdout().lock();
    if args.json {
        let range = layout.srd_range(args.dtype.bytes());
        let report = serde_json::json!({
            "elements": layout.elements(),
            "element_space_size": layout.element_space_size(),
            "bytes": bytes,
            "srd_range": range.bytes,
            "srd_clamped": range.clamped,
            "index_bits": layout.index_bits(),
            "first_index_past_i32": layout.first_index_past_i32().as_deref(),
        });
        writeln!(stdout, "{report}")?;
    } else {
        for (label, text) in describe_layout(&layout, args.dtype, bytes) {
            writeln!(stdout, "{label:<10}{text}")?;
        }
    }
    Ok(())
}

fn describe_layout(
    layout: &DynDescriptor,
    dtype: DType,
    bytes: i64,
) -> [(&'static str, String); 7] {
    let (lengths, strides) = (layout.lengths(), layout.strides());
    let span = format_count(layout.element_space_size());
    [
        (
            "layout",
            format!("{dtype} {lengths:?} with strides {strides:?}"),
        ),
        ("elements", format_count(layout.elements())),
        (
            "span",
            format!("{span} elements, {} bytes", format_count(bytes)),
        ),
        ("memory", describe_contiguity(layout)),
        ("vectors", describe_vectorization(layout, dtype)),
        ("indexing", describe_index_width(layout)),
        ("SRD", describe_srd(layout, dtype, bytes)),
    ]
}

fn describe_contiguity(layout: &DynDescriptor) -> String {
    match (
        layout.check_no_overlap(),
        layout.element_space_size() - layout.elements(),
    ) {
        _ if layout.is_empty() => "empty".into(),
        (Err(DescriptorError::Overlap { .. }), _) => {
            "some indices share an element, so it cannot be written".into()
        }
        (Err(error), _) => error.to_string(),
        _ if layout.is_packed() => "row-major, with no gaps".into(),
        (_, 0) => "no gaps, but not row-major".into(),
        (_, gap_element_count) => format!(
            "gaps of {} elements in all",
            format_count(gap_element_count)
        ),
    }
}

fn describe_vectorization(layout: &DynDescriptor, dtype: DType) -> String {
    let rebased_layout = layout
        .with_offset(-layout.lowest_offset())
        .unwrap_or(*layout);
    let vector_lengths = (0..layout.rank()).map(|dim| (rebased_layout.vector_length(dim), dim));
    let (length, dim) = vector_lengths.max().unwrap_or((1, 0));
    match (dtype.bytes() << length.trailing_zeros().min(4)).min(16) {
        bytes if bytes > dtype.bytes() => {
            format!("aligned {bytes}-byte loads along dimension {dim}")
        }
        _ => "one element per load".into(),
    }
}

fn describe_index_width(layout: &DynDescriptor) -> String {
    let Some(index) = layout.first_index_past_i32() else {
        return "32 bits: every offset fits an i32".into();
    };
    let element_count_note = if i32::try_from(layout.elements()).is_ok() {
        ", although the element count fits one"
    } else {
        ""
    };
    format!("64 bits: an i32 offset first fails at index {index:?}{element_count_note}")
}

fn describe_srd(layout: &DynDescriptor, dtype: DType, bytes: i64) -> String {
    let range = layout.srd_range(dtype.bytes());
    let addressable_element_count = i64::from(range.bytes) / dtype.bytes() as i64;
    let Some(index) = layout.find_first_index_past(addressable_element_count - 1) else {
        return format!(
            "one covers it, with a range of {} bytes",
            format_count(range.bytes.into())
        );
    };
    let window_count = (bytes as u64).div_ceil(Srd::WINDOW_BYTES.into());
    format!(
        "clamped to {:#X} bytes, which first misses index {index:?}; {window_count} rebased windows of 2 GiB cover it",
        range.bytes
    )
}

/// Formats `count` with thousands separators.
fn format_count(count: i64) -> String {
    indicatif::HumanCount(count as u64).to_string()
}

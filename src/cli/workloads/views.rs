//! View workloads.

use hiptile::check::{ViewCase, ViewOp, is_emulated};
use hiptile::descriptor::DynDescriptor;
use hiptile::views::{Elementwise, Reduction, Scan, ScanOptions};
use hiptile::{DType, Device};
use serde::{Deserialize, Serialize};

use super::{Result, is_default};

/// The name suffix of a workload that runs with the fast scan path disabled.
pub const GUARDED_SUFFIX: &str = "-guarded";

/// A view operation's entry of a workload file. docs/command.md lists the keys.
#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a view workload, as an object")]
pub struct ViewWorkload {
    pub name: String,
    pub op: String,
    pub dtype: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub out_dtype: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub axes: Option<Vec<i64>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub exclusive: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reverse: bool,
    pub inputs: Vec<InputLayout>,
}

/// An operand's layout in the input buffer, in elements.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct InputLayout {
    lengths: Vec<i64>,
    strides: Option<Vec<i64>>,
    #[serde(default, skip_serializing_if = "is_default")]
    offset: i64,
}

impl From<DynDescriptor> for InputLayout {
    fn from(layout: DynDescriptor) -> Self {
        Self {
            lengths: layout.lengths().into(),
            strides: Some(layout.strides().into()),
            offset: layout.offset(),
        }
    }
}

impl InputLayout {
    fn to_descriptor(&self) -> Result<DynDescriptor> {
        let layout = match &self.strides {
            Some(strides) => DynDescriptor::strided(&self.lengths, strides)?,
            None => DynDescriptor::packed(&self.lengths)?,
        };
        Ok(layout.with_offset(self.offset)?)
    }
}

impl super::WorkloadSpec for ViewWorkload {
    type Case = ViewCase;

    fn name(&self) -> &str {
        &self.name
    }

    fn to_case(&self) -> Result<ViewCase> {
        let (name, dtype) = (&self.op, self.dtype.parse()?);
        let out_dtype = self.out_dtype.as_deref().map(str::parse).transpose()?;
        let options = ScanOptions {
            inclusive: !self.exclusive,
            reverse: self.reverse,
        };
        let (op, arity) = match (name.parse::<Elementwise>(), name.parse(), name.parse()) {
            (Ok(op), ..) => (
                ViewOp::Elementwise(op, out_dtype.unwrap_or(dtype)),
                op.operand_names().len(),
            ),
            (_, Ok(op), _) => (ViewOp::Reduce(op, self.axes.clone()), 1),
            (.., Ok(op)) => match self.axes.as_deref() {
                Some(&[axis]) => (ViewOp::Scan(op, axis, options), 1),
                _ => return Err(format!("{name} needs `axes` with one entry").into()),
            },
            _ => return Err(format!("`op` is {name:?}, which is no view operation").into()),
        };
        let inapplicable_keys = [
            (
                "out_dtype",
                out_dtype.is_some() && name != Elementwise::Copy.name(),
            ),
            (
                "axes",
                self.axes.is_some() && matches!(op, ViewOp::Elementwise(..)),
            ),
            (
                "exclusive",
                self.exclusive && !matches!(op, ViewOp::Scan(..)),
            ),
            ("reverse", self.reverse && !matches!(op, ViewOp::Scan(..))),
        ];
        if let Some((key, _)) = inapplicable_keys
            .iter()
            .find(|(_, is_inapplicable)| *is_inapplicable)
        {
            return Err(format!("{name} takes no `{key}`").into());
        }
        if self.inputs.len() != arity {
            let count = self.inputs.len();
            return Err(format!("`inputs` has {count} entries, but {name} takes {arity}").into());
        }
        let inputs = self
            .inputs
            .iter()
            .map(InputLayout::to_descriptor)
            .collect::<Result<_>>()?;
        Ok(ViewCase { op, dtype, inputs })
    }
}

/// The CPU and the emulator get smaller shapes than a real GPU.
pub fn create_builtin_workloads(device: Device) -> Result<Vec<(String, ViewCase)>> {
    use DType::{BF16, F32};
    use Reduction::{ArgMax, Max, Sum};

    let max_element_count = match device.is_cpu() {
        true => 1 << 26,
        false if is_emulated(device) => 1 << 15,
        false => i64::MAX,
    };
    let create_packed = |lengths: &[i64]| {
        let mut lengths = lengths.to_vec();
        while lengths.iter().product::<i64>() > max_element_count {
            *lengths.iter_mut().max().expect("there is an axis") /= 2;
        }
        DynDescriptor::packed(&lengths)
    };
    let mut workloads = Vec::new();
    let mut add_workload = |name: &str, op, dtype, inputs: &[DynDescriptor]| {
        let inputs = inputs.into();
        workloads.push((name.into(), ViewCase { op, dtype, inputs }));
    };
    let make_copy_op = |dtype| ViewOp::Elementwise(Elementwise::Copy, dtype);
    let make_reduce_op = |op, axis| ViewOp::Reduce(op, Some(vec![axis]));
    let make_cumsum_op = |axis| ViewOp::Scan(Scan::Sum, axis, ScanOptions::default());

    let wide = create_packed(&[78166, 28672])?;
    let width = wide.lengths()[1];
    let halves = [
        wide.slice(1, 0, width / 2)?,
        wide.slice(1, width / 2, width)?,
    ];
    add_workload(
        "swiglu-halves",
        ViewOp::Elementwise(Elementwise::Swiglu, BF16),
        BF16,
        &halves,
    );
    let sliced = [wide.slice(1, 7, width)?];
    add_workload("copy-sliced", make_copy_op(BF16), BF16, &sliced);
    add_workload("sum-sliced-axis0", make_reduce_op(Sum, 0), BF16, &sliced);
    add_workload("sum-sliced-axis1", make_reduce_op(Sum, 1), BF16, &sliced);
    add_workload("sum-sliced-all", ViewOp::Reduce(Sum, None), BF16, &sliced);
    let transposed = [create_packed(&[32768, 32768])?.permute(&[1, 0])?];
    add_workload("transpose", make_copy_op(BF16), BF16, &transposed);
    let images = [create_packed(&[512, 3, 512, 512])?.permute(&[0, 2, 3, 1])?];
    add_workload("nchw-to-nhwc", make_copy_op(F32), F32, &images);
    let (narrow, logits) = (
        [create_packed(&[1 << 27, 5])?],
        [create_packed(&[4096, 131072])?],
    );
    add_workload("max-of-5", make_reduce_op(Max, 1), F32, &narrow);
    add_workload("sum-5-columns", make_reduce_op(Sum, 0), F32, &narrow);
    add_workload("argmax-rows", make_reduce_op(ArgMax, 1), BF16, &logits);
    let small_shapes: [&[i64]; 6] = [
        &[128, 256],
        &[1024, 256],
        &[4096, 256],
        &[8, 512, 128],
        &[8, 2048, 256],
        &[32, 32, 1024],
    ];
    for lengths in small_shapes {
        let shape: Vec<_> = lengths.iter().map(i64::to_string).collect();
        let (name, x) = (
            format!("cumsum-{}", shape.join("x")),
            [create_packed(lengths)?],
        );
        add_workload(&name, make_cumsum_op(-2), F32, &x);
        if !device.is_cpu() {
            add_workload(&(name + GUARDED_SUFFIX), make_cumsum_op(-2), F32, &x);
        }
    }
    add_workload(
        "cumsum-tall",
        make_cumsum_op(0),
        F32,
        &[create_packed(&[1 << 20, 256])?],
    );
    add_workload(
        "cumsum-columns",
        make_cumsum_op(0),
        F32,
        &[create_packed(&[8192, 65536])?],
    );
    add_workload(
        "cumsum-rows",
        make_cumsum_op(1),
        F32,
        &[create_packed(&[8192, 65536])?],
    );
    add_workload(
        "cumsum-flat",
        make_cumsum_op(0),
        F32,
        &[create_packed(&[1 << 29])?],
    );
    Ok(workloads)
}

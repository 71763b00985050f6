//! Builds case files for the tests.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use hiptile::Backend;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::{CommandOutput, create_command, run_command};

pub const REAL_LAYER_PATH: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/data/smollm2-layer17.safetensors"
);

/// A safetensors file that can be edited.
#[derive(Debug, PartialEq)]
pub struct CaseContents {
    pub tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
    metadata: HashMap<String, String>,
}

impl CaseContents {
    pub fn parse(bytes: &[u8]) -> Self {
        let to_owned_tensor = |(name, view): (_, TensorView)| {
            (
                name,
                (view.dtype(), view.shape().to_vec(), view.data().to_vec()),
            )
        };
        Self {
            tensors: SafeTensors::deserialize(bytes)
                .unwrap()
                .tensors()
                .into_iter()
                .map(to_owned_tensor)
                .collect(),
            metadata: SafeTensors::read_metadata(bytes)
                .unwrap()
                .1
                .metadata()
                .clone()
                .unwrap_or_default(),
        }
    }

    /// Applies `edit` to the real layer, and serializes the result.
    pub fn edit_real_layer(edit: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut contents = Self::parse(&read_real_layer());
        edit(&mut contents);
        let views = contents.tensors.iter().map(|(name, (dtype, shape, data))| {
            (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
        });
        safetensors::serialize(views, Some(contents.metadata)).unwrap()
    }

    pub fn tensor_mut(&mut self, name: &str) -> &mut (Dtype, Vec<usize>, Vec<u8>) {
        self.tensors.get_mut(name).unwrap()
    }

    pub fn remove_indices(&mut self, name: &str) -> Vec<i32> {
        bytemuck::pod_collect_to_vec(&self.tensors.remove(name).unwrap().2)
    }

    pub fn insert_indices(&mut self, name: &str, shape: &[usize], values: &[i64]) {
        self.tensors.insert(
            name.into(),
            (
                Dtype::I64,
                shape.into(),
                bytemuck::cast_slice(values).into(),
            ),
        );
    }

    pub fn insert_constant(&mut self, name: &str, shape: &[usize], value: f32) {
        self.tensors.insert(
            name.into(),
            (
                Dtype::F32,
                shape.into(),
                value.to_le_bytes().repeat(shape.iter().product()),
            ),
        );
    }

    pub fn set_metadata(&mut self, key: &str, value: &str) {
        self.metadata.insert(key.into(), value.into());
    }
}

pub fn read_real_layer() -> Vec<u8> {
    fs::read(REAL_LAYER_PATH).unwrap()
}

/// A temporary directory with the file `case`, and an existing `out` that a run may replace.
pub struct CaseDirectory(pub TempDir);

impl CaseDirectory {
    pub fn new(case: &[u8]) -> Self {
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("case"), case).unwrap();
        fs::write(directory.path().join("out"), "old").unwrap();
        Self(directory)
    }

    pub fn run_prefill(&self, backend: Backend, args: &[&str]) -> CommandOutput {
        let mut command = create_command(&["prefill", "case", "--device", backend.name()]);
        let output = run_command(command.args(args).current_dir(&self.0));
        assert_eq!(
            fs::read_dir(&self.0).unwrap().count(),
            2,
            "a temporary file was left behind"
        );
        output
    }

    pub fn read_file(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }
}

/// Three queries on three keys, whose logits are all 8 and whose values are 1, 2 and 4, in fp8.
pub fn create_tiny_case(edit: impl FnOnce(&mut CaseContents)) -> Vec<u8> {
    CaseContents::edit_real_layer(|file| {
        file.tensors.clear();
        file.metadata = [("scale".into(), "1".into())].into();
        let expand_rows = |codes: [u8; 3]| codes.map(|code| [code; 8]).concat();
        for (name, codes) in [
            ("q", [0x40; 3]),
            ("k_cache", [0x40; 3]),
            ("v_cache", [0x40, 0x48, 0x50]),
        ] {
            file.tensors.insert(
                name.into(),
                (Dtype::F8_E4M3FNUZ, vec![3, 1, 8], expand_rows(codes)),
            );
        }
        file.insert_indices("qo_indptr", &[2], &[0, 3]);
        file.insert_indices("kv_indptr", &[2], &[0, 3]);
        edit(file);
    })
}

//! Loads code objects: an ELF file for one target, standalone or in a clang offload bundle.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use elf::{ElfBytes, abi, endian::LittleEndian, note::Note};
use serde::{Deserialize, Serialize};

use crate::arch::Arch;
use crate::error::{Check, Result};
use crate::gpu::Gpu;
use crate::memory::Memory;
use crate::program::Program;

const BUNDLE_MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
const NT_AMDGPU_METADATA: u64 = 32;

/// A kernel's resource usage, from the code object's metadata.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Resources {
    /// Vector registers, accumulation registers included.
    #[serde(rename(deserialize = ".vgpr_count"))]
    pub vgprs: u32,
    /// Scalar registers.
    #[serde(rename(deserialize = ".sgpr_count"))]
    pub sgprs: u32,
    /// Vector registers spilled.
    #[serde(rename(deserialize = ".vgpr_spill_count"), default)]
    pub vgpr_spills: u32,
    /// Scalar registers spilled, usually to lanes of a vector register.
    #[serde(rename(deserialize = ".sgpr_spill_count"), default)]
    pub sgpr_spills: u32,
    /// Static LDS per workgroup.
    #[serde(rename(deserialize = ".group_segment_fixed_size"))]
    pub lds_bytes: u32,
    /// Scratch per lane.
    #[serde(rename(deserialize = ".private_segment_fixed_size"))]
    pub scratch_bytes: u32,
}

#[derive(Deserialize)]
pub(crate) struct ArgumentMetadata {
    #[serde(rename = ".offset")]
    pub offset: usize,
    #[serde(rename = ".size")]
    pub size: usize,
    #[serde(rename = ".value_kind")]
    pub value_kind: String,
}

#[derive(Deserialize)]
pub(crate) struct KernelMetadata {
    #[serde(rename = ".name")]
    pub name: String,
    #[serde(rename = ".symbol")]
    descriptor_symbol: String,
    #[serde(rename = ".args", default)]
    pub arguments: Vec<ArgumentMetadata>,
    #[serde(rename = ".kernarg_segment_size")]
    pub kernarg_bytes: usize,
    #[serde(rename = ".max_flat_workgroup_size")]
    pub max_workgroup_size: u64,
    #[serde(rename = ".wavefront_size")]
    pub wave_size: usize,
    #[serde(flatten)]
    pub resources: Resources,
}

#[derive(Deserialize)]
struct CodeObjectMetadata {
    #[serde(rename = "amdhsa.target")]
    target: String,
    #[serde(rename = "amdhsa.kernels")]
    kernels: Vec<KernelMetadata>,
}

/// A kernel of a loaded [`Module`].
pub struct Kernel {
    pub(crate) metadata: KernelMetadata,
    /// The 64-byte kernel descriptor.
    pub(crate) descriptor: [u32; 16],
    /// The module's load address: the device address of ELF virtual address 0.
    pub(crate) base_address: u64,
    address_range: std::ops::Range<u64>,
    elf_file: Arc<[u8]>,
    program: OnceLock<Result<Program>>,
}

impl Kernel {
    /// The size in bytes of each explicit argument.
    pub fn argument_sizes(&self) -> impl Iterator<Item = usize> {
        let explicit = self
            .metadata
            .arguments
            .iter()
            .filter(|argument| !argument.value_kind.starts_with("hidden_"));
        explicit.map(|argument| argument.size)
    }

    /// Returns the kernel's instructions, decoding them on the first call.
    pub(crate) fn get_or_decode_program(&self, arch: Arch) -> Result<&Program> {
        let decode = || Program::decode(arch, &self.elf_file, self.address_range.clone());
        self.program
            .get_or_init(decode)
            .as_ref()
            .map_err(Clone::clone)
    }
}

/// A code object loaded into device memory.
pub struct Module {
    /// The address of the allocation that contains the loadable segments.
    pub(crate) base_address: u64,
    kernels: Vec<Kernel>,
    symbols: HashMap<String, (u64, u64)>,
}

type ParseResult<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Whether `target_id`, such as `amdgcn-amd-amdhsa--gfx942:xnack-`, names `target`.
fn is_target(target_id: &str, target: &str) -> bool {
    target_id
        .split(':')
        .next()
        .is_some_and(|triple| triple.ends_with(&format!("-{target}")))
}

/// Finds the ELF file for `target` in an image of unknown length. `read(offset, length)` returns a
/// slice of the image.
fn find_elf_file<'image>(
    target: &str,
    read: impl Fn(usize, usize) -> Option<&'image [u8]>,
) -> Option<&'image [u8]> {
    let read_integer = |offset, size| {
        Some(
            read(offset, size)?
                .iter()
                .rfold(0, |value, &byte| value << 8 | byte as usize),
        )
    };
    if read(0, 4)? == abi::ELFMAGIC {
        // The section headers come last: e_shoff + e_shentsize * e_shnum.
        return read(
            0,
            read_integer(0x28, 8)? + read_integer(0x3A, 2)? * read_integer(0x3C, 2)?,
        );
    }
    if read(0, BUNDLE_MAGIC.len())? != BUNDLE_MAGIC {
        return None;
    }
    let mut offset = BUNDLE_MAGIC.len() + 8;
    for _ in 0..read_integer(BUNDLE_MAGIC.len(), 8)? {
        let target_id = read(offset + 24, read_integer(offset + 16, 8)?)?;
        if is_target(str::from_utf8(target_id).ok()?, target) {
            return read(read_integer(offset, 8)?, read_integer(offset + 8, 8)?);
        }
        offset += 24 + target_id.len();
    }
    None
}

impl Module {
    pub(crate) fn load<'image>(
        gpu: &Gpu,
        memory: &Memory,
        read: impl Fn(usize, usize) -> Option<&'image [u8]>,
    ) -> Result<Self> {
        let describe_error = || {
            format!(
                "the image is neither an ELF file nor an uncompressed bundle with code for {:?}",
                gpu.targets
            )
        };
        let elf_file = (gpu.targets.iter())
            .find_map(|target| find_elf_file(target, &read))
            .ok_or_else(|| Check::Image.to_error(describe_error()))?;
        Self::parse(gpu, memory, elf_file.into()).map_err(|error| Check::Image.to_error(error))
    }

    fn parse(gpu: &Gpu, memory: &Memory, elf_file: Arc<[u8]>) -> ParseResult<Self> {
        let elf = ElfBytes::<LittleEndian>::minimal_parse(&elf_file)?;
        let section = elf
            .section_header_by_name(".note")?
            .ok_or("no .note section")?;
        let notes = elf
            .section_data_as_notes(&section)?
            .find_map(|note| match note {
                Note::Unknown(note) if note.n_type == NT_AMDGPU_METADATA => Some(note.desc),
                _ => None,
            });
        let notes: CodeObjectMetadata = rmp_serde::from_slice(notes.ok_or("no AMDGPU metadata")?)?;
        if !gpu
            .targets
            .iter()
            .any(|target| is_target(&notes.target, target))
        {
            return Err(format!("the code is for {}, not {}", notes.target, gpu.name).into());
        }
        if elf.section_header_by_name(".rela.dyn")?.is_some() {
            return Err("relocations are not emulated".into());
        }

        let mut image = Vec::new();
        for segment in elf
            .segments()
            .into_iter()
            .flatten()
            .filter(|segment| segment.p_type == abi::PT_LOAD)
        {
            let (start, data) = (segment.p_vaddr as usize, elf.segment_data(&segment)?);
            image.resize(image.len().max(start + segment.p_memsz as usize), 0);
            image[start..][..data.len()].copy_from_slice(data);
        }
        let (symbol_table, string_table) =
            elf.dynamic_symbol_table()?.ok_or("no dynamic symbols")?;
        let symbols = symbol_table.iter().map(|entry| {
            Ok((
                string_table.get(entry.st_name as usize)?.into(),
                (entry.st_value, entry.st_size),
            ))
        });
        let symbols = symbols.collect::<ParseResult<HashMap<String, _>>>()?;

        let base_address = memory.upload(&image)?;
        let create_kernel = |metadata: KernelMetadata| {
            let find_symbol = |name: &String| {
                symbols
                    .get(name)
                    .copied()
                    .ok_or(format!("no symbol {name}"))
            };
            let ((start, size), (descriptor_address, _)) = (
                find_symbol(&metadata.name)?,
                find_symbol(&metadata.descriptor_symbol)?,
            );
            Ok(Kernel {
                metadata,
                descriptor: bytemuck::pod_read_unaligned(
                    &image[descriptor_address as usize..][..64],
                ),
                base_address,
                address_range: start..start + size,
                elf_file: elf_file.clone(),
                program: OnceLock::new(),
            })
        };
        let kernels = notes
            .kernels
            .into_iter()
            .map(create_kernel)
            .collect::<ParseResult<_>>()?;
        Ok(Self {
            base_address,
            kernels,
            symbols,
        })
    }

    /// Returns the kernel named `name`.
    pub fn find_kernel(&self, name: &str) -> Option<&Kernel> {
        self.kernels
            .iter()
            .find(|kernel| kernel.metadata.name == name)
    }

    /// Returns the device address and size of the global variable named `name`.
    pub fn find_global(&self, name: &str) -> Option<(u64, u64)> {
        self.symbols
            .get(name)
            .map(|&(address, size)| (self.base_address + address, size))
    }
}

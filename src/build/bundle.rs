//! Writes clang offload bundles, from which HIP selects the code object for a GPU.
//!
//! The format is that of <https://clang.llvm.org/docs/ClangOffloadBundler.html>. Not every
//! distribution of clang includes the bundler.

const MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
const CODE_OBJECT_ALIGNMENT: usize = 4096;
/// Every bundle has a host entry. It is empty, and HIP does not match its triple.
const HOST_ID: &str = "host-x86_64-unknown-linux-gnu-";

/// Bundles `code_objects`, each with the name of its target.
pub(super) fn bundle_code_objects(code_objects: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut entries = vec![(HOST_ID.to_owned(), &[][..])];
    for (target, code) in code_objects {
        entries.push((format!("hipv4-amdgcn-amd-amdhsa--{target}"), code));
    }

    let mut header = [MAGIC, &(entries.len() as u64).to_le_bytes()].concat();
    let entry_bytes = entries
        .iter()
        .map(|(id, _)| 3 * size_of::<u64>() + id.len());
    let mut bundle = vec![0; header.len() + entry_bytes.sum::<usize>()];
    for (id, code) in entries {
        let offset = bundle.len().next_multiple_of(CODE_OBJECT_ALIGNMENT);
        bundle.resize(offset, 0);
        bundle.extend(code);
        for field in [offset, code.len(), id.len()] {
            header.extend((field as u64).to_le_bytes());
        }
        header.extend(id.as_bytes());
    }
    bundle[..header.len()].copy_from_slice(&header);
    bundle
}

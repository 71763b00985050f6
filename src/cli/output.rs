//! Atomic file writes.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::{Result, prefix_with_path};

/// Creates or replaces the file at `path`. On an error, an existing file is unchanged.
pub fn write_atomically(path: &Path, contents: &[u8]) -> Result {
    let write = || -> Result {
        let (file, target) = create_temporary_file(path)?;
        file.as_file().write_all(contents)?;
        file.as_file().sync_all()?;
        Ok(file
            .persist(target)
            .map(drop)
            .map_err(|persist_error| persist_error.error)?)
    };
    Ok(write().map_err(prefix_with_path(path))?)
}

/// Fails if `path` is not writable or is the same file as `input`. Call it before any computation.
pub fn check_writable(path: &Path, input: &Path) -> Result {
    let (_, target) = create_temporary_file(path).map_err(prefix_with_path(path))?;
    if fs::canonicalize(input).is_ok_and(|input| input == target) {
        return Err(
            prefix_with_path(path)("it is the case file, which must not be overwritten").into(),
        );
    }
    Ok(())
}

/// Returns a temporary file in the directory of `path`, and the resolved path to rename it to.
fn create_temporary_file(path: &Path) -> Result<(NamedTempFile, PathBuf)> {
    // A symbolic link is followed, not replaced.
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let permissions = match target.metadata() {
        Ok(metadata) if !metadata.is_file() => return Err("it is not a regular file".into()),
        Ok(metadata) => metadata.permissions(),
        Err(_) => Permissions::from_mode(0o666),
    };
    let output_directory = target.parent().unwrap_or(&target);
    let file = tempfile::Builder::new()
        .permissions(permissions)
        .tempfile_in(output_directory);
    let file = file.map_err(|error| {
        format!(
            "cannot create a file in {}: {}",
            output_directory.display(),
            error.kind()
        )
    })?;
    Ok((file, target))
}

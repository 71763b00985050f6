//! Compiles one source for one target, unless the cache has the result.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Mutex;
use std::{env, io, thread};

use super::compilers::Compiler;
use super::{BuildError, include_dir, make_io_error};

pub(super) struct Job<'a> {
    pub compiler: &'a Compiler,
    pub source: &'a Path,
    pub out_dir: &'a Path,
    /// Has one file for each source and target: the key of its last compilation, and then the image.
    pub cache_dir: &'a Path,
}

impl Job<'_> {
    fn format_file_name(&self) -> String {
        let name = self.source.file_stem().unwrap_or_default().display();
        format!("{name}.{}", self.compiler.target)
    }

    fn get_image_path(&self) -> PathBuf {
        self.out_dir.join(self.format_file_name())
    }

    /// Returns the image, after `run_jobs` has succeeded.
    pub fn read_image(&self) -> Result<Vec<u8>, BuildError> {
        let path = self.get_image_path();
        fs::read(&path).map_err(make_io_error(&path))
    }

    fn make_command(&self, mode_flags: &[&str]) -> Command {
        let mut command = self.compiler.make_command(mode_flags);
        command.arg("-I").arg(include_dir());
        command.arg("-I").arg(self.out_dir).arg(self.source);
        command
    }

    /// Hashes all that the image depends on: the compiler, its flags and the preprocessed source.
    fn compute_key(&self) -> Result<[u8; 8], BuildError> {
        let compiler = self.compiler;
        let mut hasher = DefaultHasher::new();
        compiler.version.hash(&mut hasher);
        let command = compiler.make_command(compiler.compile_flags);
        command.get_args().for_each(|flag| flag.hash(&mut hasher));
        let output = run_compiler(&mut self.make_command(compiler.preprocess_flags))?;
        output.stdout.hash(&mut hasher);
        Ok(hasher.finish().to_le_bytes())
    }

    fn run(&self) -> Result<(), BuildError> {
        let (key, image_path) = (self.compute_key()?, self.get_image_path());
        let entry_path = self.cache_dir.join(self.format_file_name());
        // Concurrent builds that share the cache compile each image once.
        let _lock = self
            .lock_entry(&entry_path)
            .map_err(make_io_error(&entry_path))?;
        if let Ok(entry) = fs::read(&entry_path)
            && let Some(image) = entry.strip_prefix(&key)
        {
            return fs::write(&image_path, image).map_err(make_io_error(&image_path));
        }

        let mut command = self.make_command(self.compiler.compile_flags);
        let warnings = run_compiler(command.arg("-o").arg(&image_path))?.stderr;
        for line in String::from_utf8_lossy(&warnings).lines() {
            println!("cargo:warning={line}");
        }
        // A cached image would hide its warnings from the next build.
        if !warnings.is_empty() {
            return Ok(());
        }
        // An interrupted build must not leave a truncated entry.
        let temp_path = entry_path.with_added_extension("tmp");
        let entry = [&key[..], &self.read_image()?].concat();
        fs::write(&temp_path, entry)
            .and_then(|()| fs::rename(&temp_path, &entry_path))
            .map_err(make_io_error(&entry_path))
    }

    fn lock_entry(&self, entry_path: &Path) -> io::Result<File> {
        fs::create_dir_all(self.cache_dir)?;
        let file = File::create(entry_path.with_added_extension("lock"))?;
        file.lock()?;
        Ok(file)
    }
}

/// Runs `jobs` in order, on as many threads as Cargo's `--jobs` allows.
pub(super) fn run_jobs(jobs: &[Job<'_>]) -> Result<(), BuildError> {
    let thread_count = env::var("NUM_JOBS").map_or(1, |count| count.parse().unwrap_or(1));
    let queue = Mutex::new(jobs.iter());
    let lock_queue = || queue.lock().expect("no thread panics with the lock");
    let run_worker = || {
        let mut remaining_jobs = std::iter::from_fn(|| lock_queue().next());
        // An error cancels the jobs that have not started.
        remaining_jobs
            .try_for_each(Job::run)
            .inspect_err(|_| *lock_queue() = [].iter())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..thread_count.clamp(1, jobs.len().max(1)))
            .map(|_| scope.spawn(run_worker))
            .collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().expect("running a compiler does not panic"))
    })
}

fn run_compiler(command: &mut Command) -> Result<Output, BuildError> {
    let output = command
        .output()
        .map_err(|error| BuildError(format!("{command:?}: {error}")))?;
    if !output.status.success() {
        let diagnostics = String::from_utf8_lossy(&output.stderr);
        return Err(BuildError(format!("{command:?} failed:\n{diagnostics}")));
    }
    Ok(output)
}

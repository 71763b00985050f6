//! Median timing with cold GPU caches.

use std::time::{Duration, Instant};

use hiptile::check::is_emulated;
use hiptile::device::{Buffer, Grid, Kernel, Module};
use hiptile::{Result, Stream};

static FLUSH_MODULE: Module = hiptile::include_module!("flush");
/// Twice the largest last-level cache of the supported GPUs, MI300's.
const FLUSH_BYTES: u32 = 512 << 20;
/// As in `hip/flush.hip`, where each thread reads 16 bytes.
const FLUSH_THREADS: u32 = 256;

/// Times operations on one stream.
pub struct Timer {
    stream: Stream,
    run_count: u32,
    /// The cache flush kernel and the zeroed buffer that it reads. `None` on the CPU and the emulator.
    cache_flush: Option<(Kernel, Buffer)>,
}

impl Timer {
    /// `run_count` must be at least 1.
    pub fn new(stream: &Stream, run_count: u32) -> Result<Self> {
        let (device, mut cache_flush) = (stream.device(), None);
        if !device.is_cpu() && !is_emulated(device) {
            let mut zeros = Buffer::new(stream, FLUSH_BYTES as usize)?;
            zeros.fill(0)?;
            cache_flush = Some((FLUSH_MODULE.kernel(device, "hiptile_flush")?, zeros));
        }
        Ok(Self {
            stream: stream.clone(),
            run_count,
            cache_flush,
        })
    }

    /// Measures the device time of the kernels that `operation` enqueues. The host enqueues them while
    /// the cache flush is still running, so launch latency is excluded.
    pub fn measure_device_time(
        &self,
        mut operation: impl FnMut() -> Result<()>,
    ) -> Result<Duration> {
        self.measure_median(|| {
            if let Some((kernel, zeros)) = &self.cache_flush {
                let grid = Grid::new(FLUSH_BYTES / 16 / FLUSH_THREADS, FLUSH_THREADS);
                // SAFETY: the kernel's only argument is the address of `zeros`, which `grid` covers exactly.
                unsafe { self.stream.launch(*kernel, grid, &zeros.address())? };
            }
            self.stream.measure_time(&mut operation)
        })
    }

    /// Measures the time from calling `operation` on an idle stream until the stream is idle again.
    pub fn measure_wall_time(&self, mut operation: impl FnMut() -> Result<()>) -> Result<Duration> {
        self.stream.synchronize()?;
        self.measure_median(|| {
            let start = Instant::now();
            operation()?;
            self.stream.synchronize().map(|()| start.elapsed())
        })
    }

    fn measure_median(
        &self,
        mut measure_once: impl FnMut() -> Result<Duration>,
    ) -> Result<Duration> {
        let mut times = (0..self.run_count)
            .map(|_| measure_once())
            .collect::<Result<Vec<_>>>()?;
        times.sort_unstable();
        Ok(times[times.len() / 2])
    }
}

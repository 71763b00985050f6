//! `hiptile devices`.

use std::io::{self, Write};

use hiptile::{Backend, Device};

use super::{Result, format_device};

pub fn print_devices() -> Result {
    let mut stdout = io::stdout();
    for backend in Backend::ALL {
        let count = backend.device_count();
        if let Err(error) = &count {
            writeln!(stdout, "{error}")?;
        }
        for index in 0..count.unwrap_or(0) {
            match backend.device(index).and_then(format_device_with_memory) {
                Ok(line) => writeln!(stdout, "{line}")?,
                Err(error) => writeln!(stdout, "{backend}:{index} is not usable: {error}")?,
            }
        }
    }
    Ok(writeln!(
        stdout,
        "`--device auto` picks {}",
        Device::auto()
    )?)
}

fn format_device_with_memory(device: Device) -> hiptile::Result<String> {
    let to_gib = |bytes: usize| bytes as f64 / f64::from(1 << 30);
    let memory = device.get_memory_info()?.map(|memory| {
        format!(
            ": {:.1} of {:.1} GiB free",
            to_gib(memory.free),
            to_gib(memory.total)
        )
    });
    Ok(format_device(device) + &memory.unwrap_or_default())
}

//! The emulator's checks, and the error that a failed check returns.

use std::fmt;

use strum::{Display, EnumString};

/// A runtime check. Its kebab-case name appears in messages and in `HIPTILE_EMULATOR_ALLOW`.
#[derive(Clone, Copy, Debug, Display, EnumString, PartialEq, Eq)]
#[strum(serialize_all = "kebab-case")]
pub enum Check {
    /// An access outside every allocation, the workgroup's LDS or the lane's scratch.
    Bounds,
    /// An SRD whose `num_records` extends past the end of its allocation.
    SrdExtent,
    /// A register or LDS byte accessed before the wait for a pending load into it.
    Wait,
    /// An uninitialized value used in an address, a branch condition, EXEC or a store.
    Uninitialized,
    /// Two waves access an LDS byte, at least one of them writing, with no barrier in between.
    Race,
    /// A result that AMD's documents leave undefined or specify inconsistently.
    UndefinedBehavior,
    /// A launch configuration that HIP rejects, or that exceeds the register file.
    Launch,
    /// A scratch access in the kernel's main loop.
    Spill,
    /// A waterfall loop in the kernel's main loop.
    Waterfall,
    /// A trap instruction, or a wave that does not terminate.
    Trap,
    /// An opcode, modifier or mode that is not emulated.
    Unsupported,
    /// A code object that cannot be parsed, or contains no code for this target.
    Image,
}

/// A failed [`Check`], with its location.
#[derive(Clone, Debug)]
pub struct EmulatorError {
    /// The check that failed.
    pub check: Check,
    /// The lowest failing lane, or `None` for a wave-uniform or host-side error.
    pub lane: Option<usize>,
    /// The description of the failure.
    pub message: String,
    /// The kernel, instruction, workgroup and wave, or `None` outside a kernel.
    pub location: Option<String>,
}

/// The error is boxed so that an instruction handler returns its result in registers.
pub(crate) type Result<T = ()> = std::result::Result<T, Box<EmulatorError>>;

impl Check {
    #[cold]
    pub(crate) fn to_error(self, message: impl fmt::Display) -> Box<EmulatorError> {
        let message = message.to_string();
        Box::new(EmulatorError {
            check: self,
            lane: None,
            message,
            location: None,
        })
    }

    #[cold]
    pub(crate) fn to_lane_error(
        self,
        lane: usize,
        message: impl fmt::Display,
    ) -> Box<EmulatorError> {
        let mut error = self.to_error(message);
        error.lane = Some(lane);
        error
    }

    /// Returns an error for the lowest lane in `lane_mask`, unless the mask is 0.
    pub(crate) fn reject_lanes(self, lane_mask: u64, message: &str) -> Result {
        match lane_mask {
            0 => Ok(()),
            _ => Err(self.to_lane_error(lane_mask.trailing_zeros() as usize, message)),
        }
    }
}

impl fmt::Display for EmulatorError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "[{}] {}", self.check, self.message)?;
        if let Some(location) = &self.location {
            write!(f, "; in {location}")?;
        }
        self.lane.map_or(Ok(()), |lane| write!(f, ", lane {lane}"))
    }
}

impl std::error::Error for EmulatorError {}

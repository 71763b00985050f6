//! The raw statistics that the interpreter collects during a launch.

/// The statistics of one instruction, summed over all waves.
#[derive(Clone, Default)]
pub struct InstructionStats {
    pub execution_count: u64,
    pub taken_branch_count: u64,
    /// The index of the instruction that the last taken branch went to.
    pub branch_target: usize,
    pub scratch_access_count: u64,
    pub bytes_loaded: u64,
    pub bytes_stored: u64,
    pub lds_bytes: u64,
    pub bank_conflict_cycles: u64,
    pub loads_awaited: u64,
    /// In matrix instructions, summed over `loads_awaited`.
    pub load_to_wait_distance: u64,
}

/// The statistics of one launch.
pub struct LaunchStats {
    /// Indexed like `Program::instructions`.
    pub instructions: Vec<InstructionStats>,
    pub max_wave_matrix_instructions: u64,
}

//! Static analysis of LDS bank conflicts.
//!
//! The LDS executes an instruction in phases, each for a fixed set of lanes. Two lanes of one phase
//! conflict if they access different words in the same bank.

use super::super::index::increment_index;
use super::super::math::{gcd, max};
use super::super::validation::count_tiles;
use super::super::{AmdArch, Chain, DescriptorError, Index};
use super::{Distribution, Holder};

const MAX_WAVE_SIZE: usize = 64;
const BANK_BYTES: i64 = 4;
const MAX_ACCESS_BYTES: usize = 16;

/// The direction of an LDS access. Reads and writes have different phases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// `ds_read`, or `ld.shared`.
    Read,
    /// `ds_write`, or `st.shared`.
    Write,
}

/// The banks and phases of an architecture's LDS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Banks {
    wave_size: usize,
    read_bank_count: i64,
    /// Whether the phases of a 16-byte read are interleaved: lanes 0-3 with 20-23, and so on.
    has_interleaved_reads: bool,
}

/// The bank conflicts of transferring a tile between the LDS and registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflicts {
    /// The number of bytes per lane in one instruction.
    pub bytes: usize,
    /// The maximum number of distinct words accessed in one bank in one phase; 1 means no conflict.
    pub ways: u32,
    /// The stall cycles, summed over all phases.
    pub extra_cycles: u64,
    /// `(lane, other_lane, bank)` of the worst conflict.
    pub worst_conflict: Option<(usize, usize, i64)>,
}

impl Banks {
    /// Shared memory on NVIDIA GPUs.
    pub const NVIDIA: Self = Self {
        wave_size: 32,
        read_bank_count: 32,
        has_interleaved_reads: false,
    };

    /// The LDS of an AMD architecture.
    pub const fn of(arch: AmdArch) -> Self {
        Self {
            wave_size: arch.wave_size() as usize,
            read_bank_count: if matches!(arch, AmdArch::Gfx950) {
                64
            } else {
                32
            },
            has_interleaved_reads: !matches!(arch, AmdArch::Gfx1201 | AmdArch::Gfx12Generic),
        }
    }

    /// The number of 4-byte banks.
    pub const fn count(&self, access: Access) -> i64 {
        if matches!(access, Access::Read) {
            self.read_bank_count
        } else {
            32
        }
    }

    /// The bank of a byte address.
    pub const fn compute_bank_index(&self, access: Access, address: i64) -> i64 {
        address
            .div_euclid(BANK_BYTES)
            .rem_euclid(self.count(access))
    }

    /// The phase that executes `lane`, for an access of `bytes` bytes per lane.
    pub const fn compute_phase_index(&self, access: Access, bytes: usize, lane: usize) -> usize {
        if bytes == MAX_ACCESS_BYTES && self.has_interleaved_reads && matches!(access, Access::Read)
        {
            let (bit2, bit3, bit4) = (lane >> 2 & 1, lane >> 3 & 1, lane >> 4 & 1);
            let half_wave_phase = if self.read_bank_count == 64 {
                bit2 ^ bit3 ^ bit4
            } else {
                (bit2 ^ bit4) + 2 * bit3
            };
            return 2 * half_wave_phase + lane / 32;
        }
        lane * max(bytes as i64, BANK_BYTES) as usize / (self.count(access) * BANK_BYTES) as usize
    }

    /// The conflicts of one instruction. `addresses[lane]` is a byte address aligned to `bytes`, or
    /// `None` for an inactive lane.
    pub const fn compute_instruction_conflicts(
        &self,
        access: Access,
        bytes: usize,
        addresses: &[Option<i64>],
    ) -> Result<Conflicts, DescriptorError> {
        const_try!(check_access_width(bytes));
        if addresses.len() != self.wave_size {
            return Err(DescriptorError::WrongWaveSize {
                lanes: addresses.len() as i64,
                wave_size: self.wave_size as i64,
            });
        }
        let word_bytes = max(bytes as i64, BANK_BYTES);
        let bank_group_count = self.count(access) * BANK_BYTES / word_bytes;
        let mut conflicts = Conflicts {
            bytes,
            ways: 1,
            extra_cycles: 0,
            worst_conflict: None,
        };
        // A phase has `bank_group_count` lanes, so there are `wave_size` (phase, bank group)
        // buckets. Each is a linked list with one lane per distinct word.
        let (mut bucket_heads, mut next_lanes) =
            ([None::<usize>; MAX_WAVE_SIZE], [None; MAX_WAVE_SIZE]);
        let (mut words, mut phase_ways) = ([0; MAX_WAVE_SIZE], [1; MAX_WAVE_SIZE]);
        const_for!(lane in 0, self.wave_size => {
            let Some(address) = addresses[lane] else { continue };
            let phase = self.compute_phase_index(access, bytes, lane);
            words[lane] = address.div_euclid(word_bytes);
            let bank_group = words[lane].rem_euclid(bank_group_count) as usize;
            let bucket = phase * bank_group_count as usize + bank_group;
            let (mut node, mut ways) = (bucket_heads[bucket], 1);
            while let Some(node_lane) = node && words[node_lane] != words[lane] {
                (node, ways) = (next_lanes[node_lane], ways + 1);
            }
            if node.is_some() {
                continue;
            }
            if ways > phase_ways[phase] {
                phase_ways[phase] = ways;
                conflicts.extra_cycles += 1;
            }
            if let Some(other_lane) = bucket_heads[bucket] && ways > conflicts.ways {
                conflicts.ways = ways;
                conflicts.worst_conflict = Some((other_lane, lane, self.compute_bank_index(access, address)));
            }
            (next_lanes[lane], bucket_heads[bucket]) = (bucket_heads[bucket], Some(lane));
        });
        Ok(conflicts)
    }

    /// The conflicts of transferring all of `lds`, tile by tile according to `distribution`, with
    /// the widest vectors that both allow. Offset 0 of `lds` is assumed to be in bank 0.
    pub const fn conflicts<const R: usize>(
        &self,
        access: Access,
        lds: &Chain<R>,
        distribution: &Distribution<R>,
        element_bytes: usize,
    ) -> Result<Conflicts, DescriptorError> {
        const_try!(check_access_width(element_bytes));
        const_try!(lds.check_inside(i64::MAX / MAX_ACCESS_BYTES as i64));
        const_try!(lds.as_dyn().check_table(&[]));
        if distribution.lanes() != self.wave_size as i64 {
            return Err(DescriptorError::WrongWaveSize {
                lanes: distribution.lanes(),
                wave_size: self.wave_size as i64,
            });
        }
        let mut vector_length = 1;
        const_for!(dim in 0, R => {
            vector_length *= gcd(lds.vector_length(dim), distribution.vector_length(dim));
        });
        let vector_length = gcd(vector_length, (MAX_ACCESS_BYTES / element_bytes) as i64);
        let bytes = vector_length as usize * element_bytes;
        let tile_counts = const_try!(count_tiles(&lds.lengths(), &distribution.lengths()));
        let mut total = Conflicts {
            bytes,
            ways: 1,
            extra_cycles: 0,
            worst_conflict: None,
        };
        let vector_count = distribution.waves() * distribution.registers() / vector_length;
        const_for!(vector_index in 0, vector_count => {
            let wave = vector_index * vector_length / distribution.registers();
            let register = vector_index * vector_length % distribution.registers();
            let mut tile_index = Index::zeros(R);
            loop {
                let mut addresses = [None; MAX_WAVE_SIZE];
                const_for!(lane in 0, self.wave_size => {
                    let holder = Holder { wave, lane: lane as i64, register };
                    let Some(mut index) = distribution.element(holder) else { continue };
                    const_for!(dim in 0, R => {
                        index[dim] += tile_index.values[dim] * distribution.lengths()[dim];
                    });
                    if let Some(offset) = lds.locate(index) {
                        addresses[lane] = Some(offset * element_bytes as i64);
                    }
                });
                let (addresses, _) = addresses.split_at(self.wave_size);
                let conflicts = const_try!(self.compute_instruction_conflicts(access, bytes, addresses));
                let extra_cycles = total.extra_cycles + conflicts.extra_cycles;
                let worst = if conflicts.ways > total.ways { conflicts } else { total };
                total = Conflicts { extra_cycles, ..worst };
                if !increment_index(&mut tile_index, tile_counts.as_slice()) {
                    break;
                }
            }
        });
        Ok(total)
    }

    /// Checks that there are no [`conflicts`](Self::conflicts), and returns the number of bytes per
    /// lane in one instruction.
    pub const fn check_conflict_free<const R: usize>(
        &self,
        access: Access,
        lds: &Chain<R>,
        distribution: &Distribution<R>,
        element_bytes: usize,
    ) -> Result<usize, DescriptorError> {
        let Conflicts {
            bytes,
            ways,
            worst_conflict,
            ..
        } = const_try!(self.conflicts(access, lds, distribution, element_bytes));
        match worst_conflict {
            Some((lane, other_lane, bank)) => Err(DescriptorError::BankConflict {
                ways,
                bytes,
                lane,
                other_lane,
                bank,
            }),
            None => Ok(bytes),
        }
    }
}

const fn check_access_width(bytes: usize) -> Result<(), DescriptorError> {
    if !bytes.is_power_of_two() || bytes > MAX_ACCESS_BYTES {
        return Err(DescriptorError::BadAccessWidth { bytes });
    }
    Ok(())
}

//! A workgroup's LDS, with race detection: each byte records its readers and writers since the last
//! barrier.

use crate::arch::Arch;
use crate::descriptor::{Access, Banks};
use crate::error::{Check, EmulatorError, Result};
use crate::lanes::{LaneWords, is_bit_set, iter_lanes};

// An access tag is 0 for no access, the wave index plus 1, or `MULTIPLE_WAVES`. A writer tag may
// also have `ATOMIC_FLAG` set, or be `PENDING_ASYNC_WRITE`, which matches no wave.
const WAVE_TAG_MASK: u8 = 0x3F;
const MULTIPLE_WAVES: u8 = 0x3F;
const ATOMIC_FLAG: u8 = 0x40;
const PENDING_ASYNC_WRITE: u8 = 0xBE;

/// The data of a memory instruction: up to 16 bytes per lane, and their uninitialized bits.
pub struct Payload {
    pub value: [[u32; 4]; 64],
    pub uninit_bits: [[u32; 4]; 64],
}

impl Payload {
    pub const ZERO: Self = Self {
        value: [[0; 4]; 64],
        uninit_bits: [[0; 4]; 64],
    };

    /// Returns bytes `offset..offset + length` of `value[lane]` and of `uninit_bits[lane]`.
    #[inline(always)]
    pub fn lane_bytes_mut(&mut self, lane: usize, offset: usize, length: usize) -> [&mut [u8]; 2] {
        let value = &mut bytemuck::bytes_of_mut(&mut self.value[lane])[offset..][..length];
        [
            value,
            &mut bytemuck::bytes_of_mut(&mut self.uninit_bits[lane])[offset..][..length],
        ]
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum LdsAccessKind {
    Read,
    Write,
    Atomic,
    /// A direct load from global memory. Any access to the bytes is an error until the issuing wave
    /// has waited for it.
    AsyncWrite,
}

/// The LDS bytes that one instruction accesses.
#[derive(Clone)]
pub struct LdsAccess {
    pub addresses: LaneWords,
    pub lane_mask: u64,
    pub bytes_per_lane: usize,
    pub kind: LdsAccessKind,
}

impl LdsAccess {
    /// Returns the extra cycles that bank conflicts add to this access on `arch`.
    pub fn count_conflict_cycles(&self, arch: Arch) -> u64 {
        let direction = if self.kind == LdsAccessKind::Read {
            Access::Read
        } else {
            Access::Write
        };
        let get_address =
            |lane| is_bit_set(self.lane_mask, lane).then(|| self.addresses[lane].into());
        let addresses: [_; 64] = std::array::from_fn(get_address);
        let cost = Banks::of(arch).compute_instruction_conflicts(
            direction,
            self.bytes_per_lane.next_power_of_two(),
            &addresses[..arch.lane_count()],
        );
        cost.expect("the access width and the wave size are valid for arch")
            .extra_cycles
    }
}

/// The LDS of the running workgroup.
pub struct Lds {
    value: Vec<u8>,
    uninit_bits: Vec<u8>,
    writer_tags: Vec<u8>,
    reader_tags: Vec<u8>,
}

#[inline(always)]
fn is_other_wave(tag: u8, wave_tag: u8) -> bool {
    (tag != 0) & (tag & WAVE_TAG_MASK != wave_tag)
}

#[inline(always)]
fn merge_tags(tag: u8, wave_tag: u8) -> u8 {
    if is_other_wave(tag, wave_tag) {
        MULTIPLE_WAVES
    } else {
        wave_tag
    }
}

impl Lds {
    /// Creates an LDS of `size` uninitialized bytes.
    pub fn new(size: usize) -> Self {
        let create_filled = |byte| vec![byte; size];
        Self {
            value: create_filled(0xFF),
            uninit_bits: create_filled(0xFF),
            writer_tags: create_filled(0),
            reader_tags: create_filled(0),
        }
    }

    /// Clears all access tags. Called when every wave has reached a barrier.
    pub fn clear_access_tags(&mut self) {
        self.writer_tags.fill(0);
        self.reader_tags.fill(0);
    }

    /// Tags the bytes of an `access` that was checked earlier: one still pending at a barrier, or a
    /// completed `AsyncWrite`.
    pub fn record_access(&mut self, wave_index: usize, access: &LdsAccess) {
        for lane in iter_lanes(access.lane_mask) {
            let start = access.addresses[lane] as usize;
            self.tag_bytes(
                wave_index as u8 + 1,
                access.kind,
                start,
                access.bytes_per_lane,
            );
        }
    }

    #[inline(always)]
    fn tag_bytes(&mut self, wave_tag: u8, kind: LdsAccessKind, start: usize, length: usize) {
        let writers = &mut self.writer_tags[start..][..length];
        match kind {
            LdsAccessKind::Read => self.reader_tags[start..][..length]
                .iter_mut()
                .for_each(|tag| *tag = merge_tags(*tag, wave_tag)),
            LdsAccessKind::Write => writers.fill(wave_tag),
            LdsAccessKind::Atomic => writers
                .iter_mut()
                .for_each(|tag| *tag = merge_tags(*tag, wave_tag) | ATOMIC_FLAG),
            LdsAccessKind::AsyncWrite => writers.fill(PENDING_ASYNC_WRITE),
        }
    }

    /// Copies each active lane's bytes between LDS and `payload`, starting at `payload_offset`.
    pub fn transfer(
        &mut self,
        wave_index: usize,
        access: &LdsAccess,
        payload: &mut Payload,
        payload_offset: usize,
    ) -> Result {
        let wave_tag = wave_index as u8 + 1;
        match access.bytes_per_lane {
            1 => self.transfer_sized::<1>(wave_tag, access, payload, payload_offset),
            2 => self.transfer_sized::<2>(wave_tag, access, payload, payload_offset),
            4 => self.transfer_sized::<4>(wave_tag, access, payload, payload_offset),
            8 => self.transfer_sized::<8>(wave_tag, access, payload, payload_offset),
            12 => self.transfer_sized::<12>(wave_tag, access, payload, payload_offset),
            _ => self.transfer_sized::<16>(wave_tag, access, payload, payload_offset),
        }
    }

    fn transfer_sized<const N: usize>(
        &mut self,
        wave_tag: u8,
        access: &LdsAccess,
        payload: &mut Payload,
        payload_offset: usize,
    ) -> Result {
        for lane in iter_lanes(access.lane_mask) {
            let start = self.check_bounds(access, lane)?;
            let has_other_wave = |tags: &[u8]| {
                let tags = &tags[start..][..N];
                *tags != [0; N]
                    && tags
                        .iter()
                        .fold(false, |any, &tag| any | is_other_wave(tag, wave_tag))
            };
            let [value, uninit_bits] = payload.lane_bytes_mut(lane, payload_offset, N);
            let (stored, stored_uninit_bits) = (
                &mut self.value[start..][..N],
                &mut self.uninit_bits[start..][..N],
            );
            if access.kind == LdsAccessKind::Read {
                if has_other_wave(&self.writer_tags) {
                    return Err(self.describe_conflict(wave_tag, access, lane));
                }
                value.copy_from_slice(stored);
                uninit_bits.copy_from_slice(stored_uninit_bits);
                let readers: &mut [u8; N] = self.reader_tags[start..]
                    .first_chunk_mut()
                    .expect("the bounds were checked");
                *readers = readers.map(|tag| merge_tags(tag, wave_tag));
            } else {
                // Concurrent writes of the same value are not a race: their order does not matter.
                let is_same_value =
                    || !self.writer_tags[start..][..N].contains(&0) && stored == value;
                if (has_other_wave(&self.writer_tags) || has_other_wave(&self.reader_tags))
                    && !is_same_value()
                {
                    return Err(self.describe_conflict(wave_tag, access, lane));
                }
                stored.copy_from_slice(value);
                stored_uninit_bits.copy_from_slice(uninit_bits);
                self.tag_bytes(wave_tag, access.kind, start, N);
            }
        }
        Ok(())
    }

    /// Calls `update` with each active lane's index, LDS bytes and uninitialized bits, in lane
    /// order.
    pub fn update_atomically(
        &mut self,
        wave_index: usize,
        access: &LdsAccess,
        mut update: impl FnMut(usize, [&mut [u8]; 2]),
    ) -> Result {
        let wave_tag = wave_index as u8 + 1;
        for lane in iter_lanes(access.lane_mask) {
            let start = self.check_bounds(access, lane)?;
            let byte_range = start..start + access.bytes_per_lane;
            let is_race = |byte: usize| {
                let has_non_atomic_write = is_other_wave(self.writer_tags[byte], wave_tag)
                    && self.writer_tags[byte] & ATOMIC_FLAG == 0;
                has_non_atomic_write || is_other_wave(self.reader_tags[byte], wave_tag)
            };
            if byte_range.clone().any(is_race) {
                return Err(self.describe_conflict(wave_tag, access, lane));
            }
            update(
                lane,
                [
                    &mut self.value[byte_range.clone()],
                    &mut self.uninit_bits[byte_range],
                ],
            );
            self.tag_bytes(
                wave_tag,
                LdsAccessKind::Atomic,
                start,
                access.bytes_per_lane,
            );
        }
        Ok(())
    }

    #[inline(always)]
    fn check_bounds(&self, access: &LdsAccess, lane: usize) -> Result<usize> {
        let (start, bytes_per_lane, size) = (
            access.addresses[lane] as usize,
            access.bytes_per_lane,
            self.value.len(),
        );
        if start + bytes_per_lane > size {
            let message = format!(
                "{bytes_per_lane} bytes at LDS address {start} exceed the workgroup's LDS size of {size}"
            );
            return Err(Check::Bounds.to_lane_error(lane, message));
        }
        Ok(start)
    }

    #[cold]
    fn describe_conflict(
        &self,
        wave_tag: u8,
        access: &LdsAccess,
        lane: usize,
    ) -> Box<EmulatorError> {
        let start = access.addresses[lane] as usize;
        let find_other_wave_tag = |tags: &[u8]| {
            let byte = (start..start + access.bytes_per_lane)
                .find(|&byte| is_other_wave(tags[byte], wave_tag))?;
            Some((byte, tags[byte]))
        };
        let conflicting_write =
            find_other_wave_tag(&self.writer_tags).map(|conflict| (conflict, "written"));
        let conflicting_read =
            find_other_wave_tag(&self.reader_tags).map(|conflict| (conflict, "read"));
        let ((byte, tag), verb) = conflicting_write
            .or(conflicting_read)
            .expect("a byte has another wave's tag");
        if tag == PENDING_ASYNC_WRITE {
            let message = format!("LDS byte {byte} is accessed while a load into it is pending");
            return Check::Wait.to_lane_error(lane, message);
        }
        let other_wave = match tag & WAVE_TAG_MASK {
            MULTIPLE_WAVES => "other waves".into(),
            other_tag => format!("wave {}", other_tag - 1),
        };
        let message = format!(
            "LDS byte {byte} is {verb} by {other_wave} with no wait and barrier in between"
        );
        Check::Race.to_lane_error(lane, message)
    }
}

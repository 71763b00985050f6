//! Intel AMX tile registers, and an emulation of them for any processor.

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};

use super::{Simd, with_f32x8_ops};

/// The number of rows in a tile, and of 32-bit words in a row.
pub const AMX_TILE_SIZE: usize = 16;
const TILE_REGISTER_COUNT: usize = 8;

/// Eight tile registers. `stride` is the distance between rows, in 32-bit words.
pub trait TileRegisters {
    fn zero<const REGISTER: usize>(&mut self);

    /// # Safety
    /// The `AMX_TILE_SIZE` rows at `base + row * stride` must be readable.
    unsafe fn load<const REGISTER: usize>(&mut self, base: *const f32, stride: usize);

    /// # Safety
    /// The `AMX_TILE_SIZE` rows at `base + row * stride` must be writable and exclusive.
    unsafe fn store<const REGISTER: usize>(&mut self, base: *mut f32, stride: usize);

    /// `SUM += A * B`, where the words of `A` and `B` are bf16 pairs. The three registers must be distinct.
    fn dot<const SUM: usize, const A: usize, const B: usize>(&mut self);
}

/// The semantics of the AMX instructions, in f32 arithmetic.
pub struct EmulatedAmx([Tile; TILE_REGISTER_COUNT]);

type Tile = [[f32; AMX_TILE_SIZE]; AMX_TILE_SIZE];

impl EmulatedAmx {
    /// A register that is read before it is written yields NaN.
    pub const UNINITIALIZED: Self =
        Self([[[f32::NAN; AMX_TILE_SIZE]; AMX_TILE_SIZE]; TILE_REGISTER_COUNT]);
}

impl TileRegisters for EmulatedAmx {
    fn zero<const REGISTER: usize>(&mut self) {
        self.0[REGISTER] = [[0.0; AMX_TILE_SIZE]; AMX_TILE_SIZE];
    }

    unsafe fn load<const REGISTER: usize>(&mut self, base: *const f32, stride: usize) {
        for (index, row) in self.0[REGISTER].iter_mut().enumerate() {
            // SAFETY: the caller guarantees that the row is readable.
            *row = unsafe { *base.add(index * stride).cast() };
        }
    }

    unsafe fn store<const REGISTER: usize>(&mut self, base: *mut f32, stride: usize) {
        for (index, row) in self.0[REGISTER].iter().enumerate() {
            // SAFETY: the caller guarantees that the row is writable and exclusive.
            unsafe { *base.add(index * stride).cast() = *row };
        }
    }

    fn dot<const SUM: usize, const A: usize, const B: usize>(&mut self) {
        let [sums, a, b] = self
            .0
            .get_disjoint_mut([SUM, A, B])
            .expect("the registers are distinct");
        with_f32x8_ops!(simd => simd.with_target_features(#[inline(always)] || multiply_add(simd, sums, a, b)));
    }
}

/// Uses eight-lane SIMD explicitly, because tests run it without optimization.
#[inline(always)]
fn multiply_add<S: Simd>(simd: S, sums: &mut Tile, a: &Tile, b: &Tile) {
    for (shift, mask) in [(16, u32::MAX), (0, u32::MAX << 16)] {
        let mut upcast_tiles = [[S::Vector::zeroed(); 2 * AMX_TILE_SIZE]; 2];
        for (upcast_tile, words) in upcast_tiles.iter_mut().zip([a, b]) {
            for (element, word) in cast_slice_mut(upcast_tile)
                .iter_mut()
                .zip(words.as_flattened())
            {
                *element = word.to_bits() << shift & mask;
            }
        }
        let (a, b) = (
            cast_slice::<_, [f32; AMX_TILE_SIZE]>(&upcast_tiles[0]),
            upcast_tiles[1].as_chunks::<2>().0,
        );
        for (sums, a) in sums.iter_mut().zip(a) {
            let [mut low, mut high]: [S::Vector; 2] = cast(*sums);
            for (&a, b) in a.iter().zip(b) {
                (low, high) = (
                    simd.mul_add(simd.splat(a), b[0], low),
                    simd.mul_add(simd.splat(a), b[1], high),
                );
            }
            *sums = cast([low, high]);
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub use hardware::Amx;

#[cfg(target_arch = "x86_64")]
mod hardware {
    use std::arch::asm;
    use std::arch::x86_64::__cpuid_count;
    use std::marker::PhantomData;

    use once_cell::race::OnceBool;

    use super::{AMX_TILE_SIZE, TILE_REGISTER_COUNT, TileRegisters};

    /// The calling thread's tile registers, configured until this value is dropped.
    pub struct Amx(PhantomData<*mut ()>);

    impl Amx {
        /// Whether the processor has AMX-BF16, and the operating system permits this process to use it.
        pub fn is_usable() -> bool {
            /// AMX-BF16 and AMX-TILE, in EDX of CPUID leaf 7. `is_x86_feature_detected!` is unstable for them.
            const CPUID_MASK: u32 = 1 << 22 | 1 << 24;
            // Lock-free, because another thread could hold a lock at a fork.
            static IS_USABLE: OnceBool = OnceBool::new();
            IS_USABLE.get_or_init(|| {
                is_x86_feature_detected!("avx512f")
                    && __cpuid_count(7, 0).edx & CPUID_MASK == CPUID_MASK
                    && request_permission()
            })
        }

        /// # Safety
        /// `is_usable` must have returned true, and this thread must hold no other `Amx`.
        pub unsafe fn configure() -> Self {
            /// Palette 1. Each register's `colsb` is a u16 from byte 16, and its `rows` a u8 from byte 48.
            const TILE_CONFIG: [u8; 64] = {
                let (mut bytes, mut tile) = ([0; 64], 0);
                bytes[0] = 1;
                while tile < TILE_REGISTER_COUNT {
                    (bytes[16 + 2 * tile], bytes[48 + tile]) =
                        (4 * AMX_TILE_SIZE as u8, AMX_TILE_SIZE as u8);
                    tile += 1;
                }
                bytes
            };
            // SAFETY: the caller guarantees that AMX is usable, and `ldtilecfg` reads only these 64 bytes.
            unsafe { asm!("ldtilecfg [{}]", in(reg) &TILE_CONFIG, options(nostack, readonly)) };
            Self(PhantomData)
        }
    }

    /// Linux disables the tile registers until the process requests them. Returns whether it was granted.
    #[cfg(target_os = "linux")]
    fn request_permission() -> bool {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: the request takes no pointer.
        unsafe {
            libc::syscall(
                libc::SYS_arch_prctl,
                ARCH_REQ_XCOMP_PERM,
                XFEATURE_XTILEDATA,
            ) == 0
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn request_permission() -> bool {
        false
    }

    impl Drop for Amx {
        /// Live tile state slows context switches and keeps the core out of deep C-states.
        fn drop(&mut self) {
            // SAFETY: AMX is usable, and nothing else holds the registers.
            unsafe { asm!("tilerelease", options(nostack, nomem)) };
        }
    }

    impl TileRegisters for Amx {
        #[inline(always)]
        fn zero<const REGISTER: usize>(&mut self) {
            // SAFETY: the registers are configured, and the compiler does not allocate them.
            unsafe { asm!("tilezero tmm{}", const REGISTER, options(nostack, nomem)) };
        }

        #[inline(always)]
        unsafe fn load<const REGISTER: usize>(&mut self, base: *const f32, stride: usize) {
            // SAFETY: the registers are configured, and the caller guarantees that the rows are readable.
            unsafe {
                asm!("tileloadd tmm{}, [{} + {} * 4]", const REGISTER, in(reg) base, in(reg) stride, options(nostack, readonly));
            }
        }

        #[inline(always)]
        unsafe fn store<const REGISTER: usize>(&mut self, base: *mut f32, stride: usize) {
            // SAFETY: the registers are configured, and the caller guarantees that the rows are writable.
            unsafe {
                asm!("tilestored [{} + {} * 4], tmm{}", in(reg) base, in(reg) stride, const REGISTER, options(nostack));
            }
        }

        #[inline(always)]
        fn dot<const SUM: usize, const A: usize, const B: usize>(&mut self) {
            // SAFETY: the registers are configured. The assembler rejects operands that are not distinct.
            unsafe {
                asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUM, const A, const B, options(nostack, nomem));
            }
        }
    }
}

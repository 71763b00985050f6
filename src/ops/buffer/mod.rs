//! Tile loads and stores on any view, with the out-of-bounds semantics of AMD buffer instructions.

mod args;
mod cpu;

use crate::abi::HIPTILE_BUFFER_THREADS as THREADS_PER_BLOCK;
use crate::device::{Grid, Module};
use crate::{Result, View, ViewMut};

/// How a buffer load or store addresses its tensor. The result of each mode is the same on every back end.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Addressing {
    /// SRDs that are rebased for each access, so that every element is addressable.
    #[default]
    Windows,
    /// One SRD based at the tensor's lowest address, to reproduce the behaviour of a kernel that uses one.
    /// Elements past its range load as 0 and are not stored.
    OneSrd {
        /// The range is the smaller of this and the tensor's `srd_range`.
        max_bytes: u32,
    },
}

/// Copies tiles of `tensor` into `tiles`. Out-of-bounds coordinates load as 0.
///
/// `tile_origins` is i32 or i64 `[n, rank]`: the coordinates of each tile's origin, which may be out of bounds.
/// `tiles` is `[n, ...]`. Its trailing lengths are the tile's extents in the last dimensions of `tensor`,
/// and the other extents are 1. So `tiles` of shape `[n]` gathers single elements.
///
/// ```
/// use hiptile::{Addressing, View, ViewMut, buffer_load};
///
/// let matrix = View::packed(&[1, 2, 3, 4, 5, 6], &[2, 3])?;
/// let tile_origins = View::packed(&[-1, 1], &[1, 2])?;
/// let mut tile = [9; 6];
/// buffer_load(matrix, tile_origins, &mut ViewMut::packed(&mut tile, &[1, 2, 3])?, Addressing::default())?;
/// assert_eq!(tile, [0, 0, 0, 2, 3, 0]);
/// # Ok::<(), hiptile::Error>(())
/// ```
pub fn buffer_load(
    tensor: View<'_>,
    tile_origins: View<'_>,
    tiles: &mut ViewMut<'_>,
    addressing: Addressing,
) -> Result<()> {
    // SAFETY: `tiles` is writable.
    unsafe {
        copy_tiles(
            Direction::Load,
            tensor,
            tile_origins,
            tiles.view(),
            addressing,
        )
    }
}

/// Copies `tiles` into `tensor`: the inverse of [`buffer_load`]. Out-of-bounds elements are
/// dropped. Where tiles overlap, an element gets the value of any one of them.
///
/// ```
/// use hiptile::{Addressing, View, ViewMut, buffer_store};
///
/// let mut values = [0; 4];
/// let tile_origins = View::packed(&[3, 4, 0], &[3, 1])?;
/// let mut tensor = ViewMut::packed(&mut values, &[4])?;
/// buffer_store(&mut tensor, tile_origins, View::from(&[7, 8, 9]), Addressing::default())?;
/// assert_eq!(values, [9, 0, 0, 7]);
/// # Ok::<(), hiptile::Error>(())
/// ```
pub fn buffer_store(
    tensor: &mut ViewMut<'_>,
    tile_origins: View<'_>,
    tiles: View<'_>,
    addressing: Addressing,
) -> Result<()> {
    // SAFETY: `tensor` is writable.
    unsafe {
        copy_tiles(
            Direction::Store,
            tensor.view(),
            tile_origins,
            tiles,
            addressing,
        )
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Direction {
    Load,
    Store,
}

/// # Safety
/// The view that `direction` writes must come from a [`ViewMut`].
unsafe fn copy_tiles(
    direction: Direction,
    tensor: View<'_>,
    tile_origins: View<'_>,
    tiles: View<'_>,
    addressing: Addressing,
) -> Result<()> {
    static MODULE: Module = crate::include_module!("buffer");

    let Some(mut args) = args::make_args(tensor, tile_origins, tiles, addressing)? else {
        return Ok(());
    };
    let stream = tensor.stream();
    if stream.device().is_cpu() {
        // SAFETY: `args` describes these host views, and the caller guarantees that the destination is exclusive.
        return unsafe { cpu::copy_tiles(direction, &args) };
    }
    let kernel_name = match direction {
        Direction::Load => "hiptile_buffer_load",
        Direction::Store => "hiptile_buffer_store",
    };
    let block_count = args.run_count.div_ceil(THREADS_PER_BLOCK.into());
    let block_count = block_count.min(Grid::max_block_count(THREADS_PER_BLOCK).into()) as u32;
    args.threads = block_count * THREADS_PER_BLOCK;
    let kernel = MODULE.kernel(stream.device(), kernel_name)?;
    // SAFETY: `args` is the kernel's parameter type, and the kernel bounds-checks each coordinate from
    // `tile_origins`. `make_args` verified that all three views belong to `stream`.
    unsafe { stream.launch(kernel, Grid::new(block_count, THREADS_PER_BLOCK), &args) }
}

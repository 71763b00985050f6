//! SVG rendering of layouts.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use super::{Access, Banks, Chain, Distribution, DynChain, DynDescriptor, Index};

/// An axis longer than this is drawn with elided ranges.
const MAX_UNELIDED_LENGTH: i64 = 32;
/// Sizes in pixels.
const CELL_HEIGHT: usize = 20;
const CHARACTER_WIDTH: usize = 7;
const MARGIN: usize = 10;

/// A grid with one column per index of the last dimension and one row per index of the other
/// dimensions. `Display` formats it as SVG. In a large layout, `…` marks the elided ranges.
#[derive(Clone, Debug)]
pub struct Picture {
    caption: Vec<String>,
    /// The first row and the first column are labels.
    rows: Vec<Vec<Cell>>,
}

#[derive(Clone, Debug)]
struct Cell {
    text: String,
    fill: Option<String>,
}

impl Cell {
    fn new_label(text: impl Display) -> Self {
        Self {
            text: text.to_string(),
            fill: None,
        }
    }

    fn new_filled(text: impl Display, fill: impl Display) -> Self {
        Self {
            fill: Some(fill.to_string()),
            ..Self::new_label(text)
        }
    }

    /// A cell coloured by `group`. Consecutive groups differ in hue by 137 degrees.
    fn with_group_color(text: impl Display, group: i64) -> Self {
        Self::new_filled(text, format!("hsl({}, 70%, 82%)", group % 360 * 137 % 360))
    }

    fn new_invalid() -> Self {
        Self::new_filled("·", "#e4e4e4")
    }
}

impl Picture {
    /// Draws the offsets of `layout`, including the first one that overflows an `i32`.
    pub fn offsets(layout: &DynDescriptor) -> Self {
        let title = format!(
            "Offsets of lengths {:?}, strides {:?}",
            layout.lengths(),
            layout.strides()
        );
        Self::from_offsets(
            title,
            &DynChain::new(*layout),
            &[],
            layout.first_index_past_i32(),
        )
    }

    /// Draws the offsets of `chain`, with the gather table `table`. Invalid indices are grey.
    pub fn chain(chain: &DynChain, table: &[i64]) -> Self {
        Self::from_offsets(
            format!("Offsets of a chain of lengths {:?}", chain.lengths()),
            chain,
            table,
            None,
        )
    }

    /// Draws the lane and register that hold each element of `tile`.
    pub fn lanes<const R: usize>(tile: &Distribution<R>) -> Self {
        let has_multiple_waves = tile.waves() > 1;
        let legend = if has_multiple_waves {
            "wave/lane:register"
        } else {
            "lane:register"
        };
        let mut caption = vec![format!("A tile of {:?}, as {legend}", tile.lengths())];
        caption.extend(
            (tile.replica_count() > 1)
                .then(|| format!("The first of {} copies is shown.", tile.replica_count())),
        );
        Self::new(caption, &tile.lengths(), None, |index| {
            tile.holder(index.to_array())
                .map_or_else(Cell::new_invalid, |holder| {
                    let wave = if has_multiple_waves {
                        format!("{}/", holder.wave)
                    } else {
                        String::new()
                    };
                    Cell::with_group_color(
                        format!("{wave}{}:{}", holder.lane, holder.register),
                        holder.lane,
                    )
                })
        })
    }

    /// Draws the bank of the first byte of each element of `lds`.
    pub fn banks<const R: usize>(
        lds: &Chain<R>,
        banks: Banks,
        access: Access,
        element_bytes: usize,
    ) -> Self {
        let caption = format!(
            "The bank (of {}) of each {element_bytes}-byte element of {:?}",
            banks.count(access),
            lds.lengths()
        );
        Self::new(vec![caption], &lds.lengths(), None, |index| {
            lds.locate(index.to_array())
                .map_or_else(Cell::new_invalid, |offset| {
                    // Wrapping preserves the low bits, which determine the bank.
                    let bank =
                        banks.compute_bank_index(access, offset.wrapping_mul(element_bytes as i64));
                    Cell::with_group_color(bank, bank / 4)
                })
        })
    }

    fn from_offsets(title: String, chain: &DynChain, table: &[i64], focus: Option<Index>) -> Self {
        let base = chain.base();
        let mut caption = vec![
            title,
            "Offsets are relative to the lowest element. Darker cells have larger offsets."
                .to_owned(),
        ];
        caption
            .extend((base.index_bits() > 32).then(|| "Red offsets do not fit an i32.".to_owned()));
        Self::new(caption, chain.lengths(), focus, |index| {
            chain
                .locate_with_table(&index, table)
                .map_or_else(Cell::new_invalid, |offset| {
                    let offset = offset - base.lowest_offset();
                    let hue = if offset > i32::MAX.into() { 0 } else { 210 };
                    let lightness = 95.0 - 25.0 * offset as f64 / base.element_space_size() as f64;
                    Cell::new_filled(offset, format!("hsl({hue}, 80%, {lightness:.0}%)"))
                })
        })
    }

    /// Builds the grid with `make_cell`. Of a long axis, it includes both ends and the indices
    /// around `focus`.
    fn new(
        mut caption: Vec<String>,
        lengths: &[i64],
        focus: Option<Index>,
        make_cell: impl Fn(Index) -> Cell,
    ) -> Self {
        let grid = DynDescriptor::packed(lengths)
            .ok()
            .filter(|grid| !grid.is_empty());
        let Some(grid) = grid else {
            caption.push("The layout is empty.".to_owned());
            return Self {
                caption,
                rows: Vec::new(),
            };
        };
        let column_count = lengths.last().copied().unwrap_or(1);
        let focus = focus.map(|index| grid.compute_offset(&index));
        let columns = select_drawn_indices(
            column_count,
            focus.map(|linear_index| linear_index % column_count),
        );
        let header = columns
            .iter()
            .map(|column| column.map_or_else(|| Cell::new_label("…"), Cell::new_label));
        let mut rows = vec![[Cell::new_label("")].into_iter().chain(header).collect()];
        for row in select_drawn_indices(
            grid.elements() / column_count,
            focus.map(|linear_index| linear_index / column_count),
        ) {
            let Some(row) = row else {
                rows.push(vec![Cell::new_label("…")]);
                continue;
            };
            let row_index =
                &grid.unravel_index(row * column_count)[..lengths.len().saturating_sub(1)];
            let label = row_index
                .iter()
                .map(i64::to_string)
                .collect::<Vec<_>>()
                .join(",");
            let make_row_cell = |column| make_cell(grid.unravel_index(row * column_count + column));
            let cells = columns
                .iter()
                .map(|column| column.map_or_else(|| Cell::new_label("…"), make_row_cell));
            rows.push([Cell::new_label(label)].into_iter().chain(cells).collect());
        }
        Self { caption, rows }
    }
}

/// Selects the indices in `0..length` to draw, with `None` for each elided range.
fn select_drawn_indices(length: i64, focus: Option<i64>) -> Vec<Option<i64>> {
    if length <= MAX_UNELIDED_LENGTH {
        return (0..length).map(Some).collect();
    }
    let prefix_length = if focus.is_some() {
        MAX_UNELIDED_LENGTH / 4
    } else {
        MAX_UNELIDED_LENGTH * 3 / 4
    };
    let focus_range = focus
        .into_iter()
        .flat_map(|index| (index - 2).max(0)..index.saturating_add(3).min(length));
    let indices: BTreeSet<_> = (0..prefix_length)
        .chain(focus_range)
        .chain(length - 3..length)
        .collect();
    let get_elision_before =
        |index: i64| (index > 0 && !indices.contains(&(index - 1))).then_some(None);
    indices
        .iter()
        .flat_map(|&index| get_elision_before(index).into_iter().chain([Some(index)]))
        .collect()
}

impl Display for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let get_text_width = |text: &str| (text.chars().count() + 1) * CHARACTER_WIDTH;
        let get_max_width = |cells: &[Cell]| {
            cells
                .iter()
                .map(|cell| get_text_width(&cell.text))
                .max()
                .unwrap_or(0)
        };
        let label_width = self
            .rows
            .iter()
            .map(|row| get_max_width(&row[..1]))
            .max()
            .unwrap_or(0);
        let cell_width = self
            .rows
            .iter()
            .map(|row| get_max_width(&row[1..]))
            .fold(CELL_HEIGHT, usize::max);
        let grid_width =
            label_width + self.rows.first().map_or(0, |row| row.len() - 1) * cell_width;
        let width = self
            .caption
            .iter()
            .map(|line| get_text_width(line))
            .fold(grid_width, usize::max)
            + 2 * MARGIN;
        let height = (self.caption.len() + self.rows.len()) * CELL_HEIGHT + 2 * MARGIN;
        let get_baseline = |line: usize| MARGIN + line * CELL_HEIGHT + 14;

        write!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" "#
        )?;
        writeln!(
            f,
            r#"viewBox="0 0 {width} {height}" font-family="monospace" font-size="11">"#
        )?;
        writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        for (line, text) in self.caption.iter().enumerate() {
            writeln!(
                f,
                r#"<text x="{MARGIN}" y="{}">{text}</text>"#,
                get_baseline(line)
            )?;
        }
        writeln!(f, r#"<g text-anchor="middle">"#)?;
        for (line, row) in (self.caption.len()..).zip(&self.rows) {
            let (mut x, y) = (MARGIN, MARGIN + line * CELL_HEIGHT);
            for (column, Cell { text, fill }) in row.iter().enumerate() {
                let width = if column == 0 { label_width } else { cell_width };
                if let Some(fill) = fill {
                    let (width, height) = (width - 1, CELL_HEIGHT - 1);
                    write!(
                        f,
                        r#"<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{fill}"/>"#
                    )?;
                }
                write!(
                    f,
                    r#"<text x="{}" y="{}">{text}</text>"#,
                    x + width / 2,
                    get_baseline(line)
                )?;
                x += width;
            }
            writeln!(f)?;
        }
        writeln!(f, "</g>\n</svg>")
    }
}

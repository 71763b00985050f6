//! Emits static layouts as C++ constants, so that kernels use exactly the layouts checked in Rust.

use std::fmt::{self, Display};

use super::chain::step::Step;
use super::{Digit, Distribution, DynChain, MAX_RANK, Mma, SpaceFillingCurve};

/// A C++ header of static layouts, for a build script to write. `Display` formats its source.
///
/// ```
/// use hiptile::descriptor::{Chain, CppHeader, Descriptor, Mma};
///
/// let tile = Chain::new(Descriptor::packed([32, 8])?).xor(0, 1)?;
/// let text = CppHeader::new("gemm").chain("Tile", &tile).mma(&Mma::MFMA_32X32X8).to_string();
/// assert!(text.contains("using Tile = hiptile::StaticChain<"));
/// # Ok::<(), hiptile::descriptor::DescriptorError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CppHeader {
    namespace: String,
    declarations: Vec<String>,
}

impl CppHeader {
    /// An empty header whose declarations are in `namespace`. Hyphens become underscores, as in
    /// clang's macro for the target `gfx11-generic`.
    pub fn new(namespace: &str) -> Self {
        Self {
            namespace: namespace.replace('-', "_"),
            declarations: Vec::new(),
        }
    }

    /// Adds `constexpr int name`.
    pub fn constant(self, name: &str, value: i64) -> Self {
        let type_name = if i32::try_from(value).is_ok() {
            "int"
        } else {
            "int64_t"
        };
        self.with_declaration(format!(
            "constexpr {type_name} {name} = {};",
            CppInteger(value)
        ))
    }

    /// Adds a `hiptile::StaticChain` called `name`.
    pub fn chain(self, name: &str, chain: &DynChain) -> Self {
        let (index_bits, value) = (chain.index_bits(), format_chain_initializer(chain));
        self.with_declaration(format!(
            "struct {name}Data {{
    using Offset = int{index_bits}_t;
    static constexpr hiptile_chain chain() {{ return {value}; }}
}};
using {name} = hiptile::StaticChain<{name}Data>;"
        ))
    }

    /// Adds a struct `name` whose `element(wave, lane, reg)` gives the index in the tile.
    pub fn distribution<const R: usize>(self, name: &str, tile: &Distribution<R>) -> Self {
        self.with_declaration(format_distribution(name, tile))
    }

    /// Adds a struct named `mma.name`, with the nested distributions `A`, `B` and `C`.
    pub fn mma(self, mma: &Mma) -> Self {
        let operands = [("A", &mma.a), ("B", &mma.b), ("C", &mma.c)]
            .map(|(name, tile)| format_distribution(name, tile));
        self.with_declaration(format!(
            "struct {} {{\n{}\n}};",
            mma.name,
            operands.join("\n")
        ))
    }

    /// Adds a struct `name` whose `index(access)` gives the first element of an access.
    pub fn curve<const R: usize>(self, name: &str, curve: &SpaceFillingCurve<R>) -> Self {
        let table = format_braced_list(
            curve
                .indices()
                .map(|index| format_braced_list([format_integer_list(&index)])),
        );
        self.with_declaration(format!(
            "struct {name} {{
    static constexpr int rank = {R}, accesses = {};
    static constexpr hiptile::Index<{R}> index(int access) {{
        constexpr hiptile::Index<{R}> indices[] = {table};
        return indices[access];
    }}
}};",
            curve.access_count()
        ))
    }

    /// Adds the declarations of `inner`, in a nested namespace.
    pub fn nest(self, inner: &Self) -> Self {
        self.with_declaration(inner.format_namespace())
    }

    fn with_declaration(mut self, declaration: String) -> Self {
        self.declarations.push(declaration);
        self
    }

    fn format_namespace(&self) -> String {
        format!(
            "namespace {} {{\n\n{}\n\n}}",
            self.namespace,
            self.declarations.join("\n\n")
        )
    }
}

impl Display for CppHeader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "// Generated from Rust constants by hiptile::descriptor::CppHeader."
        )?;
        writeln!(
            f,
            "#pragma once\n\n#include <hiptile/chain.hpp>\n\n{}",
            self.format_namespace()
        )
    }
}

fn format_distribution<const R: usize>(name: &str, tile: &Distribution<R>) -> String {
    let format_term = |&Digit {
                           level,
                           id_stride,
                           length,
                           tile_stride,
                           ..
                       }: &Digit| {
        format!(
            " + {} / {id_stride} % {length} * {tile_stride}",
            ["wave", "lane", "reg"][level]
        )
    };
    let index = format_braced_list((0..R).map(|dim| {
        let terms: String = tile
            .digits()
            .iter()
            .filter(|digit| digit.dim == Some(dim))
            .map(format_term)
            .collect();
        format!("int(0{terms})")
    }));
    let vector_lengths: [i64; R] = std::array::from_fn(|dim| tile.vector_length(dim));
    let (lengths, vector_lengths) = (
        format_integer_list(&tile.lengths()),
        format_integer_list(&vector_lengths),
    );
    let (waves, lanes, registers) = (tile.waves(), tile.lanes(), tile.registers());
    format!(
        "struct {name} {{
    static constexpr int rank = {R}, waves = {waves}, lanes = {lanes}, registers = {registers};
    using Index = hiptile::Index<{R}, int>;
    static constexpr int length(int dim) {{ return Index{{{lengths}}}[dim]; }}
    static constexpr int vector_length(int dim) {{ return Index{{{vector_lengths}}}[dim]; }}
    static constexpr Index element(
        [[maybe_unused]] unsigned wave, [[maybe_unused]] unsigned lane, [[maybe_unused]] unsigned reg) {{
        return {{{index}}};
    }}
}};"
    )
}

/// Formats `chain` as an aggregate initializer of `hiptile_chain`.
fn format_chain_initializer(chain: &DynChain) -> String {
    let (linear_strides, linear_mask) = chain.linear_strides_and_mask();
    let vector_lengths: [i64; MAX_RANK] = std::array::from_fn(|dim| chain.vector_length(dim));
    let steps = chain.steps[..chain.step_count].iter().map(
        |&Step {
             op,
             to,
             from,
             shift,
             a,
             b,
         }| {
            format!(
                "{{{}, {}, {}, {to}, {from}, {shift}}}",
                CppInteger(a),
                CppInteger(b),
                op as u8
            )
        },
    );
    format_braced_list([
        CppInteger(chain.base().offset()).to_string(),
        format_integer_list(chain.base().strides()),
        format_integer_list(chain.lengths()),
        format_integer_list(&linear_strides),
        format_integer_list(&vector_lengths),
        format_braced_list(chain.slots),
        chain.rank().to_string(),
        linear_mask.to_string(),
        chain.step_count.to_string(),
        format_braced_list(steps),
    ])
}

fn format_integer_list(values: &[i64]) -> String {
    format_braced_list(values.iter().copied().map(CppInteger))
}

fn format_braced_list(items: impl IntoIterator<Item: Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    format!("{{{}}}", items.join(", "))
}

/// Formats an `i64` as a C++ constant expression: `i64::MIN` has no literal.
struct CppInteger(i64);

impl Display for CppInteger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == i64::MIN {
            write!(f, "{} - 1", self.0 + 1)
        } else {
            self.0.fmt(f)
        }
    }
}

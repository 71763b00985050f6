//! Looks up vector ALU opcodes: the rows of the integer, float and double tables, and comparisons.

use std::sync::LazyLock;

use super::lane_types::{LaneFn, LaneValue, Opcode, OpcodeTable, UnroundedF16};
use super::{double_table, float_table, integer_table, scalar_table};

/// Looks up `name`, an opcode without the `v_` prefix.
pub fn find_opcode(name: &str) -> Option<Opcode> {
    static TABLE: LazyLock<OpcodeTable> = LazyLock::new(|| {
        let mut table = OpcodeTable::default();
        integer_table::add_opcodes(&mut table);
        float_table::add_opcodes(&mut table);
        double_table::add_opcodes(&mut table);
        table
    });
    TABLE.get(name).cloned().or_else(|| parse_comparison(name))
}

/// Builds the opcode for a `name` such as `cmp_lt_f32`.
fn parse_comparison(name: &str) -> Option<Opcode> {
    let (predicate, type_suffix) = name.strip_prefix("cmp_")?.split_once('_')?;
    let build = match type_suffix {
        "u16" => build_comparison::<u16>,
        "i16" => build_comparison::<i16>,
        "f16" => build_comparison::<UnroundedF16>,
        "u32" => build_comparison::<u32>,
        "i32" => build_comparison::<i32>,
        "f32" => build_comparison::<f32>,
        "u64" => build_comparison::<u64>,
        "i64" => build_comparison::<i64>,
        "f64" => build_comparison::<f64>,
        _ => return None,
    };
    Some(build(scalar_table::parse_predicate(predicate)?))
}

fn build_comparison<T: LaneValue + PartialOrd>(ordering_mask: u8) -> Opcode {
    let [less, equal, greater, unordered] = [1, 2, 4, 8].map(|bit| ordering_mask & bit != 0);
    let compare = move |a: T, b: T| {
        let (lt, eq, gt) = (a < b, a == b, a > b);
        lt & less | eq & equal | gt & greater | !(lt | eq | gt) & unordered
    };
    compare.into_opcode()
}

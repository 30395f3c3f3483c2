//! The blocks whose plans are snapshots in the compiler's tests, on the emulator.

#[path = "../../crates/compiler/tests/passes/blocks.rs"]
mod blocks;

use crate::support::assert_agrees;

#[test]
fn the_blocks_with_a_snapshot_are_right() {
    for block in [
        blocks::residual,
        blocks::feed_forward,
        blocks::masked_attention,
        blocks::dilated_conv,
    ] {
        assert_agrees(&block(), "SM8650", None);
    }
}

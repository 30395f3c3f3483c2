//! Byte counts, as messages write them.

use bytesize::{ByteSize, KB, MB};

/// Formats a byte count in decimal units, as in `12 kB`, `3.4 MB` or `3.7 GB`. Kilobytes are rounded up.
pub fn size(bytes: u64) -> String {
    if bytes > MB - KB {
        format!("{:.1}", ByteSize(bytes).display().si())
    } else {
        format!("{:.0}", ByteSize::kb(bytes.div_ceil(KB)).display().si())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unit_grows_with_the_size() {
        assert_eq!([0, 1, 118_001, 999_000].map(size), ["0 B", "1 kB", "119 kB", "999 kB"]);
        assert_eq!(
            [3_440_000, 999_990_000, 3_700_000_000].map(size),
            ["3.4 MB", "1.0 GB", "3.7 GB"]
        );
    }
}

//! FlexBuffers, the form without a schema, as far as a map of numbers and strings needs.

use crate::read::{Malformed, OUTSIDE, Result};

const INT: u8 = 1;
const UINT: u8 = 2;
const STRING: u8 = 5;
const MAP: u8 = 9;

/// A value in a map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    /// An integer that is not negative.
    Number(u64),
    /// The bytes of a string.
    Text(&'a [u8]),
}

/// A map with these entries, which must be sorted by key. Its size does not depend on its numbers.
pub fn write_map(entries: &[(&str, Value)]) -> Vec<u8> {
    const WIDTH: usize = 8;
    let packed = |ty: u8| ty << 2 | WIDTH.ilog2() as u8;
    let align = |out: &mut Vec<u8>| out.resize(out.len().next_multiple_of(WIDTH), 0);
    let number = |out: &mut Vec<u8>, number: usize| out.extend((number as u64).to_le_bytes());
    let offset = |out: &mut Vec<u8>, target: usize| number(out, out.len() - target);

    let mut out = Vec::new();
    // Where each key begins, and its value if that is a string.
    let mut starts = Vec::new();
    for (key, value) in entries {
        let key_start = out.len();
        out.extend(key.bytes().chain([0]));
        align(&mut out);
        starts.push((key_start, out.len() + WIDTH));
        if let Value::Text(text) = value {
            number(&mut out, text.len());
            out.extend(text.iter().chain(&[0]));
        }
    }
    align(&mut out);
    number(&mut out, entries.len());
    let keys = out.len();
    starts.iter().for_each(|&(key, _)| offset(&mut out, key));
    offset(&mut out, keys);
    number(&mut out, WIDTH);
    number(&mut out, entries.len());
    let values = out.len();
    let mut types = Vec::new();
    for ((_, value), &(_, text)) in entries.iter().zip(&starts) {
        match value {
            Value::Number(value) => out.extend(value.to_le_bytes()),
            Value::Text(_) => offset(&mut out, text),
        }
        types.push(packed(if matches!(value, Value::Text(_)) { STRING } else { INT }));
    }
    out.extend(types);
    align(&mut out);
    offset(&mut out, values);
    out.extend([packed(MAP), WIDTH as u8]);
    out
}

/// The number or string under a key of the map that `bytes` hold.
pub fn lookup<'a>(bytes: &'a [u8], key: &str) -> Result<Option<Value<'a>>> {
    const MOST_ENTRIES: usize = 256;
    const NO_MAP: Malformed = Malformed("its options are not a map");
    let number = |position: usize, width: usize| -> Result<usize> {
        let digits = bytes.get(position..).and_then(|rest| rest.get(..width));
        let digits = digits.filter(|_| matches!(width, 1 | 2 | 4 | 8)).ok_or(OUTSIDE)?;
        Ok(digits.iter().rfold(0, |high, &low| high << 8 | usize::from(low)))
    };
    let before = |position: usize, distance: usize| position.checked_sub(distance).ok_or(OUTSIDE);
    let follow = |position: usize, width: usize| before(position, number(position, width)?);
    // A packed type is the type, and then the logarithm of the width of what it points to.
    let unpack = |position: usize| number(position, 1).map(|packed| (packed as u8 >> 2, 1 << (packed & 3)));

    let end = before(bytes.len(), 2)?;
    let ((root_type, width), root_width) = (unpack(end)?, number(end + 1, 1)?);
    let values = follow(before(end, root_width)?, root_width)?;
    let count = number(before(values, width)?, width)?;
    if root_type != MAP || count > MOST_ENTRIES {
        return Err(NO_MAP);
    }
    let keys = follow(before(values, 3 * width)?, width)?;
    let key_width = number(values - 2 * width, width)?;
    for index in 0..count {
        let name = &bytes[follow(keys + index * key_width, key_width)?..];
        if name.strip_prefix(key.as_bytes()).and_then(<[u8]>::first) != Some(&0) {
            continue;
        }
        let position = values + index * width;
        return Ok(match unpack(values + count * width + index)? {
            (INT | UINT, _) => Some(Value::Number(number(position, width)? as u64)),
            (STRING, length_width) => {
                let start = follow(position, width)?;
                let length = number(before(start, length_width)?, length_width)?;
                Some(Value::Text(bytes[start..].get(..length).ok_or(OUTSIDE)?))
            }
            _ => None,
        });
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_reads_back_and_no_change_of_a_byte_panics() {
        let entries = [("a", Value::Number(1 << 40)), ("ab", Value::Text(b"text"))];
        let bytes = write_map(&entries);
        for (key, value) in entries {
            assert_eq!(lookup(&bytes, key), Ok(Some(value)));
        }
        assert_eq!(lookup(&bytes, "b"), Ok(None));
        for position in 0..bytes.len() {
            for byte in [0, 1, 0x7f, 0xff] {
                let mut changed = bytes.clone();
                changed[position] = byte;
                let _ = (lookup(&changed, "ab"), lookup(&changed[..position], "ab"));
            }
        }
    }

    #[test]
    fn the_narrowest_widths_are_read() {
        let bytes = b"height\0width\0\x02\x0e\x08\x02\x01\x02\x10\x20\x04\x04\x04\x24\x01";
        assert_eq!(lookup(bytes, "width"), Ok(Some(Value::Number(32))));
    }
}

//! Reads a FlatBuffer that may be damaged. Every offset is checked as it is followed.

use std::{cell::Cell, fmt};

/// Why a buffer cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

pub(crate) const OUTSIDE: Malformed = Malformed("an offset points outside it");

pub(crate) type Result<T> = std::result::Result<T, Malformed>;

/// The bytes of a FlatBuffer, and how much more of them may be read.
pub struct Buffer<'a> {
    bytes: &'a [u8],
    /// Offsets can lead to the same data again and again, so a small buffer could otherwise take hours to read.
    fuel: Cell<usize>,
}

/// A table, whose fields are found by their slots.
#[derive(Clone, Copy)]
pub struct Table<'a, 'bytes> {
    buffer: &'a Buffer<'bytes>,
    position: usize,
}

impl<'a> Buffer<'a> {
    /// Reads nothing yet.
    pub fn new(bytes: &'a [u8]) -> Self {
        // An LLM with thousands of operators takes a few million.
        const MAX_FUEL: usize = 30_000_000;
        Self {
            bytes,
            fuel: Cell::new(MAX_FUEL.min(100_000 + 16 * bytes.len())),
        }
    }

    /// The table from which all others are reached.
    pub fn root(&self) -> Result<Table<'_, 'a>> {
        Ok(Table {
            buffer: self,
            position: self.follow(0)?,
        })
    }

    fn spend(&self, fuel: usize) -> Result<()> {
        let left = self
            .fuel
            .get()
            .checked_sub(fuel)
            .ok_or(Malformed("it repeats itself without bound"))?;
        self.fuel.set(left);
        Ok(())
    }

    fn at<const SIZE: usize>(&self, position: usize) -> Result<[u8; SIZE]> {
        self.spend(1)?;
        self.bytes
            .get(position..)
            .and_then(<[u8]>::first_chunk)
            .copied()
            .ok_or(OUTSIDE)
    }

    fn follow(&self, position: usize) -> Result<usize> {
        Ok(position + u32::from_le_bytes(self.at(position)?) as usize)
    }
}

impl<'bytes> Table<'_, 'bytes> {
    /// A vtable begins with its own size and the table's, and then has the offset of each slot.
    fn vtable_entry(self, index: usize) -> Result<usize> {
        let back = i32::from_le_bytes(self.buffer.at(self.position)?);
        let vtable = self.position.checked_add_signed(-(back as isize)).ok_or(OUTSIDE)?;
        Ok(u16::from_le_bytes(self.buffer.at(vtable + 2 * index)?).into())
    }

    /// One more than the highest slot that it may have.
    pub fn slot_count(self) -> Result<u16> {
        Ok((self.vtable_entry(0)? / 2).saturating_sub(2) as u16)
    }

    /// Where in the buffer a field lies, unless it is absent.
    pub fn field(self, slot: u16) -> Result<Option<usize>> {
        if slot >= self.slot_count()? {
            return Ok(None);
        }
        Ok(Some(self.vtable_entry(usize::from(slot) + 2)?)
            .filter(|&offset| offset != 0)
            .map(|offset| self.position + offset))
    }

    /// An absent number is zero.
    fn scalar<const SIZE: usize>(self, slot: u16) -> Result<[u8; SIZE]> {
        self.field(slot)?
            .map_or(Ok([0; SIZE]), |position| self.buffer.at(position))
    }

    /// A byte, which is zero if it is absent.
    pub fn u8(self, slot: u16) -> Result<u8> {
        self.scalar(slot).map(u8::from_le_bytes)
    }

    /// The bits of a number of four bytes, which are zero if it is absent.
    pub fn u32(self, slot: u16) -> Result<u32> {
        self.scalar(slot).map(u32::from_le_bytes)
    }

    /// The same for eight bytes.
    pub fn u64(self, slot: u16) -> Result<u64> {
        self.scalar(slot).map(u64::from_le_bytes)
    }

    /// A table that may be absent.
    pub fn optional_table(self, slot: u16) -> Result<Option<Self>> {
        self.field(slot)?
            .map(|field| {
                Ok(Self {
                    position: self.buffer.follow(field)?,
                    ..self
                })
            })
            .transpose()
    }

    /// A table that must be there.
    pub fn table(self, slot: u16) -> Result<Self> {
        self.optional_table(slot)?
            .ok_or(Malformed("a table that it needs is missing"))
    }

    /// Where a vector's elements begin, and their bytes. An absent vector is empty.
    pub fn vector(self, slot: u16, element_size: usize) -> Result<(usize, &'bytes [u8])> {
        let Some(field) = self.field(slot)? else {
            return Ok((0, &[]));
        };
        let position = self.buffer.follow(field)?;
        let count = u32::from_le_bytes(self.buffer.at(position)?) as usize;
        let start = position + 4;
        Ok((
            start,
            self.buffer
                .bytes
                .get(start..start + count * element_size)
                .ok_or(OUTSIDE)?,
        ))
    }

    /// A vector of bytes.
    pub fn bytes(self, slot: u16) -> Result<&'bytes [u8]> {
        Ok(self.vector(slot, 1)?.1)
    }

    /// A string, which is empty if it is absent.
    pub fn text(self, slot: u16) -> Result<String> {
        let bytes = self.bytes(slot)?;
        self.buffer.spend(bytes.len())?;
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }

    /// A vector of numbers of four bytes.
    pub fn u32s(self, slot: u16) -> Result<Vec<u32>> {
        let (_, bytes) = self.vector(slot, 4)?;
        self.buffer.spend(bytes.len())?;
        Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    /// A vector of tables.
    pub fn tables(self, slot: u16) -> Result<Vec<Self>> {
        let (start, bytes) = self.vector(slot, 4)?;
        let fields = (start..start + bytes.len()).step_by(4);
        fields
            .map(|field| {
                Ok(Self {
                    position: self.buffer.follow(field)?,
                    ..self
                })
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Field, finish};

    #[test]
    fn what_is_written_reads_back_and_absent_fields_are_empty() {
        let inner = vec![(1, Field::U64(7))];
        let bytes = finish(
            &[
                (0, Field::Text("é".into())),
                (2, Field::Tables(vec![inner])),
                (3, Field::U32s(vec![5])),
            ],
            None,
        );
        let buffer = Buffer::new(&bytes);
        let root = buffer.root().unwrap();
        assert_eq!((root.text(0), root.u32s(3)), (Ok("é".to_owned()), Ok(vec![5])));
        assert_eq!(root.tables(2).unwrap()[0].u64(1), Ok(7));
        assert_eq!((root.u32(1), root.bytes(9)), (Ok(0), Ok(&[][..])));
    }

    #[test]
    fn reading_the_same_data_over_and_over_is_cut_short() {
        let bytes = finish(&[(0, Field::U32s(vec![0; 1000]))], None);
        let buffer = Buffer::new(&bytes);
        let reads = std::iter::repeat_with(|| buffer.root()?.u32s(0))
            .take_while(Result::is_ok)
            .count();
        assert!((16..100).contains(&reads), "{reads}");
    }
}

//! Changes to a file that leave the rest of it byte for byte, whether this crate understands that or not.
//!
//! A FlatBuffer's offsets only lead forwards, so what is new goes at the end, and an old offset is turned to it.

use hexlift_flatbuffer::{Buffer, Malformed, finish};

use crate::{TensorInfo, slots, write};

/// Makes one subgraph the model's only entry point, with other outputs and some other tensors.
#[derive(Clone, Debug, Default)]
pub struct Patch {
    /// The position of the subgraph.
    pub subgraph: usize,
    /// Its new outputs.
    pub outputs: Vec<usize>,
    /// New tensors for these positions. One with data takes over the buffer of the constant that it replaces.
    pub tensors: Vec<(usize, TensorInfo)>,
}

struct Patched(Vec<u8>);

impl Patch {
    /// The changed copy of a file that was decoded, and that has the positions which the patch names.
    pub fn apply(&self, file: &[u8]) -> Result<Vec<u8>, Malformed> {
        let flat = Buffer::new(file);
        let root = flat.root()?;
        let subgraph = root.tables(slots::model::SUBGRAPHS)?[self.subgraph];
        let old_tensors = subgraph.tables(slots::subgraph::TENSORS)?;
        let (tensors, _) = subgraph.vector(slots::subgraph::TENSORS, 4)?;
        let (buffers, _) = root.vector(slots::model::BUFFERS, 4)?;

        let mut patched = Patched(file.to_vec());
        for (position, tensor) in &self.tensors {
            let mut buffer = 0;
            if !tensor.data.is_empty() {
                buffer = old_tensors[*position].u32(slots::tensor::BUFFER)? as usize;
                patched.replace_table(buffers + 4 * buffer, &write::buffer(&tensor.data))?;
            }
            patched.replace_table(tensors + 4 * position, &write::tensor(tensor, buffer))?;
        }

        let outputs = subgraph.field(slots::subgraph::OUTPUTS)?;
        let list = [self.outputs.len()].into_iter().chain(self.outputs.iter().copied());
        let start = patched.append(&Vec::from_iter(list.flat_map(|number| (number as u32).to_le_bytes())));
        patched.point(outputs.ok_or(Malformed("it has no outputs"))?, start)?;

        // Without signatures, the first subgraph is what runs.
        let (signatures, listed) = root.vector(slots::model::SIGNATURES, 4)?;
        if !listed.is_empty() {
            patched.0[signatures - 4..signatures].fill(0);
        }
        let (first, _) = root.vector(slots::model::SUBGRAPHS, 4)?;
        patched.point(first, target(file, first + 4 * self.subgraph))?;
        Ok(patched.0)
    }
}

/// Where the offset at this position leads.
fn target(bytes: &[u8], position: usize) -> usize {
    position + u32::from_le_bytes(*bytes[position..].first_chunk().expect("it was read before")) as usize
}

impl Patched {
    fn append(&mut self, bytes: &[u8]) -> usize {
        let start = self.0.len().next_multiple_of(16);
        self.0.resize(start, 0);
        self.0.extend(bytes);
        start
    }

    fn point(&mut self, position: usize, target: usize) -> Result<(), Malformed> {
        let offset = i32::try_from(target - position).map_err(|_| Malformed("it is over 2 GiB"))?;
        self.0[position..position + 4].copy_from_slice(&offset.to_le_bytes());
        Ok(())
    }

    fn replace_table(&mut self, position: usize, fields: &write::Fields) -> Result<(), Malformed> {
        let start = self.append(&finish(fields, None));
        self.point(position, target(&self.0, start))
    }
}

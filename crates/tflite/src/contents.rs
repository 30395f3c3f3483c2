//! A constant's elements, from the forms in which they are stored.

use hexlift_tensor::{DType, Tensor, TensorType, row_major_strides};

use crate::{ElementType, Level, Sparsity, TensorInfo};

const MISFIT: &str = "does not have the bytes that its shape needs";
const BAD_INDICES: &str = "is sparse, with indices that do not fit its shape";

impl TensorInfo {
    /// The elements of a constant, dense and not dequantized. Those of four bits get a byte each.
    /// The error completes a sentence that begins with its name.
    pub fn contents(&self) -> Result<Tensor, &'static str> {
        let is_packed = self.element == ElementType::INT4;
        let dtype = self.element.dtype().or(is_packed.then_some(DType::Int8));
        let ty = TensorType::new(
            dtype.ok_or("has a type that hexlift does not read")?,
            self.shape.clone(),
        );
        let size = ty.bytes().ok_or(MISFIT)?;
        let data = match &self.sparsity {
            Some(_) if is_packed => return Err("is sparse and has 4 bits"),
            Some(sparsity) => sparsity.densify(&self.data, &ty)?.into(),
            None if is_packed && self.data.len() == size.div_ceil(2) => {
                let halves = self.data.iter().flat_map(|&byte| [byte << 4, byte]);
                halves.map(|high| (high as i8 >> 4) as u8).take(size).collect()
            }
            None if is_packed => return Err(MISFIT),
            None => self.data.clone(),
        };
        Tensor::from_bytes(ty, data).ok_or(MISFIT)
    }
}

impl Sparsity {
    fn densify(&self, stored: &[u8], ty: &TensorType) -> Result<Vec<u8>, &'static str> {
        const ALWAYS_ALLOWED: usize = 16 << 20;
        const MOST_EXPANSION: usize = 1000;
        let width = ty.dtype.size();
        if ty.elements() * width > ALWAYS_ALLOWED + MOST_EXPANSION * stored.len() {
            return Err("is sparse, and would grow to over 1,000 times its size");
        }
        // Where in the dense tensor each node of the current level begins.
        let mut starts = vec![0];
        for (level, (size, stride)) in self.levels.iter().zip(self.axes(&ty.shape).ok_or(BAD_INDICES)?) {
            starts = children(level, &starts, size, stride).ok_or(BAD_INDICES)?;
        }
        if starts.len() * width != stored.len() {
            return Err(MISFIT);
        }
        let mut dense = vec![0; ty.elements() * width];
        for (start, element) in starts.into_iter().zip(stored.chunks(width)) {
            dense[start * width..][..width].copy_from_slice(element);
        }
        Ok(dense)
    }

    /// The size of each level's axis, and its stride in the dense tensor.
    fn axes(&self, shape: &[usize]) -> Option<Vec<(usize, usize)>> {
        let count = shape.len() + self.blocked_axes.len();
        let mut sorted = self.order.clone();
        sorted.sort_unstable();
        if self.levels.len() != count || count > 2 * shape.len() || !sorted.into_iter().eq(0..count) {
            return None;
        }
        let mut axes = Vec::from_iter(shape.iter().copied().zip(row_major_strides(shape)));
        for &axis in &self.blocked_axes {
            let (size, stride) = *axes.get(axis)?;
            let level = self.order.iter().position(|&of_level| of_level == axes.len())?;
            let block = match self.levels[level] {
                Level::Dense(block @ 1..) if size > 0 && size.is_multiple_of(block) => block,
                _ => return None,
            };
            axes[axis] = (size / block, stride * block);
            axes.push((block, stride));
        }
        Some(self.order.iter().map(|&axis| axes[axis]).collect())
    }
}

/// No node has more children than its axis has positions, so the dense tensor bounds their number.
fn children(level: &Level, parents: &[usize], size: usize, stride: usize) -> Option<Vec<usize>> {
    let Level::Compressed { segments, indices } = level else {
        let all = |&parent: &usize| (0..size).map(move |position| parent + position * stride);
        return matches!(level, Level::Dense(stated) if *stated == size)
            .then(|| parents.iter().flat_map(all).collect());
    };
    if segments.ty().elements() != parents.len() + 1 || indices.ty().elements() > parents.len() * size {
        return None;
    }
    let (segments, indices) = (segments.to_i64(), indices.to_i64());
    let mut children = Vec::new();
    for (parent, ends) in parents.iter().zip(segments.windows(2)) {
        for &position in indices.get(ends[0] as usize..ends[1] as usize)? {
            children.push(parent + usize::try_from(position).ok().filter(|&at| at < size)? * stride);
        }
    }
    Some(children)
}

//! The layout and the padding that the builders for images share.

use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{Window, WindowAxis, inverse},
    value::Value,
};

/// Applies a builder, which takes and gives channels-first images, to a channels-last image.
///
/// The core operators are channels-last, so the transposes that this adds cancel those inside the builder.
pub fn channels_last(
    g: &mut Graph,
    image: Value,
    build: impl FnOnce(&mut Graph, Value) -> Result<Value>,
) -> Result<Value> {
    spatial_shape(g, image)?;
    let to_last: Vec<usize> = [0].into_iter().chain(2..g.rank(image)).chain([1]).collect();
    let channels_first = g.transpose(image, &inverse(&to_last))?;
    let result = build(g, channels_first)?;
    g.transpose(result, &to_last)
}

/// The spatial sizes of a channels-first image, which must have at least one.
pub fn spatial_shape(g: &Graph, image: Value) -> Result<Vec<usize>> {
    ensure!(g.rank(image) >= 3, "the input {} has no spatial axis", g.ty(image));
    Ok(g.ty(image).shape[2..].to_vec())
}

/// How a window is padded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Padding {
    /// As the window itself says.
    #[default]
    Explicit,
    /// So that the result is the input's size over the stride, rounded up. An odd pixel goes at the end, as in TensorFlow.
    SameEnd,
    /// The same size, with an odd pixel at the start.
    SameStart,
}

impl Padding {
    /// Splits a total amount of padding between the two ends.
    pub(super) fn split(self, total: usize, axis: &mut WindowAxis) {
        axis.before = if self == Self::SameEnd {
            total / 2
        } else {
            total.div_ceil(2)
        };
        axis.after = total - axis.before;
    }

    /// The window with this padding, for an image of these spatial sizes.
    pub(super) fn resolve(self, window: &Window, image: &[usize]) -> Result<Window> {
        check_window(window, image)?;
        let mut window = window.clone();
        if self != Self::Explicit {
            for (axis, &size) in window.0.iter_mut().zip(image) {
                let covered = size.div_ceil(axis.stride).saturating_sub(1) * axis.stride + axis.receptive_field();
                self.split(covered.saturating_sub(size), axis);
            }
        }
        Ok(window)
    }
}

/// Refuses a window that cannot slide over an image of these spatial sizes.
pub(super) fn check_window(window: &Window, image: &[usize]) -> Result<()> {
    ensure!(
        window.0.len() == image.len(),
        "a kernel of {:?} does not fit an image of {image:?}",
        window.kernel()
    );
    let is_valid = |axis: &WindowAxis| axis.kernel > 0 && axis.stride > 0 && axis.dilation > 0;
    ensure!(
        window.0.iter().all(is_valid),
        "its window has a kernel, stride or dilation of 0"
    );
    Ok(())
}

//! Reads the attributes that convolutions and pools share.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{Window, WindowAxis},
};

use crate::onnx::node::{Node, sizes};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AutoPad {
    /// The `pads` attribute holds.
    Explicit,
    SameUpper,
    SameLower,
}

impl AutoPad {
    pub fn read(node: &Node) -> Result<Self> {
        let options = [
            ("NOTSET", Self::Explicit),
            ("VALID", Self::Explicit),
            ("SAME_UPPER", Self::SameUpper),
            ("SAME_LOWER", Self::SameLower),
        ];
        let has_pads = node.ints("pads")?.is_some_and(|pads| pads.iter().any(|&pad| pad != 0));
        let is_valid = node.string("auto_pad")?.is_some_and(|it| it == "VALID");
        ensure!(!(has_pads && is_valid), "it has pads, and an auto_pad that says there are none");
        node.choice("auto_pad", &options)
    }

    /// Splits a total amount of padding between the two ends.
    pub fn share(self, total: usize, axis: &mut WindowAxis) {
        axis.before = if self == Self::SameUpper { total / 2 } else { total.div_ceil(2) };
        axis.after = total - axis.before;
    }
}

/// The spatial sizes of a channels-first image.
pub(super) fn image_size(g: &Graph, x: Value) -> Result<Vec<usize>> {
    ensure!(g.rank(x) >= 3, "the input {} has no spatial axis", g.ty(x));
    Ok(g.shape(x).split_off(2))
}

/// An attribute of `count` sizes, each at least `least`, which is also their default.
pub(super) fn per_axis(node: &Node, name: &str, count: usize, least: usize) -> Result<Vec<usize>> {
    let values =
        node.ints(name)?.map_or(Ok(vec![least; count]), |values| sizes(&format!("value of {name}"), &values, least))?;
    ensure!(values.len() == count, "its {name} has {} values, not {count}", values.len());
    Ok(values)
}

/// The window as the attributes spell it out, without `auto_pad`.
pub(super) fn explicit_window(node: &Node, kernel: &[usize]) -> Result<Window> {
    let count = kernel.len();
    ensure!(!kernel.contains(&0), "its kernel is empty");
    ensure!(
        node.ints("kernel_shape")?.is_none() || per_axis(node, "kernel_shape", count, 1)? == kernel,
        "its kernel_shape is not that of its weights"
    );
    let (strides, dilations) = (per_axis(node, "strides", count, 1)?, per_axis(node, "dilations", count, 1)?);
    let pads = per_axis(node, "pads", 2 * count, 0)?;
    let axis = |i: usize| {
        // A single tap has nothing to be apart from.
        let dilation = if kernel[i] == 1 { 1 } else { dilations[i] };
        WindowAxis { kernel: kernel[i], stride: strides[i], dilation, before: pads[i], after: pads[count + i] }
    };
    Ok(Window((0..count).map(axis).collect()))
}

/// The window that slides over an image of this size.
pub(super) fn sliding_window(node: &Node, kernel: &[usize], image: &[usize]) -> Result<Window> {
    ensure!(kernel.len() == image.len(), "a kernel of {kernel:?} does not fit an image of {image:?}");
    let (mut window, auto_pad) = (explicit_window(node, kernel)?, AutoPad::read(node)?);
    for (axis, &size) in window.0.iter_mut().zip(image).filter(|_| auto_pad != AutoPad::Explicit) {
        let covered = size.div_ceil(axis.stride).saturating_sub(1) * axis.stride + axis.receptive_field();
        auto_pad.share(covered.saturating_sub(size), axis);
    }
    Ok(window)
}

//! Reads the attributes that convolutions and pools share.

use hexlift_ir::{
    Result, ensure,
    nn::Padding,
    ops::{Window, WindowAxis},
};

use crate::onnx::node::{Node, sizes};

pub(super) fn padding(node: &Node) -> Result<Padding> {
    let options = [
        ("NOTSET", Padding::Explicit),
        ("VALID", Padding::Explicit),
        ("SAME_UPPER", Padding::SameEnd),
        ("SAME_LOWER", Padding::SameStart),
    ];
    let has_pads = node.ints("pads")?.is_some_and(|pads| pads.iter().any(|&pad| pad != 0));
    let is_valid = node.string("auto_pad")?.is_some_and(|mode| mode == "VALID");
    ensure!(
        !(has_pads && is_valid),
        "it has pads, and an auto_pad that says there are none"
    );
    node.choice("auto_pad", &options)
}

/// An attribute of `count` sizes, each at least `least`, which is also their default.
pub(super) fn per_axis(node: &Node, name: &str, count: usize, least: usize) -> Result<Vec<usize>> {
    let values = node.ints(name)?.map_or(Ok(vec![least; count]), |values| {
        sizes(&format!("value of {name}"), &values, least)
    })?;
    ensure!(
        values.len() == count,
        "its {name} has {} values, not {count}",
        values.len()
    );
    Ok(values)
}

/// The window as the attributes give it, without `auto_pad`.
pub(super) fn window(node: &Node, kernel: &[usize]) -> Result<Window> {
    let count = kernel.len();
    ensure!(!kernel.contains(&0), "its kernel is empty");
    ensure!(
        node.ints("kernel_shape")?.is_none() || per_axis(node, "kernel_shape", count, 1)? == kernel,
        "its kernel_shape is not that of its weights"
    );
    let strides = per_axis(node, "strides", count, 1)?;
    let dilations = per_axis(node, "dilations", count, 1)?;
    let pads = per_axis(node, "pads", 2 * count, 0)?;
    let axis = |i: usize| {
        // A single tap has nothing to be apart from.
        let dilation = if kernel[i] == 1 { 1 } else { dilations[i] };
        WindowAxis {
            kernel: kernel[i],
            stride: strides[i],
            dilation,
            before: pads[i],
            after: pads[count + i],
        }
    };
    Ok(Window((0..count).map(axis).collect()))
}

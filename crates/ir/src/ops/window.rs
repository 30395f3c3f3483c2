//! The sliding window that convolutions and pools share.

use hexlift_tensor::for_each_index;

use crate::{ensure, error::Result};

/// How a window moves along one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowAxis {
    /// The number of taps.
    pub kernel: usize,
    /// The distance between places of the window.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// The padding at the start of the axis.
    pub before: usize,
    /// The padding at its end.
    pub after: usize,
}

impl WindowAxis {
    /// Takes each position by itself.
    pub const POINT: Self = Self {
        kernel: 1,
        stride: 1,
        dilation: 1,
        before: 0,
        after: 0,
    };

    /// The positions from the window's first tap to its last.
    pub fn receptive_field(self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// How many places the window has on an axis of this size.
    pub fn places(self, size: usize) -> Option<usize> {
        Some((self.before + size + self.after).checked_sub(self.receptive_field())? / self.stride + 1)
    }

    /// Where a tap lies when the window is at `place`, unless that is in the padding.
    pub fn position(self, place: usize, tap: usize, size: usize) -> Option<usize> {
        (place * self.stride + tap * self.dilation)
            .checked_sub(self.before)
            .filter(|&position| position < size)
    }
}

/// How a window moves along each spatial axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window(pub Vec<WindowAxis>);

impl Window {
    /// The number of taps along each axis.
    pub fn kernel(&self) -> Vec<usize> {
        self.0.iter().map(|axis| axis.kernel).collect()
    }

    /// The shape that results from sliding over a channels-last `shape`.
    pub fn output_shape(&self, shape: &[usize], channels: usize) -> Result<Vec<usize>> {
        let places: Vec<usize> = self
            .0
            .iter()
            .zip(&shape[1..])
            .map_while(|(axis, &size)| axis.places(size))
            .collect();
        let fits = places.len() + 2 == shape.len() && !shape.contains(&0);
        ensure!(
            fits,
            "a window of {:?} does not fit an image of {:?}",
            self.kernel(),
            spatial(shape)
        );
        Ok([&shape[..1], &places, &[channels]].concat())
    }

    /// Calls `visit(place, tap, pixel)` for each tap that is inside the image. All three count in row-major order,
    /// `place` and `pixel` over the batch and spatial axes of the channels-last shapes `places` and `image`.
    pub fn for_each_tap(&self, places: &[usize], image: &[usize], mut visit: impl FnMut(usize, usize, usize)) {
        let kernel = self.kernel();
        let mut place_count = 0;
        for_each_index(&places[..places.len() - 1], |place| {
            let mut tap_count = 0;
            for_each_index(&kernel, |tap| {
                let pixel = self.0.iter().enumerate().try_fold(place[0], |pixel, (i, axis)| {
                    Some(pixel * image[i + 1] + axis.position(place[i + 1], tap[i], image[i + 1])?)
                });
                if let Some(pixel) = pixel {
                    visit(place_count, tap_count, pixel);
                }
                tap_count += 1;
            });
            place_count += 1;
        });
    }
}

fn spatial(shape: &[usize]) -> &[usize] {
    &shape[1..shape.len() - 1]
}

//! The taps of a resized axis: which input positions make up each output position, and with what weights.

use crate::ops::Taps;

/// How one axis changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AxisResize {
    /// The size of the axis in the input.
    pub from: usize,
    /// The size of the axis in the result.
    pub to: usize,
    /// The factor by which coordinates are mapped. It is not always `to / from`, since a size is rounded.
    pub scale: f32,
    /// The start and end of the part that [`CoordinateTransform::Crop`] takes, as fractions of the axis.
    pub crop: [f32; 2],
}

impl AxisResize {
    const WHOLE: [f32; 2] = [0.0, 1.0];

    /// An axis of this size that does not change.
    pub fn kept(size: usize) -> Self {
        Self {
            from: size,
            to: size,
            scale: 1.0,
            crop: Self::WHOLE,
        }
    }

    /// An axis that is resized to a given size.
    pub fn to_size(from: usize, to: usize) -> Self {
        Self {
            from,
            to,
            scale: to as f32 / from as f32,
            crop: Self::WHOLE,
        }
    }

    /// An axis that is resized by a factor, with its size rounded down.
    pub fn by_scale(from: usize, scale: f32) -> Self {
        Self {
            from,
            to: (from as f32 * scale) as usize,
            scale,
            crop: Self::WHOLE,
        }
    }

    pub(super) fn is_kept(self) -> bool {
        self.scale == 1.0 && self.crop == Self::WHOLE
    }
}

/// Where in the input the output position `x` lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CoordinateTransform {
    /// `(x + 0.5) / scale - 0.5`: the centres of pixels are mapped.
    HalfPixel,
    /// Like `HalfPixel`, but a result of size 1 reads the first pixel, as in PyTorch.
    HalfPixelOrFirst,
    /// Like `HalfPixel`, with the error of the rounded size split between both ends.
    HalfPixelSymmetric,
    /// `(x + 0.5) / scale`, which TensorFlow uses for the nearest pixel.
    HalfPixelUnshifted,
    /// The first and last pixels of the input and the result coincide.
    AlignCorners,
    /// `x / scale`.
    Asymmetric,
    /// Like `AlignCorners`, within [`AxisResize::crop`].
    Crop {
        /// The result where the crop reaches outside the input.
        fill: f32,
    },
}

impl CoordinateTransform {
    /// The arithmetic is in `f32`, so that the coordinate is floored as in the CPU runtimes.
    pub(super) fn coordinate(self, position: usize, axis: AxisResize) -> f32 {
        let AxisResize {
            from,
            to,
            scale,
            crop: [start, end],
        } = axis;
        let x = position as f32;
        let last = (from - 1) as f32;
        let half_pixel = (x + 0.5) / scale - 0.5;
        match self {
            Self::HalfPixelOrFirst | Self::AlignCorners if to == 1 => 0.0,
            Self::HalfPixel | Self::HalfPixelOrFirst => half_pixel,
            Self::HalfPixelSymmetric => half_pixel + (from as f32 - to as f32 / scale) / 2.0,
            Self::HalfPixelUnshifted => (x + 0.5) / scale,
            Self::AlignCorners => x * last / (to - 1) as f32,
            Self::Asymmetric => x / scale,
            Self::Crop { .. } if to == 1 => start * last + (end - start) * last / 2.0,
            Self::Crop { .. } => start * last + x * (end - start) * last / (to - 1) as f32,
        }
    }
}

/// How a coordinate is rounded to the nearest pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// To the nearest, and a half down.
    HalfDown,
    /// To the nearest, and a half up.
    HalfUp,
    /// Down.
    Floor,
    /// Up.
    Ceil,
}

impl Rounding {
    fn apply(self, coordinate: f32) -> f32 {
        // `f32` can put a coordinate this far from the half that it really is.
        let slack = 1.5 * f32::EPSILON * (coordinate.abs() + 1.0);
        match self {
            Self::HalfDown => (coordinate - 0.5 - slack).ceil(),
            Self::HalfUp => (coordinate + 0.5 + slack).floor(),
            Self::Floor => coordinate.floor(),
            Self::Ceil => coordinate.ceil(),
        }
    }
}

/// How the pixels around a coordinate are weighted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interpolation {
    /// One pixel is copied.
    Nearest(Rounding),
    /// Two pixels along each axis.
    Linear,
    /// Four pixels along each axis, by Keys' cubic with this coefficient, which is usually -0.75 or -0.5.
    Cubic(f32),
}

/// An interpolation, and how it treats edges and shrinking.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    /// The kernel.
    pub interpolation: Interpolation,
    /// Taps outside the image have no weight. Otherwise they read its edge.
    pub excludes_outside: bool,
    /// The kernel widens as much as the image shrinks.
    pub antialias: bool,
}

impl From<Interpolation> for Filter {
    fn from(interpolation: Interpolation) -> Self {
        Self {
            interpolation,
            excludes_outside: false,
            antialias: false,
        }
    }
}

impl Filter {
    /// The number of taps for one position.
    pub(super) fn width(&self, axis: AxisResize) -> usize {
        let radius = match self.interpolation {
            Interpolation::Nearest(_) => return 1,
            Interpolation::Linear => 1.0,
            Interpolation::Cubic(_) => 2.0,
        };
        2 * (radius / self.narrowing(axis)).ceil() as usize
    }

    fn narrowing(&self, axis: AxisResize) -> f64 {
        if self.antialias {
            f64::from(axis.scale).clamp((axis.from as f64).recip(), 1.0)
        } else {
            1.0
        }
    }

    pub(super) fn taps(&self, coordinate: f32, axis: AxisResize) -> Taps {
        let size = axis.from;
        let (radius, cubic) = match self.interpolation {
            Interpolation::Nearest(rounding) => {
                return vec![((rounding.apply(coordinate) as usize).min(size - 1), 1.0)];
            }
            Interpolation::Linear => (1.0, None),
            Interpolation::Cubic(coefficient) => (2.0, Some(f64::from(coefficient))),
        };
        let narrowing = self.narrowing(axis);
        let tap = |position: i64| {
            let d = (position as f64 - f64::from(coordinate)).abs() * narrowing;
            let weight = match cubic {
                _ if d >= radius => 0.0,
                None => 1.0 - d,
                Some(a) if d <= 1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
                Some(a) => a * (((d - 5.0) * d + 8.0) * d - 4.0),
            };
            let inside = position.clamp(0, size as i64 - 1);
            (
                inside as usize,
                if self.excludes_outside && inside != position {
                    0.0
                } else {
                    weight
                },
            )
        };
        let half_width = (self.width(axis) / 2) as i64;
        let taps: Taps = (1 - half_width..=half_width)
            .map(|offset| tap((coordinate.floor() as i64).saturating_add(offset)))
            .collect();
        let total: f64 = taps.iter().map(|&(_, weight)| weight).sum();
        taps.into_iter()
            .map(|(position, weight)| (position, if total == 0.0 { 0.0 } else { weight / total }))
            .collect()
    }
}

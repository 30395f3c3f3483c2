//! The rates that QCS9100's simulation reaches in graphs that do nothing else.

/// Of reading and writing main memory.
pub const BYTES_PER_US: f64 = 45_700.0;

/// Of multiply-accumulates, given the bits of the weights and of the activations. `None` is fp16.
pub fn products_per_us(bits: Option<[u8; 2]>) -> f64 {
    match bits {
        None => 3.3e6,
        Some([_, ..=8]) => 18.6e6,
        Some([..=8, _]) => 9.3e6,
        Some(_) => 5.3e6,
    }
}

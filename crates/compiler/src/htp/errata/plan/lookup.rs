//! A fault that costs only time. For a Gather in 16 bits whose indices are computed, Qualcomm's compiler plans to read the
//! whole table on every run. In 8 bits it reads only the rows that are asked for.

use hexlift_tensor::{DType, Encoding, Tensor, TensorType};

use crate::{
    htp::{
        call::Call,
        editor::{Editor, TensorId},
        plan::{PlanNode, Role},
    },
    rewrite::{Miss::NoMatch, Outcome, require},
};

/// Reading a smaller table takes about as long as joining the bytes of the rows.
const FEWEST_ELEMENTS: usize = 1 << 20;
/// The table has to be this many times as large as the result.
const LEAST_RATIO: usize = 16;

/// Looks the high and the low bytes up in tables of their own, and adds them.
pub(super) fn look_up_bytes(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let (true, Some(0), &[table, indices]) = (node.is(&["Gather"]), node.axis(), &node.inputs[..]) else {
        return Err(NoMatch);
    };
    let result = node.outputs[0];
    let shape = e.shape(result);
    let whole = e
        .encoding(table)
        .filter(|encoding| encoding.bits == 16)
        .ok_or(NoMatch)?;
    let values = e.tensor(table).data.clone().ok_or(NoMatch)?;
    let is_large = values.ty().elements() >= FEWEST_ELEMENTS.max(LEAST_RATIO * e.tensor(result).ty.elements());
    require(is_large && shape.len() <= 4 && e.tensor(indices).role == Role::Internal)?;

    let stored = values.to_bytes();
    let pairs = stored.as_chunks::<2>().0;
    let zero_point = (whole.zero_point as u16).to_le_bytes();
    let parts = [(0, 1), (1, 256)].map(|(byte, weight): (usize, i32)| {
        let own_zero = i32::from(zero_point[byte]);
        let encoding = Encoding::new(8, whole.scale * weight as f32, own_zero);
        let bytes: Vec<u8> = pairs.iter().map(|pair| pair[byte]).collect();
        let bytes = Tensor::from_bytes(TensorType::new(DType::Uint8, values.shape()), bytes);
        let model = e.encoded(&shape, encoding);
        let table = e.constant_like(model, bytes.expect("each element has two bytes"));
        let rows = e.call(Call::new("Gather").int("axis", 0), &[table, indices], model, &shape);
        e.convert(rows, Encoding::new(16, whole.scale, own_zero * weight))
    });
    Ok(e.call(Call::new("ElementWiseAdd"), &parts, result, &shape))
}

//! Stores weights in as few bits as the model or the quantizer gave them.
//!
//! Lowering widens them: to fp16 beside activations in fp16, and blocks of LPBQ to 8 bits. These edits of the plan compute
//! the same from the narrow form, so neither the simulation nor a saved encodings file knows of them.

use std::collections::HashSet;

use hexlift_tensor::{BlockScales, DType, Encoding, QuantParams, QuantizedTensor, Tensor, TensorType};

use super::{
    call::Call,
    editor::{self, Editor, TensorId},
    limits::CHANNEL_BLOCK,
    plan::{Lpbq, Plan, PlanNode, Role},
};
use crate::rewrite::{Miss::NoMatch, Outcome, PassOptions, require};

/// The name by which it is switched off.
pub(crate) const RULE: &str = "keep-narrow-weights";

/// Smaller constants save next to nothing.
const FEWEST_ELEMENTS: usize = 1 << 14;
/// The lengths of a block that are looked for, the longest first.
pub(crate) const BLOCK_SIZES: [usize; 5] = [256, 128, 64, 32, 16];

pub(crate) fn keep_narrow(mut plan: Plan, options: &PassOptions) -> Plan {
    if !plan.refusals.is_empty() || options.disabled.contains(RULE) {
        return plan;
    }
    let is_edited = editor::apply(&mut plan, |e, node| {
        // The narrow kernel may be what a repair has to get around.
        require(options.repairs.values().all(|nodes| !nodes.contains(&node.origin.name)))?;
        if node.is(&["Gather"]) {
            narrow_table(e, node)
        } else {
            narrow_layer(e, node)
        }
    });
    if is_edited {
        editor::tidy(&mut plan);
        forget_multiplied_out(&mut plan);
    }
    plan
}

/// Frees the 8-bit form of LPBQ wherever nothing reads it any more. Each graph of a model has a copy of its own.
fn forget_multiplied_out(plan: &mut Plan) {
    let read: HashSet<TensorId> = plan.nodes.iter().flat_map(|node| &node.inputs).copied().collect();
    for (id, tensor) in plan.tensors.iter_mut().enumerate() {
        if tensor.lpbq.is_some() && !read.contains(&id) {
            tensor.data = Some(Tensor::scalar(DType::Int8, 0.0).broadcast(&tensor.ty.shape));
        }
    }
}

/// A large constant's elements, and the quantization that the model gave it.
fn imported(e: &Editor, constant: TensorId) -> Outcome<(Tensor, QuantParams)> {
    let tensor = e.tensor(constant);
    let (data, params) = tensor.data.as_ref().zip(tensor.imported.as_ref()).ok_or(NoMatch)?;
    require(params.bits <= 8 && data.ty().elements() >= FEWEST_ELEMENTS)?;
    Ok((data.clone(), params.clone()))
}

/// A matrix whose rows are made of blocks, each with one scale and one zero point.
struct Blocks {
    /// Unsigned, row by row.
    values: Vec<u8>,
    size: usize,
    /// `[rows, blocks]`.
    scales: Tensor,
    zero_points: Tensor,
}

impl Blocks {
    fn of(matrix: &Tensor, params: &QuantParams) -> Outcome<Self> {
        let width = matrix.shape()[1];
        let [scales, zero_points] = [&params.scales, &params.zero_points].map(Tensor::floats);
        let is_uniform = |numbers: &[f32], size| numbers.chunks(size).all(|block| block.iter().all(|x| *x == block[0]));
        let fits =
            |&size: &usize| width.is_multiple_of(size) && is_uniform(&scales, size) && is_uniform(&zero_points, size);
        let size = [width].into_iter().chain(BLOCK_SIZES).find(fits).ok_or(NoMatch)?;
        let reals = matrix.floats();
        let quantize = |at: usize| (reals[at] / scales[at] + zero_points[at] + 0.5) as u8;
        let highest = u8::MAX >> (8 - params.bits);
        let of_blocks = |numbers: &Tensor| numbers.slice(1, 0, size as isize, width / size).packed();
        Ok(Self {
            values: (0..reals.len()).map(|at| quantize(at).min(highest)).collect(),
            size,
            scales: of_blocks(&params.scales),
            zero_points: of_blocks(&params.zero_points),
        })
    }

    /// A block whose zero point is just below the middle needs no offset if its scale is negative, which is how symmetric
    /// quantizers write it. The NPU is 5 dB more exact without offsets.
    fn mirror_around(&mut self, middle: u8) {
        let mut scales = self.scales.to_f32();
        let mut zero_points = self.zero_points.to_f32();
        for (values, (scale, zero_point)) in self
            .values
            .chunks_mut(self.size)
            .zip(scales.iter_mut().zip(&mut zero_points))
        {
            if *zero_point == f32::from(middle - 1) {
                values
                    .iter_mut()
                    .for_each(|value| *value = middle + (middle - 1) - *value);
                (*scale, *zero_point) = (-*scale, middle.into());
            }
        }
        self.scales = Tensor::from_vec(self.scales.shape(), scales);
        self.zero_points = Tensor::from_vec(self.scales.shape(), zero_points);
    }
}

fn bytes(dtype: DType, shape: &[usize], values: Vec<u8>) -> Tensor {
    Tensor::from_bytes(TensorType::new(dtype, shape), values).expect("each element has a byte")
}

/// The weights of either kind of layer as `[outputs, inputs]`.
fn by_output(weights: &Tensor) -> Tensor {
    match weights.shape() {
        &[_, _, inputs, outputs] => weights.reshape(&[inputs, outputs]).permute(&[1, 0]),
        _ => weights.clone(),
    }
}

/// The factors of weights that were rounded to LPBQ, or came so, with the values as `[outputs, inputs]`.
fn lpbq(e: &Editor, weights: TensorId) -> Outcome<Lpbq> {
    if let Some(rounded) = &e.tensor(weights).lpbq {
        return Ok(Lpbq {
            values: by_output(&rounded.values),
            multiples: rounded.multiples.clone(),
        });
    }
    let (matrix, params) = imported(e, weights)?;
    require(params.bits == 4)?;
    as_multiples(&by_output(&matrix)).ok_or(NoMatch)
}

/// A fully connected layer, or a convolution of single pixels.
fn narrow_layer(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let is_pointwise = node.is(&["Conv2d"]) && node.integers("group") == Some(vec![1]);
    require(node.is(&["FullyConnected"]) || (is_pointwise && e.shape(node.inputs[1])[..2] == [1, 1]))?;
    let weights = node.inputs[1];
    let (values, quantization, blocks) = match e.bits(node.inputs[0]) {
        None => {
            let (matrix, params) = imported(e, weights)?;
            beside_fp16(
                &by_output(&matrix),
                &params.try_map(|tensor| Outcome::Ok(by_output(tensor)))?,
            )?
        }
        Some(16) if e.bits(weights) == Some(8) => {
            let Lpbq { values, multiples } = lpbq(e, weights)?;
            let stored = e.tensor(weights).quantization.as_ref();
            let scales = stored.filter(|stored| stored.signed).ok_or(NoMatch)?.scales.to_f32();
            require(scales.len() == values.shape()[0] && e.tensor(weights).ty.dtype == DType::Int8)?;
            let channels = QuantParams::symmetric(8, scales);
            (values, Some(channels), Some(BlockScales::Multiples(multiples)))
        }
        Some(_) => return Err(NoMatch),
    };
    // The narrow kernels were wrong for 131 inputs in fp16, and for 48 in LPBQ.
    require(values.shape()[1].is_multiple_of(CHANNEL_BLOCK))?;

    let [outputs, inputs] = [values.shape()[0], values.shape()[1]];
    if blocks.is_none() && !is_pointwise {
        let quantization = quantization.map(|channels| channels.with_channels_first(2));
        let weights = e.stored(values, quantization, None);
        return Ok(e.again(
            node,
            &[node.inputs[0], weights, node.inputs[2]],
            &e.shape(node.outputs[0]),
        ));
    }
    let kernel = e.stored(
        values.permute(&[1, 0]).reshape(&[1, 1, inputs, outputs]),
        quantization,
        blocks,
    );
    let result = node.outputs[0];
    if is_pointwise {
        return Ok(e.again(node, &[node.inputs[0], kernel, node.inputs[2]], &e.shape(result)));
    }
    // A fully connected layer has no kernel for blocks in fp16, and with LPBQ its saved binary crashes.
    let rows = e.shape(result)[0];
    let image = e.reshape(node.inputs[0], &[1, 1, rows, inputs]);
    let call = Call::new("Conv2d")
        .uint("group", 1)
        .uints("stride", [1, 1])
        .uint_rows("pad_amount", &[[0, 0]; 2])
        .uints("dilation", [1, 1]);
    let convolved = e.call(call, &[image, kernel, node.inputs[2]], result, &[1, 1, rows, outputs]);
    Ok(e.reshape(convolved, &[rows, outputs]))
}

/// Signed values as `[outputs, inputs]`, with symmetric scales for the channels or else with blocks.
fn beside_fp16(matrix: &Tensor, params: &QuantParams) -> Outcome<(Tensor, Option<QuantParams>, Option<BlockScales>)> {
    require(matches!(params.bits, 4 | 8))?;
    let mut blocks = Blocks::of(matrix, params)?;
    let half = 1_u8 << (params.bits - 1);
    if blocks.size < matrix.shape()[1] {
        blocks.mirror_around(half);
    }
    let signed = blocks.values.iter().map(|value| value.wrapping_sub(half)).collect();
    let values = bytes(DType::Int8, matrix.shape(), signed);
    let offsets = blocks.zero_points.map(|zero_point| f64::from(half) - zero_point);
    if blocks.size == matrix.shape()[1] && offsets.largest_magnitude() == 0.0 {
        return Ok((
            values,
            Some(QuantParams::symmetric(params.bits, blocks.scales.to_f32())),
            None,
        ));
    }
    let scales = BlockScales::Float {
        bits: params.bits,
        scales: blocks.scales,
        offsets,
    };
    Ok((values, None, Some(scales)))
}

/// Factors a matrix of 8-bit integers into 4-bit ones, and a multiple from 1 to 16 for each block of a row.
fn as_multiples(matrix: &Tensor) -> Option<Lpbq> {
    let [rows, width] = [matrix.shape()[0], matrix.shape()[1]];
    let stored = matrix.to_bytes();
    let multiple_of = |block: &[u8]| {
        let divides = |multiple: i8, value: i8| value % multiple == 0 && (-8..8).contains(&(value / multiple));
        (1..=16).find(|&multiple| block.iter().all(|&value| divides(multiple as i8, value as i8)))
    };
    let (size, multiples) = BLOCK_SIZES
        .into_iter()
        .filter(|&size| width.is_multiple_of(size))
        .find_map(|size| Some((size, stored.chunks(size).map(multiple_of).collect::<Option<Vec<u8>>>()?)))?;
    let values = (0..stored.len()).map(|at| (stored[at] as i8 / multiples[at / size] as i8) as u8);
    Some(Lpbq {
        values: bytes(DType::Int8, &[rows, width], values.collect()),
        multiples: bytes(DType::Uint8, &[rows, width / size], multiples),
    })
}

/// Looks up bytes, each of which holds one value of 8 bits or two of fewer, and dequantizes only those rows.
fn narrow_table(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let (Some(0), &[table, indices]) = (node.axis(), &node.inputs[..]) else {
        return Err(NoMatch);
    };
    let (matrix, params) = imported(e, table)?;
    let (None, &[length, width]) = (e.bits(table), matrix.shape()) else {
        return Err(NoMatch);
    };
    let result = node.outputs[0];
    let count = e.tensor(indices).ty.elements();
    require(count < length && e.tensor(indices).role != Role::Constant)?;
    let look_up = |e: &mut Editor, table: TensorId| {
        let list = e.reshape(indices, &[count]);
        let shape = [count, e.shape(table)[1]];
        e.call(Call::new("Gather").int("axis", 0), &[table, list], table, &shape)
    };
    let dequantized_rows = |e: &mut Editor, stored: Tensor, encoding: Encoding| {
        let table = e.stored(stored, Some(encoding.into()), None);
        let rows = look_up(e, table);
        e.call(Call::new("Dequantize"), &[rows], result, &e.shape(rows))
    };
    if let Some(encoding) = params.encoding().filter(|_| params.bits == 8) {
        let stored = QuantizedTensor::per_tensor(&matrix, encoding).values().clone();
        let rows = dequantized_rows(e, stored, encoding);
        return Ok(e.reshape(rows, &e.shape(result)));
    }

    let blocks = Blocks::of(&matrix, &params)?;
    let unit = Encoding::new(8, 1.0, 0);
    let integers = if params.bits <= 4 && width.is_multiple_of(2) {
        // A byte pairs the two halves of a row, so that they need only be joined again.
        let half = width / 2;
        let pair = |row: &[u8]| Vec::from_iter((0..half).map(|at| row[at] | row[half + at] << 4));
        let packed = blocks.values.chunks(width).flat_map(pair).collect();
        let pairs = dequantized_rows(e, bytes(DType::Uint8, &[length, half], packed), unit);
        let halves = split_nibbles(e, pairs);
        e.concat(&halves, 1)?
    } else {
        dequantized_rows(e, bytes(DType::Uint8, &[length, width], blocks.values), unit)
    };
    let block_count = width / blocks.size;
    let shape = [count, block_count, blocks.size];
    let mut reals = e.reshape(integers, &shape);
    for (op_type, numbers) in [
        ("ElementWiseSubtract", blocks.zero_points),
        ("ElementWiseMultiply", blocks.scales),
    ] {
        let table = e.constant_like(result, numbers);
        let own = look_up(e, table);
        let own = e.reshape(own, &[count, block_count, 1]);
        reals = e.call(Call::new(op_type), &[reals, own], result, &shape);
    }
    Ok(e.reshape(reals, &e.shape(result)))
}

/// The low and the high four bits of a matrix of bytes in fp16.
fn split_nibbles(e: &mut Editor, pairs: TensorId) -> [TensorId; 2] {
    let shape = e.shape(pairs);
    let with = |e: &mut Editor, op_type: &'static str, x: TensorId, number: f32| {
        let number = e.constant_like(pairs, Tensor::from_f32(&[1, 1], [number]));
        e.call(Call::new(op_type), &[x, number], pairs, &shape)
    };
    // Half a unit keeps a multiple of 16 from being floored to the one below, if the NPU is off in its last bit.
    let raised = with(e, "ElementWiseAdd", pairs, 0.5);
    let sixteenths = with(e, "ElementWiseMultiply", raised, 1.0 / 16.0);
    let high = e.call(Call::new("ElementWiseFloor"), &[sixteenths], pairs, &shape);
    let shifted = with(e, "ElementWiseMultiply", high, 16.0);
    let low = e.call(Call::new("ElementWiseSubtract"), &[pairs, shifted], pairs, &shape);
    [low, high]
}

//! Operators that do little with each element, and so are limited by memory.

use super::inputs::Input;
use super::{Cost, Family};

const UNARY: &str = "abs neg exp exp2 expm1 log log1p log2 sqrt rsqrt reciprocal sin cos tanh sigmoid relu silu gelu elu \
    leaky_relu mish softplus hardswish hardsigmoid hardtanh erf floor ceil round sign clamp clamp_min clamp_max threshold \
    nan_to_num bitwise_not";
const BINARY: &str = "add sub rsub mul div pow maximum minimum remainder floor_divide bitwise_and bitwise_or masked_fill \
    threshold_backward gelu_backward silu_backward tanh_backward sigmoid_backward leaky_relu_backward hardswish_backward \
    hardtanh_backward native_dropout_backward";
const TERNARY: &str = "where addcmul addcdiv lerp";
const COMPARISONS: &str = "eq ne lt le gt ge logical_and logical_or";
const FILLS: &str = "fill_ zero_ normal_ uniform_ bernoulli_ random_";
const REDUCTIONS: &str =
    "sum mean prod amax amin max min argmax argmin all any var std var_mean norm linalg_vector_norm";

/// Each reads all its inputs and writes a tensor like the first, with about this many operations for an element.
const NORMALISING: [(f64, &str); 4] = [
    (
        5.0,
        "native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm miopen_batch_norm _softmax _log_softmax",
    ),
    (4.0, "_fused_rms_norm _softmax_backward_data _log_softmax_backward_data"),
    (8.0, "_fused_rms_norm_backward"),
    (
        10.0,
        "native_layer_norm_backward native_group_norm_backward native_batch_norm_backward cudnn_batch_norm_backward \
         miopen_batch_norm_backward",
    ),
];

/// Inference servers' own. Each reads or writes each of its tensors once.
const STREAMING: &str = "_C::rms_norm _C::silu_and_mul _C::gelu_and_mul _C::static_scaled_fp8_quant sgl_kernel::rmsnorm \
    sgl_kernel::silu_and_mul sgl_kernel::gelu_and_mul aiter::rmsnorm aiter::add_rmsnorm";

pub(super) fn cost(name: &str, inputs: &[Input]) -> Option<Cost> {
    let is_in = |list: &str, name| list.split_whitespace().any(|known| known == name);
    let (plain, first) = (name.trim_end_matches('_'), inputs.first()?);
    let all_bytes = |inputs: &[Input]| inputs.iter().map(Input::bytes).sum::<Option<f64>>();
    let written = |like: &Input| Some(like.elements() * like.element_bytes()?);
    let of = |flops, parts: &[Option<f64>]| Some(Cost { flops, bytes: parts.iter().copied().sum(), ..Cost::default() });
    let arity = [(UNARY, 1), (BINARY, 2), (COMPARISONS, 2), (TERNARY, 3)].into_iter().find(|it| is_in(it.0, plain));
    if let Some((list, arity)) = arity {
        // Any further tensor is where the result goes.
        let read = inputs.get(..arity)?;
        let widest = read.iter().filter(|it| !it.shape.is_empty()).filter_map(Input::element_bytes).reduce(f64::max);
        let result = match () {
            () if plain != name => first.element_bytes(),
            () if list == COMPARISONS => Some(1.0),
            () => widest,
        };
        let elements = broadcast(read);
        let cost = of(Some(elements), &[all_bytes(read), result.map(|bytes| bytes * elements)])?;
        return Some(Cost { family: Family::Elementwise { elements: elements as u64 }, ..cost });
    }
    if let Some((each, _)) = NORMALISING.iter().find(|it| is_in(it.1, name)) {
        return of(Some(each * first.elements()), &[all_bytes(inputs), written(first)]);
    }
    let twice = |elements: f64| first.element_bytes().map(|bytes| 2.0 * bytes * elements);
    match name {
        _ if is_in(FILLS, name) => of(Some(0.0), &[written(first)]),
        _ if is_in(REDUCTIONS, name) => of(Some(first.elements()), &[first.bytes()]),
        _ if is_in(STREAMING, name) => of(None, &[all_bytes(inputs)]),
        "copy_" => of(Some(0.0), &[inputs.get(1)?.bytes(), written(first)]),
        // With its mask.
        "native_dropout" => of(Some(first.elements()), &[twice(first.elements()), Some(first.elements())]),
        "embedding" => of(Some(0.0), &[twice(inputs.get(1)?.elements() * first.shape.last()?), inputs[1].bytes()]),
        "embedding_dense_backward" => of(Some(first.elements()), &[twice(first.elements()), inputs.get(1)?.bytes()]),
        "gather" => of(Some(0.0), &[twice(inputs.get(2)?.elements()), inputs[2].bytes()]),
        "index_select" => {
            let (indexes, rank) = (inputs.get(2)?, first.shape.len() as f64);
            let axis = if rank == 1.0 { 0.0 } else { inputs[1].number()?.rem_euclid(rank) };
            let row = first.elements() / first.shape.get(axis as usize)?;
            of(Some(0.0), &[twice(row * indexes.elements()), indexes.bytes()])
        }
        _ => {
            // Inductor's kernels end with a count of elements for each axis, and may touch only that much of a tensor.
            ["triton_poi_", "triton_red_", "triton_per_"].iter().find(|kind| name.starts_with(*kind))?;
            let most = inputs.iter().rev().take(3).map_while(Input::number).reduce(|a, b| a * b)?;
            let tensors = inputs.iter().filter(|it| !it.shape.is_empty());
            of(None, &Vec::from_iter(tensors.map(|it| Some(it.stored_elements().min(most) * it.element_bytes()?))))
        }
    }
}

/// The count of elements of the shape that all broadcast to.
fn broadcast(inputs: &[Input]) -> f64 {
    let rank = inputs.iter().map(|input| input.shape.len()).max().unwrap_or(0);
    let sizes = |axis| inputs.iter().filter_map(move |input| input.shape.iter().rev().nth(axis).copied());
    (0..rank).map(|axis| sizes(axis).find(|&size| size != 1.0).unwrap_or(1.0)).product()
}

//! The least arithmetic and memory traffic that a call of an operator needs, from its shapes and types.

mod inputs;
mod matrix;
mod vector;

pub use inputs::{InputTexts, strings};

use crate::peaks::Resource;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Family {
    /// A matrix product, attention or a convolution.
    Matrix,
    Elementwise {
        elements: u64,
    },
    #[default]
    Other,
}

/// What is not known is None.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub family: Family,
    pub flops: Option<f64>,
    /// Each input read once, and each result written once.
    pub bytes: Option<f64>,
    /// Of the [`Family::Matrix`], by its type. FP32 may run as TF32.
    pub arithmetic: Option<Resource>,
    /// The length of a matrix's row, if tensor cores cannot load such rows at full speed.
    pub unaligned: Option<u64>,
}

impl Cost {
    pub fn of(operator: &str, texts: InputTexts) -> Self {
        let (name, inputs) = (operator.strip_prefix("aten::").unwrap_or(operator), inputs::parse(texts));
        let cost = matrix::cost(name, &inputs).or_else(|| vector::cost(name, &inputs)).unwrap_or_default();
        let possible = |amount: Option<f64>| amount.filter(|amount| (0.0..1e24).contains(amount));
        Self { flops: possible(cost.flops), bytes: possible(cost.bytes), ..cost }
    }
}

/// The types of an operator's inputs as the name of its kernel states them, for a trace that has only shapes.
pub fn types_in_kernel(operator: &str, kernel: &str) -> Option<String> {
    // Their inputs are of several types.
    let is_mixed =
        crate::has_any(operator, "copy index embedding gather scatter where mask scaled_mm int_mm dropout loss");
    let has = |name: &str| kernel.split(|it: char| !it.is_alphanumeric()).any(|word| word == name);
    let name = match Resource::of_kernel(kernel).filter(|_| !kernel.contains("at::native")) {
        _ if is_mixed => return None,
        Some(Resource::Bf16) => "c10::BFloat16",
        Some(Resource::Fp32 | Resource::Tf32) => "float",
        Some(_) => return None,
        None => ["BFloat16", "Half", "double", "float"].into_iter().find(|name| has(name))?,
    };
    Some(format!("{:?}", [name; 16]))
}

/// Such as `2x3 3x4`, of `[[2, 3], [3, 4], []]`.
pub fn tensor_shapes(shapes: &str) -> String {
    let tensors =
        inputs::parse(InputTexts { shapes, ..InputTexts::default() }).into_iter().filter(|it| !it.shape.is_empty());
    Vec::from_iter(tensors.map(|it| Vec::from_iter(it.shape.iter().map(f64::to_string)).join("x"))).join(" ")
}

/// The batch and the length of the ids that an embedding looks up.
pub fn token_ids(operator: &str, shapes: &str) -> Option<[u64; 2]> {
    let inputs =
        (operator == "aten::embedding").then(|| inputs::parse(InputTexts { shapes, ..InputTexts::default() }))?;
    Some(inputs.get(1)?.dimensions()?.map(|size| size as u64))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// `values` are separated by `;`. Every input has the one type.
    fn cost(operator: &str, shapes: &str, data_type: &str, values: &str) -> Cost {
        let (types, values) = (format!("{:?}", [data_type; 16]), format!("{:?}", Vec::from_iter(values.split(';'))));
        Cost::of(operator, InputTexts { shapes, strides: "", types: &types, values: &values })
    }

    #[test]
    fn each_family_has_its_flops_and_bytes() {
        let (half, float) = ("c10::BFloat16", "float");
        let attention = "[[2,8,4,16],[2,8,2,16],[2,8,2,16],[],[],[],[],[],[]]";
        let backward = "[[2,4,8,16],[2,4,8,16],[2,4,8,16],[2,4,8,16],[],[],[],[],[],[],[],[]]";
        let (image, gradient) = ("[2,4,9,9],[6,4,3,3]", "[[2,6,5,5],[2,4,9,9],[6,4,3,3],[],[],[],[],[],[],[],[]]");
        for (operator, shapes, data_type, values, flops, bytes) in [
            ("aten::mm", "[[2, 3], [3, 4]]", float, "", 48, 4 * (6 + 12 + 8)),
            ("aten::addmm", "[[4],[2,3],[3,4],[],[]]", half, "", 48, 2 * (4 + 6 + 12 + 8)),
            ("aten::bmm", "[[5,2,3],[5,3,4]]", half, "", 240, 2 * 5 * (6 + 12 + 8)),
            ("aten::_scaled_mm", "[[2,3],[3,4],[],[],[],[],[]]", "c10::Float8_e4m3fn", ";;;;;;15", 48, 6 + 12 + 2 * 8),
            ("aten::_flash_attention_forward", attention, half, ";;;;;;;;False", 4 * 8 * 64 * 16, 2 * 3 * 1024),
            ("aten::_flash_attention_forward", attention, half, ";;;;;;;;True", 4 * 8 * 36 * 16, 2 * 3 * 1024),
            ("aten::_scaled_dot_product_flash_attention_backward", backward, half, ";;;;;;;;;;;False", 81_920, 16_384),
            ("aten::cudnn_convolution", &format!("[{image},[],[],[]]"), float, ";;[1, 1];[2, 2];[1, 1]", 21_600, 4656),
            ("aten::convolution_backward", gradient, float, ";;;;;;;False;;;[False, True, False]", 21_600, 4656),
            ("aten::native_layer_norm", "[[2,8],[],[8],[8],[]]", float, "", 80, 4 * 48),
            ("aten::_softmax", "[[2,8],[],[]]", half, "", 80, 2 * 32),
            ("aten::add", "[[4,1],[3],[]]", float, "", 12, 4 * (4 + 3 + 12)),
            ("aten::mul", "[[4],[],[4]]", float, "", 4, 4 * 8),
            ("aten::gt", "[[4],[]]", float, "", 4, 16 + 4),
            ("aten::sum", "[[4,3],[]]", float, "", 12, 48),
            ("aten::index_select", "[[100,8],[],[3]]", float, ";0", 0, 4 * (48 + 3)),
        ] {
            let found = cost(operator, shapes, data_type, values);
            assert_eq!((found.flops, found.bytes), (Some(flops.into()), Some(bytes.into())), "{operator} {values}");
        }
    }

    #[test]
    fn what_is_not_known_is_not_guessed() {
        assert_eq!(cost("my::op", "[[4]]", "float", ""), Cost::default());
        assert_eq!(cost("aten::cudnn_convolution", "[[2,4,9,9],[6,4,3,3],[],[],[]]", "float", ""), Cost::default());
        let untyped = cost("aten::mm", "[[2,3],[3,4]]", "", "");
        assert_eq!((untyped.flops, untyped.bytes, untyped.arithmetic), (Some(48.0), None, None));
    }

    #[test]
    fn only_the_rows_in_memory_need_to_be_aligned() {
        let unaligned = |strides| {
            let types = r#"["c10::Half", "c10::Half"]"#;
            Cost::of("aten::mm", InputTexts { shapes: "[[141,64],[64,32]]", strides, types, values: "" }).unaligned
        };
        assert_eq!((unaligned("[[64,1],[1,64]]"), unaligned("[[1,141],[32,1]]")), (None, Some(141)));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_inputs_give_possible_amounts_or_none(
            operator in prop::sample::select(&[
                "mm", "addmm", "mv", "_scaled_mm", "convolution", "cudnn_convolution_transpose", "convolution_backward", "add",
                "_flash_attention_backward", "index_select", "embedding", "gather", "copy_", "triton_red_fused_sum_0",
            ][..]),
            shapes in prop::collection::vec(prop::collection::vec(0..3u64, 0..5), 0..16),
            values in prop::collection::vec(prop::sample::select(&["", "0", "-1", "True", "[1, 0]", "nan"][..]), 16),
        ) {
            let found = cost(operator, &format!("{shapes:?}"), "float", &values.join(";"));
            prop_assert!(found.flops.into_iter().chain(found.bytes).all(|amount| amount >= 0.0 && amount.is_finite()));
        }
    }
}

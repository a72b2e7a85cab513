//! The names that XLA gives to its NVTX ranges, such as `XlaModule:#hlo_module=jit_step,program_id=3#`.

/// What a range is, and its details.
fn parts(range: &str) -> Option<(&str, &str)> {
    let (kind, details) = range.trim_start_matches("TSL:").strip_suffix('#')?.split_once(":#")?;
    (kind == "Thunk" || kind.starts_with("Xla")).then_some((kind, details))
}

/// A name may hold commas, so it reaches to the instruction.
fn detail<'a>(details: &'a str, key: &str) -> Option<&'a str> {
    match details.strip_prefix("name=").and_then(|rest| rest.rsplit_once(",hlo_op=")) {
        Some((name, _)) if key == "name" => Some(name),
        _ => details.rsplit(',').find_map(|item| item.strip_prefix(key)?.strip_prefix('=')),
    }
}

/// The operator that a thunk's range stands for: the framework's operation with its scopes, or else the HLO instruction.
pub fn thunk_operator(range: &str) -> Option<&str> {
    let (_, details) = parts(range).filter(|it| it.0 == "Thunk")?;
    detail(details, "name").filter(|name| !name.is_empty()).or(detail(details, "hlo_op"))
}

/// The jitted functions and named scopes in an operator such as `jit(step)/jvp(layer1)/attention/dot_general`.
pub fn scopes(operator: &str) -> impl DoubleEndedIterator<Item = &str> {
    let is_primitive = |name: &str| {
        let name = name.split(['[', ' ']).next().unwrap_or_default();
        PRIMITIVES.split_whitespace().any(|known| known == name || known.ends_with('_') && name.starts_with(known))
    };
    // A fusion of several operations is named by the scopes that they share.
    let path = operator.rsplit_once('/').filter(|(_, last)| is_primitive(last)).map_or(operator, |(path, _)| path);
    let is_jitted = operator.starts_with("jit(") || operator.starts_with("pjit(");
    is_jitted.then_some(path).into_iter().flat_map(|path| path.split('/')).filter(|scope| *scope != "jit(main)")
}

/// The jitted function, such as `jit_step`, whose run a range is.
pub fn module(range: &str) -> Option<&str> {
    detail(parts(range).filter(|it| it.0 == "XlaModule")?.1, "hlo_module")
}

/// The operations of `jax.lax`. One that ends in `_` is how several begin.
const PRIMITIVES: &str = "abs acos add add_any all_ and argmax argmin asin atan atan2 bitcast_ broadcast_ cbrt ceil cholesky \
    clamp concatenate cond conv_general_dilated convert_element_type copy cos cosh cumlogsumexp cummax cummin cumprod cumsum \
    custom_ div dot_general dot_product_attention_ dynamic_ eigh eq erf erf_inv erfc exp exp2 expm1 ffi_call fft floor gather ge gt \
    integer_pow iota is_finite le lgamma log log1p logistic lt lu max min mul ne neg not or pad pallas_call pmax pmin pow ppermute \
    psum qr ragged_ random_ reduce_ rem reshape rev round rsqrt scan scatter scatter-add select_ sharding_constraint shift_ sign \
    sin sinh slice sort split sqrt square squeeze sub svd tan tanh threefry2x32 top_k transpose triangular_solve while xor";

/// A name for a range's phase that all of its kind share.
pub fn phase_name(range: &str) -> Option<&str> {
    let name = match parts(range)? {
        ("Thunk", details) => match thunk_operator(range)? {
            name if detail(details, "hlo_op") != Some(name) => name,
            instruction => instruction.split('.').next()?,
        },
        ("XlaModule", details) => detail(details, "hlo_module")?,
        (kind, _) => kind,
    };
    Some(name).filter(|name| !name.is_empty())
}

/// What tells a range from the others of its phase.
pub fn details(range: &str) -> Vec<(&str, &str)> {
    let (kind, details) = parts(range).unwrap_or_default();
    let keys = ["hlo_op", "program_id", "module"].into_iter().chain((kind == "XlaPass").then_some("name"));
    keys.filter_map(|key| Some((key, detail(details, key)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const THUNK: &str = "Thunk:#name=jit(step)/jit(main)/jvp(layer1)/attention/dot_general,hlo_op=gemm.12#";

    #[test]
    fn a_thunk_is_an_operator_in_its_scopes() {
        let operator = thunk_operator(THUNK).unwrap();
        assert_eq!(Vec::from_iter(scopes(operator)), ["jit(step)", "jvp(layer1)", "attention"]);
        assert_eq!(thunk_operator("TSL:Thunk:#hlo_op=fusion.3#"), Some("fusion.3"));
        assert_eq!(Vec::from_iter(scopes("jit(step)/layer1/mlp")), ["jit(step)", "layer1", "mlp"]);
        assert_eq!(scopes("a/b").count(), 0);
    }

    #[test]
    fn ranges_of_one_kind_are_one_phase() {
        for (range, name, expected) in [
            (THUNK, "jit(step)/jit(main)/jvp(layer1)/attention/dot_general", vec![("hlo_op", "gemm.12")]),
            ("Thunk:#hlo_op=fusion.3#", "fusion", vec![("hlo_op", "fusion.3")]),
            ("XlaModule:#prefix=jit(step),hlo_module=jit_step,program_id=3#", "jit_step", vec![("program_id", "3")]),
            ("XlaPass:#name=dce,module=jit_step#", "XlaPass", vec![("module", "jit_step"), ("name", "dce")]),
        ] {
            assert_eq!((phase_name(range), details(range)), (Some(name), expected));
        }
    }
}

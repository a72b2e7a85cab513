pub const SAMPLE: &str = crate::kineto::MODERN;

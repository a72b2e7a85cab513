//! Small inputs with exact expected events, and the real files of `CUFLOW_CORPUS`.

mod chrome;
mod corpus;
mod export;
mod fuzz;
mod kineto;
mod nsys;
mod refusals;
mod stream;
mod support;

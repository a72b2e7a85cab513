//! Small inputs with exact expected events, and the real files of `CUFLOW_CORPUS`.

mod corpus;
mod kineto;
mod refusals;
mod support;

//! What a call, kernel or range is, by its name, and how quantities are written. All of it is pure functions and
//! tables, so that the recorder and every reader follow the same rules.
//!
//! ```
//! use cuflow_meaning::{CallKind, Name, RangeName, is_communication};
//!
//! assert_eq!(CallKind::of("cudaStreamSynchronize"), CallKind::StreamSync);
//! assert_eq!(RangeName::new("step 41").name, "step");
//! assert!(is_communication(&Name::new("_Z22ncclDevKernel_SendRecvv")));
//! ```

mod author;
mod calls;
pub mod command_line;
pub mod cost;
mod duration;
mod host_work;
mod kernel_kind;
mod kernel_name;
pub mod metrics;
pub mod mpi;
pub mod numbers;
pub mod peaks;
mod range_name;
pub mod serving;
mod step_name;
pub mod torch;
pub mod words;
pub mod xla;

pub use author::{Author, file_name, is_python_binary, is_static_cuda_runtime};
pub use calls::{
    CallKind, SMALL_COPY_BYTES, dependency_kind, does_work_or_waits, frees_and_waits, has_any, launches_kernel,
    omits_waits, overhead_role, polls, waits_for_a_thread,
};
pub use duration::parse_duration;
pub use host_work::HostWork;
pub use kernel_kind::{KernelClass, is_communication, is_for_training, is_send_or_receive};
pub use kernel_name::{Name, function_name};
pub use range_name::{NameMatch, RangeName, match_range_name, names_compilation};
pub use step_name::names_a_step;

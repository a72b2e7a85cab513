//! Many trace files as one timeline: one time base, a selection, launch links, phases and readable names.
//!
//! A [`Timeline`] holds only chunk headers and tables. Events are read in [`TimeSlice`]s, each a stretch of one
//! process in time order. Time slices load independently, on any thread, and their bounds depend only on the data.
//!
//! ```
//! use cuflow_format::{Call, Correlation, Encoder, Interval, Kernel, SourceId, TraceFile, Writer};
//! use cuflow_timeline::{Input, Timeline};
//!
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("example.cuflow");
//! let mut writer = Writer::new(std::fs::File::create(&path)?)?;
//! let mut process = Encoder::new(SourceId(1));
//! let correlation = Some(Correlation(7));
//! process.push(Call { time: Interval::new(100, 105), correlation, ..Call::default() });
//! process.push(Kernel { time: Interval::new(130, 250), correlation, ..Kernel::default() });
//! process.write_all(&mut writer)?;
//! writer.finish()?;
//!
//! let timeline = Timeline::new(vec![Input { store: Box::new(TraceFile::open(&path)?), path }]);
//! let view = timeline.everything();
//! let time_slice = view.plan(&|_| {}).time_slices[0].load();
//! let kernel = time_slice.work_event(0);
//! assert_eq!(kernel.time(), Interval::new(30, 150));
//! assert_eq!(kernel.launch().map(|launch| launch.start), Some(0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod align;
mod catalog;
mod chunks;
mod code;
mod collective;
mod ending;
mod index;
mod links;
mod memory;
mod missing_work;
mod mpi;
mod open;
mod phases;
mod process;
mod provenance;
mod select;
mod steps;
mod time_slice;
mod util;

pub use align::{AlignError, Alignment, ClockOffset};
pub use catalog::{Input, Timeline};
pub use chunks::decoded::{DecodedChunk, Operator, Row, SAMPLE_CATEGORY};
pub use code::{BinaryCheck, DebugInfo, symbolize};
pub use collective::Collective;
pub use cuflow_meaning::{Author, Name};
pub use cuflow_pipeline::{Stages, map_in_order};
pub use ending::{Ending, MpiWait, OpenSpan, ProcessState, QueuedWork, StreamState, ThreadState};
pub use index::{EventIndex, InputIndex, NameIndex, ProcessIndex};
pub use memory::{
    AllocationShare, AllocationTable, Block, MemoryClass, Origin, PageSharing, PagingDetails, RunningKernel,
};
pub use missing_work::MissingWork;
pub use mpi::MpiCall;
pub use open::runs::{RECORDED_NOTHING, Run};
pub use phases::{Attribution, CallerThreads, Phase, PhaseId, PhaseInstance, PhaseTree};
pub use process::stacks::{NativeAddress, StackFrame};
pub use process::{Process, ProcessNote};
pub use provenance::{CallId, ModuleCall, OperatorCall, Provenance};
pub use select::counts::{Counts, CountsByProcess};
pub use select::off_timeline::OffTimelineChunk;
pub use select::{RangeChoice, SelectError, Selection, TimeBound, View};
pub use steps::{SelectedSteps, Step, StepChoice, StepOrigin, Steps};
pub use time_slice::plan::{Plan, SlicePlan};
pub use time_slice::{CompactEvent, Event, GpuWork, HostCall, Launch, Launched, TimeSlice, WorkKind};
pub use util::dense_map::DenseMap;
pub use util::heap::release_free_memory;

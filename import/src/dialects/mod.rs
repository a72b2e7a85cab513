//! Other producers' ways to say what a slice is, restated as a [`Receiver`] expects them.
//!
//! Each is known by its events, since a file may be merged from several. Some give a launch's two ends far apart, and
//! no id on either. For those, a first pass over the file finds the links and a second uses them.

mod ascend;
mod kineto;
mod onnx;
mod rocprof;
mod xla;

use crate::Cause;
use crate::json::{Event, Id, Member, find};
use crate::receiver::{Draft, Receiver};
use crate::spool::Spool;

/// The most launches whose links are looked for. Any more stay unlinked.
const MAX_LINKS: usize = 1 << 23;

#[derive(Default)]
pub struct Dialects {
    ascend: ascend::Ascend,
    kineto: kineto::Kineto,
    onnx: onnx::Onnx,
    rocprof: rocprof::Rocprof,
    xla: xla::Xla,
}

impl Dialects {
    /// Call it after the first pass. Returns whether another would give more.
    pub fn link(&mut self) -> bool {
        self.ascend.link() | self.kineto.link() | self.rocprof.link()
    }

    /// Starts a pass.
    pub fn before<'a>(&'a mut self, to: &'a mut dyn Receiver) -> impl Receiver + 'a {
        (self.onnx, self.xla) = Default::default();
        (self.kineto.ranges_seen, self.rocprof.slices_seen) = (0, 0);
        Restating { dialects: self, to }
    }
}

struct Restating<'a> {
    dialects: &'a mut Dialects,
    to: &'a mut dyn Receiver,
}

impl Receiver for Restating<'_> {
    fn event(&mut self, event: &Event, args: &[Member]) -> Result<(), Cause> {
        let (Dialects { ascend, kineto, onnx, rocprof, xla }, to) = (&mut *self.dialects, &mut *self.to);
        let (has, draft) = (|key| find(args, key).is_some(), || Draft::of(event, args));
        match (event.phase, &*event.category) {
            (b'M', _) => xla.metadata(event, args, to),
            (b'X', b"cuda_runtime") => kineto.call(event, args, to),
            (b'X', b"gpu_memcpy" | b"gpu_memset") if !has("bytes") => kineto.sized(draft()).send(to),
            (b'X', b"cuda_profiler_range") => kineto.range(draft(), to),
            (b'X', b"mtia_runtime") if *event.name == *b"synchronize" => kineto.mtia_task(draft()).send(to),
            (b'X', b"mtia_ccp_events") => kineto.mtia_task(draft()).send(to),
            (b's' | b'f', b"ac2g") => kineto.launch_arrow(event, to),
            (b'X', b"Node") => onnx.node(event, args, to),
            (b'X', b"Kernel") if has("grid_x") => onnx.work(draft(), to),
            (b'X', b"enqueue" | b"dequeue") => ascend.queued(draft(), to),
            (b'X', b"") if has("Task Type") => ascend.task(draft(), to),
            (b'X', b"") if *event.name == *b"Node@launch" => ascend.launch(draft(), to),
            (b's' | b'f', b"HostToDevice" | b"async_npu") => ascend.arrow(event, to),
            (b'X', b"") if event.name.starts_with(b"hcom_") && has("connection_id") => ascend.collective(draft(), to),
            (b'X', b"") if has("BeginNs") && has("EndNs") => rocprof.slice(draft(), to),
            (b's' | b't', b"DataFlow") if rocprof.slices_seen > 0 => {
                rocprof.arrow(event);
                Ok(())
            }
            (b'B', b"kernel_dispatch" | b"memory_copy" | b"hip_api" | b"marker_api") if has("corr_id") => {
                rocprof.track_event(draft(), to)
            }
            (b'X' | b'i', b"") if xla.owns(&event.pid) => xla.slice(draft(), to),
            _ => to.event(event, args),
        }
    }

    fn metadata(&mut self, member: Member<'static>) {
        self.to.metadata(member);
    }

    fn process(&mut self, pid: &Id) -> Result<(), Cause> {
        self.to.process(pid)
    }

    fn producer(&mut self, name: &'static str) {
        self.to.producer(name);
    }

    fn spool(&mut self) -> &mut Spool {
        self.to.spool()
    }
}

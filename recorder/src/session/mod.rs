//! One process's recording: what its threads, CUPTI and the writer share.

mod identity;
pub mod process;
mod sampler;

use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use cuflow_format::{Encoder, Interval, NoteKind};
use cuflow_job::live::{Packer, Pool, slots_path};
use cuflow_job::settings::{self, Settings};

use self::identity::Identity;
pub use self::identity::host_name;
use crate::control::{Control, Stretches};
use crate::cupti::Gpu;
use crate::light::Light;
use crate::nvtx::Names;
use crate::os::clock::{self, Calibration};
use crate::os::isolation::{self, lock, preserving_errno, say};
use crate::os::signals;
use crate::writer::segments::Segments;
use crate::writer::{WriterThread, maintenance};

/// How long an exit waits for a stuck disk or driver. After that the file stays unfinished.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Running,
    /// CUPTI has been drained, and must not be called again: the driver is shutting down.
    GpuClosed,
    Closed,
}

pub struct Session {
    pub settings: Settings,
    /// The size of each of the two pools: that of slots, and that of CUPTI's buffers.
    pub pool_bytes: usize,
    pub pool: Pool<'static>,
    pub gpu: OnceLock<Gpu>,
    /// It takes the place of `gpu`, but for windows of detail. None if it cannot work.
    pub light: OnceLock<Option<Light>>,
    /// Locked before anything else.
    pub control: Mutex<Control>,
    pub stretches: Stretches,
    warnings: Mutex<Vec<String>>,
    pid: u32,
    packer: Mutex<Packer>,
    request: Mutex<WriterRequest>,
    request_changed: Condvar,
}

/// What is asked of the writer, and how far it has got.
struct WriterRequest {
    has_work: bool,
    wanted: Stage,
    reached: Stage,
    /// All that was packed or in a slot before this is in the file.
    written_until: i64,
}

impl Session {
    pub fn begin(names: &Names) -> Result<&'static Self, String> {
        let calibration = Calibration::begin();
        let (settings, pool_bytes) = (Settings::read(&settings::variable)?, settings::memory_bytes()? / 2);
        let identity = Identity::of_this_process();
        let folder = settings.folder.clone();
        let failed = |error: io::Error| format!("cannot write in {}: {error}", folder.display());
        let (path, file) = identity.create_file(&folder).map_err(failed)?;

        let begun = Pool::create(&slots_path(&path), identity.owner, pool_bytes).and_then(|pool| {
            let mut events = Encoder::new(identity.owner.source);
            identity.describe(&mut events);
            names.describe(&mut events);
            let segments = Segments::begin(&settings, identity.world_size, &mut events);
            let (control, stretches) = Control::begin(&settings, &mut events);
            let session: &Self = Box::leak(Box::new(Self {
                settings,
                pool_bytes,
                pool,
                gpu: OnceLock::new(),
                light: OnceLock::new(),
                control: Mutex::new(control),
                stretches,
                warnings: Mutex::default(),
                pid: identity.owner.pid,
                packer: Mutex::new(Packer::new(events, clock::now())),
                request: Mutex::new(WriterRequest {
                    has_work: false,
                    wanted: Stage::Running,
                    reached: Stage::Running,
                    written_until: 0,
                }),
                request_changed: Condvar::new(),
            }));
            let writer = WriterThread::begin(session, path.clone(), file, calibration, segments)?;
            // First, since the sampler's share of the hidden file depends on its limit.
            maintenance::reserve_hidden_file(session);
            sampler::request_sampling(session, &path);
            isolation::spawn(c"cuflow", move || writer.run())?;
            Ok(session)
        });
        begun.map_err(failed).inspect_err(|_| drop([slots_path(&path), path].map(std::fs::remove_file)))
    }

    /// Held only while packing, never while writing.
    pub fn packer(&self) -> MutexGuard<'_, Packer> {
        lock(&self.packer)
    }

    pub fn light(&self) -> Option<&Light> {
        self.light.get()?.as_ref()
    }

    /// Has unfinished work reported again, for a new segment or a snapshot.
    pub fn repeat_pending(&self) {
        self.gpu.get().inspect(|gpu| gpu.repeat_pending());
        self.light().inspect(|light| light.repeat_pending());
    }

    pub fn note(&self, kind: NoteKind, count: u64, text: &str) {
        self.packer().events.note(kind, Interval::at(clock::now()), count, text);
    }

    /// Tells the user, on stderr and in the file, of a problem that loses no events.
    pub fn warn(&self, text: &str) {
        say(text);
        self.note(NoteKind::Remark, 0, text);
    }

    /// Tells the user, now and in the file, that events will be missing.
    pub fn warn_incomplete(&self, text: &str) {
        say(text);
        self.note(NoteKind::Incomplete, 0, text);
        lock(&self.warnings).push(text.into());
    }

    pub fn warnings(&self) -> Vec<String> {
        lock(&self.warnings).clone()
    }

    pub fn wake_writer(&self) {
        lock(&self.request).has_work = true;
        self.request_changed.notify_all();
    }

    /// For a thread that may be in a signal handler, and so must not wait. The next wake makes up for a missed one.
    /// Signals are blocked meanwhile, so that no handler can want the lock while this thread holds it.
    pub fn try_wake_writer(&self) {
        signals::deferring(|| {
            if let Ok(mut request) = self.request.try_lock() {
                request.has_work = true;
                drop(request);
                self.request_changed.notify_all();
            }
        });
    }

    /// Waits until all events so far are in the file. It times out on a stuck disk, as an exit does.
    pub fn wait_until_written(&self) {
        let (now, mut request) = (clock::now(), lock(&self.request));
        request.has_work = true;
        self.request_changed.notify_all();
        let is_waiting = |request: &mut WriterRequest| request.written_until < now && !process::is_over();
        drop(self.request_changed.wait_timeout_while(request, EXIT_TIMEOUT, is_waiting));
    }

    pub fn set_written_until(&self, until: i64) {
        lock(&self.request).written_until = until;
        self.request_changed.notify_all();
    }

    /// The writer's sleep. Returns the stage that it should reach.
    pub fn wait_for_work(&self, at_most: Duration) -> Stage {
        let waited = self.request_changed.wait_timeout_while(lock(&self.request), at_most, |request| !request.has_work);
        let (mut request, _) = waited.unwrap_or_else(PoisonError::into_inner);
        request.has_work = false;
        request.wanted
    }

    pub fn reach(&self, stage: Stage) {
        if stage == Stage::Closed {
            process::stop();
        }
        lock(&self.request).reached = stage;
        self.request_changed.notify_all();
    }

    pub fn advance_to(&self, stage: Stage) {
        // A child made by vfork shares our memory, but must not close the file.
        if self.pid != std::process::id() {
            return;
        }
        preserving_errno(|| {
            let mut request = lock(&self.request);
            let has_timed_out_before = request.reached < request.wanted;
            (request.wanted, request.has_work) = (stage.max(request.wanted), true);
            self.request_changed.notify_all();
            if !has_timed_out_before {
                drop(self.request_changed.wait_timeout_while(request, EXIT_TIMEOUT, |request| request.reached < stage));
            }
        });
    }
}

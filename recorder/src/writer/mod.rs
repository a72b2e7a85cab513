//! The thread that packs events and writes them, so that the program's threads never do.

mod dump;
pub mod maintenance;
pub mod segments;
mod snapshot;
mod stalls;

use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use cuflow_format::{Chunk, Encoder, Interval, NoteKind, Writer};
use cuflow_job::MappedFile;
use cuflow_job::folder::ControlCommand;
use cuflow_job::live::{ControlReply, Packer, slots_path};

use self::dump::Dumper;
use self::maintenance::Maintenance;
use self::segments::Segments;
use self::snapshot::Snapshotter;
pub use self::snapshot::snapshot_stamp;
use self::stalls::StallDetector;
use crate::control::{self, gate};
use crate::cupti::{Gpu, Worker};
use crate::os::clock::{self, Calibration};
use crate::os::isolation::{catch_panic, say};
use crate::session::{Session, Stage, process};

/// Bounds what a crash can lose of the GPU's records. Each round also costs a few chunk headers.
const PERIOD: Duration = Duration::from_millis(250);
/// The first round comes early, for a better tick rate than the start could measure.
const FIRST_PERIOD: Duration = Duration::from_millis(20);
const ANCHOR_PERIOD: Duration = Duration::from_secs(60);
/// How long the writer waits for a call into CUPTI before it carries on without the result.
const CUPTI_TIMEOUT: Duration = Duration::from_millis(500);
/// The same at the exit. It is shorter than the time that the exit waits for the writer.
const GPU_TIMEOUT_AT_EXIT: Duration = Duration::from_secs(3);
/// How soon the schedule is tried again while CUPTI is busy.
const RETRY: Duration = Duration::from_millis(10);
/// A call into CUPTI that has taken this long is worth a note.
const CUPTI_STUCK: Duration = Duration::from_secs(1);

pub struct WriterThread {
    session: &'static Session,
    path: PathBuf,
    file: Writer<MappedFile>,
    calibration: Calibration,
    last_anchor: Instant,
    segments: Option<Segments>,
    stalls: Option<StallDetector>,
    snapshotter: Snapshotter,
    /// The serial of the last control command that was replied to.
    acknowledged: u64,
    /// The last control command that was applied.
    applied: ControlCommand,
    /// The thread that starts and stops the recording. It is not the flusher, so that a stuck flush cannot hold it up.
    scheduler: Worker,
    has_noted_stuck_cupti: bool,
}

impl WriterThread {
    /// Writes what describes the process, so that the file can be read from its first event on.
    pub fn begin(
        session: &'static Session,
        path: PathBuf,
        file: MappedFile,
        calibration: Calibration,
        segments: Option<Segments>,
    ) -> io::Result<Self> {
        let mut writer = Self {
            session,
            path,
            file: Writer::new(file)?,
            calibration,
            last_anchor: Instant::now(),
            segments,
            stalls: StallDetector::new(&session.settings.snapshot_when),
            snapshotter: Snapshotter::default(),
            acknowledged: 0,
            applied: ControlCommand::default(),
            scheduler: Worker::default(),
            has_noted_stuck_cupti: false,
        };
        session.packer().events.push(clock::anchor());
        writer.write_waiting()?;
        Ok(writer)
    }

    pub fn run(mut self) {
        let (session, path) = (self.session, self.path.clone());
        catch_panic(|| {
            let outcome = match self.write_until_closed() {
                Ok(()) => self.close(),
                Err(error) => {
                    self.give_up(&error);
                    Err(error)
                }
            };
            if let Err(error) = outcome {
                say(&format!("stopped recording, since {} cannot be written: {error}", path.display()));
            }
            let _ = std::fs::remove_file(slots_path(&path));
            let is_running = session.wait_for_work(Duration::ZERO) == Stage::Running && !is_last_thread();
            if let Some(gpu) = session.gpu.get().filter(|_| is_running) {
                discard_until_exit(session, gpu);
            }
        });
        session.gpu.get().inspect(|gpu| gpu.flusher.shut_down());
        session.light().inspect(|light| light.shut_down());
        session.reach(Stage::Closed);
    }

    fn close(mut self) -> io::Result<()> {
        let session = self.session;
        if let Some(detected) = self.stalls.as_mut().and_then(StallDetector::check_at_exit) {
            self.snapshotter.request(session, detected);
        }
        let (mut packer, now) = (session.packer(), clock::now());
        packer.close(now);
        session.stretches.note(&mut packer.events, now);
        packer.events.push(clock::anchor());
        self.segments.as_ref().inspect(|segments| packer.events.push(segments.closing_row(now)));
        let chunks = packer.events.take_chunks(true);
        drop(packer);
        self.append(&chunks)?;
        let file = self.file.finish()?;
        self.segments.map(|segments| segments.close(session, &self.path, file)).transpose()?;
        self.snapshotter.finish(session);
        Ok(())
    }

    /// Leaves the file unfinished, with the cause if there is room for it.
    fn give_up(mut self, error: &io::Error) {
        process::stop();
        self.session.pool.invalidate();
        let mut final_note = Encoder::new(self.session.packer().events.source());
        let text = format!("recording stopped early, since the file could not be written: {error}");
        final_note.note(NoteKind::Incomplete, Interval::at(clock::now()), 0, &text);
        let _ = final_note.write_all(&mut self.file);
    }

    fn write_until_closed(&mut self) -> io::Result<()> {
        let session = self.session;
        let (mut next_round, mut steady_for) = (Instant::now() + FIRST_PERIOD, Duration::ZERO);
        let mut is_gpu_closed = false;
        // Prune at the start too, since a short-lived worker may never rotate.
        self.segments.iter_mut().for_each(|segments| segments.prune(&session.settings));
        let (mut maintenance, mut dumper) = (Maintenance::default(), Dumper::new(session, &self.path));
        loop {
            let mut wanted =
                session.wait_for_work(next_round.saturating_duration_since(Instant::now()).min(steady_for));
            let is_round = Instant::now() >= next_round && wanted == Stage::Running;
            if wanted == Stage::Running {
                steady_for = self.update_schedule(is_round.then(|| ControlCommand::read(&session.settings.folder)));
                maintenance.run(session, self.segments.as_mut());
            } else {
                steady_for = PERIOD;
            }
            let steady_from = Instant::now();
            if is_round {
                next_round = Instant::now() + PERIOD;
                if self.applied.serial != self.acknowledged {
                    session.repeat_pending();
                }
                session.gpu.get().inspect(|gpu| self.collect(gpu));
                session.light().inspect(|light| light.collect(session));
                if is_last_thread() {
                    wanted = Stage::Closed;
                }
            }
            if wanted > Stage::Running {
                next_round = Instant::now() + PERIOD;
                if let Some(gpu) = session.gpu.get().filter(|_| !std::mem::replace(&mut is_gpu_closed, true))
                    && gpu.flusher.run(GPU_TIMEOUT_AT_EXIT, || gpu.close(session)).is_none()
                {
                    gpu.abandon(session);
                }
                session.light().inspect(|light| light.close(session, GPU_TIMEOUT_AT_EXIT));
                session.reach(Stage::GpuClosed);
            }
            if self.last_anchor.elapsed() > ANCHOR_PERIOD {
                self.last_anchor = Instant::now();
                session.packer().events.push(clock::anchor());
            }
            let trigger = is_round.then(|| dumper.prepare(session, self.applied, &self.path)).flatten();
            let packed_until = clock::now();
            let has_caught_up = self.write_waiting()?;
            session.set_written_until(packed_until);
            if wanted == Stage::Closed {
                if !has_caught_up {
                    session.note(NoteKind::Incomplete, 0, "the process exited while its threads were still recording");
                }
                return Ok(());
            }
            if is_round {
                self.acknowledge(self.applied.serial);
            }
            trigger.into_iter().for_each(dump::Trigger::pull);
            if has_caught_up {
                self.check_stalls(packed_until);
            }
            steady_for = steady_for.saturating_sub(steady_from.elapsed());
        }
    }

    /// Returns the time until the schedule next changes.
    fn update_schedule(&mut self, command: Option<ControlCommand>) -> Duration {
        let session = self.session;
        let update_schedule = move || control::update_schedule(session, command);
        let steady_for = match session.gpu.get().is_some() || session.light().is_some() {
            true => self.scheduler.run(CUPTI_TIMEOUT, update_schedule),
            false => Some(update_schedule()),
        };
        // A command that neither starts nor stops, as for a snapshot, needs nothing of CUPTI.
        if let Some(command) =
            command.filter(|command| steady_for.is_some() || command.switches() == self.applied.switches())
        {
            self.applied = ControlCommand { serial: self.applied.serial.max(command.serial), ..command };
        }
        steady_for.unwrap_or(RETRY)
    }

    fn collect(&mut self, gpu: &'static Gpu) {
        let session = self.session;
        gpu.flusher.run(CUPTI_TIMEOUT, || gpu.collect(session));
        gpu.read_held_buffers(session);
        let is_stuck = gpu.flusher.busy_for().max(self.scheduler.busy_for()) > CUPTI_STUCK;
        if is_stuck && !std::mem::replace(&mut self.has_noted_stuck_cupti, true) {
            let text = "CUPTI did not answer for over a second. While it does not, recording cannot start, and work that has ended gets no times \
                and reads as unfinished, so the operation that is stuck may be a later one";
            session.note(NoteKind::Remark, 0, text);
        }
    }

    fn acknowledge(&mut self, serial: u64) {
        // NFS shows other hosts what was written through a mapping only once the file is opened for writing and closed.
        let publish = |path: &PathBuf| drop(std::fs::File::options().write(true).open(path));
        let is_new = std::mem::replace(&mut self.acknowledged, serial) != serial;
        is_new.then(|| publish(&self.path));
        self.session.pool.reply(ControlReply { serial, is_paused: !gate::is_open() });
        is_new.then(|| publish(&slots_path(&self.path)));
    }

    fn check_stalls(&mut self, packed_until: i64) {
        let (session, Some(stalls)) = (self.session, &mut self.stalls) else { return };
        let gpu = session.gpu.get().filter(|gpu| gpu.is_ours());
        let is_gpu_known = match session.light() {
            Some(light) => light.has_reported_all() && gpu.is_none_or(Gpu::has_reported_all),
            None => gpu.is_some_and(Gpu::has_reported_all),
        };
        let detected = stalls.check(&session.packer(), packed_until, is_gpu_known);
        if let Some(detected) = detected {
            self.snapshotter.request(session, detected);
        }
        self.snapshotter.take_if_due(session);
    }

    fn append(&mut self, chunks: &[Chunk]) -> io::Result<()> {
        self.session.pool.begin_writing();
        for chunk in chunks {
            self.file.append(chunk)?;
            self.segments.iter_mut().for_each(|segments| segments.on_chunk(chunk, &self.session.settings));
            self.stalls.iter_mut().for_each(|stalls| stalls.on_chunk(chunk));
        }
        Ok(())
    }

    /// True if it caught up.
    fn write_waiting(&mut self) -> io::Result<bool> {
        let session = self.session;
        // Other threads may keep recording while one exits, so catching up must have an end.
        for _ in 0..2 * session.pool.passes_to_empty() {
            let mut packer = session.packer();
            let pass = packer.pass(&session.pool, self.calibration.rate());
            let chunks = packer.events.take_chunks(true);
            session.gpu.get().inspect(|gpu| gpu.reset_backlog());
            drop(packer);

            self.append(&chunks)?;
            let is_behind = pass.is_behind;
            Packer::commit(pass, &session.pool, self.file.length());
            if let Some(segments) = self.segments.as_mut().filter(|segments| segments.is_due(self.file.length())) {
                segments.rotate(session, &self.path, &mut self.file)?;
                session.repeat_pending();
            }
            if !is_behind {
                return Ok(true);
            }
        }
        session.wake_writer();
        Ok(false)
    }
}

/// Runs after writing has failed. If CUPTI cannot be switched off, its buffers must still be emptied.
fn discard_until_exit(session: &'static Session, gpu: &'static Gpu) {
    let is_off = gpu.flusher.run(CUPTI_TIMEOUT, || gpu.give_up()) == Some(true);
    while session.wait_for_work(PERIOD) == Stage::Running && !is_last_thread() {
        gpu.flusher.run(CUPTI_TIMEOUT, || gpu.collect(session));
        session.packer().events.take_chunks(true);
        if is_off {
            break;
        }
    }
}

/// A program whose main thread has called `pthread_exit` ends with its last thread, which must not be one of ours.
fn is_last_thread() -> bool {
    let is_ours = |task: std::fs::DirEntry| {
        let read = |file| std::fs::read_to_string(task.path().join(file)).unwrap_or_default();
        read("comm").split_whitespace().next() == Some("cuflow") || read("status").contains("State:\tZ")
    };
    std::fs::read_to_string("/proc/self/status").is_ok_and(|status| status.contains("State:\tZ"))
        && std::fs::read_dir("/proc/self/task").is_ok_and(|tasks| tasks.flatten().all(is_ours))
}

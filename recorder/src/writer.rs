//! The thread that packs events and writes them, so that the program's threads never do.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use cuflow_format::live::{Packer, slots_path};
use cuflow_format::{Encoder, Interval, MappedFile, Note, NoteKind, Writer};

use crate::clock::{self, Calibration};
use crate::cupti::Gpu;
use crate::guest::say;
use crate::process;
use crate::session::{Session, Stage};

/// Bounds what a crash can lose of the GPU's records. Each round also costs a few chunk headers.
const PERIOD: Duration = Duration::from_millis(250);
/// The first round comes early, for a better tick rate than the start could measure.
const FIRST_PERIOD: Duration = Duration::from_millis(20);
const ANCHOR_PERIOD: Duration = Duration::from_secs(60);

pub struct Recording {
    session: &'static Session,
    path: PathBuf,
    file: Writer<MappedFile>,
    calibration: Calibration,
    last_anchor: Instant,
}

impl Recording {
    /// Writes what describes the process, so that the file can be read from its first event on.
    pub fn begin(
        session: &'static Session,
        path: PathBuf,
        file: MappedFile,
        calibration: Calibration,
    ) -> io::Result<Self> {
        let mut recording = Self { session, path, file: Writer::new(file)?, calibration, last_anchor: Instant::now() };
        session.packer().events.push(clock::anchor());
        recording.write_waiting()?;
        Ok(recording)
    }

    pub fn run(mut self) {
        let (session, path) = (self.session, self.path.clone());
        crate::guard(|| {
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
        session.reach(Stage::Closed);
    }

    fn close(mut self) -> io::Result<()> {
        let mut packer = self.session.packer();
        packer.close(clock::now());
        packer.events.push(clock::anchor());
        let chunks = packer.events.take_chunks(true);
        drop(packer);
        self.session.pool.begin_writing();
        chunks.iter().try_for_each(|chunk| self.file.append(chunk))?;
        self.file.finish().map(drop)
    }

    /// Leaves the file unfinished, with the cause if there is room for it.
    fn give_up(mut self, error: &io::Error) {
        process::stop();
        let mut last_words = Encoder::new(self.session.packer().events.source());
        let text = format!("recording stopped early, since the file could not be written: {error}");
        let time = Interval::at(clock::now());
        last_words.push_with(|notes| Note { kind: NoteKind::Incomplete, time, count: 0, text: notes.text(text) });
        let _ = last_words.write_all(&mut self.file);
    }

    fn write_until_closed(&mut self) -> io::Result<()> {
        let session = self.session;
        let mut next_round = Instant::now() + FIRST_PERIOD;
        loop {
            let mut wanted = session.wait_for_work(next_round.saturating_duration_since(Instant::now()));
            if Instant::now() >= next_round && wanted == Stage::Running {
                next_round = Instant::now() + PERIOD;
                session.gpu.get().inspect(|gpu| gpu.collect(session));
                if is_last_thread() {
                    wanted = Stage::Closed;
                }
            }
            if wanted > Stage::Running {
                next_round = Instant::now() + PERIOD;
                session.gpu.get().inspect(|gpu| gpu.close(session));
                session.reach(Stage::GpuClosed);
            }
            if self.last_anchor.elapsed() > ANCHOR_PERIOD {
                self.last_anchor = Instant::now();
                session.packer().events.push(clock::anchor());
            }
            let has_caught_up = self.write_waiting()?;
            if wanted == Stage::Closed {
                if !has_caught_up {
                    session.note(NoteKind::Incomplete, 0, "the process exited while its threads were still recording");
                }
                return Ok(());
            }
        }
    }

    /// True if it caught up.
    fn write_waiting(&mut self) -> io::Result<bool> {
        let session = self.session;
        // Other threads may keep recording while one exits, so catching up must have an end.
        for _ in 0..2 * session.pool.passes_to_empty() {
            let mut packer = session.packer();
            let pass = packer.pass(&session.pool, self.calibration.rate());
            let chunks = packer.events.take_chunks(true);
            session.gpu.get().inspect(|gpu| gpu.forget_backlog());
            drop(packer);

            session.pool.begin_writing();
            chunks.iter().try_for_each(|chunk| self.file.append(chunk))?;
            let is_behind = pass.is_behind;
            Packer::commit(pass, &session.pool, self.file.length());
            if !is_behind {
                return Ok(true);
            }
        }
        session.wake_writer();
        Ok(false)
    }
}

/// After the file has failed. A CUPTI that cannot be switched off must still be emptied.
fn discard_until_exit(session: &Session, gpu: &Gpu) {
    let is_off = gpu.step_aside();
    while session.wait_for_work(PERIOD) == Stage::Running && !is_last_thread() {
        gpu.collect(session);
        session.packer().events.take_chunks(true);
        if is_off {
            break;
        }
    }
}

/// A program whose main thread has called `pthread_exit` ends with its last thread, which must not be ours.
fn is_last_thread() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.contains("State:\tZ") && status.contains("Threads:\t2\n")
}

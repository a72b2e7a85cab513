//! Saves the job's recent past when this process has seen a stall.

use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant, SystemTime};

use cuflow_format::NoteKind;
use cuflow_job::folder::{ControlCommand, Order, Snapshots};

use super::stalls::DetectedStall;
use crate::os::clock;
use crate::os::isolation::{self, say};
use crate::session::Session;

/// How long after a stall every rank has written its events up to that moment.
const SETTLE_TIME: Duration = Duration::from_millis(750);

/// For the name of a snapshot: UTC, in an order that sorts, with no colon.
pub fn snapshot_stamp() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace([':', '-'], "")
}

#[derive(Default)]
pub struct Snapshotter {
    last_detected: Option<Instant>,
    waiting: Option<DetectedStall>,
    /// Disconnects when the thread that is taking a snapshot has ended.
    taking: Option<Receiver<()>>,
}

impl Snapshotter {
    pub fn request(&mut self, session: &Session, detected: DetectedStall) {
        let has_cooled_down =
            self.last_detected.is_none_or(|last| last.elapsed() >= session.settings.cooldown.duration());
        if has_cooled_down && self.waiting.is_none() {
            // This makes the other ranks flush their events, and report their unfinished GPU work again.
            _ = ControlCommand::send(&session.settings.folder, Order::Flush);
            session.note(NoteKind::Remark, 0, &detected.description);
            (self.last_detected, self.waiting) = (Some(Instant::now()), Some(detected));
        }
    }

    /// Takes the snapshot on a new thread, since reading many ranks' files must not hold up the writer.
    pub fn take_if_due(&mut self, session: &'static Session) {
        self.taking.take_if(|taking| taking.try_recv() == Err(TryRecvError::Disconnected));
        let is_due = self.taking.is_none() && self.last_detected.is_some_and(|last| last.elapsed() >= SETTLE_TIME);
        if let Some(detected) = self.waiting.take_if(|_| is_due) {
            let (running, taking) = channel();
            let spawned = isolation::spawn(c"cuflow snapshot", move || {
                take(session, &detected);
                drop(running);
            });
            self.taking =
                spawned.inspect_err(|error| say(&format!("cannot take a snapshot: {error}"))).ok().map(|()| taking);
        }
    }

    /// Call once the recording has been closed.
    pub fn finish(self, session: &Session) {
        _ = self.taking.map(|taking| taking.recv());
        self.waiting.inspect(|detected| take(session, detected));
    }
}

fn take(session: &Session, DetectedStall { start, description }: &DetectedStall) {
    let (settings, now) = (&session.settings, clock::anchor());
    let since = now.wall - (now.time - start) - settings.snapshot_last.nanoseconds;
    match Snapshots::of(&settings.folder).take(&snapshot_stamp(), since, settings.cooldown.duration()) {
        Ok(Some(path)) => say(&format!("{description}; the recent past is in {}*", path.display())),
        Ok(None) => {}
        Err(error) => {
            say(&format!("{description}, but no snapshot could be taken in {}: {error}", settings.folder.display()))
        }
    }
}

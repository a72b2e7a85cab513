//! Starts and stops the recording: by the clock, on a command from `cuflow ctl`, or when the program asks.

pub mod gate;
pub mod requests;
mod schedule;
mod stretches;

use std::sync::OnceLock;
use std::time::Duration;

use cuflow_format::Encoder;
use cuflow_job::folder::ControlCommand;
use cuflow_job::settings::{Settings, Time};

use self::schedule::Schedule;
pub use self::stretches::Stretches;
use crate::os::clock;
use crate::os::isolation::{lock, preserving_errno};
use crate::session::{Session, process};
use crate::{cupti, nvml};

/// How long CUPTI stays attached after the program stops the recording. The program often starts it again at once, and
/// attaching takes longer than many ranges last.
const LINGER: Time = Time::seconds(1);
pub const AT_ONCE: Time = Time::seconds(0);

pub struct Control {
    schedule: Schedule,
    /// The serial of the last start or stop that was applied.
    switch_serial: u64,
    /// Likewise of the last request for detail.
    detail_serial: u64,
    /// With `--light`, attaching CUPTI is tried only once.
    has_tried_cupti: bool,
    /// How many ranges that `--capture` names are open.
    open_captures: u32,
}

impl Control {
    /// Sets the gate for the process's first event.
    pub fn begin(settings: &Settings, events: &mut Encoder) -> (Self, Stretches) {
        let now = clock::anchor();
        // A forked child keeps its parent's times.
        static DELAY_END: OnceLock<i64> = OnceLock::new();
        let delay_left = |delay: Time| (delay.nanoseconds - clock::age_of_process()).max(0);
        let schedule =
            Schedule::new(settings, *DELAY_END.get_or_init(|| now.time + settings.delay.map_or(0, delay_left)));
        let command = ControlCommand::read(&settings.folder);
        let (switch_serial, detail_serial) = (settings.stale_command, command.detail_serial);
        let mut control = Self { schedule, switch_serial, detail_serial, has_tried_cupti: false, open_captures: 0 };
        control.apply_command(command, now.time);
        gate::set(control.schedule.is_on(now));
        gate::DETAIL.set(gate::is_open() && !settings.is_light);
        let stretches = Stretches::new();
        stretches.gap.set(!gate::is_open(), events, now.time);
        (control, stretches)
    }

    fn apply_command(&mut self, command: ControlCommand, now: i64) {
        if command.switch_serial != 0
            && command.switch_serial != std::mem::replace(&mut self.switch_serial, command.switch_serial)
        {
            self.schedule.command(command.is_start, now);
        }
        if command.detail_serial > self.detail_serial {
            self.detail_serial = command.detail_serial;
            self.schedule.ask_for_detail(command.detail_nanoseconds, now);
        }
    }

    /// Attaches CUPTI or lets it go, and sets its gate.
    fn set_detail(&mut self, session: &'static Session, mut is_wanted: bool, linger: Time) {
        if session.settings.is_light {
            if is_wanted && session.light().is_some() && !std::mem::replace(&mut self.has_tried_cupti, true) {
                attach_to_light(session);
            }
            is_wanted &= session.gpu.get().is_some_and(cupti::Gpu::is_ours);
        }
        if is_wanted != gate::DETAIL.is_open() {
            session.gpu.get().inspect(|gpu| if is_wanted { gpu.resume(session) } else { gpu.pause(session, linger) });
            let before = clock::now();
            gate::DETAIL.set(is_wanted);
            if let Some(light) = session.light() {
                light.forget_what_cupti_was_told();
                let time = if is_wanted { clock::now() } else { before };
                session.stretches.detail.set(is_wanted, &mut session.packer().events, time);
            }
        }
        self.schedule.detail_begins(clock::now());
    }

    fn follow_schedule(&mut self, session: &'static Session, linger: Time) {
        let now = clock::anchor();
        let is_on = self.schedule.is_on(now);
        self.set_detail(session, is_on && (!session.settings.is_light || self.schedule.wants_detail(now)), linger);
        if is_on == gate::is_open() {
            return;
        }
        // So that no sample reaches into the gap.
        session.pool.set_sampling(false);
        let now = clock::now();
        gate::set(is_on);
        session.pool.set_sampling(is_on);
        session.stretches.gap.set(!is_on, &mut session.packer().events, now);
    }
}

/// CUPTI is attached as CUDA starts even in a gap, to learn at once whether it works, and what the GPUs are.
pub fn cuda_starts(session: &'static Session) {
    if session.settings.is_light {
        return crate::light::check_preload(session);
    }
    let _control = lock(&session.control);
    let was_attached = session.gpu.get().is_some();
    cupti::attach(session);
    if session.settings.has_gpu_counters && !was_attached && session.gpu.get().is_some() {
        nvml::start(session);
    }
    cupti::inspect::load_if_asked(session);
    session.gpu.get().filter(|_| !gate::is_open()).inspect(|gpu| gpu.pause(session, AT_ONCE));
}

/// CUPTI begins in a gap, which the calls that are under way belong to.
fn attach_to_light(session: &'static Session) {
    cupti::attach(session);
    if session.gpu.get().is_some_and(cupti::Gpu::is_ours) {
        session.warn(cuflow_job::settings::AFTER_DETAIL);
        std::thread::sleep(cupti::SETTLE_TIME);
    }
}

/// Attaches CUPTI again while recording stays off. Call with the control lock held.
pub fn attach_in_gap(session: &Session, gpu: &cupti::Gpu, linger: Time) {
    gpu.resume(session);
    gpu.pause(session, linger);
}

/// The capture of a graph begins or ends. Its nodes are recorded even in a gap, for the replays of later windows.
pub fn graph_capture(begins: bool) {
    preserving_errno(|| {
        let session = process::current().filter(|session| !session.settings.is_light)?;
        let (_control, gpu) = (lock(&session.control), session.gpu.get()?);
        gpu.count_capture(begins);
        if !gate::DETAIL.is_open() {
            // A server captures many graphs in a row.
            attach_in_gap(session, gpu, LINGER);
        }
        Some(())
    });
}

/// Applies pending commands and the schedule, for the writer. Returns the time until the schedule next changes.
pub fn update_schedule(session: &'static Session, command: Option<ControlCommand>) -> Duration {
    requests::apply_pending();
    let mut control = lock(&session.control);
    command.into_iter().for_each(|command| control.apply_command(command, clock::now()));
    // Measured first, so that a change that falls while CUPTI attaches is not missed.
    let before = clock::anchor();
    let due = before.time.saturating_add(control.schedule.steady_for(before));
    control.follow_schedule(session, AT_ONCE);
    Duration::from_nanos(due.saturating_sub(clock::now()).max(0) as u64)
}

/// The program starts or stops its own recording. It is in effect when this returns.
pub fn request(on: bool) {
    apply_request(|_| Some(on));
}

/// A range that `--capture` names begins or ends. Several may be open, on any threads.
pub fn capture_range(begins: bool) {
    apply_request(|control| {
        let before = control.open_captures;
        control.open_captures = if begins { before + 1 } else { before.saturating_sub(1) };
        (before.min(control.open_captures) == 0).then_some(begins)
    });
}

fn apply_request(decide: impl FnOnce(&mut Control) -> Option<bool>) {
    preserving_errno(|| {
        let session = process::start()?;
        let mut control = lock(&session.control);
        let on = decide(&mut control)?;
        control.schedule.request(on, clock::now());
        control.follow_schedule(session, LINGER);
        // The writer must learn when the duration ends.
        session.settings.duration.inspect(|_| session.wake_writer())
    });
}

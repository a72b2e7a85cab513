//! One call of an MPI function: its range, and the ends of the arrows of its messages.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cuflow_format::{Correlation, Flow, FlowStep, Text};
use cuflow_job::live::{MpiCall, Partners, RowWords};

use super::functions::{Completes, Function, Kind, Message, PROBED, USUAL};
use super::library::{Library, Status, Word};
use super::tables::{Communicator, Envelope, Request, Tables};
use super::{Locked, Mpi, tables};
use crate::control::gate;
use crate::{nvtx, thread};

/// The position of the request that a call makes.
const NEW_REQUEST: usize = 6;

/// What a thread keeps from a call's beginning to its end.
#[derive(Default)]
pub struct Scratch {
    thread: i64,
    envelope: Option<Envelope>,
    /// Each with its index in the program's array, and its handle, which MPI overwrites.
    requests: Vec<(usize, Word, Request)>,
    /// They stand in for those that the program ignores, since only a status says what a wildcard matched.
    statuses: Vec<Status>,
    /// A test gets a range only once it has completed something.
    is_open: bool,
}

impl Scratch {
    pub fn of_thread(thread: i64) -> Self {
        Self { thread, ..Self::default() }
    }
}

pub struct Call<'a> {
    pub mpi: &'a Mpi,
    pub library: &'a Library,
    pub function: &'a Function,
    pub arguments: &'a mut [Word; 12],
    pub scratch: &'a mut Scratch,
    /// When the call began or ended. Its arrows share that reading of the clock.
    pub ticks: u64,
}

fn pair(send: Option<&Envelope>, receive: Option<&Envelope>, bytes: Option<u64>) -> MpiCall {
    let (peer, first) = (|it: &Envelope| it.peer, send.or(receive));
    let tag = first.and_then(|it| it.tag.try_into().ok());
    let partners = Partners::Pair { destination: send.and_then(peer), source: receive.and_then(peer), tag };
    MpiCall { communicator: first.map_or(0, |it| it.communicator), bytes, partners }
}

impl Call<'_> {
    fn int(&self, position: usize) -> c_int {
        self.arguments[position] as c_int
    }

    /// The `index`th of the `int`s that an argument points to. Call it only once MPI has written them.
    fn result(&self, position: usize, index: usize) -> c_int {
        // SAFETY: the call has succeeded, so the pointer is good.
        unsafe { *(self.arguments[position] as *const c_int).add(index) }
    }

    /// The handles that an argument points to.
    fn handles(&self, position: usize, count: c_int) -> impl Iterator<Item = Word> {
        let (array, library) = (self.arguments[position], self.library);
        // SAFETY: the program says that there are so many.
        (0..if array == 0 { 0 } else { count.max(0) as usize })
            .map(move |index| unsafe { library.handle_at(array, index) })
    }

    fn bytes(&self, [count, data_type]: [usize; 2]) -> Option<u64> {
        let count = if self.function.is_large { self.arguments[count] as i64 } else { self.int(count).into() };
        self.library.bytes(count, self.arguments[data_type])
    }

    #[inline]
    fn communicator<'t>(&self, tables: &'t mut Tables, position: usize) -> Option<&'t Arc<Communicator>> {
        let (library, handle) = (self.library, self.library.handle(self.arguments[position]));
        tables.communicator(handle, || Some((library.members(handle)?, library.members(library.world)?.own.len())))
    }

    #[inline]
    fn envelope(&self, communicator: &Arc<Communicator>, message: Message, is_send: bool) -> Envelope {
        Envelope::new(communicator, is_send, [self.int(message.peer), self.int(message.tag)], self.library.any_source())
    }

    #[inline]
    fn open(&mut self, call: MpiCall) {
        if !std::mem::replace(&mut self.scratch.is_open, true) {
            nvtx::push_mpi(self.mpi.domain, &self.function.name, call, self.ticks);
        }
    }

    #[inline(always)]
    fn arrow(&self, id: Option<u64>, step: FlowStep) {
        if let Some(id) = id.filter(|_| gate::is_open()) {
            let (id, track, name) = (Some(Correlation(id)), self.scratch.thread, Text::SENT);
            let flow = Flow { id, track, name, category: name, step, crosses: true, ..Flow::default() };
            thread::write(RowWords::of(&flow).slot(self.ticks, cuflow_meaning::mpi::MESSAGE.as_bytes()));
        }
    }

    /// Its status is the `index`th at `position`. `tables` are unlocked before anything is written.
    #[inline(always)]
    fn received(&mut self, mut tables: Locked, mut envelope: Envelope, position: usize, index: usize) {
        if let Some(communicator) = envelope.wildcard.take() {
            // SAFETY: the call has written that status, to the program's array or to ours.
            let [peer, tag] = unsafe { self.library.status_at(self.arguments[position], index) };
            (envelope.peer, envelope.tag) = (communicator.peer(peer), tag);
        }
        let id = tables.next_message(&envelope);
        drop(tables);
        self.open(pair(None, Some(&envelope), None));
        self.arrow(id, FlowStep::End);
    }

    fn keep_statuses(&mut self, position: usize, count: c_int) {
        if self.library.ignores_status(self.arguments[position]) {
            self.scratch.statuses.resize(count.max(1) as usize, Status::default());
            self.arguments[position] = self.scratch.statuses.as_mut_ptr().expose_provenance();
        }
    }

    /// The positions of a wait's requests and statuses, and how many requests there are.
    fn layout(&self, completes: Completes, is_test: bool) -> (usize, usize, c_int) {
        match completes {
            Completes::One => (0, 1 + usize::from(is_test), 1),
            Completes::All => (1, 2 + usize::from(is_test), self.int(0)),
            Completes::Any => (1, 3 + usize::from(is_test), self.int(0)),
            Completes::Some => (1, 4, self.int(0)),
        }
    }

    pub fn begin(mut self) {
        if self.describe().is_none() {
            self.open(MpiCall::default());
        }
    }

    fn describe(&mut self) -> Option<()> {
        match self.function.kind {
            Kind::Plain => return None,
            Kind::Transfer { send, receive, communicator, status, flag } => {
                let bytes = send.or(receive)?.data.and_then(|data| self.bytes(data));
                let mut tables = tables();
                let communicator = self.communicator(&mut tables, communicator)?;
                let send = send.map(|message| self.envelope(communicator, message, true));
                let receive = receive.map(|message| self.envelope(communicator, message, false));
                let id = send.as_ref().and_then(|envelope| tables.next_message(envelope));
                drop(tables);
                if flag.is_none() {
                    self.open(pair(send.as_ref(), receive.as_ref(), bytes));
                }
                self.arrow(id, FlowStep::Start);
                if receive.as_ref().is_some_and(|envelope| envelope.wildcard.is_some()) {
                    self.keep_statuses(status, 1);
                }
                self.scratch.envelope = receive;
            }
            Kind::Probe => {
                let envelope = self.envelope(self.communicator(&mut tables(), 2)?, PROBED, false);
                self.open(pair(None, Some(&envelope), None));
            }
            Kind::Post { is_send, is_persistent } => {
                let (bytes, mut tables) = (self.bytes(USUAL.data?).filter(|_| !is_persistent), tables());
                let envelope = self.envelope(self.communicator(&mut tables, 5)?, USUAL, is_send);
                let id = (is_send && !is_persistent).then(|| tables.next_message(&envelope)).flatten();
                drop(tables);
                self.open(pair(is_send.then_some(&envelope), (!is_send).then_some(&envelope), bytes));
                self.arrow(id, FlowStep::Start);
                self.scratch.envelope = Some(envelope);
            }
            Kind::Start { is_many } => {
                self.open(MpiCall::default());
                for handle in self.handles(is_many.into(), if is_many { self.int(0) } else { 1 }) {
                    let started = tables().request(handle).map(|request| {
                        request.is_active = true;
                        request.envelope.clone()
                    });
                    let id = started.filter(|it| it.is_send).and_then(|envelope| tables().next_message(&envelope));
                    self.arrow(id, FlowStep::Start);
                }
            }
            Kind::Wait { completes, is_test } => self.begin_wait(completes, is_test),
            Kind::Cancel | Kind::FreeRequest | Kind::FreeCommunicator => {
                let (handle, mut tables) = (self.handles(0, 1).next()?, tables());
                match self.function.kind {
                    Kind::Cancel => tables.request(handle)?.is_active = false,
                    Kind::FreeRequest => tables.free_request(handle),
                    _ => tables.free_communicator(handle),
                }
                return None;
            }
            Kind::Collective { communicator, data, root } => {
                let mut tables = tables();
                let communicator = self.communicator(&mut tables, communicator)?;
                let members = &communicator.members;
                let data = root.filter(|(root, _)| self.int(*root) == members.own_rank).map(|it| it.1).or(data);
                // Between two groups, some ranks' counts and types mean nothing.
                let bytes = data.filter(|_| members.remote.is_none()).and_then(|data| self.bytes(data));
                let ranks = (members.own.len() + members.remote.as_ref().map_or(0, Vec::len)) as u32;
                let partners = Partners::All { ranks, sequence: communicator.collectives.fetch_add(1, Relaxed) + 1 };
                let call = MpiCall { communicator: communicator.id, bytes, partners };
                drop(tables);
                self.open(call);
            }
        }
        Some(())
    }

    fn begin_wait(&mut self, completes: Completes, is_test: bool) {
        let ((array, statuses, count), mut requests) =
            (self.layout(completes, is_test), std::mem::take(&mut self.scratch.requests));
        let mut tables = tables();
        let known = |(index, handle)| Some((index, handle, tables.request(handle)?.clone()));
        requests.extend(self.handles(array, count).enumerate().filter_map(known));
        drop(tables);
        let active = || requests.iter().filter(|it| it.2.is_active).map(|it| &it.2.envelope);
        if active().any(|envelope| envelope.wildcard.is_some()) {
            self.keep_statuses(statuses, count);
        }
        if !is_test {
            // A wait names a peer only if it has no other.
            let only = |is_send| {
                let mut all = active().filter(|it| it.is_send == is_send);
                all.next().filter(|first| all.all(|other| first.peer == other.peer))
            };
            self.open(pair(only(true), only(false), None));
        }
        self.scratch.requests = requests;
    }

    pub fn end(mut self, has_succeeded: bool) {
        match (self.function.kind, self.scratch.envelope.take()) {
            _ if !has_succeeded => {}
            (Kind::Transfer { status, flag, .. }, Some(envelope))
                if flag.is_none_or(|flag| self.result(flag, 0) != 0) =>
            {
                self.received(tables(), envelope, status, 0);
            }
            (Kind::Post { is_persistent, .. }, Some(envelope)) => {
                if let Some(handle) = self.handles(NEW_REQUEST, 1).next() {
                    tables().add_request(handle, envelope, is_persistent);
                }
            }
            (Kind::Wait { completes, is_test }, _) => self.end_wait(completes, is_test),
            _ => {}
        }
        self.scratch.requests.clear();
        if std::mem::take(&mut self.scratch.is_open) {
            nvtx::pop_as(self.mpi.domain, &[], self.ticks);
        }
    }

    fn end_wait(&mut self, completes: Completes, is_test: bool) {
        let (statuses, mut requests) = (self.layout(completes, is_test).1, std::mem::take(&mut self.scratch.requests));
        let count = match completes {
            Completes::Some => self.result(2, 0).max(0) as usize,
            _ if is_test && self.result(statuses - 1, 0) == 0 => 0,
            Completes::Any => 1,
            _ => requests.len(),
        };
        for turn in 0..count {
            let by_index = |index: c_int| requests.binary_search_by_key(&(index as usize), |it| it.0).ok();
            let (at, status) = match completes {
                Completes::Any => (by_index(self.result(2, 0)), 0),
                Completes::Some => (by_index(self.result(3, turn)), turn),
                _ => (Some(turn), requests[turn].0),
            };
            let Some((_, handle, request)) = at.map(|at| &requests[at]) else { continue };
            let mut tables = tables();
            tables.complete(*handle, request.serial);
            if request.is_active && !request.envelope.is_send {
                self.received(tables, request.envelope.clone(), statuses, status);
            }
        }
        requests.clear();
        self.scratch.requests = requests;
    }
}

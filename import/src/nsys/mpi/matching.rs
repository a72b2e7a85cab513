//! Numbers each process's collectives and messages, so that they can be matched with those of the others.

use std::collections::BTreeMap;

use cuflow_format::{Correlation, Flow, FlowStep, Interval, Number, Role, Span, Value};
use cuflow_meaning::mpi;
use foldhash::{HashMap, HashSet};

use super::{COMMUNICATORS, Call, Envelope};
use crate::Cause;
use crate::nsys::{GlobalId, Importer};
use crate::spool::mix;

#[rustfmt::skip]
const COLUMNS: [&str; 9] = [
    "rank", "globalPid", "commHandle", "timestamp", "parentHandle", "localRank", "size", "groupRoot", "groupRootUid",
];
const WORLD: u32 = 0;

#[derive(Clone, Copy)]
struct Communicator {
    /// The same on all of its ranks.
    id: u32,
    own_rank: u32,
    size: u32,
}

#[derive(Default)]
struct Communicators {
    /// By process, handle and time of making, since a handle is used again.
    made: BTreeMap<(GlobalId, u64, i64), Communicator>,
    /// The rank in the world of each member whose process is in this file.
    members: HashMap<(u32, u32), u32>,
}

/// One end of a message.
#[derive(Clone, Copy)]
struct End {
    communicator: Communicator,
    envelope: Envelope,
    is_send: bool,
}

/// What one process has done so far.
#[derive(Default)]
struct Counts {
    /// Counts mean the same on all ranks only if they run from `MPI_Init`.
    is_whole: bool,
    collectives: HashMap<u32, u64>,
    messages: HashMap<(u32, Envelope, bool), u64>,
    /// Nsight Systems does not say what these matched, so later receives that they could have taken have no number.
    wildcards: HashSet<(u32, Envelope)>,
    /// With whether each is persistent, and whether it is active.
    requests: HashMap<u64, (End, bool, bool)>,
}

impl Importer<'_> {
    pub(in crate::nsys) fn write_mpi(&mut self) -> Result<(), Cause> {
        let (communicators, mut calls) = (self.communicators()?, std::mem::take(&mut self.mpi_calls));
        calls.sort_by_key(|call| (call.thread.process(), call.time.start));
        for calls in calls.chunk_by(|a, b| a.thread.process() == b.thread.process()) {
            let mut counts = Counts::default();
            calls.iter().try_for_each(|call| self.write_call(call, &communicators, &mut counts))?;
        }
        Ok(())
    }

    fn communicators(&self) -> Result<Communicators, Cause> {
        let (ranks, mut all) = (self.mpi_ranks()?, Communicators::default());
        let processes = HashMap::from_iter(ranks.iter().map(|(&process, &rank)| (rank, process)));
        self.tables.each(COMMUNICATORS, &COLUMNS, |row| {
            let process = row.optional(0).and_then(|rank| processes.get(&rank).copied()).unwrap_or(row.global_id(1));
            let (own_rank, size, rank) = (row.get(5), row.get(6), ranks.get(&process).copied());
            let id = match (row.get::<i64>(4), row.optional::<u32>(7)) {
                (0, _) if size > 1 || ranks.len() == 1 => WORLD,
                (_, root) => (mix(mix(1, root.or(rank).unwrap_or(0).into()), row.get::<u32>(8).into()) as u32).max(1),
            };
            all.made
                .insert((process, row.get::<i64>(2).cast_unsigned(), row.get(3)), Communicator { id, own_rank, size });
            all.members.extend(rank.map(|rank| ((id, own_rank), rank)));
            Ok(())
        })?;
        Ok(all)
    }

    fn write_call(&mut self, call: &Call, communicators: &Communicators, counts: &mut Counts) -> Result<(), Cause> {
        let Call { thread, time, ref details, .. } = *call;
        let name = &*String::from_utf8_lossy(&call.name);
        counts.is_whole |= name.starts_with("MPI_Init") && !self.has_too_many_mpi_calls;
        let communicator = details.communicator.and_then(|handle| {
            let made =
                communicators.made.range((thread.process(), handle, i64::MIN)..=(thread.process(), handle, time.end));
            made.map(|(_, communicator)| *communicator).next_back()
        });
        let end = |envelope: Option<Envelope>, is_send| {
            Some(End { communicator: communicator?, envelope: envelope?, is_send })
        };
        let ends = counts.ends(name, [end(details.send, true), end(details.receive, false)], &details.requests);
        let arrows = Vec::from_iter(ends.into_iter().filter_map(|end| Some((counts.message(end)?, end.is_send))));

        let collective = communicator.filter(|_| details.is_collective && counts.is_whole);
        let sequence =
            collective.map(|it| *counts.collectives.entry(it.id).and_modify(|count| *count += 1).or_insert(1));
        let peer = |envelope: Option<Envelope>| match (communicator?.id, envelope?.peer?) {
            (WORLD, peer) => Some(peer.into()),
            member => communicators.members.get(&member).map(|&rank| rank.into()),
        };
        let bytes = match details.is_collective {
            true => details.collective_bytes(name, communicator.map_or(0, |it| it.size.into())),
            false => details.bytes,
        };
        let numbers = [
            ("sequence", sequence),
            (mpi::RANKS, collective.map(|it| it.size.into())),
            (mpi::DESTINATION, peer(details.send)),
            (mpi::SOURCE, peer(details.receive)),
            (mpi::TAG, details.send.or(details.receive).and_then(|it| it.tag).map(u64::from)),
            (mpi::BYTES, bytes),
            ("size", details.bytes.filter(|&bytes| details.is_collective && bytes > 0)),
            ("rootRank", details.root),
        ];
        let process_index = self.process_index(thread, false)?;
        let (encoder, track) = (self.encoder(process_index)?, thread.tid());
        encoder.push_with(|spans| {
            let title = |it: Communicator| if it.id == WORLD { mpi::WORLD.into() } else { format!("{:#010x}", it.id) };
            for (key, text) in
                [("collective", collective.map(|_| name.into())), ("communicator", communicator.map(title))]
            {
                let text = text.map(|text: String| Value::Text(spans.text(text)));
                text.into_iter().for_each(|text| spans.arg(key, text));
            }
            for (key, number) in numbers {
                number.into_iter().for_each(|number| spans.arg(key, Value::Number(Number::Uint(number))));
            }
            let (args, name, category) = (spans.take_args(), spans.text(name), spans.text("mpi"));
            Span { time, track, args, name, category, role: Role::Other, ..Span::default() }
        });
        for (id, is_send) in arrows {
            // A moment within the call, which the next one may touch.
            let (at, step) =
                if is_send { (time.start, FlowStep::Start) } else { ((time.end - 1).max(time.start), FlowStep::End) };
            encoder.push_with(|flows| {
                let (time, id, name) = (Interval::at(at), Some(Correlation(id)), flows.text(mpi::MESSAGE));
                Flow { time, id, track, name, category: name, step, crosses: true, ..Flow::default() }
            });
        }
        Ok(())
    }
}

impl Counts {
    /// The messages that a call sends, or finishes receiving.
    fn ends(&mut self, name: &str, own: [Option<End>; 2], requests: &[u64]) -> Vec<End> {
        let (mut ends, is_start) = (Vec::from_iter(own.into_iter().flatten()), name.starts_with("MPI_Start"));
        match (ends.first(), requests) {
            _ if name.ends_with("_Probe") || name.ends_with("_Iprobe") => ends.clear(),
            (Some(&end), &[request]) => {
                let is_persistent = name.ends_with("_init");
                self.requests.insert(request, (end, is_persistent, !is_persistent));
                ends.retain(|end| end.is_send && !is_persistent);
            }
            _ => {
                for request in requests {
                    let Some((end, is_persistent, is_active)) = self.requests.get_mut(request) else { continue };
                    ends.extend((if is_start { end.is_send } else { !end.is_send && *is_active }).then_some(*end));
                    *is_active = is_start;
                    if !*is_persistent {
                        self.requests.remove(request);
                    }
                }
            }
        }
        ends
    }

    /// The id of the next message with this envelope. Messages between two ranks with one tag never overtake.
    fn message(&mut self, End { communicator, envelope, is_send }: End) -> Option<u64> {
        let Envelope { peer: Some(peer), tag: Some(tag) } = envelope else {
            self.wildcards.extend((!is_send).then_some((communicator.id, envelope)));
            return None;
        };
        let wildcards = [(None, None), (None, Some(tag)), (Some(peer), None)].map(|(peer, tag)| Envelope { peer, tag });
        let is_uncertain = !is_send && wildcards.iter().any(|&it| self.wildcards.contains(&(communicator.id, it)));
        let count = self.messages.entry((communicator.id, envelope, is_send)).or_default();
        *count += 1;
        let (from, to) = if is_send { (communicator.own_rank, peer) } else { (peer, communicator.own_rank) };
        let channel = [communicator.id, tag, from, to].into_iter().map(u64::from).fold(1, mix);
        (self.is_whole && !is_uncertain).then_some((channel >> 2) + *count)
    }
}

//! MPI's calls, from an export's tables or a report's payloads, with the arguments and arrows that `--mpi` gives them.

mod matching;

use std::rc::Rc;

use cuflow_format::{Interval, NoteKind};
use cuflow_meaning::mpi::only_receives;
use serde_json::Value;

use super::{GlobalId, Importer, Row};
use crate::Cause;

pub(super) const COMMUNICATORS: &str = "MPI_COMMUNICATORS";
/// Numbering needs all calls in order of time.
const MAX_HELD_CALLS: usize = 2_000_000;
const MESSAGES: &str = "MPI_P2P_EVENTS";
const COLLECTIVES: &str = "MPI_COLLECTIVES_EVENTS";
const TABLES: [&str; 4] = [MESSAGES, "MPI_START_WAIT_EVENTS", COLLECTIVES, "MPI_OTHER_EVENTS"];
const COLUMNS: [&str; 11] = [
    "start",
    "end",
    "globalTid",
    "textId",
    "commHandle",
    "tag",
    "remoteRank",
    "size",
    "requestHandle",
    "recvSize",
    "rootRank",
];

pub(super) struct Call {
    thread: GlobalId,
    time: Interval,
    name: Rc<[u8]>,
    details: Details,
}

#[derive(Default)]
struct Details {
    /// Its handle.
    communicator: Option<u64>,
    is_collective: bool,
    send: Option<Envelope>,
    receive: Option<Envelope>,
    bytes: Option<u64>,
    /// Of a collective.
    bytes_received: Option<u64>,
    root: Option<u64>,
    /// Those that it makes, starts or completes.
    requests: Vec<u64>,
}

/// The peer is a rank of the communicator. None is a wildcard.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Envelope {
    peer: Option<u32>,
    tag: Option<u32>,
}

impl Importer<'_> {
    pub(super) fn mpi_tables(&mut self) -> Result<(), Cause> {
        for table in TABLES {
            let mut is_first = true;
            self.tables.each(table, &COLUMNS, |row| {
                let Some((time, _)) = self.timed(row)? else { return Ok(()) };
                let (thread, name) = (row.global_id(2), self.strings.of(row, 3)?);
                // A wait has a row for each request. MPI_Sendrecv has one for its send, and then one for its receive.
                let is_same = |last: &Call| (last.thread, last.time.start, &last.name) == (thread, time.start, &name);
                let is_continued = !std::mem::take(&mut is_first) && self.mpi_calls.last().is_some_and(is_same);
                let mut details = self.mpi_calls.pop_if(|_| is_continued).map(|call| call.details).unwrap_or_default();
                let number = |column| row.optional::<i64>(column);
                if table == MESSAGES {
                    let name = str::from_utf8(&name).unwrap_or_default();
                    let is_receive = is_continued || only_receives(name) || name.to_lowercase().ends_with("probe");
                    *if is_receive { &mut details.receive } else { &mut details.send } =
                        Some(Envelope::new(number(6), number(5)));
                }
                details.communicator = number(4).map(i64::cast_unsigned);
                details.is_collective = table == COLLECTIVES;
                details.bytes = details.bytes.or(row.optional(7));
                (details.bytes_received, details.root) = (row.optional(9), row.optional(10));
                details.requests.extend(number(8).map(i64::cast_unsigned));
                self.hold_mpi(Call { thread, time, name, details })
            })?;
        }
        Ok(())
    }

    /// A range of the domain `MPI`.
    pub(super) fn mpi_range(&mut self, row: &Row, name: Rc<[u8]>, json: &[u8]) -> Result<(), Cause> {
        let Some((time, _)) = self.timed(row)? else { return Ok(()) };
        let payload: Value = serde_json::from_slice(json).unwrap_or_default();
        let envelope = |peer: &str, tag: &str| {
            Some(Envelope::new(payload.get(peer)?.as_i64(), payload.get(tag).unwrap_or(&payload["Tag"]).as_i64()))
        };
        let (send, receive) = (envelope("Destination", "Send tag"), envelope("Source", "Receive tag"));
        let communicator = payload["Communicator"].as_u64();
        let requests = ["Completed requests", "Completed request", "Requests", "Request"];
        let requests = requests.into_iter().find_map(|key| payload.get(key)).unwrap_or(&Value::Null);
        let requests = requests.as_array().map_or(std::slice::from_ref(requests), Vec::as_slice);
        let (sent, bytes_received) = (payload["Bytes sent"].as_u64(), payload["Bytes received"].as_u64());
        let is_collective = communicator.is_some() && send.or(receive).is_none();
        let details = Details {
            communicator,
            is_collective,
            send,
            receive,
            bytes: if is_collective { sent } else { sent.or(bytes_received) },
            bytes_received,
            root: payload["Root"].as_u64(),
            requests: requests.iter().filter_map(Value::as_u64).collect(),
        };
        self.hold_mpi(Call { thread: row.global_id(2), time, name, details })
    }

    fn hold_mpi(&mut self, call: Call) -> Result<(), Cause> {
        if self.mpi_calls.len() >= MAX_HELD_CALLS {
            if !std::mem::replace(&mut self.has_too_many_mpi_calls, true) {
                let text = "it has over 2 million MPI calls, so messages have no arrows and collectives no numbers";
                self.spool.note(NoteKind::Remark, 0, text);
            }
            self.write_mpi()?;
        }
        self.mpi_calls.push(call);
        Ok(())
    }
}

impl Details {
    /// One rank's part of a collective. Nsight Systems sums the parts for all ranks, or with `MPI_IN_PLACE` for all but
    /// one. It does not say which, so a sum that could be either gives none.
    fn collective_bytes(&self, name: &str, ranks: u64) -> Option<u64> {
        let operation = name.strip_prefix("MPI_")?.to_lowercase();
        let bytes = match operation.trim_start_matches('i') {
            "bcast" | "scatter" => self.bytes_received,
            "gather" | "reduce" => self.bytes,
            "allreduce" | "allgather" | "alltoall" | "reduce_scatter_block" => {
                let part = |count| self.bytes.filter(|sum| sum.is_multiple_of(count))?.checked_div(count);
                part(ranks).xor(part(ranks.saturating_sub(1)))
            }
            _ => None,
        };
        bytes.filter(|&bytes| bytes > 0)
    }
}

impl Envelope {
    fn new(peer: Option<i64>, tag: Option<i64>) -> Self {
        let [peer, tag] = [peer, tag].map(|number| number?.try_into().ok());
        Self { peer, tag }
    }
}

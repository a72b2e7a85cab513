//! Work that ran on a GPU.

use std::hash::{Hash, Hasher};

use crate::{Args, Correlation, Event, Fault, Interval, Kind, Symbol, Text, codec};

/// Where a GPU operation ran, and from which graph. A `graph` of zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Queue {
    pub device: u32,
    pub context: u32,
    pub stream: u32,
    pub graph: u32,
}

impl codec::Field for Queue {
    type Columns = [codec::Integers; 4];

    fn value(self) -> crate::FieldValue {
        crate::FieldValue::Queue(self)
    }

    fn write(field: u8, values: impl Iterator<Item = Self> + Clone, out: &mut codec::ColumnWriter) {
        out.integers((field, 0), values.clone().map(|queue| queue.device.into()));
        out.integers((field, 1), values.clone().map(|queue| queue.context.into()));
        out.integers((field, 2), values.clone().map(|queue| queue.stream.into()));
        out.integers((field, 3), values.map(|queue| queue.graph.into()));
    }

    fn read(field: u8, rows: usize, input: &mut codec::ColumnReader) -> Result<Self::Columns, Fault> {
        input.parts(field, 0, rows)
    }

    #[inline(always)]
    fn at([devices, contexts, streams, graphs]: &Self::Columns, row: usize) -> Self {
        let (device, context) = (devices.at(row) as u32, contexts.at(row) as u32);
        Self { device, context, stream: streams.at(row) as u32, graph: graphs.at(row) as u32 }
    }
}

/// The shape of a kernel launch. Zero is unknown or none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// For each thread.
    pub registers: u32,
    pub static_shared_bytes: u32,
    pub dynamic_shared_bytes: u32,
    /// For each thread.
    pub local_bytes: u32,
    pub cluster: [u32; 3],
}

/// Word by word, which is far quicker than array by array.
impl Hash for Launch {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.to_words().iter().for_each(|&word| state.write_u32(word));
    }
}

impl Launch {
    pub(crate) const WORDS: usize = 13;

    #[inline]
    pub(crate) fn to_words(self) -> [u32; Self::WORDS] {
        let Self { grid: [gx, gy, gz], block: [bx, by, bz], cluster: [cx, cy, cz], .. } = self;
        let Self { registers, static_shared_bytes: fixed, dynamic_shared_bytes: dynamic, local_bytes: local, .. } =
            self;
        [gx, gy, gz, bx, by, bz, registers, fixed, dynamic, local, cx, cy, cz]
    }

    #[inline]
    pub(crate) const fn from_words(words: [u32; Self::WORDS]) -> Self {
        let [gx, gy, gz, bx, by, bz, registers, static_shared_bytes, dynamic_shared_bytes, local_bytes, cx, cy, cz] =
            words;
        let (grid, block, cluster) = ([gx, gy, gz], [bx, by, bz], [cx, cy, cz]);
        Self { grid, block, registers, static_shared_bytes, dynamic_shared_bytes, local_bytes, cluster }
    }
}

event! {
    Kernel = 64, indexed by time and correlation {
        1 => time: Interval,
        2 => correlation: Option<Correlation>,
        3 => queue: Queue,
        /// Its node in `queue.graph`.
        4 => node: u64,
        5 => args: Args,
        6 => name: Symbol,
        7 => launch: Launch,
    }
}

choice! {
    /// Numbered as in CUPTI and Nsight Systems. An array is a CUDA array, on the device.
    Direction {
        Unknown = 0,
        HostToDevice = 1,
        DeviceToHost = 2,
        HostToArray = 3,
        ArrayToHost = 4,
        ArrayToArray = 5,
        ArrayToDevice = 6,
        DeviceToArray = 7,
        DeviceToDevice = 8,
        HostToHost = 9,
        PeerToPeer = 10,
    }
}

choice! {
    /// Numbered as in CUPTI.
    Memory {
        Unknown = 0,
        Pageable = 1,
        Pinned = 2,
        Device = 3,
        Array = 4,
        Managed = 5,
        DeviceStatic = 6,
        ManagedStatic = 7,
        /// Pageable or pinned: ROCm does not say which.
        Host = 64,
    }
}

impl Direction {
    /// As torch.profiler writes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "Unknown",
            Self::HostToDevice => "HtoD",
            Self::DeviceToHost => "DtoH",
            Self::HostToArray => "HtoA",
            Self::ArrayToHost => "AtoH",
            Self::ArrayToArray => "AtoA",
            Self::ArrayToDevice => "AtoD",
            Self::DeviceToArray => "DtoA",
            Self::DeviceToDevice => "DtoD",
            Self::HostToHost => "HtoH",
            Self::PeerToPeer => "PtoP",
        }
    }
}

impl Memory {
    /// As torch.profiler writes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "Unknown",
            Self::Pageable => "Pageable",
            Self::Pinned => "Pinned",
            Self::Device => "Device",
            Self::Array => "Array",
            Self::Managed => "Managed",
            Self::DeviceStatic => "Device Static",
            Self::ManagedStatic => "Managed Static",
            Self::Host => "Host",
        }
    }
}

event! {
    Memcpy = 65, indexed by time and correlation {
        1 => time: Interval,
        2 => correlation: Option<Correlation>,
        3 => queue: Queue,
        4 => node: u64,
        5 => args: Args,
        6 => bytes: u64,
        7 => direction: Direction,
        8 => source: Memory,
        9 => destination: Memory,
        /// Of a peer-to-peer copy.
        10 => source_device: Option<u32>,
        11 => destination_device: Option<u32>,
    }
}

event! {
    Memset = 66, indexed by time and correlation {
        1 => time: Interval,
        2 => correlation: Option<Correlation>,
        3 => queue: Queue,
        4 => node: u64,
        5 => args: Args,
        6 => bytes: u64,
        7 => memory: Memory,
        8 => value: Option<u32>,
    }
}

event! {
    /// One replay of a whole graph, recorded instead of its nodes.
    GraphRun = 67, indexed by time and correlation {
        1 => time: Interval,
        2 => correlation: Option<Correlation>,
        3 => queue: Queue,
        5 => args: Args,
    }
}

choice! {
    Work {
        Unknown = 0,
        Kernel = 1,
        Memcpy = 2,
        Memset = 3,
        GraphRun = 4,
    }
}

event! {
    /// GPU work that was launched, and that CUPTI had not reported finished while the GPU seemed stalled.
    /// It may have finished since, and then has a row of its own with the same correlation and node.
    Pending = 73, indexed by time and correlation {
        /// The moment that it was seen.
        1 => time: Interval,
        2 => correlation: Option<Correlation>,
        3 => queue: Queue,
        4 => node: u64,
        /// Of a kernel.
        6 => name: Symbol,
        7 => work: Work,
        /// Nothing shows whether the work before it has ended, so it may be the one that runs.
        8 => may_be_first: bool,
    }
}

event! {
    /// A node of a graph came to be: by capture, by hand, or as the copy of another.
    GraphNode = 74, indexed by time {
        /// A moment.
        1 => time: Interval,
        3 => thread: i64,
        4 => node: u64,
        /// The node that it is a copy of, as when a graph is instantiated; else zero.
        6 => original: u64,
    }
}

event! {
    /// A push/pop range in which a [`GraphNode`] came to be. As a table, it outlasts the range's own row.
    CapturedRange = 16, indexed by time {
        /// From the range's start to one of its nodes. It may be written again, with a later end.
        1 => time: Interval,
        3 => thread: i64,
        6 => name: Text,
        8 => domain: u32,
    }
}

impl Kind {
    /// Whether its rows say how a graph was built, and so are needed for as long as that is replayed.
    pub fn describes_graph(self) -> bool {
        [GraphNode::KIND, super::GraphEdge::KIND, CapturedRange::KIND].contains(&self)
    }
}

//! Groups a dump's lanes by the user's line that they stand at.

use std::collections::{BTreeMap, BTreeSet};

use cuflow_format::{Encoder, Interval, NoteKind, Warps};
use cuflow_meaning::words::counted;
use cuflow_meaning::{Author, Name, file_name};

use super::cubin::{Cubin, Frame, INSTRUCTION_BYTES};

const PLACES_NOTED: usize = 3;

pub struct Block<'a> {
    pub device: u32,
    /// The address of its kernel.
    pub entry: u64,
    pub cubin: &'a Cubin,
    /// None for a fault whose warps are gone.
    pub index: Option<[u32; 3]>,
    pub warps: Vec<Warp>,
}

pub struct Warp {
    pub lanes: Vec<Lanes>,
    /// Older drivers do not say.
    pub is_at_barrier: Option<bool>,
}

/// The lanes of one warp that stand together.
pub struct Lanes {
    pub address: u64,
    /// Return addresses, innermost first.
    pub callers: Vec<u64>,
    pub exception: u32,
    pub is_active: bool,
    pub count: u64,
}

impl Lanes {
    pub fn stands_with(&self, other: &Self) -> bool {
        (self.address, &self.callers, self.exception, self.is_active)
            == (other.address, &other.callers, other.exception, other.is_active)
    }
}

/// In the order in which they explain a hang or a crash.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Fault(&'static str),
    Running,
    Diverged,
    AtBarrier,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    state: State,
    device: u32,
    kernel: String,
    /// From the user's innermost frame out.
    stack: Vec<Frame>,
    /// Where there is no line, each instruction is a place.
    offset: Option<u64>,
}

#[derive(Default)]
struct Count {
    first_offset: Option<u64>,
    warps: u64,
    lanes: u64,
    blocks: BTreeSet<[u32; 3]>,
}

#[derive(Default)]
pub struct Places(BTreeMap<Place, Count>);

impl Places {
    pub fn add(&mut self, block: &Block) {
        // A warp that waits may show the barrier or the instruction after it.
        let barrier = |lanes: &Lanes| {
            [lanes.address, lanes.address.wrapping_sub(INSTRUCTION_BYTES)]
                .into_iter()
                .find(|&at| block.cubin.is_barrier(at))
        };
        // Had all come to one barrier, it would have let them go.
        let mut barriers = block.warps.iter().flat_map(|warp| &warp.lanes).map(barrier);
        let has_opened = barriers.next().is_some_and(|first| barriers.all(|other| other == first));
        for warp in &block.warps {
            let mut seen = BTreeSet::new();
            for lanes in &warp.lanes {
                let barrier = barrier(lanes);
                let (state, address) = match lanes.exception {
                    0 if warp.is_at_barrier.map_or(barrier.is_some() && !has_opened, |is| {
                        is && (lanes.is_active || barrier.is_some())
                    }) =>
                    {
                        (State::AtBarrier, barrier.unwrap_or(lanes.address))
                    }
                    0 => (if lanes.is_active { State::Running } else { State::Diverged }, lanes.address),
                    exception => (State::Fault(fault(exception)), lanes.address),
                };
                let (place, offset) = Place::of(block, state, address, &lanes.callers);
                let count = self.0.entry(place.clone()).or_default();
                count.first_offset = count.first_offset.into_iter().chain([offset]).min();
                count.warps += u64::from(block.index.is_some() && seen.insert(place));
                count.lanes += lanes.count;
                count.blocks.extend(block.index);
            }
        }
    }

    pub fn write(self, encoder: &mut Encoder, time: i64) {
        let mut places = Vec::from_iter(self.0);
        // Few lanes keep many waiting.
        places.sort_by_key(|(place, count)| (place.state, count.lanes));
        let said = Vec::from_iter(places.iter().take(PLACES_NOTED).map(|(place, count)| place.describe(count)));
        let rest = if places.len() > PLACES_NOTED { "; `report --section warps` has the rest" } else { "" };
        let said = if places.is_empty() { "no kernel was running".into() } else { said.join("; ") + rest };
        encoder.note(NoteKind::Warps, Interval::at(time), 0, &said);
        for (place, count) in places {
            let (kernel, frame) = (encoder.symbol(place.kernel.as_bytes()), place.stack.first());
            let stack = Vec::from_iter(place.stack.iter().rev().map(Frame::title));
            encoder.push_with(|rows| Warps {
                time: Interval::at(time),
                kernel,
                function: rows.text(frame.map_or("", |frame| &frame.function)),
                file: rows.text(frame.map_or("", |frame| &frame.file)),
                line: frame.map_or(0, |frame| frame.line),
                offset: count.first_offset.unwrap_or(0),
                state: rows.text(place.state.name()),
                stack: rows.text(stack.join(";")),
                device: place.device,
                warps: count.warps,
                lanes: count.lanes,
                blocks: count.blocks.len() as u64,
                first_blocks: rows.text(count.first_blocks()),
            });
        }
    }
}

impl Place {
    /// Also returns the offset of the instruction in its function.
    fn of(block: &Block, state: State, address: u64, callers: &[u64]) -> (Self, u64) {
        let calls = callers.iter().map(|address| address.wrapping_sub(INSTRUCTION_BYTES));
        // The driver's own code, as in `assert` or `printf`, is in no module of the program.
        let mut addresses =
            [address].into_iter().chain(calls).filter(|&it| block.cubin.function(it).is_some()).peekable();
        let offset = addresses.peek().and_then(|&address| block.cubin.function(address)).map_or(address, |it| it.1);
        let mut stack = Vec::from_iter(addresses.flat_map(|address| block.cubin.frames(address)));
        let own = stack.iter().position(|frame| Author::of_source(&frame.file) == Author::User);
        stack.drain(..own.unwrap_or(0));
        let kernel = block.cubin.function(block.entry).map_or("(an unknown kernel)", |(name, _)| name).into();
        let has_line = stack.first().is_some_and(|frame| frame.line > 0);
        (Self { state, device: block.device, kernel, stack, offset: (!has_line).then_some(offset) }, offset)
    }

    /// Such as `exchange: 7 lanes of block 3 at flag.cu:11, running`.
    fn describe(&self, count: &Count) -> String {
        let at = match (self.stack.first(), self.offset) {
            (Some(frame), None) => frame.location(),
            (frame, offset) => format!("{}+{:#x}", frame.map_or("", |frame| &frame.function), offset.unwrap_or(0)),
        };
        let who = match count.lanes {
            0 => "a warp".into(),
            lanes if lanes == 32 * count.warps => counted(count.warps, "warp", "warps"),
            lanes => counted(lanes, "lane", "lanes"),
        };
        let blocks = match count.blocks.len() {
            0 => String::new(),
            1 => format!(" of block {}", count.first_blocks()),
            many => format!(" in {}", counted(many as u64, "block", "blocks")),
        };
        format!("{}: {who}{blocks} at {at}, {}", Name::new(&self.kernel).short, self.state.name())
    }
}

impl Frame {
    fn location(&self) -> String {
        format!("{}:{}", file_name(&self.file), self.line)
    }

    fn title(&self) -> String {
        if self.line == 0 { self.function.clone() } else { format!("{} ({})", self.function, self.location()) }
    }
}

impl Count {
    fn first_blocks(&self) -> String {
        let name = |&[x, y, z]: &[u32; 3]| if (y, z) == (0, 0) { x.to_string() } else { format!("({x},{y},{z})") };
        Vec::from_iter(self.blocks.iter().take(Warps::BLOCKS_NAMED as usize).map(name)).join(" ")
    }
}

impl State {
    fn name(self) -> &'static str {
        match self {
            Self::Fault(name) => name,
            Self::Running => "running",
            Self::Diverged => "diverged",
            Self::AtBarrier => "waiting at a barrier",
        }
    }
}

/// By its `CUDBGException_t`.
fn fault(exception: u32) -> &'static str {
    match exception {
        4 | 25..=28 => "illegal instruction",
        5 | 17 => "address out of range",
        6 => "misaligned address",
        7 => "invalid address space",
        8 | 23 | 24 => "invalid program counter",
        9 | 19 | 33 | 35 => "stack overflow",
        10 | 14 | 29 | 30 => "illegal address",
        12 => "failed assertion",
        18 | 34 => "missing block of a cluster",
        _ => "fault",
    }
}

//! Draws each range again over the GPU work that was launched inside it, on every stream that it used.

use cuflow_format::Subject;
use cuflow_timeline::{Event, Launched, Process, Row};

use super::lanes::SEARCHED_LANES;
use super::{Canvas, Label, Mark, Place, Slot};

pub const CATEGORY: &str = "gpu_range";

pub struct Shadows<'v> {
    process: &'v Process,
    threads: Vec<Thread>,
    thread_places: foldhash::HashMap<i64, usize>,
    /// For each device and stream, the thread that last launched on it from inside a range.
    owners: foldhash::HashMap<(u32, u32), usize>,
}

struct Thread {
    /// It runs PyTorch's backward pass on behalf of another thread.
    is_autograd: bool,
    nests: Vec<Nest>,
}

/// The open ranges of one lane of the host, outermost first, each after its end.
struct Nest {
    lane: (Place, usize),
    open: Vec<(i64, Label)>,
    shadows: Vec<Shadow>,
}

/// A [`Nest`] on one stream.
struct Shadow {
    stream: (u32, u32),
    slot: Slot,
    /// How many of the open ranges have begun here.
    depth: usize,
    /// The latest begin or end drawn. Nothing is drawn before it, which keeps the slices nested.
    floor: i64,
    /// Where the slices that have begun would end now.
    end: i64,
}

impl<'v> Shadows<'v> {
    pub fn new(process: &'v Process) -> Self {
        let (threads, thread_places, owners) = Default::default();
        Self { process, threads, thread_places, owners }
    }

    #[inline]
    pub(super) fn slice(&mut self, event: &Event, place: Place, lane: usize, canvas: &mut Canvas) {
        let (Place::Thread(thread) | Place::FreeRanges(thread)) = place else { return };
        match event.row {
            Row::Call(_) if self.threads.is_empty() || event.launched().is_empty() => {}
            Row::Call(_) => self.launch(thread, event.time().start, event.launched(), canvas),
            row => {
                let Some(name) = event.page.annotation(row).filter(|_| lane < SEARCHED_LANES) else { return };
                let thread = self.thread(thread);
                let nest = self.threads[thread].nest((place, lane));
                nest.close_until(event.time().start, canvas);
                nest.open.push((event.time().end, Label::InPage(event.page.clone(), name)));
            }
        }
    }

    pub(super) fn finish(&mut self, canvas: &mut Canvas) {
        self.threads.iter_mut().for_each(|thread| _ = thread.is_in_range(i64::MAX, canvas));
    }

    fn thread(&mut self, id: i64) -> usize {
        *self.thread_places.entry(id).or_insert_with(|| {
            let name = self.process.label(Subject::Thread, id, None).unwrap_or_default();
            self.threads.push(Thread { is_autograd: name.contains("pt_autograd"), nests: Vec::new() });
            self.threads.len() - 1
        })
    }

    /// A backward pass is launched by a helper thread while the thread that holds its range waits. So work from an
    /// autograd thread, or from a thread that is in no range, also counts for the owner of its stream.
    fn launch(&mut self, thread: i64, now: i64, launched: &[Launched], canvas: &mut Canvas) {
        let thread = self.thread(thread);
        let is_helper = !self.threads[thread].is_in_range(now, canvas) || self.threads[thread].is_autograd;
        for work in launched.iter().filter(|work| work.is_selected) {
            let stream = (work.queue.device, work.queue.stream);
            self.threads[thread].cover(work, canvas);
            if !is_helper {
                self.owners.insert(stream, thread);
            } else if let Some(&owner) = self.owners.get(&stream)
                && self.threads[owner].is_in_range(now, canvas)
            {
                self.threads[owner].cover(work, canvas);
            }
        }
    }
}

impl Thread {
    fn nest(&mut self, lane: (Place, usize)) -> &mut Nest {
        let place = self.nests.iter().position(|nest| nest.lane == lane).unwrap_or_else(|| {
            self.nests.push(Nest { lane, open: Vec::new(), shadows: Vec::new() });
            self.nests.len() - 1
        });
        &mut self.nests[place]
    }

    /// Closes the ranges that have ended.
    fn is_in_range(&mut self, now: i64, canvas: &mut Canvas) -> bool {
        self.nests.iter_mut().for_each(|nest| nest.close_until(now, canvas));
        self.nests.iter().any(|nest| !nest.open.is_empty())
    }

    fn cover(&mut self, work: &Launched, canvas: &mut Canvas) {
        self.nests.iter_mut().filter(|nest| !nest.open.is_empty()).for_each(|nest| nest.cover(work, canvas));
    }
}

impl Nest {
    fn close_until(&mut self, now: i64, canvas: &mut Canvas) {
        while self.open.pop_if(|(end, _)| *end <= now).is_some() {
            for shadow in self.shadows.iter_mut().filter(|shadow| shadow.depth > self.open.len()) {
                shadow.depth -= 1;
                shadow.floor = shadow.end;
                canvas.draw(shadow.slot, shadow.end, Mark::End);
            }
        }
    }

    fn cover(&mut self, work: &Launched, canvas: &mut Canvas) {
        let (device, stream) = (work.queue.device, work.queue.stream);
        let place = self.shadows.iter().position(|shadow| shadow.stream == (device, stream)).unwrap_or_else(|| {
            let slot = canvas.tracks.add_lane(Place::Shadows { device, stream });
            self.shadows.push(Shadow { stream: (device, stream), slot, depth: 0, floor: 0, end: 0 });
            self.shadows.len() - 1
        });
        let shadow = &mut self.shadows[place];
        for (_, name) in &self.open[shadow.depth..] {
            shadow.floor = shadow.floor.max(work.time.start);
            canvas.draw(shadow.slot, shadow.floor, Mark::Begin { name: name.clone(), category: CATEGORY });
            shadow.end = shadow.end.max(shadow.floor + 1);
        }
        shadow.depth = self.open.len();
        shadow.end = shadow.end.max(work.time.end);
    }
}

//! GPU work by the phase that launched it, as a tree.

use std::cmp::Reverse;

use cuflow_timeline::{Event, PhaseId, PhaseTree, Process, Row, Slab, View};

use crate::{Facts, Gatherer, Section, Table, Unit};

pub const SECTION: Section = Section {
    name: "phases",
    about: "GPU time by the phase that launched it",
    preview: 10,
    needs: |pass| pass.need::<Phases>(),
    table,
};

/// The same, with the correlation ids of each phase. Unlike all else, those take memory for each operation.
pub static PHASES_WITH_IDS: Section =
    Section { needs: |pass| pass.need_this(Phases { lists_ids: true, ..Phases::default() }), ..SECTION };

const OUTSIDE: &str = "(no phase)";

#[derive(Default)]
struct Phases {
    tree: PhaseTree,
    /// For each phase of the tree.
    totals: Vec<Totals>,
    outside: Totals,
    gpu_ns: i64,
    lists_ids: bool,
}

/// With nested phases included.
#[derive(Clone, Default)]
struct Totals {
    entered: u64,
    wall_ns: i64,
    launched: Work,
    /// Replayed from nodes that were captured here.
    captured: Work,
    /// Of the work that is in no nested phase.
    own_gpu_ns: i64,
    ids: Vec<u64>,
    /// Where the ids of the current process begin.
    first_id: usize,
}

#[derive(Clone, Default)]
struct Work {
    operations: u64,
    kernels: u64,
    copies: u64,
    memsets: u64,
    gpu_ns: i64,
    kernel_ns: i64,
    bytes: u64,
}

impl Work {
    #[inline]
    fn add(&mut self, event: &Event) {
        let duration = event.time().duration();
        self.operations += 1;
        self.gpu_ns = self.gpu_ns.saturating_add(duration);
        match event.row {
            Row::Kernel(_) => {
                (self.kernels, self.kernel_ns) = (self.kernels + 1, self.kernel_ns.saturating_add(duration))
            }
            Row::Memcpy(copy) => (self.copies, self.bytes) = (self.copies + 1, self.bytes.saturating_add(copy.bytes)),
            Row::Memset(_) => self.memsets += 1,
            _ => {}
        }
    }

    fn merge(&mut self, other: &Self) {
        self.operations += other.operations;
        self.kernels += other.kernels;
        self.copies += other.copies;
        self.memsets += other.memsets;
        self.gpu_ns = self.gpu_ns.saturating_add(other.gpu_ns);
        self.kernel_ns = self.kernel_ns.saturating_add(other.kernel_ns);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

impl Totals {
    fn launch(&mut self, work: &Work, ids: &[u64], is_innermost: bool) {
        self.launched.merge(work);
        if is_innermost {
            self.own_gpu_ns = self.own_gpu_ns.saturating_add(work.gpu_ns);
        }
        self.ids.extend(ids);
    }
}

impl Gatherer for Phases {
    fn new(_: &View) -> Self {
        Self::default()
    }

    fn reads_phases(&self) -> bool {
        true
    }

    fn add(&mut self, slab: &Slab) {
        let (phases, mut known) = (slab.phases(), Vec::new());
        let Self { tree, totals, outside, gpu_ns, lists_ids } = self;
        let mut adopt = |totals: &mut Vec<Totals>, phase: PhaseId| {
            let adopted = tree.adopt(phases.tree(), phase, &mut known);
            totals.resize(tree.len(), Totals::default());
            adopted.index()
        };
        for visit in slab.others().flat_map(|(place, _)| phases.visits(place)) {
            let phase = adopt(totals, visit.phase);
            totals[phase].entered += 1;
            totals[phase].wall_ns = totals[phase].wall_ns.saturating_add(visit.time.duration());
        }
        let mut work = slab.work().peekable();
        while let Some(&(first, _)) = work.peek() {
            // Long runs of work are in the same phases.
            let (mut run, mut ids, visits) = (Work::default(), Vec::new(), phases.visits(first));
            while let Some((_, event)) = work.next_if(|&(place, _)| phases.have_same_visits(first, place)) {
                run.add(&event);
                ids.extend(event.row.correlation().filter(|_| *lists_ids).map(|id| id.0));
                for visit in phases.captured_in(event.row) {
                    let phase = adopt(totals, visit.phase);
                    totals[phase].captured.add(&event);
                }
            }
            *gpu_ns = gpu_ns.saturating_add(run.gpu_ns);
            if visits.len() == 0 {
                outside.launch(&run, &ids, true);
            }
            for (at, visit) in visits.clone().enumerate() {
                let is_innermost =
                    visits.clone().skip(at).all(|it| phases.tree()[it.phase].parent != Some(visit.phase));
                let phase = adopt(totals, visit.phase);
                totals[phase].launch(&run, &ids, is_innermost);
            }
        }
    }

    /// A graph's launch has one id for all of its work, and another process has the same ids for other work.
    fn end(&mut self, _: &Process) {
        for totals in self.totals.iter_mut().chain([&mut self.outside]).filter(|_| self.lists_ids) {
            let mut ids = totals.ids.split_off(totals.first_id);
            ids.sort_unstable();
            ids.dedup();
            totals.ids.append(&mut ids);
            totals.first_id = totals.ids.len();
        }
    }
}

impl Phases {
    /// Each phase before those inside it, and among siblings the most GPU time first.
    fn in_order(&self) -> Vec<PhaseId> {
        let mut children = foldhash::HashMap::<_, Vec<_>>::default();
        let mut ids = Vec::from_iter(self.tree.ids());
        ids.sort_by_key(|&id| (self.tree[id].is_external, Reverse(self.totals[id.index()].launched.gpu_ns)));
        ids.into_iter().rev().for_each(|id| children.entry(self.tree[id].parent).or_default().push(id));
        let (mut order, mut waiting) = (Vec::new(), children.remove(&None).unwrap_or_default());
        while let Some(id) = waiting.pop() {
            order.push(id);
            waiting.extend(children.remove(&Some(id)).unwrap_or_default());
        }
        order
    }

    fn notes(&self) -> impl Iterator<Item = String> {
        let has = |is_external| self.tree.ids().any(|id| self.tree[id].is_external == is_external);
        let notes = [
            (self.tree.is_empty(), "No phases are marked. Mark them with NVTX ranges or with cuflow.phase."),
            (has(true) && has(false), "Ranges and external ids are two trees, and work that has both counts in each."),
            (self.tree.is_abridged(), "There were too many names, so later ones are merged, with * for their digits."),
        ];
        notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into())
    }
}

struct Line<'a> {
    /// None for the work outside any phase.
    id: Option<PhaseId>,
    name: &'a str,
    depth: usize,
    totals: &'a Totals,
}

fn table(facts: &Facts) -> Table {
    let phases = facts.get::<Phases>();
    let tree = &phases.tree;
    let line = |id: PhaseId| Line {
        id: Some(id),
        name: &tree[id].name,
        depth: tree[id].depth as usize,
        totals: &phases.totals[id.index()],
    };
    let mut lines = Vec::from_iter(phases.in_order().into_iter().map(line));
    if phases.outside.launched.operations > 0 {
        lines.push(Line { id: None, name: OUTSIDE, depth: 0, totals: &phases.outside });
    }
    let mut table = Table::of(&lines)
        .column("name", "", Unit::Name, |line| line.name)
        .column("", "phase", Unit::Name, |line| "  ".repeat(line.depth) + line.name)
        .column("path", "", Unit::Name, |line| line.id.map_or(OUTSIDE.into(), |id| tree.path(id)))
        .column("parent", "", Unit::Name, |line| Some(tree.path(tree[line.id?].parent?)))
        .column("depth", "", Unit::Id, |line| line.depth)
        .column("kind", "", Unit::Text, |line| Some(if tree[line.id?].is_external { "external_id" } else { "range" }))
        .column("entered", "", Unit::Count, |line| line.totals.entered)
        .column("", "entered", Unit::Count, |line| line.id.map(|_| line.totals.entered))
        .column("operations", "operations", Unit::Count, |line| line.totals.launched.operations)
        .column("kernels", "", Unit::Count, |line| line.totals.launched.kernels)
        .column("copies", "", Unit::Count, |line| line.totals.launched.copies)
        .column("memsets", "", Unit::Count, |line| line.totals.launched.memsets)
        .column("wall_ns", "", Unit::Time, |line| line.totals.wall_ns)
        .column("", "wall", Unit::Time, |line| line.id.map(|_| line.totals.wall_ns))
        .column("gpu_ns", "GPU", Unit::Time, |line| line.totals.launched.gpu_ns)
        .column("share", "share", Unit::Share, |line| line.totals.launched.gpu_ns as f64 / phases.gpu_ns as f64)
        .column("mean_gpu_ns", "GPU each", Unit::Time, |line| {
            line.totals.launched.gpu_ns.checked_div(line.totals.entered as i64)
        })
        .column("self_gpu_ns", "", Unit::Time, |line| line.totals.own_gpu_ns)
        .column("kernel_ns", "", Unit::Time, |line| line.totals.launched.kernel_ns)
        .column("bytes", "", Unit::Bytes, |line| line.totals.launched.bytes)
        .column("", "copied", Unit::Bytes, |line| Some(line.totals.launched.bytes).filter(|&bytes| bytes > 0))
        .column("captured_kernels", "", Unit::Count, |line| line.totals.captured.kernels)
        .column("captured_gpu_ns", "", Unit::Time, |line| line.totals.captured.gpu_ns)
        .column("", "as graphs", Unit::Time, |line| Some(line.totals.captured.gpu_ns).filter(|&time| time > 0));
    if phases.lists_ids {
        table = table.column("correlation_ids", "", Unit::Id, |line| line.totals.ids.clone());
    }
    // A parent has at least its child's time, so the first screen is a tree too.
    let weight = |line: &Line| line.totals.launched.gpu_ns.max(line.totals.captured.gpu_ns);
    table
        .preview_by(|line| (Reverse(weight(line)), line.depth))
        .notes(phases.notes())
        .bars(&["gpu_ns"])
        .or_say("There are no phases and no GPU work.")
}

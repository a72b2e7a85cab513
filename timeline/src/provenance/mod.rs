//! Says what GPU work is for: the operators and modules that were running where it was launched, or captured.
//!
//! As with phases, each time slice looks these up wherever they are stored, so no selection changes the answer.

mod backward;
mod replays;
mod scopes;

use std::sync::OnceLock;

use cuflow_meaning::cost::InputTexts;
use cuflow_meaning::torch::{self, is_fused_kernel};

use self::scopes::{Moment, Scope, ScopeId, Scopes};
use crate::phases::{capture, ranges};
use crate::{Event, Row, TimeSlice};

/// Lookup tables for one process, which are built on demand.
#[derive(Default)]
pub(crate) struct Indexes {
    scopes: OnceLock<ranges::Index>,
    forward: OnceLock<backward::Index>,
    captures: OnceLock<Vec<replays::Capture>>,
    replays: OnceLock<replays::Index>,
}

/// Of one time slice.
#[derive(Default)]
pub(crate) struct Places {
    scopes: Scopes,
    /// For each piece of work. Empty if none has any.
    places: Vec<Place>,
}

/// Each is the innermost scope at some moment.
#[derive(Clone, Copy, Default)]
struct Place {
    launch: Option<ScopeId>,
    capture: Option<ScopeId>,
    /// For the work of a backward operator, where its forward operator began.
    forward: Option<ScopeId>,
}

/// Where one kernel, copy or memset comes from.
#[derive(Clone, Copy)]
pub struct Provenance<'s> {
    scopes: &'s Scopes,
    place: Place,
    /// The number of the launch, for work that is replayed from a capture.
    replay: Option<u64>,
    /// The kernel's name and number, if that name says more than any operator around it.
    fused: Option<(&'s str, u64)>,
}

/// Tells one call of an operator or a module from every other. Each replay of a captured call is a call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallId(u64, Option<u64>);

impl CallId {
    pub fn is_replay(self) -> bool {
        self.1.is_some()
    }
}

#[derive(Clone, Copy)]
pub struct OperatorCall<'s> {
    pub name: &'s str,
    pub id: CallId,
    scope: Option<&'s Scope>,
}

#[derive(Clone, Copy)]
pub struct ModuleCall<'s> {
    /// For XLA, the name of a scope.
    pub class: &'s str,
    /// None for XLA.
    pub id: Option<CallId>,
}

impl<'s> OperatorCall<'s> {
    pub fn shapes(&self) -> Option<&'s str> {
        self.scope?.operator()?.shapes
    }

    pub fn inputs(&self) -> InputTexts<'s> {
        if let Some([strides, types, values, _]) = self.scope.and_then(details) {
            return InputTexts { shapes: self.shapes().unwrap_or_default(), strides, types, values };
        }
        let text = |key| self.scope.and_then(|it| it.chunk.text_arg(it.row(), key)).unwrap_or_default();
        let [strides, types, values] = [torch::STRIDES_KEY, torch::TYPES_KEY, torch::VALUES_KEY].map(text);
        InputTexts { shapes: self.shapes().unwrap_or_default(), strides, types, values }
    }
}

fn details(scope: &Scope) -> Option<[&str; 4]> {
    let Row::Range(range) = scope.row() else { return None };
    Some(torch::OperatorRange::details(scope.chunk.text(range.name)))
}

impl<'s> Provenance<'s> {
    /// Such as `model.py:88`. For a backward pass, that of its forward operator.
    pub fn source(self) -> Option<&'s str> {
        let forward = self.scopes.outwards(self.place.forward).find(|scope| scope.operator().is_some());
        let scopes = self.operator()?.scope.into_iter().chain(forward);
        scopes.filter_map(details).map(|[.., source]| source).find(|source| !source.is_empty())
    }

    /// From the inside out, each with its call.
    fn around(self) -> impl Iterator<Item = (&'s Scope, CallId)> {
        let from = move |id, replay| self.scopes.outwards(id).map(move |scope| (scope, CallId(scope.number, replay)));
        from(self.place.capture, self.replay).chain(from(self.place.launch, None))
    }

    /// From the inside out. The first launched the work itself.
    pub fn operators(self) -> impl Iterator<Item = OperatorCall<'s>> {
        let fused =
            self.fused.map(|(name, number)| OperatorCall { name, id: CallId(number, Some(number)), scope: None });
        let call =
            |(scope, id): (&'s Scope, _)| Some(OperatorCall { name: scope.operator()?.name, id, scope: Some(scope) });
        fused.into_iter().chain(self.around().filter_map(call))
    }

    pub fn operator(self) -> Option<OperatorCall<'s>> {
        self.operators().next()
    }

    /// From the inside out.
    pub fn modules(self) -> impl Iterator<Item = ModuleCall<'s>> {
        let named = self.around().filter(|(scope, _)| !scope.is_backward_module()).flat_map(|(scope, id)| {
            let id = Some(id).filter(|_| scope.is_module);
            scope.classes().rev().map(move |class| ModuleCall { class, id })
        });
        let is_unnamed = self.around().all(|(scope, _)| scope.path.is_none());
        let jitted = self.around().filter(move |_| is_unnamed).filter_map(|(scope, _)| scope.jitted_function());
        named.chain(jitted.map(|class| ModuleCall { class, id: None }))
    }

    /// For the work of a backward pass, the classes of the modules that it is for. From the inside out.
    pub fn forward_modules(self) -> impl Iterator<Item = &'s str> {
        let compiled = self.around().map(|(scope, _)| scope).filter(|scope| scope.is_backward_module());
        compiled.chain(self.scopes.outwards(self.place.forward)).flat_map(|scope| scope.classes().rev())
    }

    /// Such as `LlamaModel/LlamaDecoderLayer/LlamaMLP`. For a backward pass, those of its forward operator.
    pub fn module_path(self) -> Option<&'s str> {
        let places = [self.place.capture, self.place.launch, self.place.forward];
        let path = places.into_iter().find_map(|id| self.scopes[id?].path.as_deref());
        path.or_else(|| self.around().find_map(|(scope, _)| scope.jitted_function()))
    }
}

impl<'s> Event<'s> {
    /// None unless it is GPU work, and some operator or module is known for it.
    #[inline]
    pub fn provenance(&self) -> Option<Provenance<'s>> {
        let (time_slice, position) = (self.time_slice(), self.index.index());
        time_slice.work().get(position)?;
        let found = time_slice.places.get_or_init(|| time_slice.find_places());
        let place = *found.places.get(position)?;
        let replay = place.capture.map(|_| time_slice.launch_number(position));
        let provenance = Provenance { scopes: &found.scopes, place, replay, fused: None };
        let name = if let Row::Kernel(it) = self.row { &time_slice.process().symbol(it.name).short[..] } else { "" };
        let is_fused = is_fused_kernel(name) && provenance.operator().is_none_or(|it| !is_fused_kernel(it.name));
        let fused = is_fused.then(|| (name, self.number()));
        (is_fused || place.launch.or(place.capture).is_some()).then_some(Provenance { fused, ..provenance })
    }

    /// The class of the module whose call this range or span is.
    pub fn module_class(&self) -> Option<&'s str> {
        let class = scopes::module_class(self.time_slice().process(), self.chunk, self.row);
        class.filter(|_| !scopes::is_backward_module(self.chunk, self.row))
    }
}

impl TimeSlice<'_> {
    /// Whether any of its GPU work has an [`Provenance`].
    pub fn has_provenance(&self) -> bool {
        !self.places.get_or_init(|| self.find_places()).places.is_empty()
    }

    fn find_places(&self) -> Places {
        let (timeline, process, mut scopes) = (self.timeline, self.process(), Scopes::default());
        let own = timeline.processes.element_offset(process).unwrap_or(0);
        let has_fused = self.kernel_names().iter().any(|&name| is_fused_kernel(&process.symbol(name).short));
        let replays = process.provenance.replays.get_or_init(|| replays::Index::new(timeline, process));
        if !has_fused && replays.is_empty() && !Scopes::may_be_in(process) {
            return Places::default();
        }
        let launches = self.launches().iter().enumerate().filter_map(|(position, launch)| {
            launch.map(|it| (position, Moment { process: own, time: process.own_time(it.start), thread: it.thread }))
        });
        let launched = scopes.at(timeline, launches);

        let nodes = (0..self.work().len()).filter(|&position| self.work()[position].is_node);
        let nodes =
            Vec::from_iter(nodes.filter_map(|position| Some((position, self.work_event(position).row.node()?))));
        let recorded = capture::moments(timeline, process, nodes.iter().map(|it| it.1).collect()).into_iter();
        let recorded = foldhash::HashMap::from_iter(
            recorded.map(|(node, time, thread)| (node, Moment { process: own, time, thread })),
        );
        let recorded = nodes.iter().filter_map(|(position, node)| Some((*position, *recorded.get(node)?)));
        let events = (!replays.is_empty()).then(|| self.work_events()).into_iter().flatten();
        let matched = events.filter_map(|event| Some((event.index.index(), replays.capture_of(event.number())?)));
        let captured = scopes.at(timeline, recorded.chain(matched));
        if launched.is_empty() && captured.is_empty() && !has_fused {
            return Places::default();
        }

        let mut places = vec![Place::default(); self.work().len()];
        launched.into_iter().for_each(|(position, id)| places[position].launch = Some(id));
        captured.into_iter().for_each(|(position, id)| places[position].capture = Some(id));
        let forward = |(position, place): (usize, &Place)| {
            Some((position, backward::forward_of(timeline, &scopes, place.capture.or(place.launch)?)?))
        };
        let forward = Vec::from_iter(places.iter().enumerate().filter_map(forward));
        scopes
            .at(timeline, forward.into_iter())
            .into_iter()
            .for_each(|(position, id)| places[position].forward = Some(id));
        Places { scopes, places }
    }
}

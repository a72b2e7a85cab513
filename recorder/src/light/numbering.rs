//! CUPTI numbers streams and graphs for itself. In a window of detail they must keep the numbers that they have outside it.

use super::Light;
use super::driver::Handle;
use super::launches::StreamKey;
use crate::os::isolation::{lock, preserving_errno};
use crate::session::Session;

/// What CUPTI has been told the number of.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Told {
    Stream(StreamKey),
    Graph(u32),
}

impl Light {
    #[cold]
    pub fn tell_cupti_the_numbers(&self, session: &Session, stream: Handle, graph: Option<Handle>) {
        let (Some(gpu), current) = (session.gpu.get(), self.driver.current_context()) else { return };
        self.tell_once(Told::Stream(StreamKey::new(stream, current)), || {
            self.stream_id(stream).map(|id| gpu.rename_stream(current, stream, id)).is_some()
        });
        if let Some((graph, number)) = graph.map(|graph| (graph, self.launches.graph_number(graph))) {
            self.tell_once(Told::Graph(number), || {
                gpu.rename_graph(graph, number);
                true
            });
        }
    }

    fn tell_once(&self, what: Told, tell: impl FnOnce() -> bool) {
        let is_told = lock(&self.told).contains(&what);
        if !is_told && preserving_errno(tell) {
            lock(&self.told).insert(what);
        }
    }
}

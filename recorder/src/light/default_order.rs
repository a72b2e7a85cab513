//! The legacy default stream and the blocking streams of its context wait for each other's earlier work, with no call.

use std::collections::BTreeMap;
use std::sync::Arc;

use cuflow_format::Interval;

use super::driver::{Handle, LEGACY_STREAM};
use super::items::Item;
use super::lane::Lane;
use super::waits::{Point, Record};

/// An operation. They are in the order of their launches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    launched: i64,
    lane: usize,
    item: usize,
}

/// Adds those waits before the lanes' new operations.
pub fn add_waits<'a>(lanes: impl Iterator<Item = &'a mut Lane>) {
    let mut contexts = BTreeMap::<Handle, Vec<&mut Lane>>::new();
    for lane in lanes.filter(|lane| lane.stream.is_blocking && lane.len() > 0) {
        contexts.entry(lane.stream.context).or_default().push(lane);
    }
    for lanes in contexts.values_mut().filter(|lanes| lanes.len() > 1) {
        let Some(default) = lanes.iter().position(|lane| lane.stream.key.0 == LEGACY_STREAM) else { continue };
        let mut added = Vec::from_iter(lanes.iter().map(|_| Vec::new()));
        let mut points = BTreeMap::<Position, Arc<Point>>::new();
        for (first, then) in orders(lanes, default).into_iter().filter(|(_, it)| lanes[it.lane].is_new(it.item)) {
            let point = points.entry(first).or_default().clone();
            added[then.lane].push((then.item, Item::Waits(point, Interval::at(then.launched))));
        }
        points.into_iter().for_each(|(at, point)| added[at.lane].push((at.item + 1, Item::Recorded(Record(point)))));
        lanes.iter_mut().zip(added).filter(|it| !it.1.is_empty()).for_each(|(lane, added)| lane.insert(added));
    }
}

/// Each operation that another must wait for, with the first on that stream which does.
fn orders(lanes: &[&mut Lane], default: usize) -> Vec<(Position, Position)> {
    let mut all = Vec::from_iter(lanes.iter().enumerate().flat_map(|(at, lane)| positions(at, lane)));
    all.sort();
    let (mut orders, mut on_default, mut since) = (Vec::new(), None, BTreeMap::new());
    for next in all {
        if next.lane == default {
            orders.extend(std::mem::take(&mut since).into_values().map(|first| (first, next)));
            on_default = Some(next);
        } else if since.insert(next.lane, next).is_none() {
            orders.extend(on_default.map(|first| (first, next)));
        }
    }
    orders
}

/// Threads that launch at once may be listed out of order. So none counts as earlier than what it is listed after, or
/// lanes could wait for each other in a circle.
fn positions(index: usize, lane: &Lane) -> impl Iterator<Item = Position> {
    let mut launched = i64::MIN;
    lane.items().enumerate().filter_map(move |(at, item)| {
        launched = match item {
            Item::Operation(operation) => launched.max(operation.call.start),
            Item::Waits(_, call) => launched.max(call.end),
            _ => launched,
        };
        matches!(item, Item::Operation(_)).then_some(Position { launched, lane: index, item: at })
    })
}

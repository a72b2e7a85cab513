//! Calls, counters and spans.

use cuflow_format::{Api, Call, Correlation, Dependency, DependencyKind, Interval, Number, Role, Span};
use cuflow_meaning::torch::{SpanMeaning, gets_batch_from_workers, is_shapes_key};

use super::layout::{Location, Side};
use super::{Arguments, Importer, Slice, export};
use crate::Cause;
use crate::common::{Sample, WHOLE_DEVICE, call_name};
use crate::json::{Event, Id, Member, Value};

/// Every series of a counter event repeats its name.
const MAX_REPEATED_BYTES: usize = 1 << 20;

/// What one of torch.profiler's spans says of the order of work.
fn dependency(name: &str, role: Role, time: Interval, location: Location, args: &[Member]) -> Option<Dependency> {
    let kind = match (role, name) {
        (Role::Wait, "Stream Wait Event") => DependencyKind::StreamWait,
        (Role::Wait, "Stream Sync") => DependencyKind::StreamSync,
        (Role::Wait, "Event Sync") => DependencyKind::EventSync,
        _ if location.device.is_none() && gets_batch_from_workers(name) => {
            let (kind, waited_ns) = (DependencyKind::Batch, time.duration().try_into().ok()?);
            return Some(Dependency {
                time: Interval::at(time.end),
                thread: location.track,
                kind,
                waited_ns,
                ..Dependency::default()
            });
        }
        _ => return None,
    };
    let mut args = Arguments::new(args);
    Some(Dependency {
        time: Some(Interval::at(time.start)).filter(|_| time.is_timed())?,
        kind,
        stream: location.track.try_into().ok(),
        recorded_on: args.take("wait_on_stream").filter(|&stream| stream != u32::MAX),
        recorded_by: args.take("wait_on_cuda_event_record_corr_id").map(Correlation),
        ..Dependency::default()
    })
}

impl Importer {
    pub(super) fn call(&mut self, slice: Slice, api: Api, args: &mut Arguments) -> Result<Location, Cause> {
        let Slice { event, time, open, .. } = slice;
        let correlation = args.correlation();
        let location = self.layout.call(event, correlation, &mut self.spool)?;
        // CUPTI's and ROCm's numbers for the name. They matter only where torch.profiler could not spell it.
        if !matches!(&*event.name, b"INVALID" | b"") {
            args.discard("cbid");
            args.discard("cid");
        }
        let result = args.take("result").unwrap_or(0);
        let process = self.spool.process(location.process_index)?;
        let name = process.symbol(call_name(&event.name));
        process.push_with(|calls| {
            let args = args.store(calls, &mut self.scratch);
            Call { time, correlation, thread: location.track, open, args, name, api, result }
        });
        Ok(location)
    }

    pub(super) fn span(&mut self, slice: Slice, side: Side, args: &mut Arguments) -> Result<Location, Cause> {
        let Slice { event, time, style, open } = slice;
        let location = match side {
            Side::Gpu => {
                let stream = args.take("stream").map(|id| if id == i64::from(u32::MAX) { WHOLE_DEVICE } else { id });
                self.layout.gpu(event, args.take("device"), stream, None, &mut self.spool)?
            }
            _ => self.layout.locate(event, side, &mut self.spool)?,
        };
        if self.layout.is_export && export::write_pause(event, time, self.spool.process(location.process_index)?) {
            return Ok(location);
        }
        let correlation = args.correlation();
        let name = String::from_utf8_lossy(&event.name);
        let SpanMeaning { role, subject, file, line } =
            SpanMeaning::of(str::from_utf8(&event.category).unwrap_or_default(), &name);
        if let Some(row) = dependency(&name, role, time, location, args.all()) {
            self.spool.process(location.process_index)?.push(Dependency { correlation, ..row });
        }
        self.spool.process(location.process_index)?.push_with(|spans| {
            let args = args.store(spans, &mut self.scratch);
            let shapes = spans.find_arg(args, is_shapes_key).and_then(|shapes| shapes.text());
            Span {
                time,
                correlation,
                track: location.track,
                open,
                args,
                name: spans.text(&event.name),
                style,
                category: spans.text(&event.category),
                device: location.device,
                role,
                subject: spans.text(subject),
                detail: shapes.filter(|_| role.is_operator()).unwrap_or_else(|| spans.text(file)),
                line,
            }
        });
        Ok(location)
    }

    /// Each argument is a series, named as Perfetto names it.
    pub(super) fn counters(&mut self, event: &Event, time: i64, args: &[Member]) -> Result<(), Cause> {
        if args.is_empty() {
            return self.skip("counter events with no value");
        }
        let id = event.id.as_ref().map(Id::text).unwrap_or_default();
        if (event.name.len() + id.len()) * (args.len() - 1) > MAX_REPEATED_BYTES {
            return self.skip("counter events with many series and a very long name");
        }
        let location = self.layout.locate(event, Side::Either, &mut self.spool)?;
        for Member { key, value } in args {
            let Some(value) = value.number().filter(|value| !matches!(value, Number::Float(x) if !x.is_finite()))
            else {
                self.spool.skip("counter values that are not numbers", 1);
                continue;
            };
            if self.layout.is_export {
                let (name, key) = (String::from_utf8_lossy(&event.name), String::from_utf8_lossy(key));
                if let Some((device, name, unit)) = export::series(&name, &key) {
                    Sample { time, name: name.as_bytes(), value, unit, device }
                        .push(self.spool.process(location.process_index)?);
                }
                continue;
            }
            let key = if args.len() == 1 && (**key == *b"value" || *key == event.name) { &[][..] } else { key };
            let words: Vec<&[u8]> = [&event.name, &*id, key].into_iter().filter(|word| !word.is_empty()).collect();
            let sample = Sample { time, name: &words.join(&b' '), value, unit: "", device: location.device };
            sample.push(self.spool.process(location.process_index)?);
        }
        Ok(())
    }

    /// torch.profiler's `[memory]` events as allocations, and their totals, which are easier read as a graph.
    pub(super) fn memory_counters(&mut self, event: &Event, time: i64, args: &[Member]) -> Result<(), Cause> {
        if *event.name != *b"[memory]" || self.layout.is_export {
            return Ok(());
        }
        let Location { process_index, track, .. } = self.layout.locate(event, Side::Host, &mut self.spool)?;
        self.tensors.add(process_index, track, time, &mut Arguments::new(args));
        let args = &mut Arguments::new(args);
        let device = args.take("Device Id").filter(|_| args.take::<i64>("Device Type") != Some(0));
        let names = match device {
            Some(_) => ["Memory allocated", "Memory reserved"],
            None => ["Host memory allocated", "Host memory reserved"],
        };
        for (key, name) in ["Total Allocated", "Total Reserved"].into_iter().zip(names) {
            // The host has no cache of blocks, so its reserve is always zero.
            let bytes =
                args.take_with(key, Value::integer).filter(|&bytes| bytes != 0 || name != "Host memory reserved");
            if let Some(bytes) = bytes {
                let sample = Sample { time, name: name.as_bytes(), value: Number::Int(bytes), unit: "bytes", device };
                sample.push(self.spool.process(process_index)?);
            }
        }
        Ok(())
    }
}

//! The tables that say who a process was, which GPUs it had and what it lost.

use cuflow_format::{Damage, Health, Interval, NoteKind, Text};
use cuflow_timeline::{InputIndex, Timeline};
use parquet::errors::Result;

use super::columns::{RowGroup, known};
use super::context::{ProcessContext, arguments};

#[derive(Default)]
pub struct Note<'a> {
    process: Option<&'a str>,
    kind: &'static str,
    /// It would be a finding of `check`.
    is_loss: bool,
    count: Option<u64>,
    time: Option<Interval>,
    pub text: String,
}

impl Note<'_> {
    pub fn loss(kind: &'static str, text: String) -> Self {
        Self { kind, is_loss: true, text, ..Self::default() }
    }
}

/// Call it after the events have been read, which is when damage inside chunks is found.
pub fn notes_of<'a>(timeline: &Timeline, context: &'a ProcessContext) -> Vec<Note<'a>> {
    let process = context.process;
    let mut notes = Vec::from_iter(process.notes.iter().map(|note| Note {
        process: None,
        kind: match note.kind {
            NoteKind::Remark => "remark",
            NoteKind::Dropped => "dropped",
            NoteKind::Incomplete => "incomplete",
            NoteKind::Skipped => "skipped",
            NoteKind::Gap => "gap",
            NoteKind::Recovered => "recovered",
            NoteKind::Attached => "attached",
            NoteKind::LastSeen => "last_seen",
            NoteKind::Detail => "detail",
            NoteKind::Warps => "warps",
        },
        is_loss: matches!(note.kind, NoteKind::Dropped | NoteKind::Incomplete),
        count: known(note.count),
        time: process.time_of(note).map(|time| Interval::new(context.time(time.start), context.time(time.end))),
        text: note.text.clone(),
    }));
    if let count @ Some(_) = known(context.plan.untimed()) {
        notes.push(Note { count, ..Note::loss("untimed", "events with no measured start or end".into()) });
    }
    if let count @ Some(_) = known(context.missing_work) {
        notes.push(Note { count, ..Note::loss("missing_work", "launches whose GPU work is not in the trace".into()) });
    }
    if let Some((text, is_loss)) = context.missing_ranks.clone() {
        notes.push(Note { is_loss, ..Note::loss("missing_ranks", text) });
    }
    notes.extend(context.stuck.iter().map(|stuck| Note::loss("hung", format!("it waits in {}", stuck.name))));
    process.inputs.iter().for_each(|&input| add_input(&mut notes, timeline, input));
    notes.iter_mut().for_each(|note| note.process = Some(&context.key));
    notes
}

pub fn add_input(notes: &mut Vec<Note>, timeline: &Timeline, index: InputIndex) {
    let input = timeline.input(index);
    add_file(notes, &input.path.display().to_string(), input.store.health(), &timeline.damage(index));
}

fn add_file(notes: &mut Vec<Note>, name: &str, health: &Health, damage: &[Damage]) {
    for (source, health) in &health.inherited {
        add_file(notes, &format!("{name}: its source {source}"), health, &health.damage);
    }
    if let Some(first) = damage.first() {
        notes.push(Note { count: Some(damage.len() as u64), ..Note::loss("damaged", format!("{name}: {first}")) });
    }
    if health.tail_missing {
        notes.push(Note::loss("unfinished", format!("{name}: its last events may be missing")));
    }
}

pub fn notes(notes: &[Note]) -> Result<RowGroup> {
    RowGroup::encode("notes", notes, |out| {
        out.text("process", |note| note.process);
        out.text("kind", |note| Some(note.kind));
        out.flag("loss", |note| note.is_loss);
        out.int("count", |note| note.count.map(|count| count.try_into().unwrap_or(i64::MAX)));
        out.delta_int("start_ns", |note| Some(note.time?.start));
        out.delta_int("duration_ns", |note| Some(note.time?.duration()));
        out.text("text", |note| Some(&note.text));
    })
}

/// Takes one process, or none to describe the table.
pub fn processes(export: &str, rows: &[(&ProcessContext, &[Note])]) -> Result<RowGroup> {
    fn described<'a>(context: &'a ProcessContext, field: fn(&cuflow_format::Process) -> Text) -> Option<&'a str> {
        context.process.description.as_ref().and_then(|batch| known(batch.text(field(&batch.rows[0]))))
    }
    let span = |context: &ProcessContext| Some(context.span).filter(|span| span.is_timed());
    RowGroup::encode("processes", rows, |out| {
        out.text("process", |(context, _)| Some(&context.key));
        out.day("day", |(context, _)| context.wall_time(span(context)?.start));
        out.delta_int("start_ns", |(context, _)| Some(context.time(span(context)?.start)));
        out.text("name", |(context, _)| known(context.process.name.as_str()));
        out.delta_int("duration_ns", |(context, _)| Some(span(context)?.duration()));
        out.text("export", |_| Some(export));
        out.text("job", |(context, _)| described(context, |row| row.job));
        out.text("pod", |(context, _)| described(context, |row| row.pod));
        out.text("hostname", |(context, _)| known(context.process.host.as_str()));
        out.int("pid", |(context, _)| known(context.process.pid));
        out.int("world_size", |(context, _)| context.process.world_size);
        out.text("command", |(context, _)| known(context.process.command.as_str()));
        out.text("producer", |(context, _)| known(context.process.producer.as_str()));
        out.int("gpus", |(context, _)| Some(context.process.devices.len() as i64));
        out.int("events", |(context, _)| Some(context.events().cast_signed()));
        out.flag("whole", |(_, notes)| !notes.iter().any(|note| note.is_loss));
        out.text("args", |(context, _)| {
            let batch = context.process.description.as_ref()?;
            arguments(batch.args(batch.rows[0].args), |text| batch.text(text))
        });
    })
}

pub fn gpus(context: Option<&ProcessContext>) -> Result<RowGroup> {
    let devices = context.iter().flat_map(|context| context.process.devices.values());
    let rows = Vec::from_iter(devices.map(|batch| (batch.rows[0], batch)));
    RowGroup::encode("gpus", &rows, |out| {
        out.text("process", |_| Some(&context?.key));
        out.int("device", |(gpu, _)| Some(gpu.id));
        out.text("name", |(gpu, batch)| known(batch.text(gpu.name)));
        out.text("uuid", |(gpu, batch)| known(batch.text(gpu.uuid)));
        out.int("memory_bytes", |(gpu, _)| known(gpu.memory_bytes.cast_signed()));
        out.int("compute_major", |(gpu, _)| known(gpu.compute_major));
        out.int("compute_minor", |(gpu, _)| known(gpu.compute_major).and(Some(gpu.compute_minor)));
        out.int("multiprocessors", |(gpu, _)| known(gpu.multiprocessors));
    })
}

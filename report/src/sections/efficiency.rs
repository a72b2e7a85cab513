//! How near each operator comes to the limits of its GPU, from its shapes and types alone.

use std::cmp::Reverse;

use cuflow_analysis::Facts;
use cuflow_analysis::budget::Budget;
use cuflow_analysis::efficiency::{Efficiency, LATENCY, Totals};
use cuflow_analysis::usage::Usage;
use cuflow_meaning::cost::{strings, tensor_shapes};
use cuflow_meaning::peaks::Resource;

use crate::table::{Roofline, RooflinePoint};
use crate::words::{share, time};
use crate::{Section, Table, Unit};

pub const SECTION: Section = Section {
    name: "efficiency",
    about: "how near each operator comes to the GPU's limits",
    preview: 6,
    needs: |pass| {
        pass.need::<Efficiency>();
        pass.need::<Usage>();
    },
    table,
};

/// A smaller share of GPU time is not plotted.
const PLOTTED_SHARE: f64 = 0.005;

struct Row<'a> {
    operator: &'a str,
    shapes: &'a str,
    types: &'a str,
    totals: &'a Totals,
}

impl Row<'_> {
    fn label(&self) -> String {
        format!("{} {}", self.operator.trim_start_matches("aten::"), tensor_shapes(self.shapes)).trim_end().into()
    }

    fn bound(&self) -> Option<&'static str> {
        Some(if self.totals.compute_time? > self.totals.memory_time? { "compute" } else { "memory" })
    }

    /// A tensor that is still in the cache can be read faster than memory allows.
    fn of_roof(&self) -> Option<f64> {
        Some((self.totals.roof()? / self.totals.gpu.max(1) as f64).min(1.0))
    }

    fn per_nanosecond(&self, amount: Option<f64>) -> Option<f64> {
        Some(amount? / self.totals.gpu as f64)
    }

    fn point(&self) -> Option<RooflinePoint> {
        let (&Totals { flops, bytes, peaks, .. }, kind) =
            (self.totals, self.totals.arithmetic.unwrap_or(Resource::Fp32));
        let [peak, bandwidth] = [peaks.per_nanosecond(kind)? * 1e9, peaks.per_nanosecond(Resource::Memory)? * 1e9];
        let (intensity, rate) = (flops? / bytes?, self.per_nanosecond(flops)? * 1e9);
        let is_plottable = [intensity, rate].iter().all(|value| (1e-9..1e24).contains(value)) && self.bound().is_some();
        is_plottable.then_some(RooflinePoint {
            label: self.label(),
            kind: kind.name(),
            intensity,
            rate,
            peak,
            bandwidth,
        })
    }
}

fn table(facts: &Facts) -> Table {
    let efficiency = facts.get::<Efficiency>();
    let row = |(names, totals): (&[_; 3], _)| {
        let [operator, shapes, types] = names.map(|name| efficiency.strings.text(name));
        Row { operator, shapes, types, totals }
    };
    let mut rows = Vec::from_iter(efficiency.rows.iter().map(row));
    rows.sort_unstable_by_key(|row| (Reverse(row.totals.gpu), row.operator, row.shapes, row.types));
    let plotted = rows.iter().take_while(|row| row.totals.gpu as f64 >= efficiency.gpu as f64 * PLOTTED_SHARE);
    let whole = |amount: Option<f64>| amount.map(|amount| crate::Cell::Integer(amount.round() as i128));
    let known = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    Table::of(&rows)
        .column("operator", "", Unit::Name, |row| row.operator)
        .column("shapes", "", Unit::Name, |row| known(row.shapes))
        .column("types", "", Unit::Name, |row| (!row.types.is_empty()).then(|| Vec::from_iter(strings(row.types))))
        .column("", "operator", Unit::Name, Row::label)
        .column("count", "calls", Unit::Count, |row| row.totals.calls)
        .column("gpu_ns", "GPU", Unit::Time, |row| row.totals.gpu)
        .column("flops", "", Unit::Count, |row| whole(row.totals.flops))
        .column("bytes", "", Unit::Bytes, |row| whole(row.totals.bytes))
        .column("arithmetic", "as", Unit::Text, |row| row.totals.arithmetic.map(Resource::name))
        .column("tera_flops_per_s", "TFLOP/s", Unit::Number, |row| Some(row.per_nanosecond(row.totals.flops)? / 1e3))
        .column("gb_per_s", "memory", Unit::Rate, |row| row.per_nanosecond(row.totals.bytes))
        .column("bound", "bound", Unit::Text, Row::bound)
        .column("of_roof", "of roof", Unit::Share, Row::of_roof)
        .column("gain_ns", "to gain", Unit::Time, |row| Some((row.totals.gpu - row.totals.roof()? as i64).max(0)))
        .notes(if rows.is_empty() { Vec::new() } else { notes(facts, &rows) })
        .roofline(Roofline(plotted.filter_map(Row::point).collect()))
        .only_with_rows()
        .if_empty("The trace has no operators. Record with --pytorch=ops, or profile with record_shapes=True.")
}

/// The share of the steady state that its matrix arithmetic would fill at the GPU's peak. None if none of that is known.
fn utilisation(facts: &Facts) -> Option<f64> {
    let (time, judged) = (facts.get::<Efficiency>().steady_compute_time, Budget::of_all(facts.get()).judged());
    (time > 0.0 && judged > 0).then(|| time / judged as f64)
}

fn notes(facts: &Facts, rows: &[Row]) -> Vec<String> {
    let efficiency = facts.get::<Efficiency>();
    let share_of = |is_counted: &dyn Fn(&Row) -> bool| {
        rows.iter().filter(|row| is_counted(row)).fold(0.0, |sum, row| sum + row.totals.gpu as f64)
            / efficiency.gpu.max(1) as f64
    };
    let mut notes = vec![format!(
        "{} of GPU time has an operator, {} has FLOPs or bytes, and {} has a roof.",
        share(share_of(&|_| true)),
        share(share_of(&|row| row.totals.flops.or(row.totals.bytes).is_some())),
        share(share_of(&|row| row.totals.roof().is_some())),
    )];
    notes.extend(utilisation(facts).map(|utilisation| {
        let over = if facts.get::<Usage>().steady.iter().any(|it| it.has_steps()) { "a step" } else { "the trace" };
        let least = if efficiency.has_unknown_products { "at least " } else { "" };
        format!(
            "Model FLOPs utilisation is {least}{} over {over}, by the matrix arithmetic that is known.",
            share(utilisation)
        )
    }));
    let short = share_of(&|row| {
        row.totals.roof().is_some() && row.totals.gpu < LATENCY.saturating_mul(row.totals.calls as i64)
    });
    notes.extend((short > 0.1).then(|| {
        format!(
            "{} is in calls of under {}, which latency limits. Only fewer calls would gain there.",
            share(short),
            time(LATENCY)
        )
    }));
    let advice = [
        (share_of(&|row| row.shapes.is_empty()), "Some shapes are missing; torch.profiler needs record_shapes=True."),
        (
            share_of(&|row| !row.shapes.is_empty() && row.types.is_empty()),
            "Bytes need types. A recording has those of compiled code, and those that a kernel's name states.",
        ),
        (
            share_of(&|row| row.totals.bytes.is_some() && row.totals.memory_time.is_none()),
            "This GPU's peaks are not known. Give them with --peak.",
        ),
    ];
    notes.extend(advice.into_iter().filter(|(share, _)| *share > 0.1).map(|(_, advice)| advice.into()));
    notes
}

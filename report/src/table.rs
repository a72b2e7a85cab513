//! What a section makes: rows of cells, in columns that know their unit.

use cuflow_analysis::distribution::Distribution;
use cuflow_timeline::Process;

use crate::Section;
use crate::cells::{Cell, Cells};

/// What a column's cells mean, which decides how people see them. Programs get the bare values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Text,
    /// A text that may be long. In the terminal it goes last, and is cut to fit.
    Name,
    /// Sentences, which people see under their row.
    Prose,
    /// A plot made of characters, for the terminal alone.
    Spark,
    /// A number that is not a quantity, such as a pid.
    Id,
    Count,
    /// Nanoseconds.
    Time,
    /// A fraction, where 1 is 100%.
    Share,
    Bytes,
    /// Gigabytes a second.
    Rate,
    Number,
}

pub(crate) struct Column {
    /// The column's name in JSON and CSV. If it is empty, the column is left out of those.
    pub key: &'static str,
    /// The column's heading in the terminal and in HTML. If it is empty, the column is left out of those.
    pub title: &'static str,
    pub unit: Unit,
    pub cells: Cells,
}

/// A picture of a table, for the HTML page.
pub(crate) enum Plot {
    /// The keys of the columns that are stacked in each bar.
    Bars(&'static [&'static str]),
    Chart(Chart),
    Roofline(Roofline),
    Steps(StepPlot),
}

/// Step times in order, one series for each run or process.
pub struct StepPlot(pub Vec<(String, Vec<StepPoint>)>);

#[derive(Clone, Copy)]
pub struct StepPoint {
    pub number: u64,
    pub time: i64,
    /// Warm-up does not set the scale.
    pub is_steady: bool,
}

pub struct Roofline(pub Vec<RooflinePoint>);

/// A kernel. Its figures are positive, and its rates are by the second.
pub struct RooflinePoint {
    pub label: String,
    /// The kind of arithmetic, which decides the `peak` rate.
    pub kind: &'static str,
    /// Operations a byte.
    pub intensity: f64,
    pub rate: f64,
    pub peak: f64,
    /// The peak bandwidth of memory, in bytes a second.
    pub bandwidth: f64,
}

/// Shares over time, which is cut into equal steps.
pub struct Chart {
    /// In timeline time.
    pub start: i64,
    pub step: i64,
    /// For each level.
    pub legend: &'static [&'static str],
    pub strips: Vec<Strip>,
}

pub struct Strip {
    pub label: String,
    /// Each has a share for each step, and includes the levels before it.
    pub levels: Vec<Vec<f64>>,
    /// The share of each step that was not recorded.
    pub unknown: Vec<f64>,
}

#[derive(Default)]
pub struct Table {
    pub name: &'static str,
    pub about: &'static str,
    /// How many rows the overview shows.
    pub preview: usize,
    pub(crate) rows: usize,
    /// Its section has this many more.
    pub(crate) rows_left_out: usize,
    pub(crate) columns: Vec<Column>,
    /// The indexes of the rows, in order of priority for the overview. Empty if that is the rows' own order.
    pub(crate) ranking: Vec<usize>,
    pub(crate) notes: Vec<String>,
    /// The message to show if there are no rows.
    pub(crate) if_empty: String,
    /// It is on the overview even with no rows.
    pub(crate) is_always_shown: bool,
    /// With no rows, it is also left off the HTML page, unless it or the table before it was asked for.
    pub(crate) is_optional: bool,
    pub(crate) is_hidden_from_overview: bool,
    pub(crate) follow_up: Option<&'static Section>,
    pub(crate) plots: Vec<Plot>,
}

/// Makes a table column by column.
pub struct Builder<'r, R> {
    rows: &'r [R],
    table: Table,
}

impl Table {
    pub fn of<R>(rows: &[R]) -> Builder<'_, R> {
        Builder { rows, table: Self { rows: rows.len(), ..Self::default() } }
    }

    /// Lines for under the table.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The columns, with only the best `count` rows of the ranking, in their own order.
    pub(crate) fn best(&self, count: usize) -> Option<Self> {
        let mut rows = self.ranking.get(..count).filter(|_| count < self.rows)?.to_vec();
        rows.sort_unstable();
        let narrow =
            |column: &Column| Column { cells: rows.iter().map(|&row| column.cells.get(row)).collect(), ..*column };
        Some(Self { rows: count, columns: self.columns.iter().map(narrow).collect(), ..Self::default() })
    }

    pub(crate) fn column(&self, key: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.key == key)
    }

    pub(crate) fn data_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| !column.key.is_empty())
    }

    /// The columns for the terminal and HTML, without those that are null in every row.
    pub(crate) fn display_columns(&self) -> impl Iterator<Item = &Column> {
        let is_shown = |column: &&Column| !column.cells.are_all_null();
        self.columns.iter().filter(|column| !column.title.is_empty()).filter(is_shown)
    }
}

impl<'r, R> Builder<'r, R> {
    /// `key` names the column in JSON and CSV, and `title` in the terminal and HTML. An empty one leaves the column out
    /// of those formats.
    pub fn column<C: Into<Cell>>(
        mut self,
        key: &'static str,
        title: &'static str,
        unit: Unit,
        mut cell: impl FnMut(&'r R) -> C,
    ) -> Self {
        let cells = self.rows.iter().map(|row| cell(row).into()).collect();
        self.table.columns.push(Column { key, title, unit, cells });
        self
    }

    /// Adds the columns that identify a row's process.
    pub fn process<'p>(self, process: impl Fn(&'r R) -> &'p Process) -> Self {
        self.column("host", "", Unit::Text, |row| &*process(row).host)
            .column("pid", "", Unit::Id, |row| process(row).pid)
            .column("rank", "", Unit::Id, |row| process(row).rank)
    }

    /// The usual statistics, and each row's share of all rows' total.
    pub(crate) fn durations(self, times: impl Fn(&'r R) -> &'r Distribution) -> Self {
        let total: f64 = self.rows.iter().map(|row| times(row).total as f64).sum();
        self.column("count", "count", Unit::Count, |row| times(row).count)
            .column("total_ns", "total", Unit::Time, |row| times(row).total)
            .column("share", "of all", Unit::Share, |row| times(row).total as f64 / total)
            .column("mean_ns", "mean", Unit::Time, |row| times(row).mean())
            .column("median_ns", "median", Unit::Time, |row| times(row).median())
            .column("p99_ns", "p99", Unit::Time, |row| times(row).percentile(99))
            .column("min_ns", "", Unit::Time, |row| times(row).min)
            .column("max_ns", "", Unit::Time, |row| times(row).max)
    }

    /// The overview shows the rows with the least keys, rather than the first rows.
    pub fn preview_by<K: Ord>(mut self, key: impl Fn(&R) -> K) -> Self {
        self.table.ranking = (0..self.rows.len()).collect();
        self.table.ranking.sort_by_key(|&row| key(&self.rows[row]));
        self
    }

    pub fn notes(mut self, notes: impl IntoIterator<Item = String>) -> Self {
        self.table.notes.extend(notes);
        self
    }

    /// Plots the largest rows, each as a bar in which the columns with these keys are stacked.
    pub fn bars(mut self, keys: &'static [&'static str]) -> Self {
        self.table.plots.push(Plot::Bars(keys));
        self
    }

    pub fn chart(mut self, chart: Chart) -> Self {
        self.table.plots.push(Plot::Chart(chart));
        self
    }

    pub fn step_plot(mut self, plot: StepPlot) -> Self {
        self.table.plots.push(Plot::Steps(plot));
        self
    }

    pub fn roofline(mut self, roofline: Roofline) -> Self {
        self.table.plots.push(Plot::Roofline(roofline));
        self
    }

    /// Adds `section` to the report when this section alone is asked for. It must need no other accumulator.
    pub fn followed_by(mut self, section: &'static Section) -> Self {
        self.table.follow_up = Some(section);
        self
    }

    /// Shows the table on the overview even if it has no rows. Other empty tables are left off.
    pub fn always_shown(mut self) -> Self {
        self.table.is_always_shown = true;
        self
    }

    /// Leaves the table off the HTML page if it has no rows, for data that most traces do not record.
    pub fn only_with_rows(mut self) -> Self {
        self.table.is_optional = true;
        self
    }

    /// Leaves the table off the overview, for when it would say nothing new there.
    pub fn hide_from_overview_if(mut self, is_hidden_from_overview: bool) -> Self {
        self.table.is_hidden_from_overview = is_hidden_from_overview;
        self
    }

    /// Finishes the table. `if_empty` is the message to show if it has no rows.
    pub fn if_empty(self, if_empty: impl Into<String>) -> Table {
        Table { if_empty: if_empty.into(), ..self.table }
    }
}

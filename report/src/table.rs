//! What a section makes: rows of cells, in columns that know their unit.

/// What a column's cells mean, which decides how people see them. Programs get the bare values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Text,
    /// A text that may be long. In the terminal it goes last, and is cut to fit.
    Name,
    /// A number that is not a quantity, such as a pid.
    Id,
    Count,
    /// Nanoseconds.
    Time,
    /// 1 is all.
    Share,
    Bytes,
    /// Gigabytes a second.
    Rate,
    Number,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
pub enum Cell {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    List(Vec<Cell>),
}

pub(crate) struct Column {
    /// In JSON and CSV. A column with none is only for people.
    pub key: &'static str,
    /// For people. A column with none is only for programs.
    pub title: &'static str,
    pub unit: Unit,
    pub cells: Vec<Cell>,
}

/// A picture of a table, for the HTML page.
pub(crate) enum Plot {
    /// A bar for each of the first rows, in which the columns with these keys are stacked.
    Bars(&'static [&'static str]),
}

#[derive(Default)]
pub struct Table {
    pub name: &'static str,
    pub about: &'static str,
    /// How many rows the first screen shows.
    pub preview: usize,
    pub(crate) rows: usize,
    pub(crate) columns: Vec<Column>,
    pub(crate) notes: Vec<String>,
    /// Said in place of no rows.
    pub(crate) if_empty: &'static str,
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

    pub(crate) fn column(&self, key: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.key == key)
    }

    pub(crate) fn for_programs(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| !column.key.is_empty())
    }

    /// Without those that have nothing to say in any row.
    pub(crate) fn for_people(&self) -> impl Iterator<Item = &Column> {
        let is_shown = |column: &&Column| column.cells.iter().any(|cell| *cell != Cell::Null);
        self.columns.iter().filter(|column| !column.title.is_empty()).filter(is_shown)
    }
}

impl<'r, R> Builder<'r, R> {
    /// `key` is for programs and `title` for people. Leave one empty to hide the column from them.
    pub fn column<C: Into<Cell>>(
        mut self,
        key: &'static str,
        title: &'static str,
        unit: Unit,
        cell: impl Fn(&'r R) -> C,
    ) -> Self {
        let cells = self.rows.iter().map(|row| cell(row).into()).collect();
        self.table.columns.push(Column { key, title, unit, cells });
        self
    }

    pub fn notes(mut self, notes: impl IntoIterator<Item = String>) -> Self {
        self.table.notes.extend(notes);
        self
    }

    /// Plots the first rows, each as a bar in which the columns with these keys are stacked.
    pub fn bars(mut self, keys: &'static [&'static str]) -> Self {
        self.table.plots.push(Plot::Bars(keys));
        self
    }

    /// `if_empty` is what people are told in place of no rows.
    pub fn or_say(self, if_empty: &'static str) -> Table {
        Table { if_empty, ..self.table }
    }
}

impl Cell {
    pub(crate) fn number(&self) -> Option<f64> {
        match *self {
            Self::Integer(number) => Some(number as f64),
            Self::Float(number) => Some(number),
            _ => None,
        }
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl From<$type> for Cell {
            fn from(number: $type) -> Self {
                Self::Integer(number as i128)
            }
        }
    )*};
}

integers!(i64, u64, u32, usize);

/// So a share of nothing is null.
impl From<f64> for Cell {
    fn from(number: f64) -> Self {
        if number.is_finite() { Self::Float(number) } else { Self::Null }
    }
}

impl From<bool> for Cell {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl<T: Into<Cell>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<T: Into<Cell>> From<Vec<T>> for Cell {
    fn from(items: Vec<T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

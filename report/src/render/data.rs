//! JSON and CSV.

use std::io;

use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::{Cell, Report, Table, words};

struct Row<'t>(&'t Table, usize);

impl Serialize for Row<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.data_columns().map(|column| (column.key, column.cells.get(self.1))))
    }
}

/// An array of rows.
impl Serialize for Table {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq((0..self.rows).map(|row| Row(self, row)))
    }
}

/// An object that holds each table under its name.
impl Serialize for Report {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut object = out.serialize_map(None)?;
        object.serialize_entry("incomplete", &self.caveats)?;
        if self.has_summary {
            object.serialize_entry("summary", &Vec::from_iter(self.headline.iter().chain(&self.footer)))?;
        }
        self.figures.iter().try_for_each(|(key, value)| object.serialize_entry(key, value))?;
        self.tables.iter().try_for_each(|table| object.serialize_entry(table.name, table))?;
        object.end()
    }
}

impl Table {
    /// A line of keys, and a line for each row.
    pub fn write_csv(&self, out: impl io::Write) -> io::Result<()> {
        // The library's own conversion would hide that a pipe has closed.
        let plain = |error: csv::Error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        };
        let mut out = csv::Writer::from_writer(out);
        out.write_record(self.data_columns().map(|column| column.key)).map_err(plain)?;
        for row in 0..self.rows {
            out.write_record(self.data_columns().map(|column| field(&column.cells.get(row)))).map_err(plain)?;
        }
        out.flush()
    }
}

fn field(cell: &Cell) -> String {
    match cell {
        Cell::Null => String::new(),
        Cell::Bool(flag) => flag.to_string(),
        Cell::Integer(number) => number.to_string(),
        Cell::Float(number) => number.to_string(),
        // A spreadsheet would run it as a formula.
        Cell::Text(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => format!("'{}", words::plain(text)),
        Cell::Text(text) => words::plain(text),
        Cell::List(items) => items.iter().map(field).collect::<Vec<_>>().join(" "),
    }
}

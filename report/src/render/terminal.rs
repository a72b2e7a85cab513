//! Aligned columns.

use std::fmt::{self, Display, Formatter};

use super::{CAVEAT, shown};
use crate::table::Column;
use crate::{Cell, Report, Table, Unit, words};

/// A name keeps this much, however narrow the terminal.
const NAME_WIDTH: usize = 32;
/// The widest text in any column but the last.
const TEXT_WIDTH: usize = 40;
const TITLE_WIDTH: usize = 14;
const SCREEN_LINES: usize = 40;
const FIRST_CAVEATS: usize = 2;

/// How much of a report the terminal shows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// The first rows of each table, and fewer if they would not fit on a screen.
    FirstScreen,
    /// The first rows of each table.
    Overview,
    Everything,
}

impl Report {
    /// Names are cut to fit `width`. Every line is ended, and none is kept, since a table may have a million.
    pub fn to_terminal(&self, width: usize, detail: Detail) -> impl Display {
        let is_shown = |table: &&Table| {
            detail == Detail::Everything || table.preview > 0 && (table.rows > 0 || table.is_always_shown)
        };
        let limit =
            |table: &Table| if detail == Detail::Everything { table.rows } else { table.preview.min(table.rows) };
        let tables = Vec::from_iter(self.tables.iter().filter(is_shown).map(|table| (table, limit(table))));
        fmt::from_fn(move |out| match detail {
            Detail::FirstScreen => self.write_first_screen(tables.clone(), width, out),
            _ => self.write(&tables, width, detail, out),
        })
    }

    fn write_first_screen(&self, mut tables: Vec<(&Table, usize)>, width: usize, out: &mut Formatter) -> fmt::Result {
        let draw = |tables: &[_]| fmt::from_fn(|out| self.write(tables, width, Detail::FirstScreen, out)).to_string();
        let mut text = draw(&tables);
        // The last table gives way first.
        for (table, fewest) in [(2, 3), (1, 2), (2, 1), (1, 1)] {
            while text.lines().count() > SCREEN_LINES
                && let Some((_, rows)) = tables.get_mut(table).filter(|it| it.1 > fewest)
            {
                *rows -= 1;
                text = draw(&tables);
            }
        }
        text.lines().take(SCREEN_LINES).try_for_each(|line| writeln!(out, "{line}"))
    }

    fn write(&self, tables: &[(&Table, usize)], width: usize, detail: Detail, out: &mut Formatter) -> fmt::Result {
        let mut blocks: Vec<Box<dyn Display>> = Vec::new();
        let block =
            |lines: Vec<String>| (!lines.is_empty()).then(|| Box::new(lines.join("\n") + "\n") as Box<dyn Display>);
        if !self.caveats.is_empty() {
            let shown = if detail == Detail::FirstScreen { FIRST_CAVEATS } else { usize::MAX };
            let caveats = self.caveats.iter().take(shown).map(|caveat| format!("  {}", words::plain(caveat)));
            let more = (self.caveats.len() > shown)
                .then(|| format!("  and {} more: cuflow check", self.caveats.len() - shown));
            blocks.extend(block([format!("{CAVEAT}:")].into_iter().chain(caveats).chain(more).collect()));
        }
        blocks.extend(block(self.headline.iter().flat_map(|line| wrap("", "", &words::plain(line), width)).collect()));
        // Only the first screen counts its lines. Elsewhere a note stays on one, for `grep`.
        let note_width = if detail == Detail::FirstScreen { width.saturating_sub(2) } else { usize::MAX };
        for &(table, rows) in tables {
            blocks.push(Box::new(fmt::from_fn(move |out| table.write(width, rows, note_width, out))));
        }
        let notes = self.left_out.iter().map(|line| format!("note: {line}"));
        blocks.extend(block(notes.chain(self.footer.clone()).map(|line| words::plain(&line)).collect()));
        blocks.iter().enumerate().try_for_each(|(at, block)| write!(out, "{}{block}", if at > 0 { "\n" } else { "" }))
    }
}

impl Table {
    fn write(&self, width: usize, limit: usize, note_width: usize, out: &mut Formatter) -> fmt::Result {
        writeln!(out, "{}: {}", self.name, self.about)?;
        let (rows, mut indented) = (self.rows.min(limit), |line: &str| writeln!(out, "  {line}"));
        match rows {
            0 => indented(&self.if_empty)?,
            _ => self.best(rows).as_ref().unwrap_or(self).grid(width.saturating_sub(2), rows, &mut indented)?,
        }
        if let more @ 1.. = self.rows - rows + self.rows_left_out {
            indented(&format!("and {} more: --section {}", words::count(more as u64), self.name))?;
        }
        let mut notes = self.notes.iter().flat_map(|note| wrap("", "  ", &words::plain(note), note_width));
        notes.try_for_each(|line| indented(&line))
    }

    /// Names go last, where their length and script cannot upset the other columns.
    fn grid(&self, width: usize, rows: usize, mut write: impl FnMut(&str) -> fmt::Result) -> fmt::Result {
        let (prose, mut columns): (Vec<_>, Vec<_>) =
            self.display_columns().partition(|column| column.unit == Unit::Prose);
        columns.sort_by_key(|column| column.unit == Unit::Name);
        let (mut fitted, mut used) = (Vec::new(), 0);
        for (index, column) in columns.iter().enumerate() {
            let room = if index + 1 == columns.len() { width.saturating_sub(used).max(NAME_WIDTH) } else { TEXT_WIDTH };
            let column = Fitted::new(column, rows, room);
            used += column.width + 2;
            fitted.push(column);
        }
        write(String::from_iter(fitted.iter().map(|it| it.padded(it.column.title))).trim_end())?;
        for row in 0..rows {
            write(String::from_iter(fitted.iter().map(|it| it.padded(&it.text(row)))).trim_end())?;
            let cells = prose.iter().map(|column| (column, column.cells.get(row)));
            for (column, cell) in cells.filter(|(_, cell)| *cell != Cell::Null) {
                let (title, indent) = (format!("{:>TITLE_WIDTH$}: ", column.title), " ".repeat(TITLE_WIDTH + 2));
                wrap(&title, &indent, &shown(&cell, column.unit), width).iter().try_for_each(|line| write(line))?;
            }
        }
        Ok(())
    }
}

/// A column whose width is settled.
struct Fitted<'t> {
    column: &'t Column,
    /// Its texts, if any had to be cut.
    cut: Option<Vec<String>>,
    width: usize,
}

impl<'t> Fitted<'t> {
    fn new(column: &'t Column, rows: usize, room: usize) -> Self {
        let widest = |it: &Self| (0..rows).map(|row| it.text(row).chars().count()).max().unwrap_or(0);
        let mut fitted = Self { column, cut: None, width: 0 };
        fitted.width = widest(&fitted);
        if fitted.width > room {
            fitted.cut = Some(words::cut_apart(&Vec::from_iter((0..rows).map(|row| fitted.text(row))), room));
            fitted.width = widest(&fitted);
        }
        Self { width: fitted.width.max(column.title.chars().count()), ..fitted }
    }

    fn text(&self, row: usize) -> String {
        self.cut.as_ref().map_or_else(|| shown(&self.column.cells.get(row), self.column.unit), |cut| cut[row].clone())
    }

    fn padded(&self, text: &str) -> String {
        let width = self.width;
        if self.column.unit.is_text() { format!("{text:<width$}  ") } else { format!("{text:>width$}  ") }
    }
}

/// Breaks `text` between words. The first line begins with `first`, and the others with `indent`.
fn wrap(first: &str, indent: &str, text: &str, width: usize) -> Vec<String> {
    let mut words = text.split(' ');
    let mut lines = vec![format!("{first}{}", words.next().unwrap_or_default())];
    for word in words {
        match lines.last_mut().filter(|line| line.chars().count() + word.chars().count() < width.max(2 * NAME_WIDTH)) {
            Some(line) => *line += &format!(" {word}"),
            None => lines.push(format!("{indent}{word}")),
        }
    }
    lines
}

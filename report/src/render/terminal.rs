//! Aligned columns.

use super::{CAVEAT, shown};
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
    /// Names are cut to fit `width`.
    pub fn to_terminal(&self, width: usize, detail: Detail) -> String {
        let is_shown = |table: &&Table| {
            detail == Detail::Everything || table.preview > 0 && (table.rows > 0 || table.is_always_shown)
        };
        let limit =
            |table: &Table| if detail == Detail::Everything { table.rows } else { table.preview.min(table.rows) };
        let mut tables = Vec::from_iter(self.tables.iter().filter(is_shown).map(|table| (table, limit(table))));
        let mut lines = self.lines(&tables, width, detail);
        if detail == Detail::FirstScreen {
            // The last table gives way first.
            for (table, fewest) in [(2, 3), (1, 2), (2, 1), (1, 1)] {
                while lines.len() > SCREEN_LINES
                    && let Some((_, rows)) = tables.get_mut(table).filter(|it| it.1 > fewest)
                {
                    *rows -= 1;
                    lines = self.lines(&tables, width, detail);
                }
            }
            lines.truncate(SCREEN_LINES);
        }
        lines.join("\n")
    }

    fn lines(&self, tables: &[(&Table, usize)], width: usize, detail: Detail) -> Vec<String> {
        let mut blocks = Vec::new();
        if !self.caveats.is_empty() {
            let shown = if detail == Detail::FirstScreen { FIRST_CAVEATS } else { usize::MAX };
            let caveats = self.caveats.iter().take(shown).map(|caveat| format!("  {}", words::plain(caveat)));
            let more = (self.caveats.len() > shown)
                .then(|| format!("  and {} more: cuflow check", self.caveats.len() - shown));
            blocks.push([format!("{CAVEAT}:")].into_iter().chain(caveats).chain(more).collect());
        }
        blocks.push(self.headline.iter().flat_map(|line| wrap("", "", &words::plain(line), width)).collect());
        // Only the first screen counts its lines. Elsewhere a note stays on one, for `grep`.
        let note_width = if detail == Detail::FirstScreen { width.saturating_sub(2) } else { usize::MAX };
        blocks.extend(tables.iter().map(|(table, rows)| table.lines(width, *rows, note_width)));
        let notes = self.left_out.iter().map(|line| format!("note: {line}"));
        blocks.push(notes.chain(self.footer.clone()).map(|line| words::plain(&line)).collect());
        blocks.retain(|lines: &Vec<_>| !lines.is_empty());
        blocks.join(&String::new())
    }
}

impl Table {
    fn lines(&self, width: usize, limit: usize, note_width: usize) -> Vec<String> {
        let mut lines = vec![format!("{}: {}", self.name, self.about)];
        let rows = self.rows.min(limit);
        let best = self.best(rows);
        let source = best.as_ref().unwrap_or(self);
        let mut body = if rows == 0 { vec![self.if_empty.clone()] } else { source.grid(width.saturating_sub(2), rows) };
        if let more @ 1.. = self.rows - rows + self.rows_left_out {
            body.push(format!("and {} more: --section {}", words::count(more as u64), self.name));
        }
        body.extend(self.notes.iter().flat_map(|note| wrap("", "  ", &words::plain(note), note_width)));
        lines.extend(body.into_iter().map(|line| format!("  {line}")));
        lines
    }

    /// Names go last, where their length and script cannot upset the other columns.
    fn grid(&self, width: usize, rows: usize) -> Vec<String> {
        let (prose, mut columns): (Vec<_>, Vec<_>) =
            self.display_columns().partition(|column| column.unit == Unit::Prose);
        columns.sort_by_key(|column| column.unit == Unit::Name);
        let (mut lines, mut used) = (vec![String::new(); rows + 1], 0);
        for (index, column) in columns.iter().enumerate() {
            let room = if index + 1 == columns.len() { width.saturating_sub(used).max(NAME_WIDTH) } else { TEXT_WIDTH };
            let cells = Vec::from_iter((0..rows).map(|row| shown(&column.cells.get(row), column.unit)));
            let cells = words::cut_apart(&cells, room);
            let texts: Vec<_> = [column.title.into()].into_iter().chain(cells).collect();
            let wide = texts.iter().map(|text| text.chars().count()).max().unwrap_or(0);
            for (line, text) in lines.iter_mut().zip(texts) {
                *line += &if column.unit.is_text() { format!("{text:<wide$}  ") } else { format!("{text:>wide$}  ") };
            }
            used += wide + 2;
        }
        let mut grid = Vec::new();
        for (line, row) in lines.into_iter().zip([None].into_iter().chain((0..rows).map(Some))) {
            grid.push(line.trim_end().into());
            let cells = prose.iter().filter_map(|column| Some((column, column.cells.get(row?))));
            for (column, cell) in cells.filter(|(_, cell)| *cell != Cell::Null) {
                let (title, indent) = (format!("{:>TITLE_WIDTH$}: ", column.title), " ".repeat(TITLE_WIDTH + 2));
                grid.extend(wrap(&title, &indent, &shown(&cell, column.unit), width));
            }
        }
        grid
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

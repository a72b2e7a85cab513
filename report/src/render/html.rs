//! One page that needs nothing else.

use std::fmt::{self, Display, Formatter};

use cuflow_viewer_assets::{REPORT_SCRIPT, REPORT_STYLE};

use super::{CAVEAT, shown};
use crate::table::Plot;
use crate::{Report, Table, Unit, words};

/// A browser grows slow with more rows than this.
const MAX_ROWS: usize = 2000;
const MAX_TEXT: usize = 1000;
/// About as many letters as the style sheet lets a cell show.
const NAME_WIDTH: usize = 64;

/// Text that is escaped for use in an element or a quoted attribute.
pub(super) struct Text<'a>(pub &'a str);

impl Display for Text<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        words::plain(&words::cut(self.0, MAX_TEXT)).chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(out, "&#{};", u32::from(character)),
            _ => write!(out, "{character}"),
        })
    }
}

impl Report {
    pub fn to_html(&self) -> String {
        fmt::from_fn(|out| self.page(out)).to_string()
    }

    fn page(&self, out: &mut Formatter) -> fmt::Result {
        let title = Text(&self.title);
        writeln!(
            out,
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>{title} - cuflow</title>
<style>{REPORT_STYLE}</style>
<header><h1>{title}</h1><nav>"#
        )?;
        let tables = self.tables.iter().filter(|table| table.rows > 0 || !table.is_optional || self.tables.len() <= 2);
        let mut tables = Vec::from_iter(tables);
        // With no GPU work, as in a core dump, the few that have rows would lie below many that have none.
        tables.sort_by_key(|table| table.rows == 0 && self.headline.is_empty());
        tables.iter().try_for_each(|Table { name, .. }| write!(out, r##"<a href="#{name}">{name}</a>"##))?;
        writeln!(out, "</nav></header>\n<main>")?;
        if !self.caveats.is_empty() {
            write!(out, "<aside><b>{CAVEAT}.</b>")?;
            self.caveats.iter().try_for_each(|caveat| write!(out, "<p>{}</p>", Text(caveat)))?;
            writeln!(out, "</aside>")?;
        }
        if !self.headline.is_empty() {
            write!(out, r#"<div class="headline">"#)?;
            self.footer.iter().chain(&self.headline).try_for_each(|line| write!(out, "<p>{}</p>", Text(line)))?;
            writeln!(out, "</div>")?;
        }
        self.left_out.iter().try_for_each(|line| writeln!(out, r#"<p class="note">Note: {}.</p>"#, Text(line)))?;
        tables.iter().try_for_each(|table| table.section(out))?;
        writeln!(out, "</main>\n<script>{REPORT_SCRIPT}</script>")
    }
}

impl Table {
    fn section(&self, out: &mut Formatter) -> fmt::Result {
        writeln!(out, r#"<section id="{0}"><h2>{0} <small>{1}</small></h2>"#, self.name, Text(self.about))?;
        if self.rows == 0 {
            writeln!(out, r#"<p class="note">{}</p>"#, Text(&self.if_empty))?;
        } else {
            self.plots.iter().try_for_each(|plot| match plot {
                Plot::Bars(keys) => self.bars(keys, out),
                Plot::Chart(chart) => chart.draw(out),
                Plot::Roofline(roofline) => roofline.draw(out),
                Plot::Steps(steps) => steps.draw(out),
            })?;
            self.table(out)?;
        }
        self.notes.iter().try_for_each(|note| writeln!(out, r#"<p class="note">{}</p>"#, Text(note)))?;
        writeln!(out, "</section>")
    }

    fn table(&self, out: &mut Formatter) -> fmt::Result {
        let drawn = self.display_columns().filter(|column| column.unit != Unit::Spark);
        let (prose, columns): (Vec<_>, Vec<_>) = drawn.partition(|column| column.unit == Unit::Prose);
        // Prose goes under a row's name, in the one column that wraps.
        let wide = columns.iter().position(|column| column.unit == Unit::Name).filter(|_| !prose.is_empty());
        let class = |index: usize| match columns[index].unit.is_text() {
            true if wide == Some(index) => r#" class="text wide""#,
            true => r#" class="text""#,
            false => "",
        };
        write!(out, r#"<div class="{}"><table><thead><tr>"#, if prose.is_empty() { "scroll" } else { "prose" })?;
        for (index, column) in columns.iter().enumerate() {
            write!(out, "<th{}><button>{}</button>", class(index), Text(column.title))?;
        }
        writeln!(out, "<tbody>")?;
        let rows = 0..self.rows.min(MAX_ROWS);
        let names = columns.iter().find(|column| column.unit == Unit::Name && wide.is_none()).map(|column| {
            let names = Vec::from_iter(rows.clone().map(|row| shown(&column.cells.get(row), column.unit)));
            (column.title, words::cut_apart(&names, NAME_WIDTH))
        });
        for row in rows {
            write!(out, "<tr>")?;
            for (index, column) in columns.iter().enumerate() {
                write!(out, "<td{}", class(index))?;
                if let Some(number) = column.cells.get(row).number() {
                    write!(out, r#" data-value="{number}""#)?;
                }
                let text = shown(&column.cells.get(row), column.unit);
                if column.unit == Unit::Name {
                    let full = self.column("name").map(|name| shown(&name.cells.get(row), name.unit));
                    write!(out, r#" title="{}""#, Text(full.as_ref().unwrap_or(&text)))?;
                }
                let name = names.as_ref().filter(|(title, _)| *title == column.title).map(|(_, names)| &names[row]);
                write!(out, ">{}", Text(name.unwrap_or(&text)))?;
                for remark in prose.iter().filter(|it| wide == Some(index) && it.cells.get(row) != crate::Cell::Null) {
                    let text = shown(&remark.cells.get(row), remark.unit);
                    write!(out, "<p><b>{}</b><span>{}</span></p>", remark.title, Text(&text))?;
                }
            }
            writeln!(out, "</tr>")?;
        }
        writeln!(out, "</table></div>")?;
        if self.rows > MAX_ROWS {
            let (first, all) = (words::count(MAX_ROWS as u64), words::count(self.rows as u64));
            writeln!(out, r#"<p class="note">The first {first} of {all} rows. JSON and CSV have them all.</p>"#)?;
        }
        Ok(())
    }
}

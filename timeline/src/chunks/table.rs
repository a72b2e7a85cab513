//! The events of one chunk, as columns, as rows, or as both.
//!
//! Most readers of calls and kernels want a few fields of each, and making whole rows would be most of their work.

use std::sync::OnceLock;

use cuflow_format::{Batch, Columns, Event};

pub(super) struct Table<E: Event> {
    /// It has no rows.
    pub texts: Batch<E>,
    columns: Option<Columns<E>>,
    rows: OnceLock<Vec<E>>,
}

impl<E: Event> Table<E> {
    pub fn of_columns((texts, columns): (Batch<E>, Columns<E>)) -> Self {
        Self { texts, columns: Some(columns), rows: OnceLock::new() }
    }

    pub fn of_rows(mut texts: Batch<E>) -> Self {
        Self { rows: std::mem::take(&mut texts.rows).into(), texts, columns: None }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.columns.as_ref().map_or_else(|| self.rows().len(), |columns| columns.rows)
    }

    /// `read` is compiled for both forms, so that it reads only the columns that it uses.
    #[inline(always)]
    pub fn with<T>(&self, index: u16, read: impl Fn(&E) -> T) -> T {
        match &self.columns {
            Some(columns) => read(&columns.row(index.into())),
            None => read(&self.rows()[usize::from(index)]),
        }
    }

    /// Likewise.
    #[inline(always)]
    pub fn for_each(&self, mut each: impl FnMut(u16, &E)) {
        if let Some(columns) = &self.columns {
            for index in 0..columns.rows {
                each(index as u16, &columns.row(index));
            }
        } else {
            for (index, row) in self.rows().iter().enumerate() {
                each(index as u16, row);
            }
        }
    }

    #[inline(always)]
    pub fn rows(&self) -> &[E] {
        self.rows.get_or_init(|| self.columns.as_ref().map(Columns::to_rows).unwrap_or_default())
    }

    pub fn rows_mut(&mut self) -> &mut [E] {
        self.rows();
        self.columns = None;
        self.rows.get_mut().expect("they have just been made")
    }
}

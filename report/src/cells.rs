//! The values in a table.

use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
pub enum Cell {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(Arc<str>),
    List(Vec<Cell>),
}

/// The cells of one column. A table may have a million rows, so those of one type are stored bare.
pub(crate) enum Cells {
    /// This many cells, all of them null.
    Nulls(usize),
    /// The least value is null, here and in the next.
    SmallIntegers(Vec<i32>),
    Integers(Vec<i64>),
    /// NaN is null.
    Floats(Vec<f64>),
    Texts(Vec<Option<Arc<str>>>),
    Mixed(Vec<Cell>),
}

impl Cells {
    pub fn get(&self, row: usize) -> Cell {
        match self {
            Self::Nulls(_) => Cell::Null,
            Self::SmallIntegers(all) => Some(all[row]).filter(|&number| number != i32::MIN).map(i64::from).into(),
            Self::Integers(all) => Some(all[row]).filter(|&number| number != i64::MIN).into(),
            Self::Floats(all) => all[row].into(),
            Self::Texts(all) => all[row].clone().map_or(Cell::Null, Cell::Text),
            Self::Mixed(all) => all[row].clone(),
        }
    }

    pub fn are_all_null(&self) -> bool {
        matches!(self, Self::Nulls(_))
    }

    /// `rows` is how many there will be, at least.
    fn push(&mut self, cell: Cell, rows_before: usize, rows: usize) {
        fn nulls<T: Clone>(null: T, count: usize, room: usize) -> Vec<T> {
            let mut all = Vec::with_capacity(room);
            all.resize(count, null);
            all
        }
        let fits = |number: i128, most: i64| number.unsigned_abs() <= most as u128;
        match (&mut *self, cell) {
            (Self::Nulls(count), Cell::Null) => *count += 1,
            (Self::SmallIntegers(all), Cell::Null) => all.push(i32::MIN),
            (Self::SmallIntegers(all), Cell::Integer(number)) if fits(number, i32::MAX.into()) => {
                all.push(number as i32)
            }
            (Self::Integers(all), Cell::Null) => all.push(i64::MIN),
            (Self::Integers(all), Cell::Integer(number)) if fits(number, i64::MAX) => all.push(number as i64),
            (Self::Floats(all), Cell::Null) => all.push(f64::NAN),
            (Self::Floats(all), Cell::Float(number)) => all.push(number),
            (Self::Texts(all), Cell::Null) => all.push(None),
            (Self::Texts(all), Cell::Text(text)) => all.push(Some(text)),
            (Self::Mixed(all), cell) => all.push(cell),
            (_, cell) => {
                *self = match (&*self, &cell) {
                    (Self::Nulls(_), Cell::Integer(_)) => Self::SmallIntegers(nulls(i32::MIN, rows_before, rows)),
                    (Self::SmallIntegers(all), Cell::Integer(_)) => Self::Integers(
                        all.iter().map(|&it| if it == i32::MIN { i64::MIN } else { it.into() }).collect(),
                    ),
                    (Self::Nulls(_), Cell::Float(_)) => Self::Floats(nulls(f64::NAN, rows_before, rows)),
                    (Self::Nulls(_), Cell::Text(_)) => Self::Texts(nulls(None, rows_before, rows)),
                    _ => Self::Mixed((0..rows_before).map(|row| self.get(row)).collect()),
                };
                self.push(cell, rows_before, rows);
            }
        }
    }
}

impl FromIterator<Cell> for Cells {
    fn from_iter<I: IntoIterator<Item = Cell>>(cells: I) -> Self {
        let (mut all, cells) = (Self::Nulls(0), cells.into_iter());
        let rows = cells.size_hint().0;
        cells.enumerate().for_each(|(row, cell)| all.push(cell, row, rows));
        all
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

/// NaN and infinity become null, so that a share of zero is null.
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
        Self::Text(text.into())
    }
}

impl From<&Arc<str>> for Cell {
    fn from(text: &Arc<str>) -> Self {
        Self::Text(text.clone())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_gives_back_what_it_was_given() {
        let samples: [Cell; 8] = [
            Cell::Null,
            7u32.into(),
            u64::MAX.into(),
            i64::MIN.into(),
            i64::from(i32::MIN).into(),
            0.5.into(),
            "a".into(),
            true.into(),
        ];
        for (first, second) in samples.iter().flat_map(|first| samples.iter().map(move |second| (first, second))) {
            let given = [Cell::Null, first.clone(), second.clone(), Cell::Null];
            let cells = Cells::from_iter(given.clone());
            assert_eq!([0, 1, 2, 3].map(|row| cells.get(row)), given);
        }
    }
}

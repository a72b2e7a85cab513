//! Text and numbers for people.

/// One line, with control characters and changes of writing direction spelled out.
pub fn plain(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}') {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// At most `width` characters, the last of which says if there were more.
pub fn cut(text: &str, width: usize) -> String {
    match text.chars().nth(width) {
        Some(_) => text.chars().take(width.saturating_sub(1)).chain(['…']).collect(),
        None => text.into(),
    }
}

/// Cuts each name to `width` characters. One that begins like another keeps the part where the two differ.
pub fn cut_apart(names: &[String], width: usize) -> Vec<String> {
    const CONTEXT: usize = 6;
    // So much of where they differ is enough to tell what each is.
    const TELLING: usize = 20;
    let mut order = Vec::from_iter(0..names.len());
    order.sort_by_key(|&index| &names[index]);
    let mut shared = vec![0; names.len()];
    for pair in order.windows(2).filter(|pair| names[pair[0]] != names[pair[1]]) {
        let length = names[pair[0]].chars().zip(names[pair[1]].chars()).take_while(|(a, b)| a == b).count();
        pair.iter().for_each(|&index| shared[index] = shared[index].max(length));
    }
    let shorten = |(name, shared): (&String, usize)| {
        let (length, head) = (name.chars().count(), width / 3);
        if length <= width || shared + TELLING < width || shared <= head + CONTEXT || width < 4 * CONTEXT {
            return cut(name, width);
        }
        let tail = String::from_iter(name.chars().skip((shared - CONTEXT).min(length - (width - head - 1))));
        format!("{}…{}", String::from_iter(name.chars().take(head)), cut(&tail, width - head - 1))
    };
    names.iter().zip(shared).map(shorten).collect()
}

/// Such as `a, b and c`.
pub fn listed(items: &[&str]) -> String {
    match items {
        [most @ .., last] if !most.is_empty() => format!("{} and {last}", most.join(", ")),
        _ => items.concat(),
    }
}

/// Tells apart the instances of a template that share a short name: `add`, `add (2)` and so on.
#[derive(Default)]
pub struct Numbering<'a>(std::collections::HashMap<&'a str, u32>);

impl<'a> Numbering<'a> {
    pub fn with_capacity(names: usize) -> Self {
        Self(std::collections::HashMap::with_capacity(names))
    }

    pub fn label(&mut self, name: &'a str) -> String {
        self.renamed(name).unwrap_or_else(|| name.into())
    }

    /// None the first time.
    pub fn renamed(&mut self, name: &'a str) -> Option<String> {
        let uses = *self.0.entry(name).and_modify(|uses| *uses += 1).or_insert(1);
        (uses > 1).then(|| format!("{name} ({uses})"))
    }
}

/// Such as `1,200`.
pub fn count(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", self::count(count / 1000), count % 1000),
    }
}

/// Such as `1 copy` or `1,200 copies`.
pub fn counted(number: u64, one: &str, many: &str) -> String {
    format!("{} {}", count(number), if number == 1 { one } else { many })
}

/// Such as `2.50 s`.
pub fn time(nanoseconds: i64) -> String {
    scaled(nanoseconds as f64, 1000.0, &["ns", "us", "ms", "s"])
}

/// Such as `12.5 MiB`.
pub fn bytes(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

/// Such as `12.5%`.
pub fn share(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// To three digits, but with all of its whole part.
pub fn number(number: f64) -> String {
    let decimals = [9.995, 99.95].into_iter().filter(|&limit| number.abs() < limit).count();
    format!("{number:.decimals$}")
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value.abs() >= step - 0.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    format!("{} {}", if unit == 0 { value.to_string() } else { number(value) }, units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(plain("a\x1b[2J\n\u{9b}\u{202E}é\\"), r"a\u{1b}[2J\n\u{9b}\u{202e}é\");
    }

    #[test]
    fn long_names_are_cut_where_they_are_alike() {
        let names = ["fprop", "bprop"].map(|end| format!("cudnn_generated_fort_native_sdpa_sm90_flash_{end}_f16"));
        let names = [&names[..], &["z".repeat(40)]].concat();
        let cut = ["cudnn_gene…m90_flash_fprop_f16", "cudnn_gene…m90_flash_bprop_f16", &format!("{}…", "z".repeat(29))];
        assert_eq!(cut_apart(&names, 30), cut);
    }

    #[test]
    fn numbers_keep_three_digits_as_they_round_up() {
        let times = [0, 999, 1000, 9996, 999_499, 999_500, -25_000, 4_000_000_000_000].map(time);
        assert_eq!(times, ["0 ns", "999 ns", "1.00 us", "10.0 us", "999 us", "1.00 ms", "-25.0 us", "4000 s"]);
        assert_eq!([bytes(5 << 30), count(1_002_003), cut("éééé", 3)], ["5.00 GiB", "1,002,003", "éé…"]);
    }
}

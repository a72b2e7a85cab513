//! A module's GPU code as it was loaded: its functions, source lines and barriers.

use std::ops::Range;

use cuflow_meaning::function_name;
use gimli::{AttributeValue, DebugLine, DebugLineOffset, DwLne, EndianSlice, LineInstruction, LineRow, LittleEndian};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget, SymbolKind};

/// From Volta on.
pub const INSTRUCTION_BYTES: u64 = 16;
/// NVIDIA's addition to a line program. It gives the row that a function was inlined at, counted from 1 within the
/// sequence, and where that function's name is in `.debug_str`.
const INLINED_AT: DwLne = DwLne(0x90);
const MAX_INLINED: usize = 64;

type Elf<'a> = ElfFile64<'a, object::LittleEndian>;

#[derive(Default)]
pub struct Cubin {
    bytes: Vec<u8>,
    /// By start. One that is not inlined may lie within its kernel.
    functions: Vec<Function>,
    rows: Vec<Row>,
    /// The positions of `rows`, by address.
    by_address: Vec<usize>,
    files: Vec<String>,
    names: Range<usize>,
}

struct Function {
    addresses: Range<u64>,
    name: String,
    /// Where its code is in the cubin.
    offset: u64,
}

/// A line of zero ends a sequence.
#[derive(Clone, Copy)]
struct Row {
    address: u64,
    file: Option<usize>,
    line: u32,
    /// The caller's row, and the offset of this function's name.
    inlined: Option<(usize, usize)>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frame {
    pub function: String,
    pub file: String,
    pub line: u32,
}

impl Cubin {
    pub fn new(bytes: Vec<u8>) -> Self {
        let mut cubin = Self::default();
        if let Ok(elf) = Elf::parse(&*bytes) {
            let names = elf.section_by_name(".debug_str").and_then(|it| it.file_range()).unwrap_or_default();
            cubin.names = names.0 as usize..names.0.saturating_add(names.1) as usize;
            cubin.add_functions(&elf);
            cubin.add_lines(&line_programs(&elf).unwrap_or_default());
        }
        cubin.by_address = (0..cubin.rows.len()).collect();
        cubin.by_address.sort_by_key(|&at| (cubin.rows[at].address, cubin.rows[at].line > 0));
        Self { bytes, ..cubin }
    }

    /// The symbol of the innermost function that holds an address, and how far into it that is.
    pub fn function(&self, address: u64) -> Option<(&str, u64)> {
        self.function_at(address).map(|function| (&*function.name, address - function.addresses.start))
    }

    /// The start of the outermost function that holds an address.
    pub fn kernel_start(&self, address: u64) -> Option<u64> {
        self.functions.iter().find(|function| function.addresses.contains(&address)).map(|it| it.addresses.start)
    }

    /// Innermost first. Empty if the address is not of this module.
    pub fn frames(&self, address: u64) -> Vec<Frame> {
        let Some((symbol, _)) = self.function(address) else { return Vec::new() };
        let before = &self.by_address[..self.by_address.partition_point(|&at| self.rows[at].address <= address)];
        let innermost = before.last().map(|&at| self.rows[at]).filter(|row| row.line > 0);
        let rows = std::iter::successors(innermost, |row| self.rows.get(row.inlined?.0).copied()).take(MAX_INLINED);
        let frame = |row: Option<Row>| {
            let names = self.bytes.get(self.names.clone()).unwrap_or_default();
            let inlined = row.and_then(|row| names.get(row.inlined?.1..)?.split(|&byte| byte == 0).next());
            Frame {
                function: function_name(&inlined.map_or(symbol.into(), String::from_utf8_lossy)),
                file: row.and_then(|row| self.files.get(row.file?)).cloned().unwrap_or_default(),
                line: row.map_or(0, |row| row.line),
            }
        };
        if innermost.is_none() { vec![frame(None)] } else { rows.map(Some).map(frame).collect() }
    }

    /// Whether the instruction there is a `BAR` that waits. Its encoding is the same from Turing to Blackwell.
    pub fn is_barrier(&self, address: u64) -> bool {
        let code = self.function_at(address).and_then(|function| {
            self.bytes.get(function.offset.checked_add(address - function.addresses.start)? as usize..)?.first_chunk()
        });
        let only_arrives = |code: u128| code >> 77 & 3 == 1;
        code.map(|code| u128::from_le_bytes(*code)).is_some_and(|code| code & 0x1ff == 0x11d && !only_arrives(code))
    }

    fn function_at(&self, address: u64) -> Option<&Function> {
        let before = &self.functions[..self.functions.partition_point(|it| it.addresses.start <= address)];
        before.iter().rev().take(MAX_INLINED).find(|function| function.addresses.contains(&address))
    }

    fn add_functions(&mut self, elf: &Elf) {
        let mut symbols = Vec::from_iter(elf.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text));
        symbols.sort_by_key(|symbol| (symbol.section_index().map(|index| index.0), symbol.address()));
        // A section starts with a function, whatever address its header has.
        for symbols in symbols.chunk_by(|a, b| a.section_index() == b.section_index()) {
            let section = symbols[0].section_index().and_then(|index| elf.section_by_index(index).ok()?.file_range());
            let Some((offset, _)) = section else { continue };
            self.functions.extend(symbols.iter().map(|symbol| Function {
                addresses: symbol.address()..symbol.address().saturating_add(symbol.size()),
                // A function within a kernel is `$kernel$function`.
                name: symbol.name().unwrap_or_default().rsplit('$').next().unwrap_or_default().into(),
                offset: offset.saturating_add(symbol.address() - symbols[0].address()),
            }));
        }
        self.functions.sort_by_key(|function| function.addresses.start);
    }

    /// It keeps what it has read if the rest is damaged.
    fn add_lines(&mut self, section: &[u8]) -> Option<()> {
        let mut start = 0;
        while start < section.len() {
            let mut program =
                DebugLine::new(section, LittleEndian).program(DebugLineOffset(start), 8, None, None).ok()?;
            let (header, first_file) = (program.header().clone(), self.files.len());
            // NVIDIA's header ends with where this program's names begin.
            let names_base = section.get(..start + 10 + header.header_length())?.last_chunk()?;
            let names_base = u32::from_le_bytes(*names_base) as usize;
            start += header.unit_length() + 4;
            self.files.extend(header.file_names().iter().map(|file| {
                let folder = file.directory(&header).map(text).unwrap_or_default();
                std::path::Path::new(&folder).join(text(file.path_name())).to_string_lossy().into_owned()
            }));
            let (mut instructions, mut row, mut first_row, mut inlined) =
                (header.instructions(), LineRow::new(&header), self.rows.len(), None);
            while let Some(instruction) = instructions.next_instruction(&header).ok()? {
                if let LineInstruction::UnknownExtended(INLINED_AT, mut operands) = instruction {
                    let mut number = || gimli::leb128::read::unsigned(&mut operands).ok().map(|number| number as usize);
                    let (caller, name) = (number()?, number()?);
                    inlined =
                        caller.checked_sub(1).map(|at| (first_row.saturating_add(at), names_base.saturating_add(name)));
                } else if row.execute(instruction, &mut program).ok()? {
                    let line = row.line().filter(|_| !row.end_sequence()).map_or(0, |line| line.get() as u32);
                    let file = (row.file_index() as usize).checked_sub(1).map(|index| first_file.saturating_add(index));
                    self.rows.push(Row { address: row.address(), file, line, inlined });
                    if row.end_sequence() {
                        (first_row, inlined) = (self.rows.len(), None);
                    }
                    row.reset(&header);
                }
            }
        }
        Some(())
    }
}

fn text(value: AttributeValue<EndianSlice<LittleEndian>>) -> String {
    if let AttributeValue::String(text) = value { text.to_string_lossy().into() } else { String::new() }
}

/// `.debug_line`, with each sequence at the address of its function, whether or not the driver has put it there.
fn line_programs(elf: &Elf) -> Option<Vec<u8>> {
    let section = elf.section_by_name(".debug_line")?;
    let mut bytes = section.data().ok()?.to_vec();
    for (offset, relocation) in section.relocations() {
        let RelocationTarget::Symbol(index) = relocation.target() else { continue };
        let symbol = elf.symbol_by_index(index).ok().filter(|symbol| symbol.kind() == SymbolKind::Text);
        if let Some((symbol, address)) = symbol.zip(bytes.get_mut(offset as usize..).and_then(<[u8]>::first_chunk_mut))
        {
            *address = symbol.address().wrapping_add_signed(relocation.addend()).to_le_bytes();
        }
    }
    Some(bytes)
}

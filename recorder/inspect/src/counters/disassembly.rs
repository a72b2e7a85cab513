//! A function's instructions as text. Only NVIDIA's `nvdisasm` can give that, so without it there is none.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::process::{Command, Stdio};

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSymbol};

/// By their offset in the function.
pub fn of(cubin: &[u8], function: &str) -> Option<BTreeMap<u64, String>> {
    let elf = ElfFile64::<LittleEndian>::parse(cubin).ok()?;
    let symbol = elf.symbol_by_name(function)?;
    // With its index, a large library's other functions are skipped.
    let (index, start) = (symbol.index().0, symbol.address());
    // SAFETY: the name is a C string, and the descriptor is new, so the file owns it.
    let mut file = unsafe {
        // glibc has a function for it only from 2.27.
        let descriptor = libc::syscall(libc::SYS_memfd_create, c"cubin".as_ptr(), libc::MFD_CLOEXEC) as libc::c_int;
        (descriptor >= 0).then(|| File::from_raw_fd(descriptor))?
    };
    file.write_all(cubin).ok()?;
    let mut child = ["nvdisasm", "/usr/local/cuda/bin/nvdisasm"].into_iter().find_map(|program| {
        let mut command = Command::new(program);
        command.args(["-c", "-ndf", "-fun", &index.to_string(), "/dev/stdin"]).env_remove("LD_PRELOAD");
        command.stdin(file.try_clone().ok()?).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()
    })?;
    let mut listing = Vec::new();
    let read = child.stdout.take()?.read_to_end(&mut listing);
    // The program may have reaped it.
    _ = child.wait();
    read.ok().map(|_| parse(&String::from_utf8_lossy(&listing), start))
}

/// The listing is of a whole section, in which the function is at `start`.
fn parse(listing: &str, start: u64) -> BTreeMap<u64, String> {
    let instruction = |line: &str| {
        let (offset, code) = line.trim().strip_prefix("/*")?.split_once("*/")?;
        let words: Vec<_> = code.trim_end_matches(';').split_whitespace().collect();
        Some((u64::from_str_radix(offset, 16).ok()?.checked_sub(start)?, words.join(" ")))
    };
    listing.lines().filter_map(instruction).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instructions_are_numbered_from_the_start_of_their_function() {
        let listing = ".text.copy:\n  /*0000*/   NOP;\n.L_x_0:\n  /*0010*/    @!P0   BRA `(.L_x_0) ;\n // the end";
        assert_eq!(parse(listing, 16), [(0, "@!P0 BRA `(.L_x_0)".into())].into());
    }
}

//! Lists the files that some arguments stand for.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use cuflow_job::across_rotation;
use cuflow_job::folder::{is_snapshot_folder, live_recording};

use tempfile::TempDir;

use super::descriptors::is_lack_of_resources;
use super::names::is_packed;
use super::packed;
use super::unpack::{self, Container, Stop};

pub const STANDARD_INPUT: &str = "stdin";
/// As in a tar of each node, inside a zip.
const MAX_DEPTH: usize = 3;

pub struct Candidate {
    /// As the user knows it, such as `job.zip/rank-0.json`.
    pub path: PathBuf,
    /// The temporary file that it was unpacked or saved to.
    pub copy: Option<PathBuf>,
    pub metadata: Option<fs::Metadata>,
    /// The index of the argument that it is, or was found under.
    pub argument: usize,
    pub is_in_folder: bool,
}

impl Candidate {
    pub fn file(&self) -> &Path {
        self.copy.as_deref().unwrap_or(&self.path)
    }

    pub fn bytes(&self) -> u64 {
        self.metadata.as_ref().map_or(0, fs::Metadata::len)
    }
}

#[derive(Default)]
pub struct Listing {
    pub files: Vec<Candidate>,
    /// Subfolders that could not be listed.
    pub closed_folders: Vec<(PathBuf, io::Error)>,
    /// Links to folders are not followed. One may lead in a circle, to a data set, or to files that `--remove` must not
    /// delete.
    pub linked_folders: Vec<PathBuf>,
    /// The zips and tars that were unpacked, each with its argument's index and what was wrong with it.
    pub containers: Vec<(PathBuf, usize, Option<String>)>,
    /// They hold the copies.
    temporary: Vec<TempDir>,
}

/// Gets the index of an argument, and a file that it stands for.
type Filter<'a> = &'a dyn Fn(usize, &PathBuf) -> bool;

impl Listing {
    pub fn of(paths: &[PathBuf], is_wanted: Filter) -> Result<Self> {
        let mut listing = Self::default();
        for (argument, path) in paths.iter().enumerate() {
            if path.as_os_str() == "-" {
                if is_wanted(argument, path) {
                    listing.standard_input(argument)?;
                }
                continue;
            }
            let metadata = across_rotation(path, fs::metadata).with_context(|| path.display().to_string())?;
            if metadata.is_dir() {
                listing.search(entries(path).with_context(|| path.display().to_string())?, argument, is_wanted)?;
            } else if !metadata.is_file() {
                bail!(
                    "{}: not a file or a folder; save it to a file first, or pipe it in and give `-`",
                    path.display()
                );
            } else if is_wanted(argument, path) {
                let (path, metadata) = (path.clone(), Some(metadata));
                listing.add(Candidate { path, copy: None, metadata, argument, is_in_folder: false }, None)?;
            }
        }
        Ok(listing)
    }

    fn standard_input(&mut self, argument: usize) -> Result<()> {
        let folder = unpack::temporary_folder()?;
        let copy = folder.path().join(STANDARD_INPUT);
        unpack::save_input(&copy)?;
        self.temporary.push(folder);
        let metadata = fs::metadata(&copy).ok();
        self.add(
            Candidate { path: STANDARD_INPUT.into(), copy: Some(copy), metadata, argument, is_in_folder: false },
            None,
        )
    }

    /// Adds a file, or the traces in it. `within` is the container that it came from: its depth, and what may still be
    /// unpacked.
    fn add(&mut self, file: Candidate, within: Option<(usize, &mut u64)>) -> Result<()> {
        let is_wanted =
            !file.is_in_folder || is_packed(&file.path) && (within.is_some() || packed::may_hold_traces(file.file()));
        let mut own_room = cuflow_import::packing::most_unpacked(file.bytes());
        let (depth, room) = within.unwrap_or((0, &mut own_room));
        let Some(container) = (is_wanted && depth < MAX_DEPTH).then(|| Container::of(file.file())).flatten() else {
            self.files.push(file);
            return Ok(());
        };
        let (folder, argument) = (unpack::temporary_folder()?, file.argument);
        let fault = match unpack::unpack(file.file(), container, folder.path(), room) {
            Ok(()) => None,
            Err(Stop::Damaged(error)) if is_lack_of_resources(&error) => bail!("{}: {error}", file.path.display()),
            Err(Stop::Damaged(error)) => Some(format!("it is cut short or damaged ({error})")),
            Err(Stop::Refused(error)) => return Err(error.context(file.path.display().to_string())),
        };
        let mut folders = vec![folder.path().to_owned()];
        while let Some(next) = folders.pop() {
            for Entry { path: copy, is_folder } in entries(&next)? {
                if is_folder {
                    folders.extend((!is_snapshot_folder(&copy)).then_some(copy));
                    continue;
                }
                let (path, metadata) = (file.path.join(copy.strip_prefix(folder.path())?), fs::metadata(&copy).ok());
                let is_in_folder = file.is_in_folder || container != Container::Layer;
                self.add(
                    Candidate { path, copy: Some(copy), metadata, argument, is_in_folder },
                    Some((depth + 1, room)),
                )?;
            }
        }
        self.containers.push((file.path, argument, fault));
        self.temporary.push(folder);
        Ok(())
    }

    fn search(&mut self, found: Vec<Entry>, argument: usize, is_wanted: Filter) -> Result<()> {
        for Entry { path, is_folder } in found {
            if is_folder && !is_snapshot_folder(&path) {
                match entries(&path) {
                    Ok(inside) => self.search(inside, argument, is_wanted)?,
                    Err(error) if is_lack_of_resources(&error) => bail!("{}: {error}", path.display()),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => self.closed_folders.push((path, error)),
                }
            } else if !is_folder && is_wanted(argument, &path) {
                match across_rotation(&path, fs::metadata).ok() {
                    Some(target) if target.is_dir() => self.linked_folders.push(path),
                    Some(target) if !target.is_file() => {}
                    metadata => {
                        self.add(Candidate { path, copy: None, metadata, argument, is_in_folder: true }, None)?
                    }
                }
            }
        }
        Ok(())
    }
}

/// Unlike a `DirEntry`, it does not keep its folder open.
pub struct Entry {
    pub path: PathBuf,
    is_folder: bool,
}

/// The entries of a folder, sorted by name, without the hidden ones.
pub fn entries(folder: &Path) -> io::Result<Vec<Entry>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            found.push(Entry { path: entry.path(), is_folder: entry.file_type().is_ok_and(|kind| kind.is_dir()) });
        } else {
            found.extend(live_recording(&entry.path()).map(|path| Entry { path, is_folder: false }));
        }
    }
    found.sort_unstable_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
    found.dedup_by(|a, b| a.path == b.path);
    Ok(found)
}

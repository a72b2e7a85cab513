//! The threads that read traces.

use std::num::NonZeroUsize;

use anyhow::Result;

/// Page faults take a sixth of a short job. So this many threads get this much of their heap in huge pages, each of which
/// may waste up to its size.
const THREADS_WITH_HUGE_PAGES: usize = 4;
const HUGE_HEAP_BYTES: usize = 12 << 20;

/// With no `count`, one for each core, or those that already run.
pub fn start(count: Option<NonZeroUsize>) -> Result<()> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(count.map_or(0, NonZeroUsize::get));
    let prepare = |index| {
        if index < THREADS_WITH_HUGE_PAGES {
            ask_for_huge_pages();
        }
    };
    match pool.start_handler(prepare).build_global() {
        Err(error) if count.is_some() => Err(error.into()),
        _ => Ok(()),
    }
}

/// The advice outlasts the block, since `main` has made glibc keep one of this size in the heap.
#[expect(unsafe_code)]
fn ask_for_huge_pages() {
    let (mut block, page) = (Vec::<u8>::with_capacity(HUGE_HEAP_BYTES), rustix::param::page_size());
    let start = block.as_mut_ptr().wrapping_add(block.as_ptr().align_offset(page));
    // SAFETY: the range lies in the block, and this advice changes no contents.
    unsafe { libc::madvise(start.cast(), HUGE_HEAP_BYTES - page, libc::MADV_HUGEPAGE) };
}

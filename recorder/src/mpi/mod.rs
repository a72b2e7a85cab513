//! `--mpi`: what `cli/mpi/preload.c` calls around each function of MPI.

mod call;
mod functions;
mod library;
mod tables;

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock};

use self::call::{Call, Scratch};
use self::functions::Function;
use self::library::{Find, Library, Word};
use self::tables::Tables;
use crate::nvtx::{self, Ascii, Domain};
use crate::os::clock::ticks;
use crate::os::ffi::thread_id;
use crate::os::isolation::{catch_panic, lock, preserving_errno, say};
use crate::session::process;

struct Mpi {
    domain: Domain,
    library: Option<Library>,
}

static MPI: OnceLock<Mpi> = OnceLock::new();

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::new(Scratch::of_thread(thread_id().into()));
}

type Locked = MutexGuard<'static, Tables>;

#[inline]
fn tables() -> Locked {
    static TABLES: LazyLock<Mutex<Tables>> = LazyLock::new(Mutex::default);
    lock(&TABLES)
}

/// `struct recorder` there.
#[repr(C)]
struct Recorder {
    describe: unsafe extern "C" fn(name: *const c_char, find: Find) -> Option<&'static Function>,
    begin: extern "C" fn(&Function, &mut [Word; 12]),
    end: extern "C" fn(&Function, &mut [Word; 12], result: c_int),
}

#[unsafe(no_mangle)]
extern "C" fn cuflow_mpi_recorder() -> &'static Recorder {
    &Recorder { describe, begin, end }
}

unsafe extern "C" fn describe(name: *const c_char, find: Find) -> Option<&'static Function> {
    preserving_errno(|| {
        MPI.get_or_init(|| {
            process::set_up();
            // SAFETY: it finds the symbols of the library that the program called.
            let library = unsafe { Library::new(find) };
            if library.is_none() {
                say("--mpi records only the names of calls: this MPI has neither Open MPI's ABI nor MPICH's");
            }
            Mpi { domain: nvtx::create_domain(Ascii::from(cuflow_meaning::mpi::DOMAIN)), library }
        });
        // SAFETY: the name is a C string.
        Some(&*Box::leak(Box::new(Function::named(unsafe { CStr::from_ptr(name) }.to_str().ok()?))))
    })
}

/// Returns false if the call cannot be looked into.
fn with_call(function: &Function, arguments: &mut [Word; 12], body: impl FnOnce(Call)) -> bool {
    let Some((mpi, library)) = MPI.get().and_then(|mpi| Some((mpi, mpi.library.as_ref()?))) else { return false };
    // A destructor may call MPI after this thread's storage has gone.
    let run = |scratch: &RefCell<Scratch>| {
        body(Call { mpi, library, function, arguments, scratch: &mut scratch.borrow_mut(), ticks: ticks() })
    };
    catch_panic(|| SCRATCH.try_with(run).is_ok())
}

extern "C" fn begin(function: &Function, arguments: &mut [Word; 12]) {
    if !with_call(function, arguments, |call| call.begin())
        && let Some(mpi) = MPI.get().filter(|_| !function.polls())
    {
        nvtx::push_mpi(mpi.domain, &function.name, Default::default(), ticks());
    }
}

extern "C" fn end(function: &Function, arguments: &mut [Word; 12], result: c_int) {
    if !with_call(function, arguments, |call| call.end(result == 0))
        && let Some(mpi) = MPI.get().filter(|_| !function.polls())
    {
        nvtx::pop_in(mpi.domain);
    }
}

//! Keeps the program's other threads out of CUDA while one is inspected. A restore would undo their work.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::driver::PATIENCE;
use crate::instrument::Outcome;
use crate::lock;

struct Turnstile {
    /// Threads that are in a call.
    inside: usize,
    is_closed: bool,
}

static TURNSTILE: Mutex<Turnstile> = Mutex::new(Turnstile { inside: 0, is_closed: false });
static CHANGED: Condvar = Condvar::new();

/// No other thread is in a call that does work, for as long as this lives.
pub struct Alone(());

fn once_open() -> MutexGuard<'static, Turnstile> {
    CHANGED.wait_while(lock(&TURNSTILE), |turnstile| turnstile.is_closed).unwrap_or_else(PoisonError::into_inner)
}

pub fn enter() {
    once_open().inside += 1;
}

pub fn leave() {
    let mut turnstile = lock(&TURNSTILE);
    turnstile.inside -= 1;
    if turnstile.is_closed {
        CHANGED.notify_all();
    }
}

/// This thread must not have entered.
pub fn close() -> Outcome<Alone> {
    let mut turnstile = once_open();
    turnstile.is_closed = true;
    let waited = CHANGED.wait_timeout_while(turnstile, PATIENCE, |turnstile| turnstile.inside > 0);
    let is_empty = waited.unwrap_or_else(PoisonError::into_inner).0.inside == 0;
    is_empty.then_some(Alone(())).ok_or_else(|| format!("another thread stayed in a CUDA call for {PATIENCE:?}"))
}

impl Drop for Alone {
    fn drop(&mut self) {
        lock(&TURNSTILE).is_closed = false;
        CHANGED.notify_all();
    }
}

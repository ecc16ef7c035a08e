//! Ctrl-C and `kill`, where ending at once would leave a temporary file or lose a conversation.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

#[derive(Default)]
struct Signals {
    /// Whether a signal ends the process at once, as it does with no handler.
    are_fatal: Arc<AtomicBool>,
    /// The last signal that was deferred, or 0.
    pending: Arc<AtomicUsize>,
}

static SIGNALS: LazyLock<Signals> = LazyLock::new(|| {
    let signals = Signals { are_fatal: Arc::new(true.into()), ..Signals::default() };
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, signals.are_fatal.clone())
            .and_then(|_| flag::register_usize(signal, signals.pending.clone(), signal as usize))
            .expect("every system lets these signals be handled");
    }
    signals
});

/// Runs `job` to its end, and only then lets a signal that came meanwhile end the process.
pub(crate) fn deferring<R>(job: impl FnOnce() -> R) -> R {
    let is_outermost = SIGNALS.are_fatal.swap(false, SeqCst);
    let result = job();
    SIGNALS.are_fatal.store(is_outermost, SeqCst);
    if let (true, signal @ 1..) = (is_outermost, SIGNALS.pending.load(SeqCst)) {
        let _ = low_level::emulate_default_handler(signal as i32);
    }
    result
}

/// Like [`deferring`], but Ctrl-C only asks `job` to end, and the process goes on.
pub(crate) fn surviving_ctrl_c<R>(job: impl FnOnce() -> R) -> R {
    deferring(|| {
        let result = job();
        let _ = SIGNALS.pending.compare_exchange(SIGINT as usize, 0, SeqCst, SeqCst);
        result
    })
}

/// Whether a long job should end early, so that a deferred signal takes effect soon.
pub(crate) fn is_pending() -> bool {
    LazyLock::get(&SIGNALS).is_some_and(|signals| signals.pending.load(SeqCst) != 0)
}

/// The same, as an error.
pub(crate) fn check() -> Result<()> {
    ensure!(!is_pending(), "interrupted");
    Ok(())
}

//! Counting the calls that succeed, so that a library that refused everything would fail its tests.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::Location;

/// How often each tallied call must succeed.
const ENOUGH: usize = 3;

thread_local!(static SUCCESSES: RefCell<BTreeMap<&'static Location<'static>, usize>> = RefCell::default());

/// Notes whether the call at this line succeeded, and returns that.
#[track_caller]
pub fn tally(succeeded: bool) -> bool {
    let site = Location::caller();
    SUCCESSES.with_borrow_mut(|sites| *sites.entry(site).or_default() += usize::from(succeeded));
    succeeded
}

/// Runs `property`, and asserts that it reaches so many tallied `calls` and that each succeeds at times.
#[track_caller]
pub fn assert_successes(calls: usize, property: fn()) {
    SUCCESSES.take();
    property();
    let sites = SUCCESSES.take();
    // A run that is cut short may miss the rarer successes.
    if crate::is_emulated() {
        return;
    }
    assert_eq!(sites.len(), calls, "the calls that were reached");
    for (site, successes) in sites {
        assert!(successes >= ENOUGH, "the call at {site} succeeded only {successes} times");
    }
}

#[test]
#[should_panic = "succeeded only 0 times"]
fn a_call_that_always_fails_is_caught() {
    assert_successes(1, || (0..9).for_each(|_| _ = tally(false)));
}

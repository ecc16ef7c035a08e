//! The pages of a cache, and which sequences own them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use tilewise_dtypes::Result;
use tilewise_dtypes::internal::reserve;
use tilewise_strided::Slots;
use tilewise_tasks::{SpinGuard, SpinLock};

/// A sequence, as the pool knows it. It holds no page twice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner(usize);

#[derive(Debug, Default)]
pub(crate) struct Page {
    /// The XOR of the owners' numbers. When one owner is left, this is its number, so no list of
    /// owners is needed.
    owner_xor: usize,
    /// How many owners would be left after the dry run whose number is in `dry_run`.
    staying: AtomicUsize,
    dry_run: AtomicU64,
}

#[derive(Debug, Default)]
struct OwnerState {
    /// The pages that nobody else holds.
    sole_pages: usize,
    /// The number of the last dry run that included this owner.
    dry_run: AtomicU64,
}

#[derive(Debug, Default)]
pub(crate) struct Pool {
    /// Pages change owners only through the pool's methods, which keep `owner_states` true.
    pub(crate) pages: Slots<Page>,
    owner_states: Vec<OwnerState>,
    /// Owner numbers that are free for reuse. Its capacity covers every owner, so that closing one
    /// cannot fail.
    closed: Vec<Owner>,
    /// The number of the last dry run. A dry run holds this lock, so the atomics above need no
    /// ordering: they only allow writes through `&self`.
    dry_runs: SpinLock<u64>,
}

// A dry run that panics leaves only marks with its own number, which every later one ignores.
impl std::panic::RefUnwindSafe for Pool {}

/// A dry run of a step. It counts the pages that would be freed or copied, and changes no page's
/// owners.
pub(crate) struct DryRun<'a> {
    pool: &'a Pool,
    number: SpinGuard<'a, u64>,
}

impl DryRun<'_> {
    /// Adds `owner` to the dry run. Returns false if it was in it already.
    pub(crate) fn admits(&self, owner: Owner) -> bool {
        let last = &self.pool.owner_states[owner.0].dry_run;
        let is_new = last.load(Relaxed) != *self.number;
        last.store(*self.number, Relaxed);
        is_new
    }

    /// Pretends that one owner releases a page, and returns whether it was the last.
    pub(crate) fn leave(&self, page: usize) -> bool {
        let (owners, page) = (self.pool.pages.owners(page), &self.pool.pages[page]);
        let is_touched = page.dry_run.load(Relaxed) == *self.number;
        let before = if is_touched { page.staying.load(Relaxed) } else { owners };
        page.staying.store(before - 1, Relaxed);
        page.dry_run.store(*self.number, Relaxed);
        before == 1
    }
}

impl Pool {
    pub(crate) fn new(page_bytes: usize, capacity_bytes: usize) -> Self {
        Self { pages: Slots::new("pages", page_bytes, capacity_bytes), ..Self::default() }
    }

    /// Has `make` build something for a new owner. If it fails, the owner must hold no page.
    pub(crate) fn with_new_owner<T>(
        &mut self,
        make: impl FnOnce(&mut Self, Owner) -> Result<T>,
    ) -> Result<T> {
        let owner = if let Some(owner) = self.closed.pop() {
            owner
        } else {
            let owner = Owner(self.owner_states.len());
            reserve(&mut self.owner_states, owner.0 + 1)?;
            reserve(&mut self.closed, owner.0 + 1)?;
            self.owner_states.push(OwnerState::default());
            owner
        };
        make(self, owner).inspect_err(|_| self.close(owner))
    }

    /// Forgets an owner that holds no page.
    pub(crate) fn close(&mut self, owner: Owner) {
        self.closed.push(owner);
    }

    pub(crate) fn sole_pages(&self, owner: Owner) -> usize {
        self.owner_states[owner.0].sole_pages
    }

    pub(crate) fn start_dry_run(&self) -> DryRun<'_> {
        let mut number = self.dry_runs.lock();
        *number += 1;
        DryRun { pool: self, number }
    }

    /// Takes a page that `provide` made spare.
    pub(crate) fn take(&mut self, owner: Owner) -> usize {
        let page = self.pages.take();
        self.record_change(page, owner, 0);
        page
    }

    /// Copy-on-write: releases `page`, and returns a new page with the same contents.
    pub(crate) fn unshare(&mut self, page: usize, owner: Owner) -> usize {
        let own = self.pages.unshare(page);
        self.record_change(own, owner, 0);
        self.record_change(page, owner, self.pages.owners(page) + 1);
        own
    }

    pub(crate) fn is_shared(&self, page: usize) -> bool {
        self.pages.owners(page) > 1
    }

    pub(crate) fn share(&mut self, page: usize, owner: Owner) {
        self.pages.share(page);
        self.record_change(page, owner, self.pages.owners(page) - 1);
    }

    pub(crate) fn release(&mut self, page: usize, owner: Owner) {
        self.pages.release(page);
        self.record_change(page, owner, self.pages.owners(page) + 1);
    }

    /// Records that `owner` took or released the page, which had this many owners `before`.
    fn record_change(&mut self, page: usize, owner: Owner, before: usize) {
        let (now, page) = (self.pages.owners(page), &mut self.pages[page]);
        if before == 1 {
            self.owner_states[page.owner_xor].sole_pages -= 1;
        }
        page.owner_xor ^= owner.0;
        if now == 1 {
            self.owner_states[page.owner_xor].sole_pages += 1;
        }
    }

    #[inline]
    pub(crate) fn bytes(&self, page: usize) -> &[u8] {
        self.pages.memory(page).as_slice()
    }
}

//! Reference-counted pages.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use tilewise_dtypes::internal::{element_count, reserve};
use tilewise_dtypes::{Result, ensure};
use tilewise_strided::Buffer;
use tilewise_tasks::{SpinGuard, SpinLock};

/// A sequence, as the pool knows it. It holds no page twice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner(usize);

#[derive(Debug, Default)]
struct Page {
    memory: Buffer,
    owners: usize,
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

/// Each entry of `pages` is in one of three states: owned by sequences, `spare` (free, with its
/// memory), or `vacant` (free, with no memory).
#[derive(Debug, Default)]
pub(crate) struct Pool {
    pages: Vec<Page>,
    spare: Vec<usize>,
    vacant: Vec<usize>,
    owner_states: Vec<OwnerState>,
    /// Owner numbers that are free for reuse. Its capacity covers every owner, so that closing one
    /// cannot fail.
    closed: Vec<Owner>,
    page_bytes: usize,
    capacity: usize,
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
        let page = &self.pool.pages[page];
        let is_touched = page.dry_run.load(Relaxed) == *self.number;
        let before = if is_touched { page.staying.load(Relaxed) } else { page.owners };
        page.staying.store(before - 1, Relaxed);
        page.dry_run.store(*self.number, Relaxed);
        before == 1
    }
}

impl Pool {
    pub(crate) fn new(page_bytes: usize, capacity_bytes: usize) -> Self {
        let capacity = capacity_bytes.checked_div(page_bytes).unwrap_or(usize::MAX);
        Self { page_bytes, capacity, ..Self::default() }
    }

    pub(crate) fn allocated(&self) -> usize {
        self.pages.len() - self.vacant.len()
    }

    pub(crate) fn used(&self) -> usize {
        self.allocated() - self.spare.len()
    }

    pub(crate) fn free(&self) -> usize {
        self.capacity - self.used()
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

    pub(crate) fn check_capacity(&self, count: usize) -> Result<()> {
        let [free, capacity] = [self.free(), self.capacity];
        ensure!(
            count <= free,
            CacheFull,
            "the cache is full: {count} more pages are needed, but {free} of {capacity} are free"
        );
        Ok(())
    }

    /// Makes sure that `count` pages are spare, or changes nothing.
    pub(crate) fn provide(&mut self, count: usize) -> Result<()> {
        let missing = count.saturating_sub(self.spare.len());
        if missing == 0 {
            return Ok(());
        }
        let bytes = element_count("the reservation", &[missing, self.page_bytes])?;
        self.check_capacity(count)?;
        // Memory is committed lazily, so single pages would keep succeeding far beyond the
        // machine's memory. One allocation of the total lets the system refuse it.
        if missing > 1 {
            std::hint::black_box(Buffer::zeroed(bytes)?);
        }
        let total = self.pages.len().saturating_add(missing);
        reserve(&mut self.pages, total)?;
        reserve(&mut self.spare, total)?;
        reserve(&mut self.vacant, total)?;
        let mut fresh = Vec::new();
        reserve(&mut fresh, missing)?;
        for _ in 0..missing {
            fresh.push(Buffer::on_huge_pages(self.page_bytes)?);
        }
        for memory in fresh {
            let page = self.vacant.pop().unwrap_or(self.pages.len());
            if page == self.pages.len() {
                self.pages.push(Page::default());
            }
            self.pages[page].memory = memory;
            self.spare.push(page);
        }
        Ok(())
    }

    /// Takes a page that `provide` made spare.
    pub(crate) fn take(&mut self, owner: Owner) -> usize {
        let page = self.spare.pop().expect("pages are provided before they are taken");
        self.share(page, owner);
        page
    }

    /// Copy-on-write: releases `page`, and returns a new page with the same contents.
    pub(crate) fn unshare(&mut self, page: usize, owner: Owner) -> usize {
        let own = self.take(owner);
        let [from, to] =
            self.pages.get_disjoint_mut([page, own]).expect("a spare page is not a shared one");
        to.memory.as_mut_slice::<u8>().copy_from_slice(from.memory.as_slice());
        self.release(page, owner);
        own
    }

    pub(crate) fn is_shared(&self, page: usize) -> bool {
        self.pages[page].owners > 1
    }

    pub(crate) fn share(&mut self, page: usize, owner: Owner) {
        self.change_owners(page, owner, self.pages[page].owners + 1);
    }

    pub(crate) fn release(&mut self, page: usize, owner: Owner) {
        self.change_owners(page, owner, self.pages[page].owners - 1);
        if self.pages[page].owners == 0 {
            self.spare.push(page);
        }
    }

    /// Records that `owner` took or released the page, which now has this many `owners`.
    fn change_owners(&mut self, page: usize, owner: Owner, owners: usize) {
        let page = &mut self.pages[page];
        if page.owners == 1 {
            self.owner_states[page.owner_xor].sole_pages -= 1;
        }
        page.owners = owners;
        page.owner_xor ^= owner.0;
        if page.owners == 1 {
            self.owner_states[page.owner_xor].sole_pages += 1;
        }
    }

    /// Frees spare pages until none is left, or until only `allocated` pages have memory.
    pub(crate) fn shrink_to(&mut self, allocated: usize) {
        while self.allocated() > allocated
            && let Some(page) = self.spare.pop()
        {
            self.pages[page].memory = Buffer::default();
            self.vacant.push(page);
        }
    }

    #[inline]
    pub(crate) fn bytes(&self, page: usize) -> &[u8] {
        self.pages[page].memory.as_slice()
    }

    pub(crate) fn memory_mut(&mut self, page: usize) -> &mut Buffer {
        debug_assert!(!self.is_shared(page), "a shared page is copied before it is written");
        &mut self.pages[page].memory
    }
}

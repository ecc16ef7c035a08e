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
    /// The exclusive or of the owners, which names the last one when the others have left.
    signature: usize,
    /// The owners that would be left after the trial with this number.
    staying: AtomicUsize,
    trial: AtomicU64,
}

#[derive(Debug, Default)]
struct Account {
    /// The pages that nobody else holds.
    sole_pages: usize,
    /// The last trial that named this owner.
    trial: AtomicU64,
}

/// Every page is owned by sequences, or is `spare`, or is `vacant` and has no memory.
#[derive(Debug, Default)]
pub(crate) struct Pool {
    pages: Vec<Page>,
    spare: Vec<usize>,
    vacant: Vec<usize>,
    accounts: Vec<Account>,
    /// Has room for every account, so that closing one cannot fail.
    closed: Vec<Owner>,
    page_bytes: usize,
    capacity: usize,
    /// The number of the last trial. Its lock guards the atomics, which are only cells.
    trials: SpinLock<u64>,
}

/// A trial run of a step, which changes no page's owners.
pub(crate) struct Trial<'a> {
    pool: &'a Pool,
    number: SpinGuard<'a, u64>,
}

impl Trial<'_> {
    /// Says whether this is the first time that the trial names `owner`.
    pub(crate) fn admits(&self, owner: Owner) -> bool {
        let last = &self.pool.accounts[owner.0].trial;
        let is_new = last.load(Relaxed) != *self.number;
        last.store(*self.number, Relaxed);
        is_new
    }

    /// Has one owner leave a page, and says whether it was the last.
    pub(crate) fn leave(&self, page: usize) -> bool {
        let page = &self.pool.pages[page];
        let is_touched = page.trial.load(Relaxed) == *self.number;
        let before = if is_touched { page.staying.load(Relaxed) } else { page.owners };
        page.staying.store(before - 1, Relaxed);
        page.trial.store(*self.number, Relaxed);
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
            let owner = Owner(self.accounts.len());
            reserve(&mut self.accounts, owner.0 + 1)?;
            reserve(&mut self.closed, owner.0 + 1)?;
            self.accounts.push(Account::default());
            owner
        };
        make(self, owner).inspect_err(|_| self.close(owner))
    }

    /// Forgets an owner that holds no page.
    pub(crate) fn close(&mut self, owner: Owner) {
        self.closed.push(owner);
    }

    pub(crate) fn sole_pages(&self, owner: Owner) -> usize {
        self.accounts[owner.0].sole_pages
    }

    pub(crate) fn start_trial(&self) -> Trial<'_> {
        let mut number = self.trials.lock();
        *number += 1;
        Trial { pool: self, number }
    }

    pub(crate) fn check_room(&self, count: usize) -> Result<()> {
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
        self.check_room(count)?;
        // Pages are mapped lazily, so one by one they would succeed far beyond the machine's memory.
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

    /// Swaps a share of `page` for a page of one's own with the same contents.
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

    /// `owner` comes or goes, which makes so many `owners`.
    fn change_owners(&mut self, page: usize, owner: Owner, owners: usize) {
        let page = &mut self.pages[page];
        if page.owners == 1 {
            self.accounts[page.signature].sole_pages -= 1;
        }
        page.owners = owners;
        page.signature ^= owner.0;
        if page.owners == 1 {
            self.accounts[page.signature].sole_pages += 1;
        }
    }

    /// Frees spare pages, until none is left or only so many are `allocated`.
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

//! Reference-counted pages.

use tilewise_dtypes::internal::{element_count, reserve};
use tilewise_dtypes::{Result, ensure};
use tilewise_strided::Buffer;

#[derive(Debug)]
struct Page {
    memory: Buffer,
    owners: usize,
    /// The owners that would be left after the trial with this number.
    staying: usize,
    trial: u64,
}

/// Every page is owned by sequences, or is `spare`, or is `vacant` and has no memory.
#[derive(Debug)]
pub(crate) struct Pool {
    pages: Vec<Page>,
    spare: Vec<usize>,
    vacant: Vec<usize>,
    page_bytes: usize,
    capacity: usize,
    trial: u64,
}

impl Pool {
    pub(crate) fn new(page_bytes: usize, capacity_bytes: usize) -> Self {
        let capacity = capacity_bytes.checked_div(page_bytes).unwrap_or(usize::MAX);
        Self {
            pages: Vec::new(),
            spare: Vec::new(),
            vacant: Vec::new(),
            page_bytes,
            capacity,
            trial: 0,
        }
    }

    pub(crate) fn allocated(&self) -> usize {
        self.pages.len() - self.vacant.len()
    }

    pub(crate) fn used(&self) -> usize {
        self.allocated() - self.spare.len()
    }

    /// Makes sure that `count` pages are spare, or changes nothing.
    pub(crate) fn provide(&mut self, count: usize) -> Result<()> {
        let missing = count.saturating_sub(self.spare.len());
        if missing == 0 {
            return Ok(());
        }
        let bytes = element_count("the reservation", &[missing, self.page_bytes])?;
        let free = self.capacity - self.used();
        let capacity = self.capacity;
        ensure!(
            count <= free,
            CacheFull,
            "the cache is full: {count} more pages are needed, but {free} of {capacity} are free"
        );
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
            fresh.push(Buffer::zeroed(self.page_bytes)?);
        }
        for memory in fresh {
            let page = self.vacant.pop().unwrap_or(self.pages.len());
            if page == self.pages.len() {
                self.pages.push(Page { memory, owners: 0, staying: 0, trial: 0 });
            } else {
                self.pages[page].memory = memory;
            }
            self.spare.push(page);
        }
        Ok(())
    }

    /// Starts a trial run of a step, which changes no page's owners, and returns its number.
    pub(crate) fn start_trial(&mut self) -> u64 {
        self.trial += 1;
        self.trial
    }

    /// Has one owner leave a page in the current trial, and says whether it was the last.
    pub(crate) fn try_leaving(&mut self, page: usize) -> bool {
        let page = &mut self.pages[page];
        let before = if page.trial == self.trial { page.staying } else { page.owners };
        page.staying = before - 1;
        page.trial = self.trial;
        page.staying == 0
    }

    /// Takes a page that `provide` made spare.
    pub(crate) fn take(&mut self) -> usize {
        let page = self.spare.pop().expect("pages are provided before they are taken");
        self.pages[page].owners = 1;
        page
    }

    /// Swaps a share of `page` for a page of one's own with the same contents.
    pub(crate) fn unshare(&mut self, page: usize) -> usize {
        let own = self.take();
        let [from, to] =
            self.pages.get_disjoint_mut([page, own]).expect("a spare page is not a shared one");
        to.memory.as_mut_slice::<u8>().copy_from_slice(from.memory.as_slice());
        self.release(page);
        own
    }

    pub(crate) fn owners(&self, page: usize) -> usize {
        self.pages[page].owners
    }

    pub(crate) fn share(&mut self, page: usize) {
        self.pages[page].owners += 1;
    }

    pub(crate) fn release(&mut self, page: usize) {
        self.pages[page].owners -= 1;
        if self.pages[page].owners == 0 {
            self.spare.push(page);
        }
    }

    pub(crate) fn free_spare(&mut self) {
        for page in self.spare.drain(..) {
            self.pages[page].memory = Buffer::default();
            self.vacant.push(page);
        }
    }

    #[inline]
    pub(crate) fn bytes(&self, page: usize) -> &[u8] {
        self.pages[page].memory.as_slice()
    }

    pub(crate) fn bytes_mut(&mut self, page: usize) -> &mut [u8] {
        debug_assert_eq!(self.owners(page), 1, "a shared page is copied before it is written");
        self.pages[page].memory.as_mut_slice()
    }
}

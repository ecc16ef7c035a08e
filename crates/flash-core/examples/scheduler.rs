//! A continuous-batching scheduler. It admits requests, feeds their prompts in chunks, and swaps
//! sequences out and back in to stay within a memory budget. Each request then has to match, bit for
//! bit, what it gets alone on one thread.

use std::collections::VecDeque;
use std::error::Error;

use tilewise_flash_core::{
    CacheConfig, Context, Heads, KvCache, Plan, Result, Scoring, Segment, SequenceId, Storage,
    Team, View, ViewMut, Visibility, with_executor,
};

const LAYERS: usize = 2;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const DIM: usize = 32;
const WIDTH: usize = HEADS * DIM;
const CACHE: CacheConfig = CacheConfig::new(LAYERS, KV_HEADS, DIM).storage(Storage::Int8);

/// The most tokens in a step, so that a long prompt does not hold up those that are decoding.
const STEP_TOKENS: usize = 96;
const BUDGET_PAGES: usize = 12;

/// Stands in for a model: attention and a residual, with no weights.
#[derive(Default)]
struct Model {
    plan: Plan,
}

impl Model {
    /// Feeds each sequence its number of `tokens`, and returns the token that follows each.
    fn step(
        &mut self,
        cache: &mut KvCache,
        steps: &[(SequenceId, usize)],
        tokens: &[u32],
    ) -> Result<Vec<u32>> {
        let sequences = Vec::from_iter(steps.iter().map(|step| step.0));
        let mut segments = Vec::new();
        for &(sequence, count) in steps {
            let keys = cache.positions(sequence)?.end + count;
            segments.push(Segment::new(count, keys, Visibility::causal()));
        }
        self.plan.rebuild(Heads::new(HEADS, KV_HEADS, DIM), &segments)?;

        let shape = [tokens.len(), HEADS, DIM];
        let mut hidden = Vec::from_iter(tokens.iter().flat_map(|&token| embedding(token)));
        let mut attended = vec![0.0_f32; hidden.len()];
        for layer in 0..LAYERS {
            let queries = View::new(&hidden, &shape)?;
            let keys = queries.narrowed(1, 0..KV_HEADS)?;
            let values = queries.narrowed(1, HEADS - KV_HEADS..HEADS)?;
            cache.append_batch(steps, layer, keys, values)?;
            let context = Context::cached(cache, layer, &sequences);
            let out = ViewMut::new(&mut attended, &shape)?;
            self.plan.run(queries, context, out, &Scoring::new())?;
            hidden.iter_mut().zip(&attended).for_each(|(x, change)| *x += change);
        }

        let mut end = 0;
        Ok(Vec::from_iter(steps.iter().map(|&(_, count)| {
            end += count * WIDTH;
            hash(&hidden[end - WIDTH..end])
        })))
    }
}

fn embedding(token: u32) -> impl Iterator<Item = f32> {
    (1..=WIDTH).map(move |place| ((token % 5000) as f32 * 0.37 * place as f32).sin())
}

/// FNV-1a, so that one wrong bit changes the next token and all that follow.
fn hash(row: &[f32]) -> u32 {
    row.iter().fold(0x811c_9dc5, |hash, x| (hash ^ x.to_bits()).wrapping_mul(0x0100_0193))
}

#[derive(Clone, PartialEq)]
struct Request {
    id: usize,
    /// The prompt, and then what has been generated.
    tokens: Vec<u32>,
    /// How many of those have keys and values.
    fed: usize,
    final_len: usize,
}

impl Request {
    fn unfed(&self) -> &[u32] {
        &self.tokens[self.fed..]
    }

    /// Within a prompt, the token that the model predicts is not wanted.
    fn advance(&mut self, count: usize, next: u32) {
        self.fed += count;
        if self.unfed().is_empty() {
            self.tokens.push(next);
        }
    }

    fn is_done(&self) -> bool {
        self.tokens.len() == self.final_len
    }
}

struct Waiting {
    request: Request,
    /// Its sequence, if it was preempted. A server would keep this on disk.
    saved: Option<Vec<u8>>,
}

struct Running {
    request: Request,
    sequence: SequenceId,
}

struct Scheduler {
    model: Model,
    cache: KvCache,
    /// Holds the system prompt, whose pages new requests share.
    prefix: SequenceId,
    waiting: VecDeque<Waiting>,
    /// The oldest first.
    running: Vec<Running>,
    done: Vec<Request>,
    steps: usize,
    preemptions: usize,
}

impl Scheduler {
    /// Each of the `requests` starts with the `system_prompt`.
    fn new(system_prompt: &[u32], requests: &[Request]) -> Result<Self> {
        let page_bytes = KvCache::new(CACHE)?.page_bytes();
        let mut cache = KvCache::new(CACHE.capacity_bytes(BUDGET_PAGES * page_bytes))?;
        let mut model = Model::default();
        let prefix = cache.create()?;
        model.step(&mut cache, &[(prefix, system_prompt.len())], system_prompt)?;
        let waiting = VecDeque::from_iter(requests.iter().map(|request| Waiting {
            request: Request { fed: system_prompt.len(), ..request.clone() },
            saved: None,
        }));
        let (running, done) = (Vec::new(), Vec::new());
        Ok(Self { model, cache, prefix, waiting, running, done, steps: 0, preemptions: 0 })
    }

    fn run(&mut self) -> Result<()> {
        while !(self.waiting.is_empty() && self.running.is_empty()) {
            self.admit()?;
            let steps = self.reserve_step()?;
            self.feed(&steps)?;
            self.retire()?;
        }
        Ok(())
    }

    /// Starts the next request if its tokens fit. A preempted one comes back with pages of its own.
    fn admit(&mut self) -> Result<()> {
        let cache = &mut self.cache;
        let fits = |Waiting { request, saved }: &mut Waiting| {
            let shared = if saved.is_some() { 0 } else { request.fed / cache.page_tokens() };
            request.tokens.len().div_ceil(cache.page_tokens()) - shared < cache.free_pages()
        };
        // With nothing running, waiting frees nothing: a request that is too long is an error.
        let is_idle = self.running.is_empty();
        if let Some(next) = self.waiting.pop_front_if(|next| is_idle || fits(next)) {
            let sequence = match next.saved {
                Some(bytes) => cache.restore(&bytes[..])?,
                None => cache.fork(self.prefix)?,
            };
            self.running.push(Running { request: next.request, sequence });
        }
        Ok(())
    }

    /// Chooses each running sequence's tokens, and preempts the youngest until they fit.
    fn reserve_step(&mut self) -> Result<Vec<(SequenceId, usize)>> {
        // Everyone gets a token, and prompts share what is left.
        let mut spare = STEP_TOKENS.saturating_sub(self.running.len());
        let mut steps = Vec::from_iter(self.running.iter().map(|running| {
            let more = spare.min(running.request.unfed().len() - 1);
            spare -= more;
            (running.sequence, 1 + more)
        }));
        while steps.len() > 1 && self.cache.pages_needed(&steps)? > self.cache.free_pages() {
            steps.pop();
            self.preempt_youngest()?;
        }
        self.cache.reserve(&steps)?;
        Ok(steps)
    }

    fn preempt_youngest(&mut self) -> Result<()> {
        let Some(Running { request, sequence }) = self.running.pop() else { return Ok(()) };
        let mut bytes = Vec::new();
        self.cache.save(sequence, &mut bytes)?;
        println!(
            "step {}: request {} swaps out {} bytes, which frees {} pages",
            self.steps,
            request.id,
            bytes.len(),
            self.cache.pages_freed(sequence)?
        );
        self.cache.free(sequence)?;
        self.waiting.push_front(Waiting { request, saved: Some(bytes) });
        self.preemptions += 1;
        Ok(())
    }

    fn feed(&mut self, steps: &[(SequenceId, usize)]) -> Result<()> {
        let mut tokens = Vec::new();
        for (running, &(_, count)) in self.running.iter().zip(steps) {
            tokens.extend_from_slice(&running.request.unfed()[..count]);
        }
        let next_tokens = self.model.step(&mut self.cache, steps, &tokens)?;
        for ((running, &(_, count)), next) in self.running.iter_mut().zip(steps).zip(next_tokens) {
            running.request.advance(count, next);
        }
        self.steps += 1;
        Ok(())
    }

    fn retire(&mut self) -> Result<()> {
        for finished in self.running.extract_if(.., |running| running.request.is_done()) {
            self.cache.free(finished.sequence)?;
            self.done.push(finished.request);
        }
        Ok(())
    }
}

/// With the whole prompt in one step, no sharing, and no budget.
fn run_alone(mut request: Request) -> Result<Request> {
    let mut model = Model::default();
    let mut cache = KvCache::new(CACHE)?;
    let sequence = cache.create()?;
    while !request.is_done() {
        let count = request.unfed().len();
        let next = model.step(&mut cache, &[(sequence, count)], request.unfed())?;
        request.advance(count, next[0]);
    }
    Ok(request)
}

fn main() -> Result<(), Box<dyn Error>> {
    let system_prompt = Vec::from_iter(0..150);
    let lengths = [(40, 200), (130, 90), (5, 170), (220, 30), (70, 140), (1, 60), (100, 120)];
    let requests = Vec::from_iter(lengths.into_iter().enumerate().map(|(id, (prompt, new))| {
        let own = (1000 * (id as u32 + 1)..).take(prompt);
        let tokens = Vec::from_iter(system_prompt.iter().copied().chain(own));
        Request { id, final_len: tokens.len() + new, tokens, fed: 0 }
    }));

    let mut scheduler = Scheduler::new(&system_prompt, &requests)?;
    with_executor(&Team::new(0)?, || scheduler.run())?;
    assert_eq!(scheduler.done.len(), requests.len());
    assert!(scheduler.preemptions > 0, "the budget is meant to be tight");

    let one_thread = Team::new(1)?;
    for served in &scheduler.done {
        let alone = with_executor(&one_thread, || run_alone(requests[served.id].clone()))?;
        assert!(*served == alone, "request {} differs from its run alone", served.id);
    }
    println!(
        "{} requests took {} steps in {BUDGET_PAGES} pages, and each has the bits that it gets alone",
        requests.len(),
        scheduler.steps
    );
    Ok(())
}

#[test]
fn every_request_has_the_bits_that_it_gets_alone() {
    main().unwrap();
}

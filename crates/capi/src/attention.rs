//! Attention over the caller's tensors, the caller's pages, or our cache.

use std::cell::Cell;
use std::ops::Range;

use tilewise_flash_core::{Context, Heads, Plan, Scoring, Segment, SequenceId, Visibility};

use crate::arguments::{self, array, refill, required};
use crate::status::{Failure, Result, guarded, require};
use crate::tensor::{Argument, output};
use crate::threads::on_threads;
use crate::{Cache, Status, Tensor, Threads};

/// The options of attention. Set `size`, and leave zero in what you do not need.
///
/// A score is `soft_cap * tanh(scale * q.k / soft_cap) - alibi[head] * distance + bias_scales[head] * bias`.
/// The queries are the last positions of their sequence. A row that sees no key gives zeros.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AttentionOptions {
    /// `sizeof(tilewise_attention_options)`. It lets later releases add fields.
    pub size: usize,
    /// 0 means `1 / sqrt(head_dim)`.
    pub scale: f32,
    /// 0 means none.
    pub soft_cap: f32,
    /// If not 0, a query sees no key after its own.
    pub causal: usize,
    /// With `causal`, a query sees at most this many keys, its own included.
    pub window: usize,
    /// In place of `causal`, the keys that each query sees: `[sequences, queries]` pairs of the first
    /// key and the key after the last. Keys outside a range cost nothing.
    pub ranges: *const usize,
    /// Floats that broadcast to `[sequences, heads, queries, keys]`. -infinity hides a key.
    pub bias: *const Tensor,
    /// A positive factor on the bias for each query head.
    pub bias_scales: *const f32,
    /// A slope for each query head.
    pub alibi: *const f32,
    /// One more score in the softmax of each query head, with no value.
    pub sinks: *const f32,
}

/// Attention over plain tensors, with any strides. `queries` is `[sequences, tokens, heads, head_dim]`,
/// `keys` and `values` are `[sequences, keys, kv_heads, dim]`, and `out` is `[sequences, tokens, heads, value_dim]`.
/// `options` may be null. A row's result is bit-identical in any batch, and from any of the three kinds of storage.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_attention(
    queries: Option<&Tensor>,
    keys: Option<&Tensor>,
    values: Option<&Tensor>,
    out: Option<&Tensor>,
    options: *const AttentionOptions,
    threads: Option<&Threads>,
) -> Status {
    // SAFETY: the header's rule covers each pointer.
    guarded(|| unsafe {
        let (keys, values) = (Argument::new("keys", keys)?, Argument::new("values", values)?);
        let [_, len, kv_heads, _] = four_axes("keys", keys.shape())?;
        let storage = KeysAndValues {
            context: Context::tensors(keys.floats()?, values.floats()?),
            kv_heads,
            len_of: &|_| Ok(len),
            memory: [keys.bytes(), values.bytes(), &[]],
        };
        on_threads(threads, || attend(Argument::new("queries", queries)?, &storage, out, options))
    })
}

/// Like `tilewise_attention`, on the caller's pages. `keys` and `values` are `[pages, page_tokens, kv_heads, dim]`.
/// `block_table` is `[sequences, entries]` and lists each sequence's pages. `lens` has each sequence's keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_attention_paged(
    queries: Option<&Tensor>,
    keys: Option<&Tensor>,
    values: Option<&Tensor>,
    block_table: Option<&Tensor>,
    lens: *const usize,
    out: Option<&Tensor>,
    options: *const AttentionOptions,
    threads: Option<&Threads>,
) -> Status {
    // SAFETY: the header's rule covers each pointer, and `lens` has a length for each sequence.
    guarded(|| unsafe {
        let (queries, table) =
            (Argument::new("queries", queries)?, Argument::new("block_table", block_table)?);
        let (keys, values) = (Argument::new("keys", keys)?, Argument::new("values", values)?);
        let lens = array("lens", lens, four_axes("queries", queries.shape())?[0])?;
        let storage = KeysAndValues {
            context: Context::paged(keys.floats()?, values.floats()?, table.integers()?, lens),
            kv_heads: four_axes("keys", keys.shape())?[2],
            len_of: &|sequence| Ok(lens[sequence]),
            memory: [keys.bytes(), values.bytes(), table.bytes()],
        };
        on_threads(threads, || attend(queries, &storage, out, options))
    })
}

/// Like `tilewise_attention`, on one layer of a cache. `sequences` has a handle for each sequence of `queries`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tilewise_attention_cached(
    queries: Option<&Tensor>,
    cache: Option<&Cache>,
    layer: usize,
    sequences: *const u64,
    out: Option<&Tensor>,
    options: *const AttentionOptions,
    threads: Option<&Threads>,
) -> Status {
    // SAFETY: the header's rule covers each pointer, and `sequences` has a handle for each sequence.
    guarded(|| unsafe {
        let (queries, Cache(cache)) =
            (Argument::new("queries", queries)?, required("cache", cache)?);
        let numbers = array("sequences", sequences, four_axes("queries", queries.shape())?[0])?;
        let mut handles = Vec::new();
        handles.try_reserve(numbers.len())?;
        handles.extend(numbers.iter().copied().map(SequenceId::from));
        let storage = KeysAndValues {
            context: Context::cached(cache, layer, &handles),
            kv_heads: cache.kv_heads(),
            len_of: &|sequence| Ok(cache.layer_positions(handles[sequence], layer)?.end),
            memory: [&[]; 3],
        };
        on_threads(threads, || attend(queries, &storage, out, options))
    })
}

struct KeysAndValues<'a> {
    context: Context<'a>,
    kv_heads: usize,
    /// The keys of each sequence.
    len_of: &'a dyn Fn(usize) -> Result<usize>,
    /// What the output must not overlap.
    memory: [&'a [u8]; 3],
}

/// # Safety
///
/// The header's rule holds for `out`, for `options`, and for the pointers in them.
unsafe fn attend(
    queries: Argument<'_>,
    storage: &KeysAndValues<'_>,
    out: Option<&Tensor>,
    options: *const AttentionOptions,
) -> Result<()> {
    thread_local!(static PLAN: Cell<Plan> = Cell::default());
    let view = queries.floats()?;
    let [sequences, tokens, heads, head_dim] = four_axes("queries", view.shape())?;
    // SAFETY: this function's condition covers each pointer. `AttentionOptions` is a size followed by plain
    // data, and its fields' documentation gives the lengths of the arrays.
    let (options, bias, ranges, scoring, out) = unsafe {
        let options = arguments::options(options)?;
        let bias = Argument::optional("bias", options.bias.as_ref())?;
        let rows = if options.ranges.is_null() { 0 } else { sequences.saturating_mul(tokens) };
        let [keys, values, table] = storage.memory;
        let inputs = [queries.bytes(), keys, values, table, bias.map_or(&[], |bias| bias.bytes())];
        let ranges = array("ranges", options.ranges.cast::<[usize; 2]>(), rows)?;
        (options, bias, ranges, scoring_of(&options, heads)?, output(out, &inputs)?)
    };
    let scoring = bias.map_or(Ok(scoring), |bias| bias.floats().map(|bias| scoring.bias(bias)))?;
    require!(
        options.causal == 0 || options.ranges.is_null(),
        "options sets both causal and ranges"
    );
    require!(
        options.causal != 0 || options.window == 0,
        "options sets a window, which needs causal"
    );
    let of_out @ [.., value_dim] = four_axes("out", out.shape())?;
    let expected = [sequences, tokens, heads, value_dim];
    require!(of_out == expected, "out has shape {of_out:?}, but {expected:?} is expected");
    if of_out.contains(&0) {
        return Ok(());
    }

    let (mut keys_seen, mut segments) = (Vec::<Range<usize>>::new(), Vec::new());
    keys_seen.try_reserve(ranges.len())?;
    keys_seen.extend(ranges.iter().map(|&[start, end]| start..end));
    refill(&mut segments, sequences, Segment::new(0, 0, Visibility::all()))?;
    for (sequence, segment) in segments.iter_mut().enumerate() {
        let visibility = match keys_seen.get(sequence * tokens..(sequence + 1) * tokens) {
            Some(ranges) => Visibility::ranges(ranges),
            None if options.causal == 0 => Visibility::all(),
            None => Visibility::window(options.window.checked_sub(1), Some(0)),
        };
        *segment = Segment::new(tokens, (storage.len_of)(sequence)?, visibility);
    }
    let mut plan = PLAN.take();
    plan.rebuild(Heads::new(heads, storage.kv_heads, head_dim).value_dim(value_dim), &segments)?;
    let outcome = plan.run(view, storage.context, out, &scoring);
    PLAN.set(plan);
    Ok(outcome?)
}

/// All but the bias.
///
/// # Safety
///
/// Each of the options' arrays of floats is null, or has one for each of the `heads`, for the lifetime `'a`.
unsafe fn scoring_of<'a>(options: &AttentionOptions, heads: usize) -> Result<Scoring<'a>> {
    let mut scoring = Scoring::new();
    if options.scale != 0.0 {
        scoring = scoring.scale(options.scale);
    }
    if options.soft_cap != 0.0 {
        scoring = scoring.soft_cap(options.soft_cap);
    }
    let setters = [Scoring::bias_scales, Scoring::alibi, Scoring::sinks];
    let arrays =
        [("bias_scales", options.bias_scales), ("alibi", options.alibi), ("sinks", options.sinks)];
    for (set, (name, start)) in
        setters.into_iter().zip(arrays).filter(|(_, (_, start))| !start.is_null())
    {
        // SAFETY: the array has one float for each head, by this function's condition.
        scoring = set(scoring, unsafe { array(name, start, heads) }?);
    }
    Ok(scoring)
}

fn four_axes(argument: &str, shape: &[usize]) -> Result<[usize; 4]> {
    shape.try_into().map_err(|_| {
        Failure::invalid(format_args!("{argument} has {} axes, but 4 are expected", shape.len()))
    })
}

//! Arbitrary shapes, strides and handles: an error that writes nothing, or the right answer.
//!
//! Where all values are 1, a row is 1 if it sees anything, and otherwise 0.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use tilewise_flash_core::*;
use tilewise_testkit::{WildLayout, assert_successes, config, wild_layout, wild_size};

/// Checks an element of the result, given whether each token sees any key.
fn is_right(sees_a_key: impl Fn(usize) -> bool) -> impl Fn(&[usize], f32) -> bool {
    move |index, x| {
        let token = index[index.len().saturating_sub(3)];
        if sees_a_key(token) { (x - 1.0).abs() < 1e-5 } else { x == 0.0 }
    }
}

/// Planning for more than this takes the time and memory that it should.
fn is_long(size: usize) -> bool {
    size > 100
}

proptest! {
    #![proptest_config(config(2000))]

    fn on_tensors(
        layouts in [wild_layout(2..5), wild_layout(3..5), wild_layout(0..5), wild_layout(0..3)], fit in prop::bool::weighted(0.8),
        left in option::of(wild_size()), start: i64,
    ) {
        let [q, mut kv, mut out, mask] = layouts;
        if fit {
            let mut shape = q.shape.clone();
            let rank = q.shape.len();
            shape[rank.saturating_sub(3)..rank - 1].fill(kv.shape[0] % 70);
            shape[rank - 2] = kv.shape[1] % 3;
            kv = kv.reshaped(&shape);
            out = out.reshaped(&q.shape);
        }
        let ones = WildLayout::memory(1.0_f32);
        let keep = WildLayout::memory(true);
        let (Ok(q), Ok(kv), Ok(keep), Ok(bias)) = (q.view(&ones), kv.view(&ones), mask.view(&keep), mask.view(&ones)) else { return Ok(()) };
        if kv.shape().iter().copied().any(is_long) {
            return Ok(());
        }
        let visibility = Visibility::window(left, Some(usize::MAX)).query_start(start);
        let tokens_of = |tensor: View<'_, f32>| tensor.shape()[tensor.shape().len() - 3];
        let sees_a_key = |token: usize| {
            let position = i128::from(start) + (token % tokens_of(q)) as i128;
            left.map_or(0, |left| (position - left as i128).max(0)) < tokens_of(kv) as i128
        };
        for scoring in [Scoring::new(), Scoring::new().mask(keep), Scoring::new().bias(bias)] {
            out.check_output_by_index(7.0, is_right(sees_a_key), |out| attention(q, Context::tensors(kv, kv), out, visibility, &scoring));
        }
    }

    fn on_a_cache(
        segments in vec((wild_size(), wild_size(), 0..6_usize), 0..3), heads in wild_size(), layer in wild_size(),
        ranges in vec((wild_size(), wild_size()), 0..3), left in option::of(wild_size()), layouts in [wild_layout(3..4), wild_layout(3..4)], fit: bool,
    ) {
        let (mut segments, mut layer) = (segments, layer);
        if fit {
            layer %= 2;
            segments.iter_mut().for_each(|(queries, keys, _)| (*queries, *keys) = (*queries % 5, *keys % 67));
        }
        let ones = WildLayout::memory(1.0_f32);
        let config = CacheConfig::new(2, 1, 2);
        let mut cache = KvCache::new(config)?;
        let foreign = KvCache::new(config)?.create()?;
        let whole = cache.create()?;
        let windowed = cache.create_windowed(Window::new(3))?;
        let freed = cache.create()?;
        for (id, tokens) in [(whole, 66), (windowed, 68), (windowed, 1)] {
            let rows = View::new(&ones[..2 * tokens], &[tokens, 1, 2])?;
            (0..2).try_for_each(|layer| cache.append(id, layer, rows, rows))?;
        }
        cache.free(freed)?;
        let handles = Vec::from_iter(segments.iter().map(|segment| [whole, whole, whole, windowed, freed, foreign][segment.2]));

        let ranges = Vec::from_iter(ranges.into_iter().map(|(start, end)| start..end));
        let visibility = if left.is_some() { Visibility::window(left, Some(0)) } else { Visibility::ranges(&ranges) };
        let planned = Vec::from_iter(segments.iter().map(|&(queries, keys, _)| Segment::new(queries, keys, visibility)));
        let Ok(mut plan) = Plan::new(Heads::new(heads, 1, 2), &planned) else { return Ok(()) };
        let [q, out] = layouts.map(|layout| layout.reshaped(&[segments.iter().map(|segment| segment.0).sum(), heads, 2]));
        let Ok(q) = q.view(&ones) else { return Ok(()) };
        let sees_a_key = |token: usize| {
            let mut rows = segments.iter().flat_map(|&(queries, keys, _)| (0..queries).map(move |query| (query, queries, keys)));
            let (query, queries, keys) = rows.nth(token).unwrap();
            if left.is_some() { keys + query >= queries } else { !ranges[query].is_empty() }
        };
        out.check_output_by_index(7.0, is_right(sees_a_key), |out| {
            plan.run(q, Context::cached(&cache, layer, &handles), out, &Scoring::new())?;
            assert!(!handles.contains(&freed) && !handles.contains(&foreign));
            Ok(())
        });
    }

    fn on_pages(
        layouts in [wild_layout(4..5), wild_layout(1..4), wild_layout(3..4)], fit in prop::bool::weighted(0.8),
        entry in prop_oneof![0..2, any::<i32>()], lens in vec(prop_oneof![0..4_usize, wild_size()], 0..3),
    ) {
        let [pages, mut table, mut q] = layouts;
        if fit {
            table = table.reshaped(&[lens.len(), table.shape[0]]);
            q = q.reshaped(&[lens.len(), pages.shape[2], pages.shape[3]]);
        }
        let (ones, entries) = (WildLayout::memory(1.0_f32), WildLayout::memory(entry));
        let (Ok(pages), Ok(table), Ok(queries)) = (pages.view(&ones), table.view(&entries), q.view(&ones)) else { return Ok(()) };
        if pages.shape().iter().chain(table.shape()).copied().any(is_long) {
            return Ok(());
        }
        let context = Context::paged(pages, pages, table, &lens);
        let sees_a_key = |token: usize| lens[0] + token >= q.shape[0];
        q.check_output_by_index(7.0, is_right(sees_a_key), |out| attention(queries, context, out, Visibility::causal(), &Scoring::new()));
    }

    fn merging(layouts in [wild_layout(1..4), wild_layout(0..3), wild_layout(0..4)], fit: bool, shards in 0..3_usize, sinks in option::of(0..3_usize)) {
        let [values, mut sums, mut out] = layouts;
        if fit {
            sums = sums.reshaped(&values.shape[..values.shape.len() - 1]);
            out = out.reshaped(&values.shape);
        }
        let ones = WildLayout::memory(1.0_f32);
        let sinks = sinks.map(|heads| vec![f32::NEG_INFINITY; heads]);
        let (Ok(values), Ok(sums)) = (values.view(&ones), sums.view(&ones)) else { return Ok(()) };
        out.check_output_by_index(7.0, is_right(|_| shards > 0), |out| merge(&vec![Partial::new(values, sums); shards], sinks.as_deref(), out));
    }
}

#[test]
fn wild_tensors() {
    assert_successes(1, on_tensors);
}

#[test]
fn wild_caches() {
    assert_successes(1, on_a_cache);
}

#[test]
fn wild_pages() {
    assert_successes(1, on_pages);
}

#[test]
fn wild_shards() {
    assert_successes(1, merging);
}

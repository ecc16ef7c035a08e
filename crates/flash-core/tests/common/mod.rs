use tilewise_flash_core::*;
use tilewise_testkit::{Number, Rng, Tensor};

/// A batch's keys and values on shuffled pages, as an engine with its own cache holds them.
pub(crate) struct OwnPages<T: Number> {
    halves: [Tensor<T>; 2],
    table: Vec<i32>,
    lens: Vec<usize>,
}

impl<T: Float + Number> OwnPages<T> {
    /// From `[sequences, keys, kv_heads, dim]`. Unused tokens are NaN, and unused entries are -1.
    pub(crate) fn new(rng: &mut Rng, halves: [&Tensor<T>; 2], lens: Vec<usize>) -> Self {
        let page_tokens = [1, 5, 16, 16, 32, 100][rng.usize(..6)];
        let entries = halves[0].view().shape()[1].div_ceil(page_tokens) + 1;
        let mut places = Vec::from_iter(0..lens.len() * entries);
        rng.shuffle(&mut places);
        let mut table = vec![-1; places.len()];
        for (page, &place) in places.iter().enumerate() {
            if place % entries * page_tokens < lens[place / entries] {
                table[place] = page as i32;
            }
        }
        let halves = halves.map(|half| {
            let shape = half.view().shape().to_vec();
            Tensor::poisoned(rng, &[places.len(), page_tokens, shape[2], shape[3]]).filled(|i| {
                let sequence = places[i[0]] / entries;
                let key = places[i[0]] % entries * page_tokens + i[1];
                let is_held = key < lens[sequence];
                T::from_f64(if is_held { half.at(&[sequence, key, i[2], i[3]]) } else { f64::NAN })
            })
        });
        Self { halves, table, lens }
    }

    pub(crate) fn context(&self) -> Context<'_> {
        let shape = [self.lens.len(), self.table.len() / self.lens.len()];
        let table = View::new(&self.table, &shape).unwrap();
        Context::paged(self.halves[0].view(), self.halves[1].view(), table, &self.lens)
    }
}

//! One layer's keys and values.

use candle_core::{Result, Tensor, bail};
use tilewise_flash_core::{
    CacheConfig, Context, DynView, Scoring, SequenceId, Storage, Visibility,
};

use crate::attention::Call;
use crate::gradients::first_tracked;
use crate::tensor::{IntoCandle, token_major, with_view};

/// The keys and values of one layer, for a batch of sequences of one length.
///
/// It takes its shape from the first tokens that it is given, and never copies what it holds in
/// order to grow. A call that fails leaves it as it was.
#[derive(Debug, Default)]
pub struct KvCache {
    storage: Storage,
    batch: Option<Batch>,
}

// Its tensors are never written, so a panic cannot leave one half changed.
impl std::panic::UnwindSafe for KvCache {}
impl std::panic::RefUnwindSafe for KvCache {}

#[derive(Debug)]
struct Batch {
    cache: tilewise_flash_core::KvCache,
    sequences: Vec<SequenceId>,
    len: usize,
    /// The first keys or values whose gradient a backward pass would want.
    tracked: Option<Tensor>,
}

impl KvCache {
    /// An empty cache. The default one stores f16.
    pub fn new(storage: Storage) -> Self {
        Self { storage, batch: None }
    }

    /// The tokens in each sequence.
    pub fn current_seq_len(&self) -> usize {
        self.batch.as_ref().map_or(0, |batch| batch.len)
    }

    /// Adds `[batch, kv_heads, tokens, dim]` of each.
    ///
    /// # Errors
    ///
    /// Unless both hold f32, f16 or bf16 on the CPU, in shapes that fit each other and earlier tokens.
    /// If a finite value is too large for the storage.
    pub fn append(&mut self, keys: &Tensor, values: &Tensor) -> Result<()> {
        let keys = token_major("keys", keys)?;
        let values = token_major("values", values)?;
        let append = |batch: &mut Batch| {
            with_view("keys", &keys, |keys| {
                with_view("values", &values, |values| batch.append(keys, values))
            })?;
            batch.tracked =
                first_tracked([batch.tracked.as_ref(), Some(&keys), Some(&values)]).cloned();
            Ok(())
        };
        if let Some(batch) = &mut self.batch {
            return append(batch);
        }
        let (sequences, _, kv_heads, head_dim) = keys.dims4()?;
        let config = CacheConfig::new(1, kv_heads, head_dim).value_dim(values.dim(3)?);
        let mut batch = Batch::new(config.storage(self.storage), sequences).into_candle()?;
        append(&mut batch)?;
        self.batch = Some(batch);
        Ok(())
    }

    /// As [`attention`](crate::attention()), over all that has been appended.
    ///
    /// # Errors
    ///
    /// As `attention`, and if nothing has been appended.
    pub fn attention(
        &self,
        queries: &Tensor,
        bias: Option<&Tensor>,
        visibility: Visibility<'_>,
        scoring: &Scoring<'_>,
    ) -> Result<Tensor> {
        let Some(Batch { cache, sequences, tracked, len: 1.. }) = &self.batch else {
            bail!("the cache has no keys: append the queries' own first")
        };
        let context = Context::cached(cache, 0, sequences);
        let tracked = tracked.as_ref();
        Call { context, value_dim: cache.value_dim(), visibility, scoring: *scoring, tracked }
            .run(queries, bias)
    }

    /// Rolls every sequence back to `len` tokens.
    ///
    /// # Errors
    ///
    /// If they are shorter.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        if len > self.current_seq_len() {
            bail!("len is {len}, but the cache has {} tokens", self.current_seq_len());
        }
        self.batch.as_mut().map_or(Ok(()), |batch| batch.truncate(len))
    }

    /// Frees everything. The next tokens may have another shape.
    pub fn reset(&mut self) {
        self.batch = None;
    }
}

impl Batch {
    fn new(config: CacheConfig, sequences: usize) -> tilewise_flash_core::Result<Self> {
        let mut cache = tilewise_flash_core::KvCache::new(config)?;
        let sequences =
            (0..sequences).map(|_| cache.create()).collect::<tilewise_flash_core::Result<_>>()?;
        Ok(Self { cache, sequences, len: 0, tracked: None })
    }

    fn append(&mut self, keys: DynView<'_>, values: DynView<'_>) -> Result<()> {
        let batch = self.sequences.len();
        if [keys.shape()[0], values.shape()[0]] != [batch; 2] {
            bail!(
                "keys and values have {} and {} sequences, but the cache has {batch}",
                keys.shape()[0],
                values.shape()[0]
            );
        }
        let appended = self.sequences.iter().enumerate().try_for_each(|(index, &sequence)| {
            self.cache.append(sequence, 0, keys.selected(0, index)?, values.selected(0, index)?)
        });
        match appended {
            Ok(()) => self.len += keys.shape()[1],
            Err(_) => self.truncate(self.len)?,
        }
        appended.into_candle()
    }

    fn truncate(&mut self, len: usize) -> Result<()> {
        self.len = len;
        self.sequences
            .iter()
            .try_for_each(|&sequence| self.cache.truncate(sequence, len))
            .into_candle()
    }
}

//! Checking a call's tensors against the sizes of its batch.

use tilewise_dtypes::internal::{same_len, same_shape};
use tilewise_dtypes::{Result, ensure};
use tilewise_strided::Raw;

use crate::context::Origin;
use crate::{Heads, Output, Scoring};

pub(crate) struct BatchSizes {
    pub(crate) heads: Heads,
    pub(crate) sequences: usize,
    pub(crate) queries: Tokens,
    pub(crate) keys: Tokens,
}

/// How many queries, or keys, a batch has.
#[derive(Clone, Copy)]
pub(crate) struct Tokens {
    longest: usize,
    total: usize,
}

impl Tokens {
    pub(crate) fn of(lens: impl Iterator<Item = usize> + Clone) -> Self {
        Self { longest: lens.clone().max().unwrap_or(0), total: lens.sum() }
    }

    pub(crate) fn alike(sequences: usize, len: usize) -> Self {
        Self { longest: if sequences == 0 { 0 } else { len }, total: sequences.saturating_mul(len) }
    }
}

impl BatchSizes {
    pub(crate) fn check_tensors(
        &self,
        queries: &Raw<'_>,
        context: &Origin<'_>,
        out: &Output<'_>,
    ) -> Result<()> {
        let Heads { query: heads, kv: kv_heads, dim, value_dim } = self.heads;
        self.check("queries", queries.shape(), self.queries, [heads, dim])?;
        self.check("out", out.values.shape(), self.queries, [heads, value_dim])?;
        out.check_log_sum_exp(rows_of(out.values.shape()))?;
        match context {
            Origin::Tensors([keys, values]) => {
                self.check("keys", keys.shape(), self.keys, [kv_heads, dim])?;
                self.check("values", values.shape(), self.keys, [kv_heads, value_dim])?;
                ensure!(
                    rows_of(keys.shape()) == rows_of(values.shape()),
                    Shape,
                    "keys has shape {:?}, but values has {:?}",
                    keys.shape(),
                    values.shape()
                );
                Ok(())
            }
            Origin::Paged(paged) => paged.check_shapes(self.heads, self.sequences),
            &Origin::Cached { cache, sequences, layer } => {
                same_shape(
                    "a cached token's [kv_heads, head_dim, value_dim]",
                    &cache.layer_shape(layer)?,
                    &[kv_heads, dim, value_dim],
                )?;
                same_len("sequences", sequences.len(), self.sequences)
            }
        }
    }

    /// The options, checked, with the mask and the bias broadcast to the batch.
    pub(crate) fn resolve<'a>(&self, scoring: &Scoring<'a>) -> Result<Scoring<'a>> {
        scoring.resolve([self.sequences, self.heads.query, self.queries.longest, self.keys.longest])
    }

    fn check(
        &self,
        argument: &str,
        shape: &[usize],
        Tokens { longest, total }: Tokens,
        [heads, dim]: [usize; 2],
    ) -> Result<()> {
        match *shape {
            [_, padded, _, _] => {
                same_shape(argument, shape, &[self.sequences, padded.max(longest), heads, dim])
            }
            _ => same_shape(argument, shape, &[total, heads, dim]),
        }
    }
}

fn rows_of(shape: &[usize]) -> &[usize] {
    &shape[..shape.len() - 1]
}

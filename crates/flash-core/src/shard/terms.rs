//! What the shards of one call must have in common, or their merged result would mean nothing.

use tilewise_dtypes::internal::bytes;
use tilewise_dtypes::{Result, ensure};
use tilewise_strided::xxh64;
use tilewise_strided::{MatMut, Placement, Raw, copy};

use crate::{Scoring, Visibility};

const NAMES: [&str; 6] = ["scale", "soft_cap", "alibi", "visibility", "query_start", "queries"];

/// A hash of each argument in [`NAMES`]. A mask or a bias is a shard's own, and has none.
#[derive(Clone, Copy, Default)]
pub(super) struct Terms(pub(super) [u64; NAMES.len()]);

impl Terms {
    pub(super) fn new(
        queries: &Raw<'_>,
        visibility: Visibility<'_>,
        scoring: &Scoring<'_>,
    ) -> Self {
        let dim = queries.shape()[queries.shape().len() - 1];
        let query_start = visibility.relevant_query_start(scoring.slopes.is_some());
        Self([
            hash_of_floats(&[scoring.scale_for(dim)], 0),
            hash_of_floats(scoring.soft_cap.as_slice(), 0),
            hash_of_floats(scoring.slopes.unwrap_or_default(), 0),
            visibility.bounds().fold(0, |hash, bound| xxh64(&(bound as u64).to_ne_bytes(), hash)),
            query_start.unwrap_or(0).cast_unsigned(),
            hash_of_queries(queries, dim),
        ])
    }

    pub(super) fn check_same(&self, later: &Self) -> Result<()> {
        for (name, (own, later)) in NAMES.into_iter().zip(self.0.into_iter().zip(later.0)) {
            ensure!(own == later, Parameter, "the later state differs from this one in its {name}");
        }
        Ok(())
    }
}

fn hash_of_floats(values: &[f32], seed: u64) -> u64 {
    xxh64(bytes(values), seed)
}

/// It depends on the values alone, and not on their type or their strides.
fn hash_of_queries(queries: &Raw<'_>, dim: usize) -> u64 {
    const PIECE: usize = 256;
    let mut wide = [0.0; PIECE];
    let mut hash = 0;
    for row in 0..queries.layout.count().checked_div(dim).unwrap_or(0) {
        let row = queries.matrix(Placement::row_of(&queries.layout, row));
        for start in (0..dim).step_by(PIECE) {
            let wide = &mut wide[..PIECE.min(dim - start)];
            copy(row.part(0..1, start..start + wide.len()), MatMut::row(wide));
            hash = hash_of_floats(wide, hash);
        }
    }
    hash
}

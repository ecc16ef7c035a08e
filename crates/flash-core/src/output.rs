//! Where results go.

use tilewise_dtypes::internal::same_shape;
use tilewise_dtypes::{AnyFloat, Result, ViewMut};
use tilewise_strided::{MatRef, Placement, RawMut, copy};

use crate::OnlineSoftmax;

/// The caller's buffers for a result. A [`ViewMut`] converts into one.
#[derive(Debug)]
#[must_use]
pub struct Output<'a> {
    pub(crate) values: RawMut<'a>,
    pub(crate) log_sum_exp: Option<RawMut<'a>>,
    /// Where each row's softmax maximum and sum go, for a shard. The values are then left
    /// unnormalised, to be merged later.
    pub(crate) softmax: Option<[RawMut<'a>; 2]>,
}

impl<'a> Output<'a> {
    /// `values` is shaped like the queries, with the values' head size last. A row that sees no
    /// key gets zeros.
    pub fn new<T: AnyFloat>(values: ViewMut<'a, T>) -> Self {
        Self { values: RawMut::new(values), log_sum_exp: None, softmax: None }
    }

    /// Also writes the natural log of each row's sum of exponentials, which [`merge`](crate::merge())
    /// needs. Its shape is that of the values without their last axis. A row that sees no key gets
    /// -inf, or its sink.
    pub fn log_sum_exp(self, log_sum_exp: ViewMut<'a, f32>) -> Self {
        Self { log_sum_exp: Some(RawMut::new(log_sum_exp)), ..self }
    }

    pub(crate) fn is_empty(&self) -> bool {
        let of_rows = self.log_sum_exp.iter().chain(self.softmax.iter().flatten());
        of_rows.chain([&self.values]).all(|out| out.layout().count() == 0)
    }

    /// Writes the log-sum-exp of the `row`th row in row-major order, if the caller asked for it.
    pub(crate) fn write_log_sum_exp(&mut self, row: usize, softmax: &OnlineSoftmax) {
        if let Some(out) = &mut self.log_sum_exp {
            let offset = out.layout().offset_of(out.shape().len(), row);
            copy(MatRef::row(&[softmax.log_sum_exp()]), out.own_matrix(Placement::line(offset, 1)));
        }
    }

    pub(crate) fn check_log_sum_exp(&self, rows: &[usize]) -> Result<()> {
        self.log_sum_exp.as_ref().map_or(Ok(()), |out| same_shape("log_sum_exp", out.shape(), rows))
    }
}

impl<'a, T: AnyFloat> From<ViewMut<'a, T>> for Output<'a> {
    fn from(values: ViewMut<'a, T>) -> Self {
        Self::new(values)
    }
}

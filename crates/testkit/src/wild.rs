//! Arguments that nobody meant.

use std::fmt::Debug;
use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use tilewise_dtypes::{Result, View, ViewMut};

use crate::{Guarded, indices, tally};

/// The elements under a wild view.
const MEMORY: usize = 1000;

/// Mostly small sizes, and some that overflow whatever they are multiplied by.
pub fn wild_size() -> impl Strategy<Value = usize> {
    prop_oneof![12 => 0..5_usize, 2 => 5..70_usize, 1 => Just(usize::MAX), 1 => Just(usize::MAX / 2), 1 => Just(usize::MAX / 8 + 1)]
}

/// A shape, and strides that are row-major except where they are wild.
#[derive(Clone, Debug)]
pub struct WildLayout {
    /// The extents.
    pub shape: Vec<usize>,
    strides: Vec<Option<usize>>,
}

/// A [`WildLayout`] with one of these `ranks`.
pub fn wild_layout(ranks: Range<usize>) -> impl Strategy<Value = WildLayout> {
    let stride = prop_oneof![6 => Just(None), 1 => Just(Some(0)), 2 => wild_size().prop_map(Some)];
    (vec(wild_size(), ranks), vec(stride, 4))
        .prop_map(|(shape, strides)| WildLayout { shape, strides })
}

impl WildLayout {
    /// What wild views look at. It ends at a guard page.
    pub fn memory<T: Copy>(value: T) -> Guarded<T> {
        Guarded::new(&[value; MEMORY])
    }

    /// The same choice of strides for another shape.
    #[must_use]
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), ..self.clone() }
    }

    /// A view of the end of `memory`.
    ///
    /// # Errors
    ///
    /// If the layout is not a valid one.
    pub fn view<'a, T>(&self, memory: &'a [T]) -> Result<View<'a, T>> {
        View::strided(&memory[self.start()..], &self.shape, &self.strides())
    }

    /// Hands `call` an output, if the layout makes one. If the call succeeds, each element must be
    /// `allowed`. Nothing else may change. A success with any elements is [tallied](tally).
    #[track_caller]
    pub fn check_output<T: Copy + PartialEq + Debug>(
        &self,
        untouched: T,
        allowed: impl Fn(T) -> bool,
        call: impl FnOnce(ViewMut<'_, T>) -> Result<()>,
    ) {
        self.check_output_by_index(untouched, |_, value| allowed(value), call);
    }

    /// Like [`check_output`](Self::check_output), where what is allowed depends on an element's index.
    #[track_caller]
    pub fn check_output_by_index<T: Copy + PartialEq + Debug>(
        &self,
        untouched: T,
        allowed: impl Fn(&[usize], T) -> bool,
        call: impl FnOnce(ViewMut<'_, T>) -> Result<()>,
    ) {
        let mut memory = Self::memory(untouched);
        let start = self.start();
        let strides = self.strides();
        let Ok(out) = ViewMut::strided(&mut memory[start..], &self.shape, &strides) else { return };
        if tally(call(out).is_ok() && !self.shape.contains(&0)) {
            for index in indices(&self.shape) {
                let offset: usize = index.iter().zip(&strides).map(|(i, stride)| i * stride).sum();
                let value = std::mem::replace(&mut memory[start + offset], untouched);
                assert!(allowed(&index, value), "{index:?} of {self:?} is {value:?}");
            }
        }
        assert!(memory.iter().all(|&value| value == untouched), "{self:?} has stray writes");
    }

    fn strides(&self) -> Vec<usize> {
        let mut strides = self.shape.clone();
        let mut reach = 1_usize;
        for (axis, &extent) in self.shape.iter().enumerate().rev() {
            strides[axis] = self.strides.get(axis).copied().flatten().unwrap_or(reach);
            reach = reach.max(strides[axis].saturating_mul(extent));
        }
        strides
    }

    /// Puts the last element next to the guard page.
    fn start(&self) -> usize {
        let reaches = self.shape.iter().zip(self.strides());
        let reaches =
            reaches.map(|(extent, stride)| extent.saturating_sub(1).saturating_mul(stride));
        MEMORY.saturating_sub(reaches.fold(1, usize::saturating_add))
    }
}

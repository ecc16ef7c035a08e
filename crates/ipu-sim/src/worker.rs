//! A vertex's view of its tile.

use std::fmt;
use std::ops::Range;

use crate::fault::require;
use crate::graph::Placed;
use crate::memory::{Conflict, Memory, WORD};
use crate::tensor::Span;
use crate::vertex::Access;
use crate::weights::AmpWeights;
use crate::{Fault, FaultKind, Result, Scalar, Tensor, Value, cost};

/// One worker, running one vertex. Every access is checked, and costs one issue.
///
/// Tensors must be fields of the vertex, or slices of them, and indices count from their start.
pub struct Worker<'a> {
    pub(crate) memory: &'a mut Memory,
    pub(crate) placed: &'a Placed,
    /// The vertices and workers that ran earlier in this compute set.
    pub(crate) earlier: &'a [(&'a Placed, usize)],
    /// The weight panels that this vertex's workers have loaded.
    pub(crate) panels: &'a mut Vec<(Span, Box<AmpWeights>)>,
    pub(crate) index: usize,
    pub(crate) count: usize,
    pub(crate) issues: u64,
    /// Tile cycles spent waiting for the supervisor.
    pub(crate) stalls: u64,
}

impl Worker<'_> {
    /// Which of the vertex's workers this is.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many workers run the vertex.
    pub fn count(&self) -> usize {
        self.count
    }

    /// This worker's part of `0..len`, when the workers take items in turn.
    pub fn share(&self, len: usize) -> impl Iterator<Item = usize> + use<> {
        (self.index..len).step_by(self.count)
    }

    /// Counts instructions that the simulator cannot see, such as arithmetic.
    pub fn charge(&mut self, issues: u64) {
        self.issues = self.issues.saturating_add(issues);
    }

    /// Loads one element, written or not.
    ///
    /// # Errors
    ///
    /// If it is out of bounds, or another worker or vertex writes its word.
    #[inline]
    pub fn load<T: Scalar>(&mut self, tensor: Tensor<T>, index: usize) -> Result<Value<T>> {
        self.load_wide(tensor, index).map(|[value]| value)
    }

    /// Loads `N` elements at once, which together are 1, 2, 4 or 8 bytes.
    ///
    /// # Errors
    ///
    /// As [`load`](Self::load), and unless the address is a multiple of that size.
    #[inline(always)]
    pub fn load_wide<T: Scalar, const N: usize>(
        &mut self,
        tensor: Tensor<T>,
        index: usize,
    ) -> Result<[Value<T>; N]> {
        check_width(N * size_of::<T>())?;
        let size = size_of::<T>();
        let bytes = self.access(tensor, index, N, N * size_of::<T>(), false)?;
        self.charge(cost::ACCESS_ISSUES);
        let data = &self.memory.bytes[bytes.clone()];
        let defined = &self.memory.defined[bytes.clone()];
        Ok(std::array::from_fn(|i| Value {
            number: T::decode(&data[i * size..]),
            defined: std::array::from_fn(|byte| byte >= size || defined[i * size + byte]),
            origin: (bytes.start + i * size) as u32,
        }))
    }

    /// Stores one element. If it is narrower than a word, the whole word is read and written.
    ///
    /// # Errors
    ///
    /// If it is out of bounds or in an input, or another worker or vertex touches its word.
    #[inline]
    pub fn store<T: Scalar>(
        &mut self,
        tensor: Tensor<T>,
        index: usize,
        value: impl Into<Value<T>>,
    ) -> Result<()> {
        self.store_wide(tensor, index, [value.into()])
    }

    /// Stores `N` elements at once, which together are 1, 2, 4 or 8 bytes.
    ///
    /// # Errors
    ///
    /// As [`store`](Self::store), and unless the address is a multiple of that size.
    #[inline(always)]
    pub fn store_wide<T: Scalar, const N: usize>(
        &mut self,
        tensor: Tensor<T>,
        index: usize,
        values: [impl Into<Value<T>>; N],
    ) -> Result<()> {
        check_width(N * size_of::<T>())?;
        let size = size_of::<T>();
        let bytes = self.access(tensor, index, N, N * size_of::<T>(), true)?;
        self.charge(if N * size < WORD {
            cost::SUB_WORD_STORE_ISSUES
        } else {
            cost::ACCESS_ISSUES
        });
        for (start, value) in bytes.step_by(size).zip(values.map(Into::into)) {
            value.number.encode(&mut self.memory.bytes[start..start + size]);
            self.memory.defined[start..start + size].copy_from_slice(&value.defined[..size]);
        }
        Ok(())
    }

    /// The number in a value, for arithmetic or a branch.
    ///
    /// # Errors
    ///
    /// If any of its bytes was never written.
    #[inline]
    pub fn read<T: Scalar>(&self, value: Value<T>) -> Result<T> {
        if value.defined == [true; 4] {
            Ok(value.number)
        } else {
            Err(undefined(value.origin as usize))
        }
    }

    /// [`load`](Self::load), then [`read`](Self::read).
    ///
    /// # Errors
    ///
    /// As those.
    #[inline]
    pub fn get<T: Scalar>(&mut self, tensor: Tensor<T>, index: usize) -> Result<T> {
        let value = self.load(tensor, index)?;
        self.read(value)
    }

    /// Checks an access to `count` elements, records it, and returns its bytes in the tile's memory.
    #[inline(always)]
    pub(crate) fn access<T: Scalar>(
        &mut self,
        tensor: Tensor<T>,
        index: usize,
        count: usize,
        alignment: usize,
        write: bool,
    ) -> Result<Range<usize>> {
        let (name, base) = self.resolve(tensor.span, index.wrapping_mul(size_of::<T>()), write)?;
        let verb = if write { "store" } else { "load" };
        if count > tensor.len() || index > tensor.len() - count {
            return Err(out_of_bounds(verb, name, [index, count, tensor.len()]).at(base));
        }
        if !base.is_multiple_of(alignment) {
            return Err(misaligned(verb, name, index, alignment).at(base));
        }
        let bytes = base..base + count * size_of::<T>();
        self.memory
            .touch(bytes.clone(), write)
            .map_or(Ok(bytes), |conflict| Err(self.race(&conflict, verb, name)))
    }

    /// The name of the field that holds `span`, and the offset of the span's byte `byte`.
    #[inline(always)]
    fn resolve(&self, span: Span, byte: usize, write: bool) -> Result<(&'static str, usize)> {
        let mut input = None;
        for (field, offset) in &self.placed.fields {
            if field.span.variable == span.variable
                && field.span.start <= span.start
                && span.end <= field.span.end
            {
                let found =
                    (field.name, (offset + span.start - field.span.start).wrapping_add(byte));
                if !write || field.access != Access::Input {
                    return Ok(found);
                }
                input = Some(found);
            }
        }
        Err(not_permitted(input))
    }

    #[cold]
    fn race(&self, conflict: &Conflict, verb: &str, name: &str) -> Fault {
        let (other, worker) = self.earlier[conflict.agent];
        let did = if conflict.wrote { "writes" } else { "reads" };
        let which = if std::ptr::eq(other, self.placed) {
            "the same vertex".into()
        } else {
            format!("another vertex, {},", other.vertex.name())
        };
        Fault::new(
            FaultKind::Race,
            format!(
                "a {verb} in {name} races: worker {worker} of {which} {did} the same 32-bit word"
            ),
        )
        .at(conflict.offset)
    }
}

#[inline]
fn check_width(bytes: usize) -> Result<()> {
    require!(matches!(bytes, 1 | 2 | 4 | 8), "an access is 1, 2, 4 or 8 bytes, not {bytes}");
    Ok(())
}

#[cold]
fn out_of_bounds(verb: &str, field: &str, [index, count, len]: [usize; 3]) -> Fault {
    Fault::new(
        FaultKind::OutOfBounds,
        format!(
            "a {verb} of {count} at index {} of {field} is out of bounds: it has {len}",
            index.cast_signed()
        ),
    )
}

#[cold]
fn misaligned(verb: &str, field: &str, index: usize, alignment: usize) -> Fault {
    Fault::new(
        FaultKind::Misaligned,
        format!("a {verb} at index {index} of {field} is not aligned to its {alignment} bytes"),
    )
}

/// `input` is the name and the offset, if the tensor lies in an input field.
#[cold]
fn not_permitted(input: Option<(&str, usize)>) -> Fault {
    match input {
        Some((name, offset)) => {
            Fault::new(FaultKind::WriteToInput, format!("a store to {name}, which is an input"))
                .at(offset)
        }
        None => Fault::new(
            FaultKind::OutOfBounds,
            "an access to a tensor that is not within a field".into(),
        ),
    }
}

#[cold]
pub(crate) fn undefined(offset: usize) -> Fault {
    Fault::new(
        FaultKind::Undefined,
        "memory that was never written reaches arithmetic or a branch".into(),
    )
    .at(offset)
}

impl fmt::Debug for Worker<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("vertex", &self.placed.vertex.name())
            .field("index", &self.index)
            .finish_non_exhaustive()
    }
}

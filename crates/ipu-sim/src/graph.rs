//! Variables and vertices, mapped to tiles.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use tilewise_dtypes::internal::element_count;

use crate::fault::require;
use crate::memory::WORD;
use crate::tensor::{Id, Span};
use crate::{Fault, FaultKind, Field, Result, Scalar, Target, Tensor, Vertex};

/// Variables start where a 64-bit access can.
const ALIGNMENT: usize = 8;

/// Which tiles hold a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mapping {
    /// All of it on this tile.
    Tile(usize),
    /// In rows of this many elements, with row `i` of `n` on tile `i * tiles / n`.
    Rows(usize),
}

/// Vertices that run at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ComputeSet(pub(crate) Id);

/// A first-in, first-out queue between the host and the tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream<T> {
    pub(crate) id: Id,
    element: PhantomData<T>,
}

/// The bytes `start..start + len` of a variable, at `offset` in a tile's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub(crate) tile: usize,
    pub(crate) offset: usize,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

struct Variable {
    name: String,
    pieces: Vec<Piece>,
}

/// A vertex, with the offset of each of its fields.
pub(crate) struct Placed {
    pub(crate) vertex: Box<dyn Vertex>,
    pub(crate) fields: Vec<(Field, usize)>,
}

pub(crate) struct Set {
    pub(crate) name: String,
    pub(crate) by_tile: BTreeMap<usize, Vec<Placed>>,
}

/// What a chip holds and what can run on it. A [`Simulator`](crate::Simulator) takes it over.
///
/// Every call refuses a handle that another graph made.
pub struct Graph {
    serial: u64,
    pub(crate) target: Target,
    pub(crate) tile_bytes: Vec<usize>,
    variables: Vec<Variable>,
    pub(crate) sets: Vec<Set>,
    pub(crate) streams: Vec<String>,
}

impl Graph {
    /// An empty graph.
    ///
    /// # Errors
    ///
    /// If a size of the target is out of range.
    pub fn new(target: Target) -> Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        target.check()?;
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            serial,
            target,
            tile_bytes: vec![0; target.tiles],
            variables: Vec::new(),
            sets: Vec::new(),
            streams: Vec::new(),
        })
    }

    /// Adds a variable, which starts out undefined. On each tile it is 8-byte aligned and takes whole words.
    ///
    /// # Errors
    ///
    /// If the tile does not exist, or rows do not divide `len`. Memory is checked when a simulator is made.
    pub fn variable<T: Scalar>(
        &mut self,
        name: &str,
        len: usize,
        mapping: Mapping,
    ) -> Result<Tensor<T>> {
        let bytes = element_count(name, &[len, size_of::<T>()])?;
        let tiles = self.target.tiles;
        let mut pieces = Vec::new();
        match mapping {
            Mapping::Tile(tile) => {
                self.check_tile(tile)?;
                pieces.push(self.allocate(tile, 0, bytes));
            }
            Mapping::Rows(row_len) => {
                require!(
                    row_len > 0 && len.is_multiple_of(row_len),
                    "{name} has {len} elements, which rows of {row_len} do not divide"
                );
                let first_byte = |tile: usize| {
                    (tile as u128 * (len / row_len) as u128).div_ceil(tiles as u128) as usize
                        * row_len
                        * size_of::<T>()
                };
                for tile in (0..tiles).filter(|&tile| first_byte(tile) < first_byte(tile + 1)) {
                    pieces.push(self.allocate(
                        tile,
                        first_byte(tile),
                        first_byte(tile + 1) - first_byte(tile),
                    ));
                }
            }
        }
        self.variables.push(Variable { name: name.to_owned(), pieces });
        Ok(Tensor::new(Span { variable: self.last_id(self.variables.len()), start: 0, end: bytes }))
    }

    /// Cuts a tensor where it passes from one tile to the next.
    ///
    /// # Errors
    ///
    /// If the tensor is another graph's.
    pub fn pieces<T: Scalar>(&self, tensor: Tensor<T>) -> Result<Vec<(usize, Tensor<T>)>> {
        let typed = |piece: Piece| {
            (
                piece.tile,
                Tensor::new(Span {
                    start: piece.start,
                    end: piece.start + piece.len,
                    ..tensor.span
                }),
            )
        };
        Ok(self.locate(tensor.span)?.map(typed).collect())
    }

    /// Adds an empty compute set. Its name appears in profiles.
    pub fn compute_set(&mut self, name: &str) -> ComputeSet {
        self.sets.push(Set { name: name.to_owned(), by_tile: BTreeMap::new() });
        ComputeSet(self.last_id(self.sets.len()))
    }

    /// Adds a stream.
    pub fn stream<T: Scalar>(&mut self, name: &str) -> Stream<T> {
        self.streams.push(name.to_owned());
        Stream { id: self.last_id(self.streams.len()), element: PhantomData }
    }

    /// Puts a vertex on a tile, in a compute set.
    ///
    /// # Errors
    ///
    /// If the tile does not exist, or a field lies on another. Poplar would add a copy; here you do.
    pub fn add_vertex(&mut self, set: ComputeSet, tile: usize, vertex: impl Vertex) -> Result<()> {
        self.add_boxed(set, tile, Box::new(vertex))
    }

    fn add_boxed(&mut self, set: ComputeSet, tile: usize, vertex: Box<dyn Vertex>) -> Result<()> {
        self.check_tile(tile)?;
        let place = |field: Field| {
            let mut offset = 0;
            for piece in self.locate(field.span)? {
                require!(piece.tile == tile, "field {} lies on tile {}", field.name, piece.tile);
                offset = piece.offset;
            }
            Ok((field, offset))
        };
        let fields = vertex
            .fields()
            .into_iter()
            .map(place)
            .collect::<Result<_>>()
            .map_err(|fault| fault.on_tile(tile).by(vertex.name(), None))?;
        let set = self.index(set.0)?;
        self.sets[set].by_tile.entry(tile).or_default().push(Placed { vertex, fields });
        Ok(())
    }

    /// Fails on the fullest tile, if that is too full.
    pub(crate) fn check_memory(&self) -> Result<()> {
        let limit = self.target.tile_bytes;
        let Some((tile, &needed)) = self
            .tile_bytes
            .iter()
            .enumerate()
            .rev()
            .max_by_key(|&(_, bytes)| bytes)
            .filter(|&(_, &bytes)| bytes > limit)
        else {
            return Ok(());
        };
        let overflows = |piece: &Piece| {
            piece.tile == tile
                && piece.offset.saturating_add(piece.len.next_multiple_of(WORD)) > limit
        };
        let name = self
            .variables
            .iter()
            .find(|variable| variable.pieces.iter().any(overflows))
            .map_or("", |variable| &variable.name);
        let message = format!(
            "out of memory by {} bytes: it has {limit}, and from {name} on its variables need {needed}",
            needed - limit
        );
        Err(Fault::new(FaultKind::OutOfMemory, message).on_tile(tile).at(limit))
    }

    /// The non-empty parts of a span, in order.
    pub(crate) fn locate(&self, span: Span) -> Result<impl Iterator<Item = Piece>> {
        let pieces = &self.variables[self.index(span.variable)?].pieces;
        let overlapping =
            pieces[pieces.partition_point(|piece| piece.start + piece.len <= span.start)..].iter();
        Ok(overlapping.take_while(move |piece| piece.start.max(span.start) < span.end).map(
            move |piece| {
                let start = piece.start.max(span.start);
                Piece {
                    tile: piece.tile,
                    offset: piece.offset.saturating_add(start - piece.start),
                    start,
                    len: span.end.min(piece.start + piece.len) - start,
                }
            },
        ))
    }

    pub(crate) fn name_of(&self, span: Span) -> &str {
        &self.variables[span.variable.index].name
    }

    pub(crate) fn index(&self, id: Id) -> Result<usize> {
        require!(id.graph == self.serial, "a handle belongs to another graph");
        Ok(id.index)
    }

    fn last_id(&self, count: usize) -> Id {
        Id { graph: self.serial, index: count - 1 }
    }

    fn check_tile(&self, tile: usize) -> Result<()> {
        require!(
            tile < self.target.tiles,
            "tile is {tile}, but the target has {}",
            self.target.tiles
        );
        Ok(())
    }

    fn allocate(&mut self, tile: usize, start: usize, len: usize) -> Piece {
        let offset =
            self.tile_bytes[tile].checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        self.tile_bytes[tile] = offset.saturating_add(len.next_multiple_of(WORD));
        Piece { tile, offset, start, len }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("target", &self.target)
            .field("variables", &self.variables.len())
            .field("compute_sets", &self.sets.len())
            .finish_non_exhaustive()
    }
}

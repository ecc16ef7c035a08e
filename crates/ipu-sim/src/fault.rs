//! What went wrong, and where.

use std::fmt;

/// Where a Mk2 tile's memory starts.
const BASE_ADDRESS: usize = 0x4c000;

/// The result of building or running a graph.
pub type Result<T, E = Fault> = std::result::Result<T, E>;

/// A mistake in a graph, or something that would go wrong on a tile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    kind: FaultKind,
    message: String,
    vertex: Option<String>,
    tile: Option<usize>,
    worker: Option<usize>,
    address: Option<usize>,
}

/// The check that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FaultKind {
    /// An access lies outside the vertex's fields.
    OutOfBounds,
    /// A wide access is not aligned to its size.
    Misaligned,
    /// Memory that was never written reached arithmetic, a branch or the host.
    Undefined,
    /// Two workers, vertices or transfers touched one word at once, and one of them wrote it.
    Race,
    /// A vertex wrote to an input field.
    WriteToInput,
    /// A tile's variables do not fit in its memory.
    OutOfMemory,
    /// An argument, a handle or a vertex's parameter is not valid.
    Refused,
}

/// Returns a [`FaultKind::Refused`] with the given message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Fault::refused(format!($($message)+)));
        }
    };
}
pub(crate) use require;

impl Fault {
    /// A fault with which a vertex refuses its parameters or its data.
    pub fn refused(reason: impl Into<String>) -> Self {
        Self::new(FaultKind::Refused, reason.into())
    }

    #[cold]
    pub(crate) fn new(kind: FaultKind, message: String) -> Self {
        Self(Box::new(Details {
            kind,
            message,
            vertex: None,
            tile: None,
            worker: None,
            address: None,
        }))
    }

    pub(crate) fn on_tile(mut self, tile: usize) -> Self {
        self.0.tile = Some(tile);
        self
    }

    /// `offset` counts from the start of a tile's memory.
    pub(crate) fn at(mut self, offset: usize) -> Self {
        self.0.address = Some(offset.wrapping_add(BASE_ADDRESS));
        self
    }

    pub(crate) fn by(mut self, vertex: &str, worker: Option<usize>) -> Self {
        self.0.vertex = Some(vertex.to_owned());
        self.0.worker = worker;
        self
    }

    /// The check that failed.
    pub fn kind(&self) -> FaultKind {
        self.0.kind
    }

    /// The name of the vertex at fault, if any.
    pub fn vertex(&self) -> Option<&str> {
        self.0.vertex.as_deref()
    }

    /// The tile, if the fault has one.
    pub fn tile(&self) -> Option<usize> {
        self.0.tile
    }

    /// The worker, if a running vertex is at fault.
    pub fn worker(&self) -> Option<usize> {
        self.0.worker
    }

    /// The byte's address on its tile, whose memory starts at 0x4c000.
    pub fn address(&self) -> Option<usize> {
        self.0.address
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { message, vertex, tile, worker, address, .. } = &*self.0;
        let place = [
            vertex.as_ref().map(|vertex| format!("vertex {vertex}")),
            tile.map(|tile| format!("tile {tile}")),
            worker.map(|worker| format!("worker {worker}")),
            address.map(|address| format!("address {address:#x}")),
        ];
        let place = place.into_iter().flatten().collect::<Vec<_>>().join(", ");
        write!(f, "{place}{}{message}", if place.is_empty() { "" } else { ": " })
    }
}

impl std::error::Error for Fault {}

impl From<tilewise_dtypes::Error> for Fault {
    fn from(error: tilewise_dtypes::Error) -> Self {
        Self::refused(error.to_string())
    }
}

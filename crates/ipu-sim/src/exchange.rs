//! One exchange phase.

use std::collections::VecDeque;
use std::ops::Range;

use crate::fault::require;
use crate::graph::Piece;
use crate::memory::{Memory, WORD};
use crate::program::Route;
use crate::tensor::Span;
use crate::{Cycles, Fault, FaultKind, Graph, Result, Transfer, cost};

/// What a source held when the phase began.
#[derive(Default)]
struct Message {
    bytes: Vec<u8>,
    defined: Vec<bool>,
}

/// Part of a message, on its way to one tile.
struct Delivery {
    offset: usize,
    message: usize,
    bytes: Range<usize>,
}

#[derive(Default)]
struct Traffic {
    deliveries: Vec<Delivery>,
    sent: usize,
    received: usize,
    local: usize,
}

struct Phase<'a> {
    graph: &'a Graph,
    messages: Vec<Message>,
    traffic: Vec<Traffic>,
}

/// Every transfer is checked before anything moves, so a phase that faults changes nothing.
pub(crate) fn run(
    graph: &Graph,
    tiles: &mut [Memory],
    streams: &mut [VecDeque<u8>],
    transfers: &[Transfer],
) -> Result<Cycles> {
    let mut phase = Phase {
        graph,
        messages: Vec::new(),
        traffic: tiles.iter().map(|_| Traffic::default()).collect(),
    };
    let mut taken = vec![0; streams.len()];
    let mut outgoing = Vec::new();
    for transfer in transfers {
        match transfer.0 {
            Route::Tiles(from, ref destinations) => {
                let sources = phase.collect(tiles, from)?;
                let mut leaves_tile = vec![false; sources.len()];
                for &to in destinations {
                    phase.deliver(to, from.len(), &sources, &mut leaves_tile)?;
                }
                sources
                    .iter()
                    .zip(leaves_tile)
                    .filter(|(_, leaves)| *leaves)
                    .for_each(|(piece, _)| phase.send(piece));
            }
            Route::FromHost(stream, to) => {
                let stream = graph.index(stream)?;
                let len = to.len();
                let left = streams[stream].len() - taken[stream];
                require!(
                    len <= left,
                    "stream {} holds {left} bytes, but {len} are needed",
                    graph.streams[stream]
                );
                phase.messages.push(Message {
                    bytes: streams[stream]
                        .range(taken[stream]..taken[stream] + len)
                        .copied()
                        .collect(),
                    defined: vec![true; len],
                });
                taken[stream] += len;
                phase.deliver(
                    to,
                    len,
                    &[Piece { tile: usize::MAX, offset: 0, start: 0, len }],
                    &mut [false],
                )?;
            }
            Route::ToHost(from, stream) => {
                for piece in phase.collect(tiles, from)? {
                    if let Some(offset) =
                        tiles[piece.tile].first_undefined(piece.offset..piece.offset + piece.len)
                    {
                        let message = format!(
                            "memory of {} that was never written reaches the host",
                            graph.name_of(from)
                        );
                        return Err(Fault::new(FaultKind::Undefined, message)
                            .on_tile(piece.tile)
                            .at(offset));
                    }
                    phase.send(&piece);
                }
                outgoing.push((graph.index(stream)?, phase.messages.len() - 1));
            }
        }
    }
    phase.check_overlaps()?;

    streams.iter_mut().zip(taken).for_each(|(stream, count)| drop(stream.drain(..count)));
    outgoing
        .into_iter()
        .for_each(|(stream, message)| streams[stream].extend(&phase.messages[message].bytes));
    tilewise_tasks::for_each_chunk(tiles, 1, |tile, memory| {
        let memory = &mut memory[0];
        for Delivery { offset, message, bytes } in &phase.traffic[tile].deliveries {
            let Message { bytes: data, defined } = &phase.messages[*message];
            memory.bytes[*offset..][..bytes.len()].copy_from_slice(&data[bytes.clone()]);
            memory.defined[*offset..][..bytes.len()].copy_from_slice(&defined[bytes.clone()]);
        }
    });
    Ok(phase.cycles())
}

impl Phase<'_> {
    /// Makes a message of `from`, and returns its pieces, with starts that count within the message.
    fn collect(&mut self, tiles: &[Memory], from: Span) -> Result<Vec<Piece>> {
        let mut message = Message::default();
        let pieces = Vec::from_iter(
            self.graph
                .locate(from)?
                .map(|piece| Piece { start: piece.start - from.start, ..piece }),
        );
        for &Piece { tile, offset, len, .. } in &pieces {
            message.bytes.extend_from_slice(&tiles[tile].bytes[offset..][..len]);
            message.defined.extend_from_slice(&tiles[tile].defined[offset..][..len]);
        }
        self.messages.push(message);
        Ok(pieces)
    }

    /// Addresses the latest message to `to`, and marks the sources that have to leave their tile.
    fn deliver(
        &mut self,
        to: Span,
        len: usize,
        sources: &[Piece],
        leaves_tile: &mut [bool],
    ) -> Result<()> {
        let pieces = self.graph.locate(to)?;
        require!(
            to.len() == len,
            "a transfer of {len} bytes goes to {} bytes of {}",
            to.len(),
            self.graph.name_of(to)
        );
        for piece in pieces {
            let bytes = piece.start - to.start..piece.start - to.start + piece.len;
            let traffic = &mut self.traffic[piece.tile];
            let first = sources.partition_point(|source| source.start + source.len <= bytes.start);
            for (source, leaves) in sources[first..]
                .iter()
                .zip(&mut leaves_tile[first..])
                .take_while(|(source, _)| source.start < bytes.end)
            {
                let common =
                    bytes.end.min(source.start + source.len) - bytes.start.max(source.start);
                if source.tile == piece.tile {
                    traffic.local += common;
                } else {
                    traffic.received += common.div_ceil(cost::EXCHANGE_BYTES);
                    *leaves = true;
                }
            }
            traffic.deliveries.push(Delivery {
                offset: piece.offset,
                message: self.messages.len() - 1,
                bytes,
            });
        }
        Ok(())
    }

    fn send(&mut self, piece: &Piece) {
        self.traffic[piece.tile].sent += piece.len.div_ceil(cost::EXCHANGE_BYTES);
    }

    fn check_overlaps(&mut self) -> Result<()> {
        for (tile, traffic) in self.traffic.iter_mut().enumerate() {
            traffic.deliveries.sort_by_key(|delivery| delivery.offset);
            for pair in traffic.deliveries.windows(2) {
                let end = pair[0].offset + pair[0].bytes.len();
                // A tile stores whole words, so two parts of one cannot arrive together.
                if end.next_multiple_of(WORD) > pair[1].offset {
                    let unit = if end > pair[1].offset { "byte" } else { "word" };
                    let message = format!("two transfers of one copy write the same {unit}");
                    return Err(Fault::new(FaultKind::Race, message)
                        .on_tile(tile)
                        .at(pair[1].offset));
                }
            }
        }
        Ok(())
    }

    fn cycles(&self) -> Cycles {
        let most =
            |of: fn(&Traffic) -> usize| self.traffic.iter().map(of).max().unwrap_or(0) as u64;
        let local = most(|traffic| traffic.local.div_ceil(cost::LOCAL_COPY_BYTES));
        let compute = if local > 0 { cost::LOCAL_COPY_CALL + local } else { 0 };
        Cycles {
            compute,
            exchange: most(|traffic| traffic.sent.max(traffic.received)),
            sync: cost::EXCHANGE_SYNC,
        }
    }
}

//! The rotation of an int8 cache's keys, written from `docs/saved-sequences.md` for the oracles.

/// Rotates a key, or a query, apart from its first `latent` elements.
pub fn rotate_key(row: &mut [f32], latent: usize) {
    for piece in pieces(row, latent) {
        let len = 1 << piece.len().ilog2();
        hadamard(&mut piece[..len]);
        if let rest @ 1.. = piece.len() - len {
            flip_signs(&mut piece[rest..]);
            hadamard(&mut piece[rest..]);
        }
    }
}

/// The inverse of [`rotate_key`].
pub fn unrotate_key(row: &mut [f32], latent: usize) {
    for piece in pieces(row, latent) {
        let len = 1 << piece.len().ilog2();
        if let rest @ 1.. = piece.len() - len {
            hadamard(&mut piece[rest..]);
            flip_signs(&mut piece[rest..]);
        }
        hadamard(&mut piece[..len]);
    }
}

fn pieces(row: &mut [f32], latent: usize) -> impl Iterator<Item = &mut [f32]> {
    let pieces = row.chunks_mut(64).enumerate();
    let pieces =
        pieces.filter_map(move |(index, piece)| piece.get_mut(latent.saturating_sub(64 * index)..));
    pieces.filter(|piece| !piece.is_empty())
}

fn flip_signs(values: &mut [f32]) {
    for (index, value) in values.iter_mut().enumerate() {
        *value *= if (index & index >> 1).count_ones() % 2 == 1 { -1.0 } else { 1.0 };
    }
}

/// Sylvester's construction, scaled to keep lengths.
fn hadamard(values: &mut [f32]) {
    fn unscaled(values: &mut [f32]) {
        if values.len() > 1 {
            let (low, high) = values.split_at_mut(values.len() / 2);
            unscaled(low);
            unscaled(high);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    let factor = (values.len() as f32).sqrt().recip();
    values.iter_mut().for_each(|value| *value *= factor);
    unscaled(values);
}

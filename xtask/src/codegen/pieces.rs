//! Functions in 32 pieces, each with a polynomial of its own, for tiers that can look them up.

use std::f64::consts::SQRT_2;

use libm::{erfc, tanh};

use super::minimax::fit;

const PIECES: u32 = 32;

/// For each piece, its numbers and the largest error of its polynomial.
pub(super) struct Pieces {
    pub(super) name: &'static str,
    pub(super) formula: &'static str,
    pub(super) error_target: f64,
    piece: fn(u32) -> (Vec<f32>, f64),
}

pub(super) const ALL: &[Pieces] = &[
    Pieces {
        name: "TANH_PIECES",
        formula: "The centre c, tanh c, and p in tanh(c + r) = tanh c + r p(r); relative error",
        error_target: 2e-8,
        piece: tanh_piece,
    },
    Pieces {
        name: "NORMAL_TAIL_PIECES",
        formula: "Φ(-(piece + r) / 5) = p(r); absolute error",
        error_target: 2e-8,
        piece: normal_tail_piece,
    },
];

impl Pieces {
    /// A table for each of a piece's numbers, and the largest error.
    pub(super) fn tables(&self) -> (Vec<Vec<f32>>, f64) {
        let (pieces, errors): (Vec<_>, Vec<_>) = (0..PIECES).map(self.piece).unzip();
        let table = |number: usize| pieces.iter().map(|piece| piece[number]).collect();
        ((0..pieces[0].len()).map(table).collect(), errors.into_iter().fold(0.0, f64::max))
    }
}

/// There are four pieces to an octave, numbered by bits 21 to 25 of a float.
fn tanh_piece(index: u32) -> (Vec<f32>, f64) {
    const DEGREE: usize = 4;
    let first = (1.0_f32 / 16.0).to_bits() >> 21;
    let number = first + index.wrapping_sub(first) % PIECES;
    let [low, high] = [number, number + 1].map(|number| f64::from(f32::from_bits(number << 21)));
    if number == first {
        // This piece reaches down to 0, and has r in place of tanh c.
        let (slope, error) = fit((0.0, high), DEGREE, |r| tanh(r) / r - 1.0, |r| r / tanh(r));
        return ([vec![0.0; 2], slope].concat(), error);
    }

    // A centre near the middle whose tanh is all but a float, so that storing that loses nothing.
    let middle = (low + high) / 2.0;
    let rounding = |centre: f64| (f64::from(tanh(centre) as f32) / tanh(centre) - 1.0).abs();
    let cost = |centre: &f64| rounding(*centre) + 1e-8 * (centre - middle).abs() / (high - low);
    let centres = (-999..=999).map(|step| middle + (high - low) * f64::from(step) / 5000.0);
    let centres = centres.map(|centre| f64::from(centre as f32));
    let centre = centres.min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or(middle);

    let target = |r: f64| (tanh(centre + r) - tanh(centre)) / r;
    let weight = |r: f64| r.abs() / tanh(centre + r);
    let (slope, error) = fit((low - centre, high - centre), DEGREE, target, weight);
    ([vec![centre as f32, tanh(centre) as f32], slope].concat(), error + rounding(centre))
}

/// The last piece is 0, for everything beyond.
fn normal_tail_piece(index: u32) -> (Vec<f32>, f64) {
    let tail = |r: f64| erfc((f64::from(index) + r) / 5.0 / SQRT_2) / 2.0;
    if index + 1 == PIECES {
        return (vec![0.0; 5], tail(-0.5));
    }
    fit((-0.5, 0.5), 4, tail, |_| 1.0)
}

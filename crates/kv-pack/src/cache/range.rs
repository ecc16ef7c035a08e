//! Refusing a finite value that the storage would turn into an infinity or a NaN.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tilewise_dtypes::internal::Format;
use tilewise_dtypes::{Result, bf16, ensure};
use tilewise_simd::dispatch;
use tilewise_strided::{MatMut, MatRef, Placement, Raw, copy};

use crate::Storage;

/// The elements that one task scans, and that make another thread worth waking: about 4 µs.
const GRAIN: usize = 1 << 15;
/// The elements of a strided row that are gathered at a time.
const GATHERED: usize = 256;

/// The least magnitude that a storage cannot hold, and what to use in its place.
fn limit_of(storage: Storage) -> Option<(f32, &'static str)> {
    const BF16: &str = "bf16 storage (Storage::Bf16)";
    const F32: &str = "f32 storage (Storage::F32)";
    match storage {
        Storage::F32 => None,
        // These two are half way from the type's largest number to the next power of two.
        Storage::F16 => Some((65520.0, BF16)),
        Storage::Bf16 => Some((f32::from_bits(0x7F7F_8000), F32)),
        // A rotation can make an element 8 times as large, and undoing it sums 64 of those.
        Storage::Int8 => Some((1e36, F32)),
        Storage::Int4 => Some((1e24, BF16)),
    }
}

/// Whether a tensor needs checking. Every storage holds all of f16, and bf16 holds all of itself.
pub(super) fn can_exceed(storage: Storage, tensor: &Raw<'_>) -> bool {
    let always_fits = matches!(
        (tensor.format, storage),
        (Format::F16, _) | (Format::Bf16, Storage::Bf16) | (_, Storage::F32)
    );
    !always_fits && tensor.layout.count() > 0
}

/// Checks keys and values of `[tokens, kv_heads, dim]`.
pub(super) fn check(storage: Storage, tensors: &[Raw<'_>; 2]) -> Result<()> {
    let Some((limit, advice)) = limit_of(storage) else { return Ok(()) };
    let can_exceed = |tensor: &&Raw<'_>| can_exceed(storage, tensor);
    let elements = tensors.iter().filter(can_exceed).map(|tensor| tensor.layout.count());
    let elements = elements.fold(0, usize::saturating_add);
    if elements == 0 {
        return Ok(());
    }

    let tokens = tensors[0].shape()[0];
    let is_exceeded = AtomicBool::new(false);
    let workers = tilewise_tasks::workers(elements, GRAIN);
    let scan = |tokens: Range<usize>| {
        if tensors.iter().filter(can_exceed).any(|tensor| exceeds(tensor, tokens.clone(), limit)) {
            is_exceeded.store(true, Relaxed);
        }
    };
    if workers == 1 {
        scan(0..tokens);
    } else {
        let per_task = GRAIN.div_ceil(elements / tokens).min(tokens.div_ceil(workers));
        tilewise_tasks::run(workers, tokens.div_ceil(per_task), &|task| {
            scan(task * per_task..tokens.min((task + 1) * per_task))
        });
    }
    if !is_exceeded.into_inner() {
        return Ok(());
    }

    for (name, tensor) in ["keys", "values"].into_iter().zip(tensors) {
        let [heads, dim] = [tensor.shape()[1], tensor.shape()[2]];
        let Some(token) = (0..tokens).find(|&token| exceeds(tensor, token..token + 1, limit))
        else {
            continue;
        };
        let matrix = tensor.matrix(Placement::matrix_of(&tensor.layout, token));
        for [head, at] in (0..heads * dim).map(|index| [index / dim, index % dim]) {
            let mut value = [0.0_f32];
            copy(matrix.part(head..head + 1, at..at + 1), MatMut::row(&mut value));
            let [value] = value;
            ensure!(
                !(limit..f32::INFINITY).contains(&value.abs()),
                Overflow,
                "{name}[{token}, {head}, {at}] is {value:e}, but {storage:?} storage holds only magnitudes below {limit:e}: use {advice}"
            );
        }
    }
    Ok(())
}

/// Whether some tokens hold a finite value whose magnitude is at least `limit`.
fn exceeds(tensor: &Raw<'_>, tokens: Range<usize>, limit: f32) -> bool {
    let (&[_, heads, dim], &[token_stride, head_stride, 1]) =
        (tensor.shape(), tensor.layout.strides())
    else {
        let matrix = |token| tensor.matrix(Placement::matrix_of(&tensor.layout, token));
        return tokens.into_iter().any(|token| strided_rows_exceed(matrix(token), limit));
    };
    // Adjacent heads are scanned as one row.
    let (rows, len) = if head_stride == dim { (1, heads * dim) } else { (heads, dim) };
    (0..rows).any(|row| {
        let offset = tokens.start * token_stride + row * head_stride;
        let placement =
            Placement { offset, shape: [tokens.len(), len], strides: [token_stride, 1] };
        rows_exceed(tensor.matrix(placement), limit)
    })
}

fn strided_rows_exceed(matrix: MatRef<'_>, limit: f32) -> bool {
    let [rows, len] = matrix.shape();
    let mut gathered = [0.0_f32; GATHERED];
    (0..rows).any(|row| {
        (0..len).step_by(GATHERED).any(|start| {
            let gathered = &mut gathered[..GATHERED.min(len - start)];
            copy(matrix.part(row..row + 1, start..start + gathered.len()), MatMut::row(gathered));
            rows_exceed(MatRef::row(gathered), limit)
        })
    })
}

/// The rows are contiguous. The bits of magnitudes are in the order of their values, so this is a
/// range check on integers: subtract the lower bound, wrapping, and compare the least difference.
fn rows_exceed(matrix: MatRef<'_>, limit: f32) -> bool {
    let [low, high] = [limit, f32::INFINITY].map(f32::to_bits);
    let [short_low, short_high] = [low, high].map(|bits| bits.div_ceil(1 << 16) as u16);
    dispatch!(|_s| {
        let mut least = u32::MAX;
        let mut short_least = u16::MAX;
        for row in 0..matrix.shape()[0] {
            for x in matrix.as_row::<f32>(row).unwrap_or_default() {
                least = least.min(x.abs().to_bits().wrapping_sub(low));
            }
            for x in matrix.as_row::<bf16>(row).unwrap_or_default() {
                short_least = short_least.min((x.to_bits() & 0x7FFF).wrapping_sub(short_low));
            }
        }
        least < high - low || short_least < short_high - short_low
    })
}

//! Every primitive against naive arithmetic, at guard pages and with NaN in its outputs.

mod blocks;
mod elementwise;
mod errors;
mod experts;
mod gemm;
mod hybrids;
mod linear;
mod logits;
mod rows;
mod scaling;
mod wild;

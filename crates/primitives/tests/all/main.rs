//! Every primitive against naive arithmetic, at guard pages and with NaN in its outputs.

mod blocks;
mod elementwise;
mod errors;
mod gemm;
mod logits;
mod rows;
mod wild;

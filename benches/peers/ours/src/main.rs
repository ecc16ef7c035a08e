//! Tilewise as a contestant, and the machine's limits.

mod attention;
mod kernels;
mod limits;
mod recurrent;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    if std::env::args().nth(1).as_deref() == Some("tier") {
        println!("{}", tilewise_primitives::simd_tier());
        return Ok(());
    }
    protocol::serve(|workload| match &*workload.suite {
        "prefill" => attention::prefill(workload),
        "decode" => attention::decode(workload),
        "gemm" => kernels::gemm(workload),
        "blocks" if workload.op == "experts" => kernels::experts(workload),
        "blocks" => kernels::blocks(workload),
        "maths" => kernels::maths(workload),
        "reduce" => kernels::reduce(workload),
        "recurrent" if workload.op == "conv" => recurrent::convolution(workload),
        "recurrent" => recurrent::attention(workload),
        "limits" => limits::all(workload),
        other => bail!("unknown suite {other}"),
    })
}

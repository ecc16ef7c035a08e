//! What each kind of file calls a Llama's tensors.

pub(crate) struct Names {
    pub(super) embedding: &'static str,
    pub(super) head: &'static str,
    pub(super) final_norm: &'static str,
    /// Goes before a layer's number, and the names below after it.
    pub(super) layers: &'static str,
    pub(super) attention_norm: &'static str,
    pub(super) qkv: [&'static str; 3],
    pub(super) attention_out: &'static str,
    pub(super) mlp_norm: &'static str,
    pub(super) gate_and_up: [&'static str; 2],
    pub(super) down: &'static str,
}

pub(super) const TRANSFORMERS: Names = Names {
    embedding: "model.embed_tokens",
    head: "lm_head",
    final_norm: "model.norm",
    layers: "model.layers",
    attention_norm: "input_layernorm",
    qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    attention_out: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    gate_and_up: ["mlp.gate_proj", "mlp.up_proj"],
    down: "mlp.down_proj",
};

pub(super) const GGUF: Names = Names {
    embedding: "token_embd",
    head: "output",
    final_norm: "output_norm",
    layers: "blk",
    attention_norm: "attn_norm",
    qkv: ["attn_q", "attn_k", "attn_v"],
    attention_out: "attn_output",
    mlp_norm: "ffn_norm",
    gate_and_up: ["ffn_gate", "ffn_up"],
    down: "ffn_down",
};

//! What each kind of file calls a decoder's tensors.

pub(crate) struct Names {
    pub(super) embedding: &'static str,
    pub(super) head: &'static str,
    pub(super) final_norm: &'static str,
    /// Goes before a layer's number, and the names below after it.
    pub(super) layers: &'static str,
    /// Of the input, and of the output if the family has one.
    pub(super) attention_norms: [&'static str; 2],
    pub(super) feed_forward_norms: [&'static str; 2],
    pub(super) qkv: [&'static str; 3],
    pub(super) head_norms: [&'static str; 2],
    pub(super) attention_out: &'static str,
    pub(super) gate_up_down: [&'static str; 3],
    pub(super) router: &'static str,
    /// A `*` stands for an expert's number. Without one, a tensor holds all the experts.
    pub(super) experts: [&'static str; 3],
    pub(super) shared_expert: [&'static str; 3],
    pub(super) shared_expert_gate: &'static str,
    pub(super) delta_net: DeltaNames,
}

/// In a layer of linear attention. Only the linear layers leave out `.weight`.
pub(super) struct DeltaNames {
    /// Of Q, K and V together, of the output's gate, of beta, and of the decay.
    pub(super) inputs: [&'static str; 4],
    pub(super) out: &'static str,
    pub(super) convolution: &'static str,
    pub(super) decay_bias: &'static str,
    pub(super) decay_rate: &'static str,
    pub(super) norm: &'static str,
}

pub(super) const TRANSFORMERS: Names = Names {
    embedding: "model.embed_tokens",
    head: "lm_head",
    final_norm: "model.norm",
    layers: "model.layers",
    attention_norms: ["input_layernorm", ""],
    feed_forward_norms: ["post_attention_layernorm", ""],
    qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    head_norms: ["self_attn.q_norm", "self_attn.k_norm"],
    attention_out: "self_attn.o_proj",
    gate_up_down: ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"],
    router: "mlp.gate",
    experts: ["mlp.experts.*.gate_proj", "mlp.experts.*.up_proj", "mlp.experts.*.down_proj"],
    shared_expert: [
        "mlp.shared_expert.gate_proj",
        "mlp.shared_expert.up_proj",
        "mlp.shared_expert.down_proj",
    ],
    shared_expert_gate: "mlp.shared_expert_gate",
    delta_net: DeltaNames {
        inputs: [
            "linear_attn.in_proj_qkv",
            "linear_attn.in_proj_z",
            "linear_attn.in_proj_b",
            "linear_attn.in_proj_a",
        ],
        out: "linear_attn.out_proj",
        convolution: "linear_attn.conv1d.weight",
        decay_bias: "linear_attn.dt_bias",
        decay_rate: "linear_attn.A_log",
        norm: "linear_attn.norm.weight",
    },
};

pub(super) const TRANSFORMERS_GEMMA: Names = Names {
    attention_norms: ["input_layernorm", "post_attention_layernorm"],
    feed_forward_norms: ["pre_feedforward_layernorm", "post_feedforward_layernorm"],
    ..TRANSFORMERS
};

/// The text half of a Gemma that also takes images.
pub(super) const TRANSFORMERS_GEMMA_WITH_VISION: Names = Names {
    embedding: "language_model.model.embed_tokens",
    head: "language_model.lm_head",
    final_norm: "language_model.model.norm",
    layers: "language_model.model.layers",
    ..TRANSFORMERS_GEMMA
};

pub(super) const GGUF: Names = Names {
    embedding: "token_embd",
    head: "output",
    final_norm: "output_norm",
    layers: "blk",
    attention_norms: ["attn_norm", "post_attention_norm"],
    feed_forward_norms: ["ffn_norm", "post_ffw_norm"],
    qkv: ["attn_q", "attn_k", "attn_v"],
    head_norms: ["attn_q_norm", "attn_k_norm"],
    attention_out: "attn_output",
    gate_up_down: ["ffn_gate", "ffn_up", "ffn_down"],
    router: "ffn_gate_inp",
    experts: ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"],
    shared_expert: ["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"],
    // The file has it as a vector, under the name without `.row`.
    shared_expert_gate: "ffn_gate_inp_shexp.row",
    delta_net: DeltaNames {
        inputs: ["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"],
        out: "ssm_out",
        convolution: "ssm_conv1d.weight",
        decay_bias: "ssm_dt.bias",
        decay_rate: "ssm_a",
        norm: "ssm_norm.weight",
    },
};

pub(super) const GGUF_QWEN_3_5: Names =
    Names { feed_forward_norms: ["post_attention_norm", ""], ..GGUF };

//! Refusing a GGUF key that may change the result, and that we do not read.
//!
//! New keys appear that give the tensors another meaning, as those under `prism.hadamard.` do. So a
//! key is accepted only if it is known to be obeyed, or to make no difference in llama.cpp.

use anyhow::{Result, ensure};

use crate::files::Config;

/// These describe the file, how it was made, or who published it.
const DESCRIPTIONS: &str = "general split quantize imatrix training mradermacher nicoboss unsloth";

/// The keys under the architecture's name that `gguf::read` obeys, or refuses by their values.
const READ: &str = "block_count context_length embedding_length embedding_length_out vocab_size \
    feed_forward_length nextn_predict_layers attn_logit_softcapping final_logit_softcapping \
    expert_count expert_used_count expert_group_count expert_feed_forward_length expert_weights_norm \
    attention.head_count attention.head_count_kv attention.key_length attention.value_length \
    attention.key_length_swa attention.value_length_swa attention.layer_norm_rms_epsilon \
    attention.causal attention.sliding_window attention.sliding_window_pattern rope.dimension_count \
    rope.dimension_count_swa rope.freq_base rope.freq_base_swa rope.scale_linear rope.scaling.type \
    rope.scaling.factor rope.scaling.attn_factor rope.scaling.original_context_length \
    attention.recurrent_layers full_attention_interval expert_shared_feed_forward_length \
    ssm.conv_kernel ssm.group_count ssm.inner_size ssm.state_size ssm.time_step_rank";

/// Converters write these, and llama.cpp does not apply them when these families generate text.
const IGNORED: &str = "pooling_type tensor_data_layout use_parallel_residual logit_scale \
    expert_gating_func expert_group_used_count expert_weights_scale \
    attention.layer_norm_epsilon attention.scale attention.clamp_kqv attention.max_alibi_bias \
    rope.dimension_sections rope.scaling.alpha rope.scaling.finetuned rope.scaling.yarn_attn_factor \
    rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow rope.scaling.yarn_ext_factor \
    rope.scaling.yarn_log_multiplier rope.scaling.yarn_truncate";

/// The keys under `tokenizer.ggml.`, besides the ids of tokens: those that the vocabulary reads, and
/// then those that llama.cpp applies only to other kinds of tokenizer, or not to streamed text.
const TOKENIZER: &str = "model pre tokens token_type scores merges add_bos_token add_eos_token \
    add_space_prefix remove_extra_whitespaces metaspace.prepend_scheme suppress_tokens \
    add_sep_token add_padding_token add_unknown_token token_type_count clean_spaces \
    precompiled_charsmap normalizer.nfc normalizer.lowercase normalizer.strip_accents";

pub(super) fn refuse_unknown(metadata: &Config, architecture: &str) -> Result<()> {
    let has = |list: &str, name: &str| list.split(' ').any(|known| known == name);
    for key in metadata.keys() {
        let is_known = match key.split_once('.').unwrap_or((key, "")) {
            ("tokenizer", name) => match name.strip_prefix("ggml.") {
                Some(name) => name.ends_with("_token_id") || has(TOKENIZER, name),
                None => name.starts_with("chat_template") || name == "huggingface.json",
            },
            (prefix, name) if prefix == architecture => has(READ, name) || has(IGNORED, name),
            (prefix, _) => has(DESCRIPTIONS, prefix),
        };
        ensure!(
            is_known,
            "the file has the key {key}, which is not implemented and may change the result"
        );
    }
    Ok(())
}

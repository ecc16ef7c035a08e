//! Files that fuse some tensors, or name them otherwise, seen in the layout that the decoder reads.

use anyhow::Result;

use super::Settings;
use super::settings::Experts;
use crate::files::Tensors;

/// transformers 5 keeps a Gemma that takes images under these names, and may save it so.
const RENAMED: [(&str, &str); 3] = [
    ("model.language_model.", "language_model.model."),
    ("language_model.", "language_model.model."),
    ("lm_head.", "language_model.lm_head."),
];

pub(super) fn in_usual_layout(weights: &Tensors, settings: &Settings) -> Result<Tensors> {
    let Settings { names, hidden, kv_heads, head_dim, .. } = *settings;
    let mut weights = weights.clone();
    if names.head.starts_with("language_model.") {
        weights.rename(|name| {
            let is_usual = ["model.", "lm_head."]
                .iter()
                .any(|rest| name.starts_with(&format!("language_model.{rest}")));
            let renamed =
                |(from, to): &(&str, &str)| Some(format!("{to}{}", name.strip_prefix(from)?));
            RENAMED.iter().find_map(renamed).filter(|_| !is_usual)
        });
    }
    if settings.delta_net.is_some() {
        // Qwen3.5 is published with a vision tower, which goes unread.
        weights
            .rename(|name| Some(format!("model.{}", name.strip_prefix("model.language_model.")?)));
    }
    for (layer, experts) in settings.experts.iter().enumerate() {
        let named = |name: &str| format!("{}.{layer}.{name}", names.layers);
        // Cuts a linear layer into several, each with its number of outputs.
        let mut split = |fused: &str, parts: &[&str], outputs: &[usize]| -> Result<()> {
            for (kind, inputs) in [("weight", &[hidden][..]), ("bias", &[])] {
                let shape = |outputs: usize| [&[outputs], inputs].concat();
                let parts = parts
                    .iter()
                    .zip(outputs)
                    .map(|(name, &outputs)| (named(&format!("{name}.{kind}")), shape(outputs)));
                weights.split(
                    &named(&format!("{fused}.{kind}")),
                    &shape(outputs.iter().sum()),
                    parts,
                )?;
            }
            Ok(())
        };
        match settings.delta_net_of(layer) {
            Some(sizes) => {
                let (wide, narrow) = names.delta_net.inputs.split_at(2);
                split("attn_qkv_gate", wide, &[sizes.channels(), sizes.heads * sizes.value_dim])?;
                split("ssm_beta_alpha", narrow, &[sizes.heads; 2])?;
            }
            None => split(
                "attn_qkv",
                &names.qkv,
                &[settings.projected_heads(), kv_heads, kv_heads].map(|heads| heads * head_dim),
            )?,
        }

        let Some(Experts { count, width, .. }) = *experts else { continue };
        let gate_as_row = (named(&format!("{}.weight", names.shared_expert_gate)), vec![1, hidden]);
        weights.split(&named("ffn_gate_inp_shexp.weight"), &[hidden], [gate_as_row])?;
        let of_each = |projections: &[&str], shape: [usize; 2]| {
            let all = (0..count).flat_map(|expert| projections.iter().map(move |it| (expert, it)));
            let name = |(expert, name): (usize, &&str)| name.replace('*', &expert.to_string());
            Vec::from_iter(all.map(|part| (named(&name(part)) + ".weight", shape.to_vec())))
        };
        let [gate, up, down] = names.experts;
        for (fused, projections, shape) in [
            ("mlp.experts.gate_up_proj", &[gate, up][..], [width, hidden]),
            ("ffn_gate_up_exps.weight", &["ffn_gate_exps.*", "ffn_up_exps.*"], [width, hidden]),
            ("mlp.experts.down_proj", &[down], [hidden, width]),
        ] {
            if weights.contains(&named(fused)) {
                let whole = [count, projections.len() * shape[0], shape[1]];
                weights.split(&named(fused), &whole, of_each(projections, shape))?;
            }
        }
    }
    Ok(weights)
}

//! Reads options from a case file's metadata.

use std::collections::BTreeMap;

use super::unsupported::{find_unsupported_option, has_only_qualifiers, normalize_name};
use super::{
    Options, ScalarValue, is_null_literal, list_scalar_fields, list_tensor_options, parse_boolean,
};

impl Options {
    /// Entries that are not options are ignored as notes, unless they name an unsupported option.
    pub fn from_metadata(metadata: &BTreeMap<String, String>) -> Result<Self, String> {
        let mut options = Self::default();
        for (key, value) in metadata {
            options
                .apply_entry(key, value.trim().trim_matches(['"', '\'']))
                .map_err(|reason| format!("metadata {key:?} is {value:?}, but {reason}"))?;
        }
        Ok(options)
    }

    fn apply_entry(&mut self, key: &str, value: &str) -> Result<(), String> {
        let matches_key = |name: &str| normalize_name(name) == normalize_name(key);
        if is_null_literal(value) {
            Ok(())
        } else if let Some((field, kind)) =
            list_scalar_fields().find(|(field, _)| matches_key(field.name))
        {
            self.set_once(field.name, kind.parse(value)?)
        } else if list_tensor_options().any(matches_key) {
            Err("it must be a tensor".into())
        } else if value.eq_ignore_ascii_case("causal") && has_only_qualifiers(key) {
            self.set_once("causal", ScalarValue::Flag(true))
        } else if let Some(hint) = find_unsupported_option(key, value, parse_boolean(value)) {
            let key = key.trim();
            Err(format!(
                "prefill has no such option: {hint}. If it is a note, name it \"note_{key}\""
            ))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    fn parse_entry(key: &str, value: &str) -> Result<String, String> {
        Options::from_metadata(&[(key.into(), value.into())].into())
            .map(|options| options.to_string())
    }

    #[rstest]
    #[case("causal", "True", "causal")]
    #[case("causal", " 0", "not causal")]
    #[case("scale", "-1e-1", "not causal, scale -0.1")]
    #[case("scale", "None", "not causal")]
    #[case("window", "(127, None)", "not causal, window 127,none")]
    #[case("window", "[null, 3]", "not causal, window none,3")]
    #[case("window", "-1,0", "not causal, window none,0")]
    #[case("soft_cap", "None", "not causal")]
    #[case("k_scale", "0.25", "not causal, k_scale 0.25")]
    #[case("Causal", "1", "causal")]
    #[case(" CAUSAL ", "\"yes\"", "causal")]
    #[case("attention_type", "causal", "causal")]
    #[case("soft-cap", "30", "not causal, soft_cap 30.0")]
    #[case("softcap", "30", "not causal, soft_cap 30.0")]
    #[case("keptTokens", "4", "not causal, kept_tokens 4")]
    fn metadata_spellings_are_parsed(
        #[case] key: &str,
        #[case] value: &str,
        #[case] expected: &str,
    ) {
        assert_eq!(parse_entry(key, value).unwrap(), expected);
    }

    #[test]
    fn entries_that_change_no_result_are_accepted() {
        let entries = [
            ("format", "pt"),
            ("format", "npz"),
            ("capture_date", "2025-01-31"),
            ("captured_by", "vllm"),
            ("properties", "{}"),
            ("capacity", "4096"),
            ("landscape", "1"),
            ("windows_build", "no"),
            ("window_title", "run 3"),
            ("verified", "true"),
            ("stale", "false"),
            ("gpu_temperature", "65"),
            ("power_cap", "700"),
            ("chunk_id", "3"),
            ("keyboard_layout", "us"),
            ("local_rank", "0"),
            ("compute_capability", "9.0"),
            ("source", "a causal model with a sliding window"),
            ("note_rope_theta", "10000"),
            ("model", "Qwen2ForCausalLM"),
            ("layer", "17"),
            ("page_size", "16"),
            ("dtype", "bf16"),
            ("num_tokens", "118"),
            ("kv_layout", "NHD"),
            ("kv_format", " nhd "),
            ("kv_cache_format", "fp8_e4m3"),
            ("dropout_p", "0.0"),
            ("use_alibi", "False"),
            ("logits_soft_cap", "0"),
            ("sliding_window", "null"),
            ("pos_encoding_mode", "NONE"),
            ("layer_type", "full_attention"),
            ("", ""),
        ];
        for (key, value) in entries {
            assert_eq!(
                parse_entry(key, value).as_deref(),
                Ok("not causal"),
                "{key}"
            );
        }
    }

    #[test]
    fn unsupported_and_misspelled_options_are_rejected_with_a_hint() {
        let groups: [(&str, &[(&str, &str)]); 7] = [
            (
                "NHD",
                &[
                    ("kv_format", "HND"),
                    ("KV Format", "hnd"),
                    ("format", "HND"),
                    ("kvLayout", "BHSD"),
                    ("cache_order", "head_major"),
                    ("layout", "[pages, heads, slots, d]"),
                ],
            ),
            (
                "`causal`",
                &[
                    ("is_causal", "false"),
                    ("isCausal", "1"),
                    ("is_casual", "yes"),
                    ("causl", "True"),
                ],
            ),
            (
                "`scale`",
                &[
                    ("softmaxscale", "0.1"),
                    ("query_pre_attn_scalar", "256"),
                    ("scael", "0.1"),
                    ("k_descale", "2"),
                    ("attention_multiplier", "0.01"),
                    ("sm_scale", "0"),
                ],
            ),
            (
                "`window`",
                &[
                    ("config.sliding_window", "4096"),
                    ("window_left", "0"),
                    ("windw", "(127, 0)"),
                    ("layer_type", "sliding_attention"),
                    ("local_attention", "true"),
                ],
            ),
            (
                "`soft_cap`",
                &[
                    ("attn_logit_softcapping", "50"),
                    ("logit_cap", "30"),
                    ("soft_cpa", "30"),
                    ("gemma_soft_cap", "30"),
                ],
            ),
            ("`kept_tokens`", &[("sink_size", "4"), ("keep_tokens", "4")]),
            (
                "--help",
                &[
                    ("dropout_p", "0.1"),
                    ("useRoPE", "true"),
                    ("pos_encoding_mode", "ROPE_LLAMA"),
                    ("attention_chunk_size", "8192"),
                ],
            ),
        ];
        for (hint, entries) in groups {
            for (key, value) in entries {
                let message = parse_entry(key, value).expect_err(key);
                assert!(
                    message.contains(&format!("{key:?}")) && message.contains(hint),
                    "{message}"
                );
            }
        }
    }

    #[test]
    fn two_spellings_of_an_option_must_agree() {
        let parse_both_spellings = |value: &str| {
            Options::from_metadata(
                &[
                    ("Causal".into(), "true".into()),
                    ("causal".into(), value.into()),
                ]
                .into(),
            )
        };
        assert_eq!(parse_both_spellings("1").unwrap().to_string(), "causal");
        assert!(
            parse_both_spellings("0")
                .unwrap_err()
                .contains("a different value")
        );
    }

    #[rstest]
    #[case("causal", "maybe")]
    #[case("casual", "true")]
    #[case("scale", "0,125")]
    #[case("scale", "nan")]
    #[case("window", "128")]
    #[case("window", "-2,0")]
    #[case("window_left", "127")]
    #[case("logits_soft_cap", "30")]
    #[case("sinks", "0.5")]
    #[case("kept_tokens", "-1")]
    #[case("sm_scale", "0.1")]
    #[case("kv_layout", "HND")]
    fn invalid_metadata_is_rejected_with_its_key_and_value(#[case] key: &str, #[case] value: &str) {
        assert!(
            parse_entry(key, value)
                .unwrap_err()
                .contains(&format!("{key:?} is {value:?}"))
        );
    }
}

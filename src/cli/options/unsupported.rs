//! Classifies a case file's unknown metadata keys, by their words, as notes or as unsupported or
//! misspelled options.

use heck::ToSnakeCase;

use super::{ScalarKind, list_scalar_fields};

/// Words that name an attention option wherever they occur in a key, each with its error hint.
const OPTION_WORDS: [(&[&str], &str); 8] = [
    (
        &["causal", "causality", "noncausal", "bidirectional"],
        CAUSAL_HINT,
    ),
    (
        &["scale", "scales", "scaling", "scalar", "descale"],
        SCALE_HINT,
    ),
    (&["window", "windowed", "sliding", "swa"], WINDOW_HINT),
    (&["softcap", "softcapping"], SOFT_CAP_HINT),
    (&["invariant", "invariance"], "use `batch_invariant`"),
    (
        &["sink", "sinks", "kept"],
        "use `kept_tokens` or the tensor `sinks`",
    ),
    (
        &["mask", "masks", "masked", "alibi", "slopes"],
        "use the tensor `mask` or `alibi_slopes`",
    ),
    (&["rope", "rotary", "dropout"], GENERAL_HINT),
];
/// Words that name an option only in a key that has no other words but [`QUALIFIERS`].
const AMBIGUOUS_WORDS: [(&[&str], &str); 4] = [
    (&["cap", "capping"], SOFT_CAP_HINT),
    (&["temperature", "multiplier"], SCALE_HINT),
    (&["local", "left", "right"], WINDOW_HINT),
    (&["bias", "chunk", "chunked", "clip", "topk"], GENERAL_HINT),
];
const QUALIFIERS: &[&str] = &[
    "q",
    "k",
    "v",
    "kv",
    "qk",
    "qkv",
    "query",
    "key",
    "value",
    "cache",
    "tensor",
    "input",
    "out",
    "output",
    "lse",
    "page",
    "paged",
    "attention",
    "attn",
    "logit",
    "logits",
    "score",
    "softmax",
    "sm",
    "soft",
    "tanh",
    "layer",
    "pos",
    "position",
    "positional",
    "encoding",
    "embedding",
    "relative",
    "is",
    "use",
    "has",
    "add",
    "apply",
    "enable",
    "enabled",
    "max",
    "size",
    "len",
    "length",
    "tokens",
    "factor",
    "type",
    "mode",
    "options",
    "args",
    "kwargs",
    "params",
    "sliding",
    "custom",
    "batch",
];
/// Words that make a key a note, whatever its other words are.
const ANNOTATION_WORDS: &[&str] = &[
    "note",
    "notes",
    "comment",
    "comments",
    "description",
    "title",
    "author",
    "source",
    "date",
    "url",
    "id",
    "version",
];
/// Features that change nothing when they are 0 or false.
const OPTIONAL_FEATURES: &[&str] = &[
    "alibi",
    "bias",
    "cap",
    "capping",
    "dropout",
    "rope",
    "rotary",
    "softcap",
    "softcapping",
];
/// Values of a layout key that describe the layout that is read, or only an element type.
const ACCEPTED_LAYOUT_VALUES: &[&str] = &[
    "nhd",
    "thd",
    "rowmajor",
    "contiguous",
    "paged",
    "ragged",
    "csr",
    "blocks",
    "auto",
    "pt",
    "safetensors",
    "bf16",
    "bfloat16",
    "f16",
    "fp16",
    "f32",
    "fp32",
    "fp8",
    "float",
    "e4m3",
    "e5m2",
];

/// (synonym, option). A misspelled synonym is reported like a misspelled option.
const SYNONYMS: [(&str, &str); 2] = [
    ("invariant", "batch_invariant"),
    ("keep_tokens", "kept_tokens"),
];

const CAUSAL_HINT: &str = "use `causal`";
const SCALE_HINT: &str = "use `scale`, `q_scale`, `k_scale` or `v_scale`";
const WINDOW_HINT: &str = "use `window`, as LEFT,RIGHT";
const SOFT_CAP_HINT: &str = "use `soft_cap`";
const LAYOUT_HINT: &str = "store the caches as [pages, page size, heads, d], which is NHD";
const GENERAL_HINT: &str = "`hiptile prefill --help` lists the options";

/// `text` in lower case, without separators.
pub fn normalize_name(text: &str) -> String {
    text.to_lowercase()
        .replace(|c: char| !c.is_alphanumeric(), "")
}

/// Whether `key` is a name such as `attention_type`, whose value may name an option.
pub fn has_only_qualifiers(key: &str) -> bool {
    are_qualifiers(&split_words(&key.to_snake_case()))
}

/// Returns an error hint if an entry is not a supported option but appears to name an option.
/// `boolean` is `value` parsed as a boolean.
pub fn find_unsupported_option(key: &str, value: &str, boolean: Option<bool>) -> Option<String> {
    let number = value.parse::<f64>().ok();
    // Splitting at capitals finds the words of `slidingWindow`, and breaks those of `useRoPE`.
    let spellings = [split_words(key), split_words(&key.to_snake_case())];
    let has_word = |word_list: &[&str]| {
        spellings
            .iter()
            .flatten()
            .any(|word| word_list.contains(&&**word))
    };
    let is_disabled = boolean == Some(false) || number == Some(0.0);
    if has_word(ANNOTATION_WORDS) || (is_disabled && has_word(OPTIONAL_FEATURES)) {
        return None;
    }
    let find_hint = |words: &Vec<String>| {
        find_option_word(words)
            .or_else(|| find_ambiguous_word(words))
            .or_else(|| find_unsupported_layout(words, value))
            .map(String::from)
            .or_else(|| {
                let name = find_misspelled_option(words, value, boolean.is_some())?;
                Some(format!("use `{name}`"))
            })
    };
    let find_in_value =
        || has_only_qualifiers(key).then(|| find_option_word(&split_words(value)))?;
    spellings
        .iter()
        .find_map(find_hint)
        .or_else(|| find_in_value().map(String::from))
}

fn split_words(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_alphanumeric());
    words
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

fn are_qualifiers<'a>(words: impl IntoIterator<Item = &'a String>) -> bool {
    words.into_iter().all(|word| QUALIFIERS.contains(&&**word))
}

/// Whether `word` is one of `names`, alone or joined to a qualifier as in `softmaxscale`.
fn matches_name(word: &str, names: &[&str]) -> bool {
    let remainders = names
        .iter()
        .flat_map(|name| [word.strip_prefix(name), word.strip_suffix(name)]);
    remainders
        .flatten()
        .any(|remainder| remainder.is_empty() || QUALIFIERS.contains(&remainder))
}

/// Whether `words` are at least one of `names`, and otherwise qualifiers.
fn is_qualified_name(words: &[String], names: &[&str]) -> bool {
    let (matches, other_words): (Vec<_>, Vec<_>) =
        words.iter().partition(|word| matches_name(word, names));
    !matches.is_empty() && are_qualifiers(other_words)
}

fn find_option_word(words: &[String]) -> Option<&'static str> {
    let pairs = words.windows(2).map(<[String]>::concat);
    let candidates = Vec::from_iter(words.iter().cloned().chain(pairs));
    let has_name = |names| candidates.iter().any(|word| matches_name(word, names));
    OPTION_WORDS
        .iter()
        .find(|(names, _)| has_name(names))
        .map(|&(_, hint)| hint)
}

fn find_ambiguous_word(words: &[String]) -> Option<&'static str> {
    let entry = AMBIGUOUS_WORDS
        .iter()
        .find(|(names, _)| is_qualified_name(words, names));
    entry.map(|&(_, hint)| hint)
}

fn find_unsupported_layout(words: &[String], value: &str) -> Option<&'static str> {
    let value = normalize_name(value);
    // A bare `format` or `order` is about the file.
    let is_layout_key = is_qualified_name(words, &["layout", "format", "order"])
        && !matches!(words, [word] if word == "format" || word == "order");
    let is_accepted_value = ACCEPTED_LAYOUT_VALUES
        .iter()
        .any(|name| value.starts_with(name));
    (value == "hnd" || (is_layout_key && !is_accepted_value)).then_some(LAYOUT_HINT)
}

/// Finds an option that is one edit from the key or from one of its words, and has the type of `value`.
fn find_misspelled_option(words: &[String], value: &str, is_boolean: bool) -> Option<&'static str> {
    let is_numeric = value.contains(|c: char| c.is_ascii_digit())
        && value
            .trim_start_matches(['(', '[', '-', '.'])
            .starts_with(|c: char| c.is_ascii_digit() || c == 'N');
    let matches_value_type = |kind| {
        if kind == ScalarKind::Flag {
            is_boolean
        } else {
            is_numeric
        }
    };
    let is_within_one_edit = |name: &str| {
        let name = normalize_name(name);
        let mut candidates = words.iter().cloned().chain([words.concat()]);
        candidates.any(|word| strsim::osa_distance(&word, &name) <= 1)
    };
    let is_misspelled_synonym = |name| {
        SYNONYMS
            .iter()
            .any(|&(synonym, option)| option == name && is_within_one_edit(synonym))
    };
    list_scalar_fields()
        .filter(|&(_, kind)| matches_value_type(kind))
        .map(|(field, _)| field.name)
        .find(|&name| is_within_one_edit(name) || is_misspelled_synonym(name))
}

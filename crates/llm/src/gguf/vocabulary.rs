//! Makes a `tokenizer.json` of a GGUF file's vocabulary, which splits text as llama.cpp does.

use std::collections::HashMap;

use hexlift_diag::Result;
use serde_json::{Map, Value, json};

use super::{Architecture, Metadata};
use crate::Tokenizer;

/// The values of `tokenizer.ggml.token_type` that matter here.
const NORMAL: u8 = 1;
const UNKNOWN: u8 = 2;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;
/// SentencePiece's sign for a space.
const SPACE: &str = "▁";
/// Finding the merges of a word takes time in the square of its length.
const MAX_WORD_BYTES: usize = 1024;
const FROM_FOLDER: &str = "Build from the model's Hugging Face folder, which has its tokenizer.json.";

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const WHITE_SPACE: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// How byte-level BPE cuts a text into words before it merges. A file has only a name for that.
struct Splitting {
    /// Each is applied to the pieces that the one before it left.
    patterns: Vec<String>,
    /// Whether a word that is in the vocabulary is taken whole.
    ignores_merges: bool,
    /// Whether a text begins with BOS, unless the file says.
    adds_start: bool,
}

impl Splitting {
    const NAMES: &str = "gpt-2, smollm, refact, starcoder, llama-bpe, llama3, llama-v3, falcon3, dbrx, smaug-bpe, qwen2, deepseek-r1-qwen, tekken, gpt-4o";

    fn named(name: &str) -> Option<Self> {
        let gpt2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+".to_owned();
        let by_letters = |digits: &str| {
            format!(
                r"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{WHITE_SPACE}"
            )
        };
        let by_case = |ending: &str, digits: &str| {
            let lead = r"[^\r\n\p{L}\p{N}]?";
            let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
            let words = format!("{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}");
            format!(r"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{WHITE_SPACE}")
        };
        let (patterns, is_like_llama3) = match name {
            "gpt-2" => (vec![gpt2], false),
            "smollm" | "refact" | "starcoder" => (vec![r"\p{N}".to_owned(), gpt2], false),
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" => (vec![by_letters("{1,3}")], true),
            "dbrx" | "smaug-bpe" => (vec![by_letters("{1,3}")], false),
            "qwen2" | "deepseek-r1-qwen" => (vec![by_letters("")], false),
            "tekken" => (vec![by_case("", "")], true),
            "gpt-4o" => (vec![by_case(&format!("{CONTRACTIONS}?"), "{1,3}")], false),
            _ => return None,
        };
        Some(Self {
            patterns,
            ignores_merges: is_like_llama3,
            adds_start: is_like_llama3,
        })
    }
}

struct Vocabulary {
    words: Vec<String>,
    types: Vec<u8>,
}

/// The tokenizer, and the tokens that the file says end a text.
pub(super) fn translate(architecture: &Architecture, metadata: &mut Metadata) -> Result<(Tokenizer, Vec<u32>)> {
    let kind: String = metadata.require("tokenizer.ggml.model")?;
    let vocabulary = Vocabulary::read(metadata)?;
    let (mut json, adds_start) = match kind.as_str() {
        "gpt2" => byte_level(metadata)?,
        "llama" => (vocabulary.sentence_piece(metadata)?, true),
        _ => return Err(metadata.unsupported(&format!("a vocabulary of the kind `{kind}`"), FROM_FOLDER)),
    };
    json["version"] = "1.0".into();
    json["model"]["type"] = "BPE".into();
    json["model"]["vocab"] = vocabulary.words.iter().cloned().zip(0_u32..).collect();
    json["added_tokens"] = vocabulary.added_tokens(architecture.name == "phi3" && kind == "llama");

    let mut settings = Map::new();
    let mut ends = Vec::new();
    let mut start = None;
    let names = [
        ("bos", "bos_token"),
        ("eos", "eos_token"),
        ("padding", "pad_token"),
        ("unknown", "unk_token"),
    ];
    for (own, name) in names {
        if let Some((id, word)) = vocabulary.special(metadata, own)? {
            settings.insert(name.into(), word.into());
            start = start.or((own == "bos").then_some((id, word)));
        }
    }
    for own in ["eot", "eom"] {
        ends.extend(vocabulary.special(metadata, own)?.map(|(id, _)| id));
    }
    // A chat model's file names only the token that ends its turn.
    let ends_text = |word: &str| ["<|endoftext|>", "<|end_of_text|>"].contains(&word);
    ends.extend(
        vocabulary
            .iter()
            .filter_map(|(id, word, kind)| (kind == CONTROL && ends_text(word)).then_some(id)),
    );
    if metadata.take("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_start) {
        let (id, word) = start.ok_or_else(|| metadata.invalid("`tokenizer.ggml.bos_token_id` is missing"))?;
        json["post_processor"] = starting_with(id, word);
    }
    settings.insert(
        "chat_template".into(),
        metadata.take::<String>("tokenizer.chat_template")?.into(),
    );
    let tokenizer = Tokenizer::new(json.to_string(), &settings);
    let tokenizer = tokenizer.map_err(|error| metadata.invalid(&format!("the vocabulary is damaged: {error}")))?;
    Ok((tokenizer, ends))
}

/// Also returns whether such a tokenizer usually begins a text with BOS.
fn byte_level(metadata: &mut Metadata) -> Result<(Value, bool)> {
    let name = metadata
        .take("tokenizer.ggml.pre")?
        .unwrap_or_else(|| "default".to_owned());
    let Some(splitting) = Splitting::named(&name) else {
        let fix = format!("{FROM_FOLDER} These are known: {}.", Splitting::NAMES);
        return Err(metadata.unsupported(&format!("the pre-tokenizer `{name}`"), &fix));
    };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split =
        |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let steps = Vec::from_iter(splitting.patterns.iter().map(split).chain([bytes.clone()]));
    let merges: Vec<String> = metadata.require("tokenizer.ggml.merges")?;
    let json = json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytes,
        "model": {"merges": merges, "ignore_merges": splitting.ignores_merges},
    });
    Ok((json, splitting.adds_start))
}

fn starting_with(id: u32, word: &str) -> Value {
    let start = json!({"SpecialToken": {"id": word, "type_id": 0}});
    let text = |name: &str| json!({"Sequence": {"id": name, "type_id": 0}});
    json!({
        "type": "TemplateProcessing",
        "single": [start, text("A")],
        "pair": [start, text("A"), start, text("B")],
        "special_tokens": {word: {"id": word, "ids": [id], "tokens": [word]}},
    })
}

impl Vocabulary {
    fn read(metadata: &mut Metadata) -> Result<Self> {
        let words: Vec<String> = metadata.require("tokenizer.ggml.tokens")?;
        let types: Vec<u8> = metadata.require("tokenizer.ggml.token_type")?;
        if types.len() != words.len() {
            return Err(metadata.invalid(&format!("{} tokens have {} types", words.len(), types.len())));
        }
        if let Some(id) = words.iter().position(|word| word.len() > MAX_WORD_BYTES) {
            return Err(metadata.invalid(&format!("token {id} is over the limit of {MAX_WORD_BYTES} bytes")));
        }
        Ok(Self { words, types })
    }

    fn iter(&self) -> impl Iterator<Item = (u32, &str, u8)> {
        let typed = self.words.iter().zip(&self.types);
        (0..).zip(typed).map(|(id, (word, &kind))| (id, word.as_str(), kind))
    }

    fn special(&self, metadata: &mut Metadata, name: &str) -> Result<Option<(u32, &str)>> {
        let key = format!("tokenizer.ggml.{name}_token_id");
        let Some(id) = metadata.take::<u32>(&key)? else {
            return Ok(None);
        };
        let word = self.words.get(id as usize);
        let word = word.ok_or_else(|| metadata.invalid(&format!("`{key}` is {id}, and there is no such token")))?;
        Ok(Some((id, word)))
    }

    /// The tokens that are found in a text before it is split. Phi-3's roles take the white space after them along.
    fn added_tokens(&self, roles_take_space: bool) -> Value {
        let added = self
            .iter()
            .filter(|(_, _, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        let entry = |(id, word, kind): (u32, &str, u8)| {
            json!({
                "id": id,
                "content": word,
                "special": kind != USER_DEFINED,
                "rstrip": roles_take_space && !["<unk>", "<s>", "<|endoftext|>"].contains(&word),
                "lstrip": false,
                "single_word": false,
                "normalized": false,
            })
        };
        added.map(entry).collect()
    }

    /// SentencePiece joins the neighbours that make the word with the highest score. That is BPE, with every way to
    /// make a word as a merge.
    fn sentence_piece(&self, metadata: &mut Metadata) -> Result<Value> {
        let scores: Vec<f32> = metadata.require("tokenizer.ggml.scores")?;
        if scores.len() != self.words.len() {
            return Err(metadata.invalid(&format!("{} tokens have {} scores", self.words.len(), scores.len())));
        }
        let normal = self
            .iter()
            .filter(|&(_, word, kind)| kind == NORMAL && !word.contains(' '));
        let ids: HashMap<&str, u32> = normal.map(|(id, word, _)| (word, id)).collect();
        let mut merges = Vec::new();
        for (&word, &id) in &ids {
            let halves = word.char_indices().skip(1).map(|(at, _)| word.split_at(at));
            let known = halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
            merges.extend(known.map(|(left, right)| (scores[id as usize], left, right)));
        }
        // Among equal scores, as runs of spaces have, llama.cpp joins the leftmost pair, so that the left word grows.
        merges.sort_by(|a, b| {
            b.0.total_cmp(&a.0)
                .then(b.1.len().cmp(&a.1.len()))
                .then((a.1, a.2).cmp(&(b.1, b.2)))
        });

        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", SPACE)];
        let mut decoders = vec![
            replace(SPACE, " "),
            json!({"type": "ByteFallback"}),
            json!({"type": "Fuse"}),
        ];
        if metadata.take("tokenizer.ggml.add_space_prefix")?.unwrap_or(true) {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        Ok(json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {
                "merges": Vec::from_iter(merges.iter().map(|(_, left, right)| format!("{left} {right}"))),
                "byte_fallback": true,
                "unk_token": self.iter().find(|&(_, _, kind)| kind == UNKNOWN).map(|(_, word, _)| word),
                "fuse_unk": true,
            },
        }))
    }
}

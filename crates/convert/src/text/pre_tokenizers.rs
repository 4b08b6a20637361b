//! The pre-tokenizers that a GGUF file can name: how llama.cpp cuts a text into words for each.

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const CONTRACTIONS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// The space or mark that may start a word.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const MARKS: &str = r" ?[^\s\p{L}\p{N}]+";
/// [`MARKS`] without Unicode's combining marks, such as accents and vowel signs.
const UNCOMBINED_MARKS: &str = r" ?[^\s\p{L}\p{M}\p{N}]+";
const BLANKS: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const UPPER: &str = r"[\p{L}\p{M}&&[^a-z]]";
const LOWER: &str = r"[\p{L}\p{M}&&[^A-Z]]";

/// DeepSeek's letters are those that have a case, but for a few blocks.
const DEEPSEEK_WORDS: &str = concat!(
    r"\s?[\p{Lu}\p{Ll}\p{Lt}\x{295}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}",
    r"\x{2D00}-\x{2D2F}\x{A78F}-\x{A7FF}\x{AB30}-\x{AB6F}\x{10570}-\x{105BF}\x{10D40}-\x{10D8F}",
    r"\x{16E40}-\x{1DFFF}]]+"
);
// llama.cpp's ranges never match a space that is not ASCII, so the next two leave such spaces out.
const DEEPSEEK_MARKS: &str =
    r"\s?[!-/:-~\x{2018}-\x{201F}\x{3001}\x{3002}\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}]+";
const DEEPSEEK_ASIAN: &str = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+";

pub(super) struct PreTokenizer {
    /// Regular expressions. Each cuts the pieces that those before it have made.
    pub patterns: Vec<String>,
    /// Whether a word that is a token is taken whole, whatever the merges would give.
    pub whole_words: bool,
    /// Whether a text starts with BOS, if the file does not say.
    pub adds_bos: bool,
}

impl PreTokenizer {
    /// By the value of `tokenizer.ggml.pre`. `None` if it is not known.
    pub fn named(name: &str) -> Option<Self> {
        let words = format!(r"{CONTRACTIONS}|{LEAD}\p{{L}}+");
        let cased_words = format!("{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*");
        let llama3 = &format!(r"{words}|\p{{N}}{{1,3}}|{MARKS}[\r\n]*|{BLANKS}");
        let qwen2 = &format!(r"{words}|\p{{N}}|{MARKS}[\r\n]*|{BLANKS}");
        let tekken = &format!(r"{cased_words}|\p{{N}}|{MARKS}[\r\n/]*|{BLANKS}");
        let o200k =
            &format!(r"(?:{cased_words}){CONTRACTIONS}?|\p{{N}}{{1,3}}|{MARKS}[\r\n/]*|{BLANKS}");
        Some(match name {
            "gpt-2" | "phi-2" | "mpt" | "olmo" | "jais" | "trillion" | "granite-docling"
            | "gigachat" | "a.x-4.0" | "mellum" | "exaone4" | "modern-bert" | "roberta-bpe"
            | "jina-es" | "jina-de" | "jina-v1-en" | "jina-v2-es" | "jina-v2-de"
            | "jina-v2-code" => Self::new(&[GPT2]),
            "smollm" | "refact" | "starcoder" | "command-r" | "codeshell" | "exaone"
            | "minerva-7b" | "mellum2" => Self::new(&[r"\p{N}", GPT2]),
            "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "falcon-h1" | "midm-2.0" | "lfm2"
            | "jina-v5-nano" => Self { whole_words: true, adds_bos: true, ..Self::new(&[llama3]) },
            "glm4" | "glm5" => Self { whole_words: true, ..Self::new(&[llama3]) },
            "smaug-bpe" | "dbrx" | "chatglm-bpe" => Self::new(&[llama3]),
            "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "megrez" | "kormo" | "f2llmv2"
            | "domyn-edge" | "hunyuan" | "solar-open" | "grok-2" => Self::new(&[qwen2]),
            // Qwen2's, but a combining mark belongs to its word.
            "qwen35" => Self::new(&[&format!(
                r"{CONTRACTIONS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}|{UNCOMBINED_MARKS}[\r\n]*|{BLANKS}"
            )]),
            "gpt-4o" | "llama4" | "kanana2" | "talkie" | "minimax-m2" => Self::new(&[o200k]),
            "tekken" | "pixtral" | "nemotron-3.5-embed" => {
                Self { whole_words: true, adds_bos: true, ..Self::new(&[tekken]) }
            }
            "deepseek-llm" => Self::new(&[
                r"[\r\n]",
                DEEPSEEK_WORDS,
                DEEPSEEK_MARKS,
                r"\s+$",
                DEEPSEEK_ASIAN,
                r"\p{N}+",
            ]),
            "deepseek-coder" => {
                Self::new(&[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_ASIAN, r"\p{N}"])
            }
            "falcon" => Self::new(&[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
            "default" => Self::new(&[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
            _ => return None,
        })
    }

    fn new(patterns: &[&str]) -> Self {
        let patterns = patterns.iter().map(|&pattern| pattern.into()).collect();
        Self { patterns, whole_words: false, adds_bos: false }
    }
}

"""The real chat templates that the trl package ships, each with a tiny tokenizer that has its special tokens."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

# Finding the package does not import it.
FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
_SPECIAL_TOKEN = re.compile(
    r"<\|[^<>\s]+>|<\w+\|>|<\uff5c[^<>]+>|</?think>|<(?:start|end)_of_turn>|\[gMASK\]|<sop>|\[/?[A-Z_]{4,}\]"
)


@dataclass(frozen=True)
class Family:
    """How one family of models writes a reply."""

    stop: str
    """The token that the model ends a reply with."""
    bos: str | None = None
    eos: str = "<|endoftext|>"
    thought: str = "<think>{}</think>"
    """How the model writes its thinking."""
    answer: str = "{}"
    """How the model writes its answer."""
    other_tokens: str = ""
    """Special tokens that not all of its templates name."""


_DEEPSEEK_BOS = "<\uff5cbegin\u2581of\u2581sentence\uff5c>"
_DEEPSEEK_EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# The first prefix that fits a template's name counts.
FAMILIES = {
    "qwen": Family("<|im_end|>", thought="<think>\n{}\n</think>\n\n"),
    "llama": Family("<|eot_id|>", "<|begin_of_text|>", "<|end_of_text|>"),
    "gemma4": Family("<turn|>", "<bos>", "<eos>", "<|channel>thought\n{}<channel|>"),
    "gemma": Family("<end_of_turn>", "<bos>", "<eos>"),
    "deepseek": Family(_DEEPSEEK_EOS, _DEEPSEEK_BOS, _DEEPSEEK_EOS),
    "gptoss": Family(
        "<|return|>",
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
    ),
    "glm": Family("<|user|>"),
    "phi4.": Family("<|im_end|>"),
    "phi": Family("<|end|>"),
    "mistral_medium": Family("</s>", "<s>", "</s>", "[THINK]{}[/THINK]"),
    "mistral_large": Family("</s>", "<s>", "</s>", "[THINK]{}[/THINK]"),
    "mistral": Family("</s>", "<s>", "</s>"),
    "olmo3": Family("<|im_end|>", eos="<|im_end|>"),
    "lfm2": Family("<|im_end|>", "<|startoftext|>", "<|im_end|>", other_tokens="<|tool_call_start|><|tool_call_end|>"),
}
# The "_training" files are trl's own variants, which no model comes with.
NAMES = sorted(
    path.stem for path in FOLDER.glob("*.jinja") if path.name.startswith(tuple(FAMILIES)) and "_train" not in path.stem
)


def family_of(name):
    return next(family for prefix, family in FAMILIES.items() if f"{name}.".startswith(prefix))


def tokenizer_for(name):
    """A byte-level tokenizer with the named template, one token for "hi", and the template's special tokens.

    `<think>` is a special token too. Like the real tokenizers, it adds its BOS.
    """
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    family = family_of(name)
    vocab = {token: token_id for token_id, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "hi"])}
    backend = Tokenizer(models.BPE(vocab, [("h", "i")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()

    named_tokens = _SPECIAL_TOKEN.findall(template + family.thought + family.other_tokens)
    special_tokens = {*named_tokens, family.stop, family.eos, family.bos} - {None}
    for text in sorted(special_tokens):
        swallows_next_space = name.startswith("phi3") and text.startswith("<|")
        backend.add_special_tokens([AddedToken(text, rstrip=swallows_next_space, normalized=False)])
    if family.bos:
        bos = [(family.bos, backend.token_to_id(family.bos))]
        backend.post_processor = processors.TemplateProcessing(single=f"{family.bos} $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=family.bos, eos_token=family.eos, chat_template=template
    )


def sentencepiece_tokenizer(adds_bos=True):
    """A tokenizer like Llama 2's: only a text's first word gets a space before it, and decoding drops that space."""
    letters = ["\u2581", "\n", *map(chr, range(33, 127))]
    vocab = {token: token_id for token_id, token in enumerate(["<unk>", "<s>", "</s>", *letters])}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    backend.add_special_tokens(["<s>", "</s>"])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")

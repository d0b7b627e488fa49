"""Tiny random models, and plain Transformers as the reference that they are checked against."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from rlray.models.spec import ModelSpec, named_weights
from rlray.weights.buckets import Weights

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
END_OF_TEXT = 0
START = 1
END = 2
VOCAB = 288  # The tokenizer has fewer ids, as with a padded vocabulary.
CONTEXT = 512
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.1,
    "bos_token_id": START,
    "eos_token_id": END,
}


def make_tokenizer(template=CHATML):
    """A tokenizer with a token for each byte, and one for "hi". The pad token is the end token."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), "hi"]
    vocab = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, [("h", "i")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )


def make_model(folder, config=None, tied=True):
    """Writes a Hugging Face folder with a random model, by default a Llama."""
    torch.manual_seed(0)
    config = config or LlamaConfig(**SIZES, tie_word_embeddings=tied, attention_dropout=0.5)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    # None of this may reach a run, except for the stop ids.
    generation = {"eos_token_id": [END, END_OF_TEXT], "temperature": 0.1, "top_k": 2, "repetition_penalty": 3.0}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def spec_of(folder, **options):
    return ModelSpec(folder, DEVICE, **options)


def load_plain(folder):
    """The model in a folder, loaded by Transformers alone."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def perturbed(folder, seed):
    """The model with every tensor changed."""
    model = load_plain(folder)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter += 0.03 * torch.randn(parameter.shape, generator=generator)
    return model


@torch.no_grad()
def bigram(folder, table):
    """An untied model whose logits are `table[last token]`, and very low for all else. Key None is any other token."""
    model = load_plain(folder)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    # Each listed token's embedding is a dimension of its own, and all other tokens share dimension 0.
    embedding = model.model.embed_tokens.weight.zero_()
    head = model.lm_head.weight.fill_(-100)
    model.model.norm.weight.fill_(embedding.shape[1] ** -0.5)
    embedding[:, 0] = 100
    for index, (last, logits) in enumerate(table.items(), 1):
        dimension = 0 if last is None else index
        if last is not None:
            embedding[last, 0] = 0
            embedding[last, dimension] = 100
        for token, logit in logits.items():
            head[token, dimension] = logit
    return model


def buckets_of(model, dtype=torch.float32):
    return list(Weights(named_weights(model), dtype, 200_000).buckets())


@torch.no_grad()
def plain_logprobs(model, token_ids, temperature=1.0):
    """Entry i is the log-prob of token i after those before it. Entry 0 is NaN."""
    ids = torch.tensor(token_ids)
    logits = model(input_ids=ids[None]).logits[0, :-1].float() / temperature
    logprobs = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return [float("nan"), *logprobs.tolist()]


def worst_gap(models, token_ids, logprobs, versions, temperature):
    """How far the last tokens' recorded log-probs are from a plain pass under each one's recorded version."""
    start = len(token_ids) - len(logprobs)
    plain = {}
    for version in set(versions) - {-1}:
        plain[version] = plain_logprobs(models[version], token_ids, temperature)[start:]
    return max(abs(plain[version][index] - logprobs[index]) for index, version in enumerate(versions) if version >= 0)

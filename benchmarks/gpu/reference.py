"""What rlray is compared with: log-probs, GRPO's loss and LoRA in bare torch and Transformers. It imports no rlray."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLIP = 0.2


@dataclass(frozen=True)
class Episode:
    prompt: list[int]
    reply: list[int]
    sampler_logprobs: list[float]
    """One for each token of the reply."""
    advantage: float


def load(folder: Path, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
    if model.config.to_dict().get("attn_logit_softcapping"):  # SDPA leaves it out.
        model.set_attn_implementation("eager")
    return model


def autocast(dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16)


@torch.no_grad()
def reply_logprobs(model: PreTrainedModel, prompt: list[int], reply: list[int], temperature: float) -> Tensor:
    """The log-prob of each token of the reply, from one forward pass without a cache. The result is on the CPU."""
    token_ids = torch.tensor([prompt + reply], device=DEVICE)
    logits = model(input_ids=token_ids[:, :-1], use_cache=False, logits_to_keep=len(reply)).logits[0]
    logprobs = (logits.float() / temperature).log_softmax(-1)
    return logprobs.gather(1, token_ids[0, len(prompt) :, None])[:, 0].cpu()


@torch.no_grad()
def sample(model: PreTrainedModel, prompt: list[int], count: int, length: int, temperature: float) -> list[list[int]]:
    """`count` replies of `length` tokens."""
    torch.manual_seed(0)
    token_ids = torch.tensor([prompt] * count, device=DEVICE)
    for _ in range(length):
        logits = model(input_ids=token_ids, use_cache=False, logits_to_keep=1).logits[:, -1]
        sampled = torch.multinomial((logits / temperature).softmax(-1), 1)
        token_ids = torch.cat([token_ids, sampled], dim=1)
    return token_ids[:, len(prompt) :].tolist()


def with_sampler_logprobs(
    model: PreTrainedModel, batch: list[list[Episode]], temperature: float
) -> list[list[Episode]]:
    """The batch as if a policy near `model` had sampled it.

    The ratios are 0.55, 1 and 1.8 in turn. So a third of the tokens are clipped, and none lies so near the edge of the
    clip range that rounding could move it across.
    """

    def resampled(episode: Episode) -> Episode:
        logprobs = reply_logprobs(model, episode.prompt, episode.reply, temperature)
        offsets = 0.6 * (torch.arange(len(logprobs)) % 3 - 1)
        return dataclasses.replace(episode, sampler_logprobs=(logprobs + offsets).tolist())

    return [list(map(resampled, episodes)) for episodes in batch]


def backward(
    model: PreTrainedModel, batch: list[list[Episode]], temperature: float, dtype: torch.dtype, rows: int = 1
) -> float:
    """Adds the gradient of GRPO's loss, a mean over all reply tokens, in micro-batches of `rows`. Returns the loss."""
    episodes = [episode for group in batch for episode in group]
    reply_tokens = sum(len(episode.reply) for episode in episodes)
    total = torch.zeros((), device=DEVICE)
    for start in range(0, len(episodes), rows):
        with autocast(dtype):
            loss = _summed_loss(model, episodes[start : start + rows], temperature) / reply_tokens
        loss.backward()
        total += loss.detach()
    return total.item()


def _summed_loss(model: PreTrainedModel, episodes: Sequence[Episode], temperature: float) -> Tensor:
    """Takes episodes whose prompts are equally long."""
    prompts = torch.tensor([episode.prompt for episode in episodes], device=DEVICE)
    replies = _padded([episode.reply for episode in episodes])
    sampler_logprobs = _padded([episode.sampler_logprobs for episode in episodes])
    is_reply = _padded([[True] * len(episode.reply) for episode in episodes])
    advantages = torch.tensor([[episode.advantage] for episode in episodes], device=DEVICE)

    # Padding is on the right, where causal attention hides it. With no mask, the quickest attention kernels apply.
    inputs = torch.cat([prompts, replies[:, :-1]], dim=1)
    logits = model(input_ids=inputs, use_cache=False, logits_to_keep=replies.shape[1]).logits
    logprobs = (logits.float() / temperature).log_softmax(-1).gather(2, replies[..., None])[..., 0]
    ratios = (logprobs - sampler_logprobs).exp()
    objective = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -(objective * is_reply).sum()


def _padded(rows: Sequence[Sequence[float]]) -> Tensor:
    return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(DEVICE)


def take_gradients(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each parameter's gradient, which is then cleared."""
    gradients = {name: parameter.grad for name, parameter in parameters.items()}
    for parameter in parameters.values():
        parameter.grad = None
    return gradients


def attach_adapter(model: PreTrainedModel, adapter: Mapping[str, Tensor], scale: float) -> dict[str, nn.Parameter]:
    """Freezes the model, and adds `scale * B @ A @ x` to each adapted layer. Returns the factors, by PEFT's names."""
    model.requires_grad_(False)
    factors = {name: nn.Parameter(tensor.to(DEVICE, torch.float32, copy=True)) for name, tensor in adapter.items()}

    def attach(layer: nn.Module, a: Tensor, b: Tensor) -> None:
        layer.register_forward_hook(lambda _, inputs, output: output + scale * (inputs[0] @ a.T @ b.T))

    for name, layer in model.named_modules():
        prefix = f"base_model.model.{name}"
        if f"{prefix}.lora_A.weight" in factors:
            attach(layer, factors[f"{prefix}.lora_A.weight"], factors[f"{prefix}.lora_B.weight"])
    return factors

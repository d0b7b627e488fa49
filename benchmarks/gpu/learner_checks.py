"""Checks of the learner: its gradient, with and without LoRA, and a resume from a checkpoint."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.gpu import inputs, reference
from benchmarks.gpu.inputs import LORA, TEMPERATURE
from benchmarks.gpu.parts import Findings, Setup
from benchmarks.gpu.reference import Episode
from rlray.learner.learner import Learner
from rlray.models.wrappers import text_name
from rlray.store.run_folder import RunFolder

# Relative errors of a gradient in fp32. Sums in another order give about 1e-6, and TF32 would give about 1e-3.
FP32_GRADIENT_ERROR = 1e-4
# The same for the worst tensor, whose gradient may be a small difference of large terms.
FP32_TENSOR_ERROR = 1e-3
# bf16's error depends on the kernels, the depth and the length, so its bound is a multiple of the error that plain
# Transformers makes in bf16 on the same device and batch. Two right implementations round about equally often.
BF16_FACTOR = 3
# The relative error of the weights' change over several AdamW steps. AdamW gives a gradient near zero a full step in
# the direction of its rounding error, so this is wider than a gradient's bound. Lost moments give over 0.1.
UPDATE_ERROR = 1e-2


def check_gradient(
    setup: Setup, dtype: str, model: str = "tiny", workload: str = "check", activation_checkpointing: bool = False
) -> Findings:
    """The learner's gradient over prefix trees equals that of one plain pass for each episode."""
    folder = inputs.model_folder(setup, model)
    sizes = inputs.workload_of(setup, workload)
    settings = {"micro_batch_tokens": sizes.micro_batch_tokens, "activation_checkpointing": activation_checkpointing}
    learner = inputs.make_learner(inputs.make_config(setup, folder, dtype, learner=settings))
    plain = reference.load(folder)
    batch = inputs.random_episodes(sizes, plain.config.vocab_size)
    return _compare_gradients(learner, plain, dict(plain.named_parameters()), batch, dtype)


def check_lora_gradient(setup: Setup, dtype: str) -> Findings:
    """An adapter's gradient equals the plain one. One step comes first, since B starts at zero and hides A."""
    folder = inputs.model_folder(setup)
    sizes = inputs.workload_of(setup, "check")
    settings = {"micro_batch_tokens": sizes.micro_batch_tokens}
    config = inputs.make_config(setup, folder, dtype, learner=settings, lora=LORA, train={"lr": 1e-2})
    learner = inputs.make_learner(config)
    plain = reference.load(folder)
    batch = inputs.random_episodes(sizes, plain.config.vocab_size)
    learner.step(*inputs.as_groups(batch), 1)
    factors = attach_saved_adapter(plain, save_model(setup, learner))
    return _compare_gradients(learner, plain, factors, batch, dtype)


def _compare_gradients(
    learner: Learner, plain: PreTrainedModel, parameters: Mapping[str, Tensor], batch: list[list[Episode]], dtype: str
) -> Findings:
    batch = reference.with_sampler_logprobs(plain, batch, TEMPERATURE)
    reference.backward(plain, batch, TEMPERATURE, torch.float32)
    expected = reference.take_gradients(parameters)

    if dtype == "float32":
        bound = FP32_GRADIENT_ERROR
        tensor_bound = FP32_TENSOR_ERROR
    else:
        reference.backward(plain, batch, TEMPERATURE, torch.bfloat16)
        plain_bf16 = reference.take_gradients(parameters)
        bound = BF16_FACTOR * _relative_error(plain_bf16, expected)
        tensor_bound = BF16_FACTOR * _worst_tensor_error(plain_bf16, expected)

    learner.backward(*inputs.as_groups(batch))
    # Of a multimodal wrapper, the reference holds only the text model.
    actual = {text_name(name): gradient for name, gradient in learner.take_gradients().items()}
    findings = Findings()
    findings.at_most("gradient's error", _relative_error(actual, expected), bound)
    findings.at_most("worst tensor's error", _worst_tensor_error(actual, expected), tensor_bound)
    return findings


def check_resume(setup: Setup, lora: bool = False) -> Findings:
    """Two steps, a checkpoint and a third step in a new learner equal three steps of torch's AdamW, in fp32."""
    folder = inputs.model_folder(setup)
    config = inputs.make_config(setup, folder, "float32", lora=LORA if lora else {}, train={"lr": 1e-3})
    learner = inputs.make_learner(config)
    plain = reference.load(folder)
    parameters = attach_saved_adapter(plain, save_model(setup, learner)) if lora else dict(plain.named_parameters())
    start = {name: parameter.detach().cpu().clone() for name, parameter in parameters.items()}
    optimizer = torch.optim.AdamW(parameters.values(), config.train.lr, weight_decay=0)

    for step in (1, 2, 3):
        if step == 3:
            checkpoints = RunFolder(inputs.new_folder(setup)).checkpoints
            checkpoints.write(2, False, learner.stage_checkpoint().add_to_checkpoint)
            (checkpoint,) = checkpoints.all()
            learner = inputs.make_learner(config, checkpoint.location)
        batch = inputs.random_episodes(inputs.workload_of(setup, "check"), plain.config.vocab_size, seed=step)
        batch = reference.with_sampler_logprobs(plain, batch, TEMPERATURE)
        learner.step(*inputs.as_groups(batch), step)
        reference.backward(plain, batch, TEMPERATURE, torch.float32)
        optimizer.step()
        optimizer.zero_grad()

    weights = {name: tensor for bucket in learner.weights().buckets() for name, tensor in bucket.tensors()}
    actual = {name: weights[name] - start[name] for name in start}
    expected = {name: parameters[name].detach().cpu() - start[name] for name in start}
    findings = Findings()
    findings.at_most("error of three updates", _relative_error(actual, expected), UPDATE_ERROR)
    return findings


def save_model(setup: Setup, learner: Learner) -> Path:
    """Saves the learner's policy as at the end of a run, and returns its Hugging Face folder."""
    run = inputs.new_folder(setup)
    with RunFolder(run).model.draft() as draft:
        learner.stage_model().write(draft)
    return run / "model"


def attach_saved_adapter(plain: PreTrainedModel, saved: Path) -> dict[str, torch.nn.Parameter]:
    """Gives a plain base model the adapter in a saved model's folder. Returns the adapter's factors."""
    adapter = load_file(saved / "adapter" / "adapter_model.safetensors")
    return reference.attach_adapter(plain, adapter, LORA["alpha"] / LORA["rank"])


def _distances(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """For each tensor, the norm of its error and the norm of the expected value."""
    if actual.keys() != expected.keys():
        raise ValueError(f"Only one side has the tensors {sorted(actual.keys() ^ expected.keys())}")
    errors = [(actual[name].to(tensor.device) - tensor).double().norm() for name, tensor in expected.items()]
    norms = [tensor.double().norm() for tensor in expected.values()]
    return torch.stack(errors), torch.stack(norms)


def _relative_error(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """|actual - expected| / |expected|, over all tensors as one vector."""
    errors, norms = _distances(actual, expected)
    return (errors.norm() / norms.norm()).item()


def _worst_tensor_error(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """The largest relative error of one tensor. A small tensor's error would vanish in `_relative_error`."""
    errors, norms = _distances(actual, expected)
    return (errors / norms).max().item()

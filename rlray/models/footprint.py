"""Measures a model's `ModelSizes` from its config.json, without weights.

One layer of each kind runs forward and backward on fake tensors, which have shapes and no values, while its tensors'
bytes are counted. So no formula is kept for any family, and experts, gates, norms and adapters count as they are.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from rlray.config import Config
from rlray.models import adapter, lora
from rlray.models.attention import AttentionRules
from rlray.models.forward import mixed_states, sharing_obstacle, use_mixing
from rlray.models.head import Head
from rlray.models.hub import is_adapter
from rlray.models.recurrent import Mixer
from rlray.models.sizes import Activations, AttentionSize, LayerSizes, ModelSizes
from rlray.models.source import ModelSource, find_model
from rlray.models.spec import ModelSpec, layers

# The length of the traced pass. It is a whole number of linear attention's chunks, and no usual side of a matrix.
TOKENS = 7 * 64
# Where a layer cannot be traced, it is taken to keep this many numbers for each output of its matrices.
KEPT_FOR_EACH_OUTPUT = 4


def model_sizes(config: Config, bf16: bool = True) -> ModelSizes:
    """The sizes of a run's model. `bf16` says whether the GPUs have that precision, which `auto` then means."""
    folder = Path(config.model)
    if (folder / "config.json").is_file() and not is_adapter(folder):  # It needs no other file.
        source = ModelSource(folder, config.model, commit=None, adapter=None, commits={})
    else:
        source = find_model(config.to_dict(), weights=False)
    setting = config.precision.dtype
    spec = ModelSpec.from_source(
        source,
        dtype=torch.bfloat16 if setting == "bfloat16" or (setting == "auto" and bf16) else torch.float32,
        max_context=config.generators.max_context,
        trust_remote_code=config.trust_remote_code,
        lora=config.lora,
    )
    return measure(spec)


def measure(spec: ModelSpec) -> ModelSizes:
    model = spec.skeleton(spec.dtype)
    text_config = spec.architecture.get_text_config()
    kinds = _kinds_of_layer(model)
    traced = [indices[-1] for indices in kinds]  # Where layers share keys, the last of a kind is the one to offer them.

    obstacle = sharing_obstacle(model)
    if obstacle is None:
        try:
            on_one_rank = _trace(spec, traced, sharded=False)
            sharded = _trace(spec, traced, sharded=True)
        except (RuntimeError, NotImplementedError, TypeError) as error:  # As when its code reads a tensor's values.
            obstacle = f"its code does not run without weights ({type(error).__name__})"
    if obstacle is not None:
        on_one_rank = sharded = {index: _rule_of_thumb(spec, layers(model)[index]) for index in traced}

    adapted = lora.target_weights(model, spec.lora) if spec.lora.rank else {}
    adapter_weights = {
        model.get_parameter(name): experts * spec.lora.rank * (outputs + inputs)
        for name, (experts, outputs, inputs) in adapted.items()
    }
    linear_weights = {layer.get_parameter("weight") for layer in lora.linear_layers(model).values()}
    layer_sizes = []
    for indices in kinds:
        index = indices[-1]
        layer = layers(model)[index]
        parameters = list(layer.parameters())
        sizes = LayerSizes(
            count=len(indices),
            weights=sum(parameter.numel() for parameter in parameters),
            active_weights=_active_weights(layer, text_config),
            expert_weights=sum(matrix.numel() for matrix in _expert_matrices(layer)),
            largest_tensor=max(parameter.numel() for parameter in parameters),
            linear_weights=sum(parameter.numel() for parameter in parameters if parameter in linear_weights),
            adapter_weights=sum(adapter_weights.get(parameter, 0) for parameter in parameters),
            attention=tuple(sharded[index].attention),
            state_bytes=sharded[index].state_bytes,
            on_one_rank=on_one_rank[index].activations,
            sharded=sharded[index].activations,
        )
        layer_sizes.append(sizes)

    embedding = model.get_input_embeddings().weight
    head = model.get_output_embeddings()
    all_weights = sum(parameter.numel() for parameter in model.parameters())
    return ModelSizes(
        layers=tuple(layer_sizes),
        outer_weights=all_weights - sum(layer.count * layer.weights for layer in layer_sizes),
        hidden_size=embedding.shape[1],
        vocab_size=spec.vocab_size,
        tied=head is not None and any(parameter is embedding for parameter in head.parameters()),
        capped_logits=bool(text_config.to_dict().get("final_logit_softcapping")),
        context=spec.context,
        compute_bytes=spec.dtype.itemsize,
        rough_because=obstacle,
    )


def _kinds_of_layer(model: PreTrainedModel) -> list[list[int]]:
    """Groups the indices of the layers that have the same tensors and the same type of attention."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None)
    kinds = defaultdict(list)
    for index, layer in enumerate(layers(model)):
        shapes = tuple((name, parameter.shape) for name, parameter in layer.named_parameters())
        borrows_keys = any(map(_borrows_keys, layer.modules()))
        kinds[shapes, layer_types[index] if layer_types else None, borrows_keys].append(index)
    return list(kinds.values())


def _borrows_keys(module: nn.Module) -> bool:
    """Whether an attention module reads the keys and values of an earlier layer, as in Gemma 4."""
    return bool(vars(module).get("is_kv_shared_layer"))


def _expert_matrices(layer: nn.Module) -> list[Tensor]:
    """A layer's stacks of matrices, each [experts, rows, columns]."""
    matrices: list[Tensor] = []
    for module in layer.modules():
        if not isinstance(module, nn.Conv1d):
            matrices += [parameter for parameter in module.parameters(recurse=False) if parameter.dim() == 3]
    return matrices


def _active_weights(layer: nn.Module, text_config: Any) -> int:
    settings = text_config.to_dict()
    chosen = settings.get("num_experts_per_tok") or settings.get("top_k_experts")
    active = sum(parameter.numel() for parameter in layer.parameters())
    for matrices in _expert_matrices(layer):
        unused = len(matrices) - (chosen or len(matrices))
        active -= unused * matrices[0].numel()
    return active


@dataclass
class _LayerTrace:
    activations: Activations = field(default_factory=lambda: Activations(0, 0, 0))
    attention: list[AttentionSize] = field(default_factory=list)
    state_bytes: int = 0


def _rule_of_thumb(spec: ModelSpec, layer: nn.Module) -> _LayerTrace:
    """For a model that cannot be traced: a layer with full attention, whose activations follow its matrices' sizes."""
    text_config = spec.architecture.get_text_config()
    hidden_size = text_config.hidden_size
    outputs = _active_weights(layer, text_config) / hidden_size
    saved = KEPT_FOR_EACH_OUTPUT * outputs * spec.dtype.itemsize
    trace = _LayerTrace(Activations(output=4 * hidden_size, saved=saved, peak=1.5 * saved))
    heads = getattr(text_config, "num_attention_heads", None)  # A purely recurrent model has none.
    if heads:
        kv_heads = getattr(text_config, "num_key_value_heads", None) or heads
        head_size = getattr(text_config, "head_dim", None) or hidden_size // heads
        trace.attention.append(AttentionSize(heads, kv_heads, head_size, None, False, kv_heads, 2 * head_size))
    return trace


def _trace(spec: ModelSpec, indices: list[int], sharded: bool) -> dict[int, _LayerTrace]:
    """Runs the model in the learner's precisions, and measures the layers with these indices. It skips the others."""
    has_master_weights = not (sharded or spec.lora.rank)
    model = spec.skeleton(torch.float32 if has_master_weights else spec.dtype)
    if spec.lora.rank:
        # A packed layer keeps no more for the backward pass than a frozen one.
        unpacked = spec.lora.model_copy(update={"quantize": None})
        adapter.attach(model, ModelSpec(spec.folder, dtype=spec.dtype, lora=unpacked))
    use_mixing(model)
    tracer = _Tracer(spec.dtype)
    for index, layer in enumerate(layers(model)):
        if index in indices or index == 0:
            layer.forward = functools.partial(tracer.run, index, layer, layer.forward)
        else:
            layer.forward = tracer.skip
            for name, _ in list(layer.named_children()):  # Making their fake weights would take most of the time.
                setattr(layer, name, None)

    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_weights_fake(model, spec.dtype, sharded)
        tokens = torch.zeros(TOKENS, dtype=torch.long)
        head = model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise NotImplementedError("its head is not linear")
        with tracer.counter, torch.no_grad(), torch.autocast("cpu", spec.dtype, enabled=spec.dtype != torch.float32):
            mixed_states(model, Head(head), tokens, tokens, tracer, kept=tokens)
    return tracer.traces


def _make_weights_fake(model: PreTrainedModel, compute_dtype: torch.dtype, sharded: bool) -> None:
    """Replaces a skeleton's meta tensors, to which autocast does not apply, by fake CPU tensors."""
    for module in model.modules():
        has_experts = any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
        is_rounded = sharded or (has_experts and not isinstance(module, nn.Conv1d))
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            fake = torch.empty(parameter.shape, dtype=compute_dtype if is_rounded else parameter.dtype)
            setattr(module, name, nn.Parameter(fake, parameter.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


class _Tracer:
    """Stands in for the layers' forward passes, and is the pass's `Mixing`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.counter = _ActivationCounter()
        self.traces: dict[int, _LayerTrace] = {}
        self._dtype = dtype
        self._current = _LayerTrace()
        self._last_output: Any = None

    def skip(self, *args: Any, **options: Any) -> Any:
        return self._last_output

    def run(
        self, index: int, layer: nn.Module, forward: Callable[..., Any], hidden: Tensor, *args: Any, **options: Any
    ) -> Any:
        self._current = self.traces[index] = _LayerTrace()
        counter = self.counter
        counter.begin(layer)
        with torch.enable_grad():
            result = forward(hidden.detach().requires_grad_(), *args, **options)
        output = result[0] if isinstance(result, tuple) else result
        saved = counter.alive
        with torch.autocast("cpu", enabled=False):
            output.backward(torch.empty_like(output))
        self._current.activations = Activations(output.nbytes / TOKENS, saved / TOKENS, counter.peak / TOKENS)
        self._last_output = result
        return result

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rules: AttentionRules) -> Tensor:
        _, heads, _, head_size = query.shape
        kv_heads = key.shape[1]
        size = AttentionSize(heads, kv_heads, head_size, rules.window, bool(rules.softcap), kv_heads, 2 * head_size)
        latent_size = vars(layer).get("kv_lora_rank")
        if latent_size:
            size = replace(size, cached_heads=1, cached_width=latent_size + vars(layer)["qk_rope_head_dim"])
        if _borrows_keys(layer):
            size = replace(size, cached_heads=0)
            key = key.detach().requires_grad_()
            value = value.detach().requires_grad_()
        self._current.attention.append(size)
        output: Tensor = _FlashAttention.apply(query.to(self._dtype), key.to(self._dtype), value.to(self._dtype))
        return output

    def recur(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        # A tree copies the input into the order of its pieces, and the output back.
        output, (state,) = mixer(hidden.clone(), [{}])
        self._current.state_bytes += sum(part.nbytes for part in state.values())
        return output.clone()


class _FlashAttention(torch.autograd.Function):
    """Has the tensors of an attention kernel that keeps no scores, and computes nothing."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = torch.empty_like(query)
        logsumexp = query.new_empty(query.shape[:3], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, ...]:
        query, key, value, _, _ = ctx.saved_tensors
        key_grad = torch.empty_like(key, dtype=torch.float32)
        value_grad = torch.empty_like(value, dtype=torch.float32)
        return torch.empty_like(query), key_grad, value_grad


class _ActivationCounter(TorchDispatchMode):
    """Counts the bytes of the tensors that a layer makes, other than copies and gradients of its weights."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._bytes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._weight_shapes: set[tuple[int, ...]] = set()

    @property
    def alive(self) -> int:
        return sum(self._bytes.values())

    def begin(self, layer: nn.Module) -> None:
        self.peak = 0
        self._bytes.clear()
        self._weight_shapes = {_sides(parameter) for parameter in layer.parameters()}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default:  # Longrope, for one, asks for the last position.
            return False
        if operator is torch.ops.aten._grouped_mm.default:
            result = _grouped_product(*args[:3])
        else:
            result = operator(*args, **options or {})

        inputs = [leaf for leaf in tree_leaves((args, options)) if isinstance(leaf, Tensor)]
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        known = [tensor.untyped_storage() for tensor in inputs]
        from_weights_alone = bool(inputs) and all(map(self._is_of_weights, inputs))
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if any(storage is other for other in known):  # A view, or a change in place.
                continue
            is_counted = not from_weights_alone and _sides(tensor) not in self._weight_shapes
            self._bytes[storage] = storage.nbytes() if is_counted else 0
            self.peak = max(self.peak, self.alive)
        return result

    def _is_of_weights(self, tensor: Tensor) -> bool:
        return _sides(tensor) in self._weight_shapes or self._bytes.get(tensor.untyped_storage()) == 0


def _sides(tensor: Tensor) -> tuple[int, ...]:
    """A shape in a form that a transposed copy has too."""
    return tuple(sorted(tensor.shape))


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """The result of the experts' product or of its gradient. torch's own fake version refuses fp32."""
    if right.dim() == 2:
        return left.new_empty(len(offsets), len(left), right.shape[1])
    return left.new_empty(len(left), right.shape[2])

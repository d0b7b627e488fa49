"""The memory of one rank of the learner. `python -m benchmarks.plan` compares this with the learner itself.

A rank's state is always there. On top of it, the peak is that of the fullest of a few moments in a step.
"""

from dataclasses import astuple, dataclass

from rlray.config import Config
from rlray.models.sizes import Activations, LayerSizes, ModelSizes

FP32 = 4
# Four bits for each weight, and an fp32 scale for 64 of them.
NF4_BYTES = 0.5 + FP32 / 64
# The learner's modules load torch, so their constants are repeated here. A test keeps them equal.
CHUNK_LOGITS = 2**27
SLICE_LOGITS = 2**21
GPU_SLICE_LOGITS = 2**25
SLICE_VOCABULARY = 2**14
MAX_BLOCK = 256
MAX_FLASH_HEAD_SIZE = 256
PIECE_WEIGHTS = 2**25


@dataclass(frozen=True)
class LearnerMemory:
    """The bytes on one rank at its peak."""

    weights: float
    gradients: float
    optimizer: float
    reference: float
    activations: float
    logits: float
    buffers: float
    """Weights that are gathered or rounded for a pass, and gradients on their way to a rank's shard."""

    @property
    def state(self) -> float:
        """The part that no shorter pass would save."""
        return self.weights + self.gradients + self.optimizer + self.reference

    @property
    def peak(self) -> float:
        return sum(astuple(self))


@dataclass(frozen=True)
class _Moment:
    """What is alive beside the state, at one moment of a step."""

    activations: float = 0
    logits: float = 0
    buffers: float = 0


def learner_memory(config: Config, model: ModelSizes, tokens: int, on_gpu: bool = True) -> LearnerMemory:
    """The peak of a step whose passes are full, and whose longest has `tokens`. All tokens count as trained."""
    if config.learner.activation_checkpointing != "long":
        return _peak_of_passes(config, model, tokens, config.learner.activation_checkpointing, on_gpu)
    short = _peak_of_passes(config, model, min(tokens, config.learner.micro_batch_tokens), False, on_gpu)
    long = _peak_of_passes(config, model, tokens, True, on_gpu)
    return max(short, long, key=lambda memory: memory.peak)


def _peak_of_passes(config: Config, model: ModelSizes, tokens: int, checkpointing: bool, on_gpu: bool) -> LearnerMemory:
    ranks = config.learner.workers
    trained = model.trained_weights / ranks
    weights = FP32 * trained
    if config.lora.rank:
        # Packed layers are not sharded.
        packed = sum(layer.count * _packed_weights(config, layer) for layer in model.layers)
        weights += NF4_BYTES * packed + model.compute_bytes * (model.weights - packed) / ranks
    has_reference = config.loss.kl > 0 and not config.lora.rank

    one_pass = _Pass(config, model, tokens, checkpointing, on_gpu)
    moments = [one_pass.end_of_forward(), *one_pass.in_the_head(), one_pass.in_the_embedding()]
    moments += [one_pass.in_a_layer(layer) for layer in model.layers]
    if offloaded_bytes(config, model):
        moments.append(_Moment(buffers=2 * 2 * FP32 * min(PIECE_WEIGHTS, trained)))  # Two pieces of both moments.
    fullest = max(moments, key=lambda moment: moment.activations + moment.logits + moment.buffers)
    return LearnerMemory(
        weights=weights,
        gradients=FP32 * trained,
        optimizer=moment_bytes(config, model) / ranks - offloaded_bytes(config, model),
        reference=FP32 * trained if has_reference else 0,
        activations=fullest.activations,
        logits=fullest.logits,
        buffers=fullest.buffers,
    )


def moment_bytes(config: Config, model: ModelSizes) -> int:
    """The optimizer's state, over all ranks."""
    return 2 * FP32 * model.trained_weights if config.train.optimizer == "adamw" else 0


def offloaded_bytes(config: Config, model: ModelSizes) -> float:
    """What one rank keeps in host memory in place of its GPU."""
    return moment_bytes(config, model) / config.learner.workers if config.learner.offload == "optimizer" else 0


def _packed_weights(config: Config, layer: LayerSizes) -> int:
    return layer.linear_weights if config.lora.quantize else 0


class _Pass:
    """The moments of one forward and backward pass at which its memory may peak."""

    def __init__(self, config: Config, model: ModelSizes, tokens: int, checkpointing: bool, on_gpu: bool) -> None:
        self._config = config
        self._model = model
        self._tokens = tokens
        self._on_gpu = on_gpu
        self._bytes = model.compute_bytes
        self._sharded = config.learner.workers > 1
        self._trains_all = not config.lora.rank
        self._checkpointing = checkpointing
        # A lone rank computes with rounded copies of its fp32 weights. FSDP2 rounds as it gathers.
        self._rounds = self._trains_all and not self._sharded and self._bytes != FP32

    def end_of_forward(self) -> _Moment:
        """Autocast keeps its copy of each linear layer until the forward pass ends, also with checkpointing."""
        copies = self._kept_copies()
        if self._rounds:
            copies = max(copies, self._bytes * sum(layer.count * layer.linear_weights for layer in self._model.layers))
        working = max(self._activations(layer).saved for layer in self._model.layers) if self._checkpointing else 0
        # Without a graph to keep them, a layer's activations are freed about as fast as they are made.
        return _Moment(self._kept() + self._tokens * working / 2, buffers=copies + self._gathered_outer())

    def in_the_head(self) -> list[_Moment]:
        model = self._model
        chunk_tokens = max(1, CHUNK_LOGITS // model.vocab_size)
        chunk = FP32 * model.vocab_size * min(self._tokens, chunk_tokens)
        slice_bytes = min(chunk, FP32 * (GPU_SLICE_LOGITS if self._on_gpu else SLICE_LOGITS))
        # The first chunk is kept, and each of the others is computed again.
        chunks = 1 if self._tokens <= chunk_tokens else 2
        further_chunks = 0.0
        if model.capped_logits:
            further_chunks += 1
        if self._config.loss.entropy > 0:
            further_chunks += 1
        if self._bytes != FP32:
            further_chunks += 0.5  # The logits' gradient, in bf16.
        if self._bytes != FP32 and self._trains_all and not self._on_gpu:
            # For the weight's gradient, a CPU converts a slice of the logits' gradient back to fp32.
            further_chunks += min(1, SLICE_VOCABULARY / model.vocab_size)
        logits = chunks * chunk + max(further_chunks * chunk, slice_bytes)

        # The last norm keeps three tensors of its input's size. The head has its states, and their gradient.
        output = max(self._activations(layer).output for layer in model.layers)
        activations = self._kept() + self._tokens * (FP32 * model.hidden_size + 4 * output)
        buffers = self._kept_copies() + self._gathered_outer()
        if self._rounds:
            buffers += self._bytes * model.head_weights
        if not self._sharded:
            return [_Moment(activations, logits, buffers)]

        buffers += self._gathered(max(model.layers, key=lambda layer: layer.weights))
        gradient = FP32 * model.head_weights if self._trains_all else 0
        rounded_gradient = gradient * self._bytes / FP32 if self._bytes != FP32 else 0
        return [
            _Moment(activations, chunk, buffers + self._gathered_outer()),  # It is gathered, and then copied apart.
            _Moment(activations, logits, buffers + gradient),
            _Moment(activations, chunk, buffers + gradient + rounded_gradient),
        ]

    def in_a_layer(self, layer: LayerSizes) -> _Moment:
        """The backward pass of a layer near the top, while those below it still keep all that they have."""
        of_layer = self._activations(layer)
        already_kept = 0 if self._checkpointing else of_layer.saved
        activations = self._kept() + self._tokens * (of_layer.peak - already_kept) + self._attention_scores(layer)

        if self._sharded:
            # This layer and the next are gathered. The layer before is still being reduced, in fp32.
            trained = layer.weights if self._trains_all else layer.adapter_weights
            buffers = self._gathered_outer() + 2 * self._gathered(layer) + (self._bytes + FP32) * trained
            if self._trains_all:
                buffers += self._bytes * self._model.head_weights  # Its gradient waits for the embedding's.
        elif self._rounds:
            copies = self._bytes * layer.weights if self._checkpointing else self._kept_copies()
            buffers = copies + (self._bytes + FP32) * layer.largest_tensor
        else:
            # One tensor's gradient before it is added to that of earlier passes, or one unpacked matrix.
            has_copy = self._trains_all or self._config.lora.quantize
            buffers = self._bytes * layer.largest_tensor if has_copy else 0
        return _Moment(activations, buffers=buffers)

    def in_the_embedding(self) -> _Moment:
        """The end of the backward pass. The embedding's gradient is dense."""
        model = self._model
        if not self._trains_all:
            return _Moment()
        if not self._sharded:
            embeddings = model.outer_weights if model.tied else model.outer_weights - model.head_weights
            return _Moment(buffers=FP32 * embeddings)
        reduced = FP32 / self._config.learner.workers
        return _Moment(buffers=(self._bytes + FP32 + reduced) * model.outer_weights)

    def _activations(self, layer: LayerSizes) -> Activations:
        return layer.sharded if self._sharded else layer.on_one_rank

    def _kept(self) -> float:
        """The activations that the forward pass leaves for the backward pass."""
        per_token = 0.0
        for layer in self._model.layers:
            of_layer = self._activations(layer)
            per_token += layer.count * (of_layer.output if self._checkpointing else of_layer.saved)
        return self._tokens * per_token

    def _kept_copies(self) -> float:
        """The rounded weights that it leaves."""
        if not self._rounds or self._checkpointing:
            return 0
        return self._bytes * (self._model.weights - self._model.outer_weights)

    def _gathered_outer(self) -> float:
        return self._bytes * self._model.outer_weights if self._sharded else 0

    def _gathered(self, layer: LayerSizes) -> float:
        return self._bytes * (layer.weights - _packed_weights(self._config, layer) + layer.adapter_weights)

    def _attention_scores(self, layer: LayerSizes) -> float:
        """Where no fused kernel applies, the backward pass of a block holds four fp32 matrices of its scores."""
        most = 0
        for attention in layer.attention:
            has_no_flash = self._bytes == FP32 or attention.head_size > MAX_FLASH_HEAD_SIZE
            if attention.softcap or (self._on_gpu and has_no_flash):
                keys = min(self._tokens, attention.window + MAX_BLOCK) if attention.window else self._tokens
                most = max(most, 4 * FP32 * attention.heads * MAX_BLOCK * keys)
        return most

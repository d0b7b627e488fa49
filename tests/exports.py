"""Trains a step and compares what the run leaves with the model that it began from, in plain Transformers and PEFT."""

import peft
import torch
from transformers import AutoConfig

from rlray import Config
from rlray.commands.export import export
from rlray.learner.learner import Learner
from rlray.models.spec import ModelSpec
from rlray.store.run_folder import RunFolder
from tests.families import load_reference
from tests.groups import make_group
from tests.runs import read_weights
from tests.tiny import plain_logprobs

TOKENS = list(range(3, 43))
TOLERANCE = 1e-4
# An export is unquantized, and names the precision that it was trained in.
_CHANGING_SETTINGS = {"_name_or_path", "dtype", "quantization_config", "transformers_version"}


def export_problem(folder, scratch, unquantized=None):
    """Says what is wrong with the exports of a full run and of a LoRA run, or returns None.

    For a quantized `folder`, `unquantized` is a folder with the same weights in plain form.
    """
    for name, lora in {"full": {}, "lora": {"rank": 4}}.items():
        for problem in _problems(folder, unquantized or folder, scratch / name, lora):
            return f"{name}: {problem}"
    return None


def train_a_step(folder, output, lora):
    """Returns the learner. It leaves the run `output`, with a checkpoint and the final model."""
    settings = {"env": {"url": "http://127.0.0.1"}, "train": {"lr": 1e-3}, "lora": lora}
    config = Config(model=str(folder), output=str(output), **settings)
    learner = Learner(config, ModelSpec(folder, lora=config.lora))
    learner.step([make_group(0, [0, 0], turns=1)], [[1.0, -1.0]], 1)
    run = RunFolder(output)
    with run.driving(config):
        run.checkpoints.write(1, False, learner.stage_checkpoint().add_to_checkpoint)
        learner.stage_model().write(run.model)
    return learner


def gap(model, logprobs):
    """The largest difference between a plain model's log-probs of TOKENS and these."""
    return (torch.tensor(plain_logprobs(model, TOKENS)[1:]) - torch.tensor(logprobs)).abs().max().item()


def _problems(folder, unquantized, scratch, lora):
    run = RunFolder(scratch / "run")
    learner = train_a_step(folder, scratch / "run", lora)
    logprobs = learner.score(TOKENS)
    original = load_reference(unquantized)
    if gap(original, logprobs) < 10 * TOLERANCE:
        yield "the step did not change the policy"

    resumed = Learner(learner._config, learner.model.spec, run.checkpoints.intact(1).location)
    if resumed.score(TOKENS) != logprobs:
        yield "the checkpoint resumes as another policy"

    export(run, None, scratch / "exported", adapter=False)
    for name, written in {"the final model": scratch / "run/model", "the export": scratch / "exported"}.items():
        for problem in _folder_problems(written, unquantized, original, logprobs):
            yield f"{name} {problem}"

    if lora:
        export(run, None, scratch / "adapter", adapter=True)
        adapted = peft.PeftModel.from_pretrained(original, scratch / "adapter")
        if peft.get_peft_model_state_dict(adapted).keys() != read_weights(scratch / "adapter").keys():
            yield "PEFT adapts other layers of the original than the adapter has"
        if gap(adapted, logprobs) > TOLERANCE:
            yield f"the adapter on the original is off by {gap(adapted, logprobs):.1e}"


def _folder_problems(written, source, original, logprobs):
    if _settings(written) != _settings(source):
        yield "has another config"
    lost_files = _file_names(source) - _file_names(written)
    if lost_files:
        yield f"lacks {min(lost_files)}"
    differing = _shapes(written).items() ^ _shapes(source).items()
    if differing:
        yield f"does not have the original's tensors, such as {min(differing)}"

    model = load_reference(written)
    if gap(model, logprobs) > TOLERANCE:
        yield f"is off by {gap(model, logprobs):.1e}"
    trained = {*original.get_decoder().parameters(), *original.get_output_embeddings().parameters()}
    for name, parameter in original.named_parameters():
        if parameter not in trained and not torch.equal(parameter, model.get_parameter(name)):
            yield f"changed {name}"


def _settings(folder):
    def lasting(value):
        if not isinstance(value, dict):
            return value
        return {key: lasting(part) for key, part in value.items() if key not in _CHANGING_SETTINGS}

    return lasting(AutoConfig.from_pretrained(folder).to_dict())


def _file_names(folder):
    return {file.name for file in folder.iterdir() if ".safetensors" not in file.name}


def _shapes(folder):
    return {name: tuple(tensor.shape) for name, tensor in read_weights(folder).items()}

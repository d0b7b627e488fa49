"""What to say about an unknown key. A key that only looks alike may mean something else, so guesses are narrow."""

import difflib

# The names that TRL, verl and Transformers give to our settings.
_OTHER_TRAINERS = {
    "train.lr": ("learning_rate",),
    "train.steps": ("max_steps", "num_steps", "total_steps", "total_training_steps"),
    "train.epochs": ("num_train_epochs", "total_epochs"),
    "train.group_size": ("num_generations", "num_samples", "n"),
    "train.groups_per_step": ("batch_size", "train_batch_size"),
    "train.schedule": ("lr_scheduler_type", "lr_scheduler"),
    "train.max_grad_norm": ("grad_clip",),
    "sampling.max_tokens": ("max_completion_length", "max_new_tokens", "max_response_length"),
    "generators.max_context": ("max_model_len", "max_length", "max_seq_len"),
    "loss.kl": ("beta", "kl_coef", "kl_loss_coef"),
    "loss.clip": ("epsilon", "clip_ratio", "cliprange"),
    "loss.clip_high": ("epsilon_high", "clip_ratio_high"),
    "loss.entropy": ("entropy_coef", "entropy_coeff"),
    "loss.type": ("loss_type",),
    "lora.rank": ("r", "lora_rank", "lora_r"),
    "lora.alpha": ("lora_alpha",),
    "learner.micro_batch_tokens": ("per_device_train_batch_size", "micro_batch_size", "gradient_accumulation_steps"),
    "checkpoint.every": ("save_steps", "save_freq"),
    "checkpoint.keep": ("save_total_limit",),
    "eval.every": ("eval_steps", "test_freq"),
    "output": ("output_dir",),
    "model": ("model_name", "model_name_or_path"),
}
# These names mean something else in each section.
_GENERAL_NAMES = {
    "type",
    "steps",
    "every",
    "count",
    "keep",
    "path",
    "tasks",
    "rank",
    "alpha",
    "workers",
    "gpus",
    "cpus",
}
# How alike a slip of the fingers leaves a name.
_TYPO_SIMILARITY = 0.8


def suggestion(key: str, known: list[str]) -> str:
    """A sentence on what the user may have meant by `key`, or else on the keys of its section."""
    section, _, name = key.rpartition(".")
    prefix = f"{section}." if section else ""
    siblings = list(
        dict.fromkeys(other.removeprefix(prefix).split(".")[0] for other in known if other.startswith(prefix))
    )

    meant = [ours for ours, theirs in _OTHER_TRAINERS.items() if name in theirs and ours in known]
    if not meant and not (section and name in _GENERAL_NAMES):
        meant = [other for other in known if other.rpartition(".")[2] == name]
    if not meant:
        meant = [prefix + sibling for sibling in siblings if _is_typo(name, sibling)]
    if meant:
        return f"Did you mean {difflib.get_close_matches(key, meant, n=1, cutoff=0)[0]}?"
    if not siblings:
        return "See docs/configuration.md for the keys."
    return f"{section or 'The top level'} has the keys {', '.join(siblings)}."


def _is_typo(name: str, known: str) -> bool:
    """Whether the names have the same words, but for a letter or two. `max_tries` is no slip for `max_turns`."""
    words = name.lower().replace("-", "_").split("_")
    known_words = known.split("_")
    if "".join(words) == "".join(known_words):
        return True
    if len(words) != len(known_words):
        return False
    return all(_is_alike(word, known_word) for word, known_word in zip(words, known_words, strict=True))


def _is_alike(word: str, known: str) -> bool:
    if sorted(word) == sorted(known):  # Letters have changed places.
        return True
    if len(word) == len(known) > 3 and sum(a != b for a, b in zip(word, known, strict=True)) == 1:
        return True
    return difflib.SequenceMatcher(None, word, known).ratio() >= _TYPO_SIMILARITY

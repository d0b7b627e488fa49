"""Small tekken.json files of each version, cut from the real one that `mistral_common` ships."""

import functools
import json
from importlib.util import find_spec
from pathlib import Path

REAL = Path(find_spec("mistral_common").origin).parent / "data" / "tekken_240911.json"
VERSIONS = ["v3", "v7", "v11", "v13"]
_SPECIAL_COUNT = 30
_SIZE = 288  # That of the tiny models' vocabulary.
_SPECIAL_TOKENS = {
    "v3": "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[TOOL_CALLS] <pad> [PREFIX] [MIDDLE] [SUFFIX]",
    "v7": "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]",
    "v11": "[ARGS] [CALL_ID]",
    "v13": "[THINK] [/THINK]",
}


@functools.cache
def _pattern_and_vocab():
    real = json.loads(REAL.read_bytes())
    return real["config"]["pattern"], real["vocab"][: _SIZE - _SPECIAL_COUNT]


def write_tekken(folder, version):
    """Writes the file into a folder, and returns that folder."""
    pattern, vocab = _pattern_and_vocab()
    tokens = " ".join(_SPECIAL_TOKENS[each] for each in VERSIONS[: VERSIONS.index(version) + 1]).split()
    config = {
        "pattern": pattern,
        "num_vocab_tokens": len(vocab),
        "default_vocab_size": _SIZE,
        "default_num_special_tokens": _SPECIAL_COUNT,
        "version": version,
    }
    special = [{"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(tokens)]
    folder.mkdir(exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, "special_tokens": special}))
    return folder

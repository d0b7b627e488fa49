"""The time to verify and load a checkpoint from a throttled S3 server, beside the first release.

    python -m benchmarks.restore [--megabytes-per-second 10] [--latency 0.03]

The server runs on loopback, and limits each connection as a real bucket does, here to about a tenth of S3's speed.
Each version trains a random model of 27 million weights for a step, and then resumes from its own checkpoint.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml
from transformers import LlamaConfig

from benchmarks.common import REPOSITORY, make_parser, publish, release_checkout
from rlray.store.run_folder import RunFolder
from tests.runs import REWARDS
from tests.store.s3_server import serving_s3, set_faults
from tests.tiny import SIZES, make_model

MODEL_SIZES = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8, "num_attention_heads": 8}
# What a learner does to resume, in each version's own terms.
RESTORES = {
    "release": "found = checkpoints.newest_whole(); Learner(config, spec, found.path)",
    "current": "found = checkpoints.newest_intact(); Learner(config, spec, found.location)",
}
PROGRAM = """
import sys, time
from rlray import load_config
from rlray.learner.learner import Learner
from rlray.models.spec import ModelSpec
from rlray.store.run_folder import RunFolder

config = load_config(sys.argv[1])
spec = ModelSpec.from_config(config)
Learner(config, spec)  # This imports all that a learner needs.
checkpoints = RunFolder(config.output).checkpoints
began = time.monotonic()
{restore}
print(time.monotonic() - began)
"""


def measure(
    version: str, checkout: Path, scratch: Path, s3: dict[str, str], faults: dict[str, float]
) -> dict[str, Any]:
    settings = {
        "model": str(scratch / "model"),
        "output": f"s3://runs/{version}",
        "env": {"path": str(scratch / "rows.jsonl"), "reward": f"{REWARDS}:ascii_share"},
        "sampling": {"max_tokens": 6},
        "train": {"steps": 1},
    }
    config = scratch / f"{version}.yaml"
    config.write_text(yaml.safe_dump(settings))

    def run(*arguments: str | Path) -> str:
        variables = os.environ | {"PYTHONPATH": str(checkout)}
        return subprocess.check_output([sys.executable, *arguments], cwd=checkout, env=variables, text=True)

    set_faults(s3)
    run("-m", "rlray", "train", config)
    files = RunFolder(settings["output"]).checkpoints.of(1).location.fetch(owner=run)
    size = sum(file.stat().st_size for file in files.rglob("*") if file.is_file())
    set_faults(s3, **faults)
    seconds = float(run("-c", PROGRAM.format(restore=RESTORES[version]), config).splitlines()[-1])
    return {"version": version, "checkpoint_mib": size >> 20, "seconds": round(seconds, 2)}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--megabytes-per-second", type=float, default=10, help="of each connection")
    parser.add_argument("--latency", type=float, default=0.03, help="seconds before each answer")
    args = parser.parse_args()
    faults = {"bytes_per_second": 1e6 * args.megabytes_per_second, "latency": args.latency}
    with tempfile.TemporaryDirectory() as name, serving_s3(Path(name, "s3.log")) as s3, release_checkout() as release:
        scratch = Path(name)
        os.environ.update(s3)
        make_model(scratch / "model", LlamaConfig(**SIZES | MODEL_SIZES))
        (scratch / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
        checkouts = {"release": release, "current": REPOSITORY}
        rows = [measure(version, checkout, scratch, s3, faults) for version, checkout in checkouts.items()]
    publish("restore", [row | {"speedup": round(rows[0]["seconds"] / row["seconds"], 1)} for row in rows], vars(args))


if __name__ == "__main__":
    main()

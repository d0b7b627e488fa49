"""What asynchronous generation gains on an OpenEnv server with lognormal latency: `max_staleness` 4 against 0.

    python -m benchmarks.latency [--steps 25] [--median SECONDS] [--seed 0]

A short run first measures a tiny model's learner step, which becomes the median episode. The timed runs, of the first
release and of this checkout, then meet the same tasks with the same latencies.
"""

import functools
import itertools
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from transformers import LlamaConfig

from benchmarks.common import REPOSITORY, make_parser, publish, release_checkout
from benchmarks.steady import learner_seconds, rate, run_past, steady_settings, with_speedups
from benchmarks.systems import Row, make_config, measure_and_print, run_rlray, use_device
from rlray import Config
from rlray.envs.openenv.install import server_python
from tests.tiny import SIZES, make_model

SERVER = Path(__file__).with_name("slow_server")
SIGMA = 1.0
MAX_STALENESS = 4
# The first batches all start at once, which later ones never do.
FIRST_TIMED = MAX_STALENESS + 2
# Large enough that a step outweighs the cost of opening its 32 sessions.
WIDTH = 256
TRIAL_MEDIAN = 0.2
TRIAL_STEPS = range(3, 11)


def prepare(scratch: Path, width: int = WIDTH) -> None:
    """Makes the model, and installs the server now, so that no run's start-up includes that."""
    use_device("cpu")
    server_python(SERVER)
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    make_model(scratch / "model", LlamaConfig(**SIZES | shape | {"num_hidden_layers": 3, "initializer_range": 0.02}))


def configure(folder: Path, median: float, max_staleness: int, overrides: Sequence[str], group_size: int = 8) -> Config:
    env = {"server": str(SERVER), "reset": {"median": median, "sigma": SIGMA}, "max_turns": 1}
    settings = {"model": str(folder.with_name("model")), "sampling": {"max_tokens": 4}}
    settings |= steady_settings(folder, env, max_staleness, group_size)
    return make_config(folder, "transformers", settings, overrides)


def measure(config: Config, steps: int, checkout: Path) -> Row:
    window = range(FIRST_TIMED, FIRST_TIMED + steps)
    record = run_past(config, window[-1], {"PYTHONPATH": str(checkout)})
    staleness = statistics.fmean(row["staleness_mean"] for row in record.events if row["step"] in window)
    return {"learner_s": learner_seconds(record, window), "staleness": round(staleness, 2)} | rate(
        config, record, window
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=25, help="timed steps of each run")
    parser.add_argument("--median", type=float, help="the median episode in seconds; by default the learner's step")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rlray", nargs="+", default=[], metavar="KEY=VALUE", help="as in learner.cpus=4")
    arguments = parser.parse_args()
    overrides = [f"seed={arguments.seed}", *arguments.rlray]
    with tempfile.TemporaryDirectory() as scratch, release_checkout() as release:
        prepare(Path(scratch))
        median = arguments.median
        if median is None:
            trial = configure(Path(scratch, "trial"), TRIAL_MEDIAN, MAX_STALENESS, overrides)
            record = run_rlray(trial, lambda metrics: len(metrics) >= TRIAL_STEPS[-1], {"PYTHONPATH": str(release)})
            median = learner_seconds(record, TRIAL_STEPS)
        rows = []
        checkouts = {"release": release, "current": REPOSITORY}
        for version, staleness in itertools.product(checkouts, (0, MAX_STALENESS)):
            config = configure(Path(scratch, f"{version}-{staleness}"), median, staleness, overrides)
            labels = {"version": version, "max_staleness": staleness, "median_episode_s": median}
            rows.append(
                measure_and_print(labels, functools.partial(measure, config, arguments.steps, checkouts[version]))
            )
    publish("latency", with_speedups(rows), vars(arguments) | {"sigma": SIGMA, "width": WIDTH})


if __name__ == "__main__":
    main()

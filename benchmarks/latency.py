"""What asynchronous generation gains on an OpenEnv server with lognormal latency: `max_staleness` 4 against 0.

    python -m benchmarks.latency [--steps 25] [--median SECONDS] [--seed 0]

A short run first measures a tiny model's learner step, which becomes the median episode. The two timed runs then meet
the same tasks with the same latencies.
"""

import argparse
import functools
import tempfile
from pathlib import Path

from transformers import LlamaConfig

from benchmarks.common import make_parser, publish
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
MODEL = SIZES | {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 3, "num_attention_heads": 4}
TRIAL_MEDIAN = 0.2
TRIAL_STEPS = range(3, 11)


def configure(folder: Path, median: float, max_staleness: int, arguments: argparse.Namespace) -> Config:
    env = {"server": str(SERVER), "reset": {"median": median, "sigma": SIGMA}, "max_turns": 1}
    settings = {"model": str(folder.with_name("model")), "seed": arguments.seed, "sampling": {"max_tokens": 4}}
    return make_config(folder, "transformers", settings | steady_settings(folder, env, max_staleness), arguments.rlray)


def measure(config: Config, steps: int) -> Row:
    window = range(FIRST_TIMED, FIRST_TIMED + steps)
    record = run_past(config, window[-1])
    return {"learner_s": learner_seconds(record, window)} | rate(config, record, window)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=25, help="timed steps of each run")
    parser.add_argument("--median", type=float, help="the median episode in seconds; by default the learner's step")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rlray", nargs="+", default=[], metavar="KEY=VALUE", help="as in learner.cpus=4")
    arguments = parser.parse_args()
    use_device("cpu")
    server_python(SERVER)  # Installs the server now, so that no run's start-up includes that.
    with tempfile.TemporaryDirectory() as scratch:
        make_model(Path(scratch, "model"), LlamaConfig(**MODEL | {"initializer_range": 0.02}))
        median = arguments.median
        if median is None:
            trial = configure(Path(scratch, "trial"), TRIAL_MEDIAN, MAX_STALENESS, arguments)
            record = run_rlray(trial, lambda metrics: len(metrics) >= TRIAL_STEPS[-1])
            median = learner_seconds(record, TRIAL_STEPS)
        rows = []
        for staleness in (0, MAX_STALENESS):
            config = configure(Path(scratch, str(staleness)), median, staleness, arguments)
            labels = {"max_staleness": staleness, "median_episode_s": median}
            rows.append(measure_and_print(labels, functools.partial(measure, config, arguments.steps)))
    publish("latency", with_speedups(rows), vars(arguments) | {"sigma": SIGMA, "model": MODEL})


if __name__ == "__main__":
    main()

"""What AIPerf resolves an `aiperf profile` command to. It sends nothing."""

import json
import sys
import traceback
from pathlib import Path

from aiperf.cli_commands.profile import app
from aiperf.config.flags.resolver import resolve_config
from aiperf.config.loader import build_benchmark_plan


def answer(words):
    try:
        given = app.parse_args(words[2:], exit_on_error=False)[1].kwargs["cli_config"]
        config = resolve_config(given, None)
        build_benchmark_plan(config)
    except (Exception, SystemExit):
        return {"refused": traceback.format_exc()[-1500:]}
    dataset, phase = config.benchmark.datasets[0], config.benchmark.phases[-1]
    return {"turns": dataset.turns.mean, "think_ms": dataset.turn_delay.mean, "clients": phase.concurrency}


if __name__ == "__main__":
    questions = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([answer(each["words"]) for each in questions]))

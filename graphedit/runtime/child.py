"""Runs a verification in a child process: with its own environment, and no harm if it crashes."""

import os
import pickle
import resource
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from graphedit.core.errors import GraphEditError
from graphedit.core.progress import log
from graphedit.core.reports import VerifyReport
from graphedit.core.text import size
from graphedit.runtime.verification import Reached, VerificationJob

# The parent's path, so that the child runs this very graphedit from whatever folder.
_START = """import sys
sys.path[:] = sys.argv[2:]
from graphedit.runtime.child import main
main(sys.argv[1])"""
_Answer = tuple[VerifyReport, Reached]
_TENSORFLOW_BYTES = 600 << 20  # What a process takes before it loads any model.


def child_variables(job: VerificationJob, environment: Mapping[str, str]) -> dict[str, str]:
    return {
        **os.environ,
        "GRAPHEDIT_CACHE_MB": "0",
        "GRAPHEDIT_METRICS_FILE": "",
        "GRAPHEDIT_CHECK_ON_LOAD": str(int(job.reaches_redis)),
        **environment,
    }


def run_in_child(job: VerificationJob, environment: Mapping[str, str]) -> _Answer:
    """A password travels in `environment` only, never in a file or an argument."""
    variables = child_variables(job, environment)
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        command = [sys.executable, "-c", _START, str(answer), *sys.path]
        child = subprocess.run(
            command, input=pickle.dumps(job), env=variables, capture_output=True, check=False
        )
        output = child.stderr.decode(errors="replace").strip()
        log.debug("%s", output)
        if child.returncode or not answer.exists():
            killed = "it was killed, most likely for lack of memory. Try --smoke_only"
            why = (
                killed
                if child.returncode == -9
                else f"{output.splitlines()[-1:]}. --verbose shows its output"
            )
            raise GraphEditError(
                f"the verifying process ended with status {child.returncode}: {why}"
            )
        result: _Answer | GraphEditError = pickle.loads(answer.read_bytes())
    if isinstance(result, GraphEditError):
        raise result
    return result


def main(answer: str) -> None:
    job: VerificationJob = pickle.load(sys.stdin.buffer)
    try:
        result: _Answer | GraphEditError = job.run()
    except GraphEditError as error:
        result = error
    Path(answer).write_bytes(pickle.dumps(result))


def available_memory() -> int:
    """What a new process may take: the machine's free memory, within any container or ulimit."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    limits = [int(fields["MemAvailable:"]) * 1024]
    for path in map(
        Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    ):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in limits if limit >= 0)


def require_memory_for(model_bytes: int) -> None:
    if model_bytes + _TENSORFLOW_BYTES > (free := available_memory()):
        raise GraphEditError(
            f"comparing with the original means loading its {size(model_bytes)}, and this machine "
            f"has {size(free)} of memory to spare. Pass --smoke_only to run the converted model "
            "alone"
        )

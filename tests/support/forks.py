"""Runs `python -m privarena` in processes that are forked from one which has already imported the slow libraries."""

import importlib
import json
import os
import runpy
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.processes import environment

SLOW = ["torch._dynamo", "privarena.runner.builder", "privarena.reports.page", "privarena.tasks.utility.baseline"]


class Command:
    """One runs at a time. The server answers with its process id, and then with its exit status."""

    def __init__(self, server, log, folder, words, variables):
        self._answers, self._log, self._status = server.stdout, log, None
        server.stdin.write(json.dumps([str(log), str(folder), words, variables]).encode() + b"\n")
        self._pid = int(self._answers.readline())

    def is_running(self):
        return self._status is None and not select.select([self._answers], [], [], 0)[0]

    def wait(self):
        """Returns the exit status and the output."""
        if self._status is None:
            self._status = int(self._answers.readline())
        return self._status, self._log.read_text()

    def kill(self):
        if self.is_running():
            os.kill(self._pid, signal.SIGKILL)
        self.wait()


@contextmanager
def forking():
    """Gives `start(folder, *words, **variables)`. Starting a command ends any that a failed test left running."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [sys.executable, "-m", "support.forks"], env=environment(OMP_NUM_THREADS="1"), **pipes
        ) as server,
    ):
        running = []

        def stop():
            while running:
                running.pop().kill()

        def start(folder, *words, **variables):
            stop()
            running.append(Command(server, Path(scratch, "output.txt"), folder, words, variables))
            return running[-1]

        try:
            yield start
        finally:
            stop()


def become(log, folder, words, variables):
    signal.alarm(300)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(1, 2)
    os.chdir(folder)
    os.environ.update(variables)
    sys.argv[1:], sys.path[:0] = words, [folder]
    runpy.run_module("privarena", run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    for name in SLOW:
        importlib.import_module(name)
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            become(*json.loads(line))
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)

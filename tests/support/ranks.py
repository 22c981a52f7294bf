"""What the ranks of an all-reduce must get, and processes for them to run in."""

import contextlib
import functools
import os
import subprocess
import sys
import time

import torch

from support.backends import ROOT


def ordered_sum(inputs):
    return functools.reduce(torch.add, (x.float() for x in inputs)).to(inputs[0].dtype)


def run_processes(module, argument_lists, seconds=300, **environment):
    """Runs a module of the tests once for each list, all together. The first failure ends the rest."""
    path = os.pathsep.join([str(ROOT / "tests"), *filter(None, sys.path)])
    environment = os.environ | {"PYTHONPATH": path} | environment
    with contextlib.ExitStack() as stack:
        processes = []
        for arguments in argument_lists:
            command = [sys.executable, "-m", module, *map(str, arguments)]
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(processes[-1].kill)
        deadline = time.monotonic() + seconds
        while None in (codes := [process.poll() for process in processes]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.05)
    assert codes == [0] * len(processes), "see the captured output"

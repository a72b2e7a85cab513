"""Programs that run until they are told to end, for tests that act on a job from outside."""

import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

from recorded import Recording, environment
from support import CUFLOW, ROOT, cuflow

# Runs each line of its input, and answers when it has.
OBEDIENT = """
import os, sys, time
from cuflow import phase
from double import *
gpu = Gpu(more_calls=os.environ.get("MORE_CALLS", "").split())
def work(name, count=1):
    for _ in range(count):
        with phase(name):
            gpu.launch()
print(flush=True)
for line in sys.stdin:
    answer = None
    exec(eval(line))
    print(answer, flush=True)
"""


def recording_variables(run, *options, **more):
    lines = cuflow("env", "-o", run, *options, "--format", "plain", env=environment()).stdout.splitlines()
    return environment(**dict(line.split("=", 1) for line in lines), **more)


class Job:
    """One process under the test doubles."""

    def __init__(self, command, variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen([*map(str, command)], env=variables, text=True, **pipes)
        assert self.process.stdout.readline() == "\n", self.process.stderr.read()

    def do(self, code):
        """Returns what the code left in `answer`."""
        print(repr(textwrap.dedent(code)), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return eval(line)

    def end(self):
        stderr = self.process.communicate(timeout=60)[1]
        assert self.process.returncode == 0, stderr
        return stderr


@contextmanager
def job_starter(run, doubles):
    jobs = []

    def start(*options, wrapped=False, variables=None, **more):
        libraries = f"{doubles}/driver-13:{doubles}/cupti-13"
        more |= {"LD_LIBRARY_PATH": libraries, "PYTHONPATH": f"{ROOT}/tests/recorder:{ROOT}/python"}
        program = [sys.executable, "-c", OBEDIENT]
        if wrapped:
            jobs.append(Job([CUFLOW, "record", "-o", run, *options, "--", *program], environment(**more)))
        else:
            set_up = variables or recording_variables(run, *options)
            jobs.append(Job(program, set_up | {name: str(value) for name, value in more.items()}))
        return jobs[-1]

    yield start
    for job in jobs:
        job.process.kill()
        job.process.communicate()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def kill_steady_client(client, run, seconds, *options):
    """Returns how many ranges it said it had finished, and the numbers of those that were recorded."""
    variables = recording_variables(run, *options)
    with subprocess.Popen([client, "steady"], env=variables, stdout=subprocess.PIPE, text=True) as program:
        first = program.stdout.readline()
        time.sleep(seconds)
        program.kill()
        done = int((first + program.stdout.read()).split()[-1])
    return done, [int(event["name"]) for event in Recording(run).slices("nvtx") if event["name"] != "outer"]

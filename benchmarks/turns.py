"""Keeps all contenders alive, each in processes of its own, and lets them train a few steps in turn.

A shared machine's speed drifts within seconds, so whole runs in turn would mostly measure the drift.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import jobs
from benchmarks.measure import Setting, interleave, now
from raytrain_jobs.config.job import local_cores

_ROUNDS_A_REPEAT = 5


@dataclass(frozen=True)
class Seat:
    device: torch.device
    rank: int
    size: int

    @contextmanager
    def process_group(self, job: dict) -> Iterator[None]:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store = Path(job["run"]["storage"], f"{job['name']}.store")
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{store}", rank=self.rank, world_size=self.size)
        try:
            yield
        finally:
            dist.destroy_process_group()


@dataclass(frozen=True)
class Contender:
    loop: Callable[[dict, Seat], None]
    job: dict
    processes: int = 1


def race(setting: Setting, contenders: dict[str, Contender], turn_steps: int = 0) -> dict[str, list[float]]:
    """Samples a second in each round. A first round, which fills caches and compiles, is left out."""
    # A GPU's turn is far longer than the 16 batches that its loaders may have ready.
    turn_steps = turn_steps or jobs.EPOCH_STEPS * (100 if setting.device.type == "cuda" else 1)
    rounds, turns = 1 + _ROUNDS_A_REPEAT * setting.repeats, {}
    with ExitStack() as stack:
        for name, contender in contenders.items():
            contender.job["train"]["steps"] = rounds * turn_steps + 1
            lines = stack.enter_context(_seated(contender, setting.device, turn_steps))
            turns[name] = partial(_turn, lines, turn_steps * contender.job["train"]["batch_size"])
        return {name: rates[1:] for name, rates in interleave(turns, rounds).items()}


def _turn(lines: list[Connection], samples: int) -> float:
    started = now()
    for line in lines:
        line.send("go")
    for line in lines:
        line.recv()
    return samples / (now() - started)


@contextmanager
def _seated(contender: Contender, device: torch.device, turn_steps: int) -> Iterator[list[Connection]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ExitStack() as stack:
        lines = []
        for rank in range(contender.processes):
            line, their_end = context.Pipe()
            seat = Seat(torch.device("cuda", rank) if device.type == "cuda" else device, rank, contender.processes)
            process = context.Process(target=_compete, args=(contender, seat, their_end, turn_steps))
            process.start()
            their_end.close()
            stack.callback(process.join)
            lines.append(line)
        for line in lines:
            stack.callback(line.close)
        for line in lines:
            line.recv()
        yield lines


def _compete(contender: Contender, seat: Seat, line: Connection, turn_steps: int) -> None:
    def wait_for_turn(job, step: int) -> None:
        if step % turn_steps == 0:
            line.send(now())
            try:
                line.recv()
            except EOFError:
                sys.exit()

    os.dup2(2, 1)  # standard output is for the results
    torch.set_num_threads(local_cores())
    if seat.device.type == "cuda":
        torch.cuda.set_device(seat.device)
    jobs.before_step = wait_for_turn
    contender.loop(contender.job, seat)

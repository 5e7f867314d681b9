"""Processes in a gloo group on the loopback interface, which run one function after another."""

import atexit
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

# Only a hang should reach it, however busy the machine is.
TIMEOUT = timedelta(minutes=5)

# Ranks fork from a server that has made the slow imports once and, unlike pytest, has no threads.
# Two of them look for a GPU, after which no child could use it.
PROCESSES = multiprocessing.get_context("forkserver")
PROBING = [] if torch.cuda.is_available() else ["torch._dynamo", "tvm_ffi"]
PROCESSES.set_forkserver_preload(["torch", "pytest", *PROBING])


def _serve(rank, size, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    address = f"file://{folder}/rendezvous"
    dist.init_process_group("gloo", address, timeout=TIMEOUT, world_size=size, rank=rank)
    while True:
        request = pipe.recv_bytes()
        try:
            function, arguments, keywords = pickle.loads(request)
            reply = pickle.dumps((function(*arguments, **keywords), None))
        except BaseException:
            reply = pickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(reply)


class World:
    def __init__(self, size):
        self.size = size
        self._pipes, self._processes, self._folder = [], [], None

    def run(self, function, *arguments, **keywords):
        """Calls a module-level function on every rank, and returns their results in order."""
        if not self._processes:
            self._start()
        try:
            # Plain pickles copy tensors, where multiprocessing's would share their memory.
            request = pickle.dumps((function, arguments, keywords))
            for pipe in self._pipes:
                pipe.send_bytes(request)
            return self._results()
        except BaseException:
            # The other ranks may be waiting for the one that failed.
            self.stop()
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._pipes, self._processes = [], []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        atexit.register(self.stop)
        for rank in range(self.size):
            ours, theirs = PROCESSES.Pipe()
            arguments = rank, self.size, self._folder.name, theirs
            process = PROCESSES.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def _results(self):
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, TIMEOUT.total_seconds())
            assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                results[pipe], error = pickle.loads(pipe.recv_bytes())
                assert error is None, f"rank {self._pipes.index(pipe)} failed:\n{error}"
        return [results[pipe] for pipe in self._pipes]


# Each starts on its first use, and serves the later tests of this process too.
_WORLDS = {size: World(size) for size in (1, 2, 3, 4)}


def among(*sizes):
    """Runs a test once for each number of ranks, which it receives as `world`."""
    return pytest.mark.parametrize(
        "world", [pytest.param(_WORLDS[n], id=f"{n}ranks") for n in sizes]
    )

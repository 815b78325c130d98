"""Kills the server, its disk server and its monitors at random, under load, and checks all that was acknowledged."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import treesearch
from tests.servers import wait_for_exit
from tests.witness import LOOK, after, bump, started

CLIENTS = 3
AUDITED = 3


class Soak:
    def __init__(self, server, seed):
        self.server, self.chance = server, random.Random(seed)
        self.first = started(server.start().tree().root).id
        self.known = {self.first: ()}
        """Each acknowledged node that no one has tried to prune, with the steps that led to it."""
        self.unaudited = []
        self.progress = threading.Semaphore(0)

    def round(self):
        """Returns what was killed."""
        stopping = threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            working = [pool.submit(self.work, random.Random(self.chance.random()), stopping) for _ in range(CLIENTS)]
            try:
                for _ in range(self.chance.randint(1, 4)):
                    assert self.progress.acquire(timeout=300)
                victim = self.kill()
            finally:
                stopping.set()
        for client in working:
            client.result()
        while self.progress.acquire(blocking=False):
            pass
        if victim == "server":
            self.server.start()
        for box in self.server.client.sandboxes():
            box.close()
        self.audit([*self.unaudited, *self.chance.sample(list(self.known), min(AUDITED, len(self.known)))])
        self.unaudited.clear()
        return victim

    def kill(self):
        victim, processes = self.chance.choice(["server", "disk server", "monitor"]), self.server.processes()
        if victim == "server":
            self.server.process.kill()
            self.server.process.wait()
            wait_for_exit([*processes, *self.server.processes()])
            assert self.server.processes() == {}
            assert str(self.server.data_dir) not in Path("/proc/self/mounts").read_text()
            return victim
        pids = [pid for pid, command in processes.items() if ("storage.disk" in command) == (victim == "disk server")]
        for pid in self.chance.sample(pids, min(3, len(pids))):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            wait_for_exit([pid])
        return victim

    def work(self, chance, stopping):
        client = self.server.client
        while not stopping.is_set():
            known = dict(self.known)
            (node, steps), step = chance.choice(list(known.items())), chance.randrange(1, 1000)
            line = bump(step) + chance.choice(["", "; sync"])
            try:
                match chance.choice(["expand"] * 4 + ["checkpoint", "rollback", "prune", "prune", "gc"]):
                    case "expand":
                        [child] = client.node(node).expand([line])
                        self.acknowledge(child, (*steps, step))
                    case "checkpoint" | "rollback" as verb:
                        [box] = client.node(self.first if verb == "rollback" else node).branch()
                        if verb == "rollback":
                            box.rollback(node)
                        box.run(line)
                        self.acknowledge(box.checkpoint(), (*steps, step))
                        box.close()
                    case "prune" if node != self.first:
                        self.known.pop(node, None)
                        client.node(node).prune(subtree=False)
                    case "gc":
                        client.gc()
            except treesearch.Damaged:
                raise
            except treesearch.TreesearchError:
                pass  # Whatever a kill interrupts may fail, so long as it says so.
            finally:
                self.progress.release()

    def acknowledge(self, node, steps):
        assert node.observation.stdout == after(*steps)
        self.known[node.id] = steps
        self.unaudited.append(node.id)

    def audit(self, nodes):
        client, nodes = self.server.client, [node for node in set(nodes) if node in self.known]
        for node in nodes:
            with client.node(node).branch()[0] as box:
                assert box.run(f"echo 1 > /proc/sys/vm/drop_caches; {LOOK}").stdout == after(*self.known[node])
        assert client.check().problems == []

    def finish(self):
        self.server.stop()
        self.server.start()
        self.audit(self.known)
        self.server.stop()
        assert self.server.processes() == {}
        assert not (self.server.data_dir / "run").exists()
        assert not list((self.server.data_dir / "store" / "staging").iterdir())

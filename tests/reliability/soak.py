"""Kills the server, its disk server and its monitors at random, under load, and checks all that was acknowledged."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import treesearch
from tests.servers import RUNTIME, wait_for_exit
from tests.witness import LOOK, after, bump, started

CLIENTS = 3
# gVisor uses no disk server, so none is started again once it is killed. Its "monitors" are its sandboxes.
VICTIMS = ["server", "disk server" if RUNTIME == "vm" else "monitors", "monitors"]
VERBS = ["expand"] * 4 + ["checkpoint", "rollback", "prune", "prune", "gc"]
LOOK_AT_DISK = f"echo 1 > /proc/sys/vm/drop_caches; {LOOK}"
# Each start and each kill throws the spares away, so more of them would only cost time.
SETTINGS = {"max_images": 2, "spare_monitors": 1}


class Soak:
    def __init__(self, server, seed):
        self.server, self.chance = server, random.Random(seed)
        tree = server.start(**SETTINGS).tree()
        self.empty, self.tree = server.stored_bytes(), tree.id
        self.first = started(tree.root).id
        self.known = {self.first: ()}
        """Each acknowledged node that no one has tried to prune, with the steps that led to it."""
        self.boxes = {}
        """The steps to each sandbox's last acknowledged node, and to any that it was on its way to."""
        self.unaudited = []
        self.acknowledged = self.interrupted = 0

    def round(self):
        """Returns what was killed."""
        victim = self.chance.choice(VICTIMS)
        killing, self.progress = threading.Event(), threading.Semaphore(0)
        with ThreadPoolExecutor(CLIENTS) as pool:
            working = [pool.submit(self.work, self.aside(), killing) for _ in range(CLIENTS)]
            try:
                for _ in range(self.chance.randint(1, 2)):
                    assert self.progress.acquire(timeout=300)
                time.sleep(self.chance.random() / 5)  # Or a kill would always fall just after a reply.
                processes = self.server.processes()
            finally:
                killing.set()
            self.kill(victim, processes)
        self.interrupted += sum(client.result() for client in working)
        if victim == "server":
            self.server.start(**SETTINGS)
        self.audit_sandboxes(crashed=victim == "server")
        self.audit([self.aside().choice(list(self.known)), *self.unaudited])
        self.acknowledged += len(self.unaudited)
        self.unaudited.clear()
        return victim

    def aside(self):
        """For draws that depend on timing, which must not change the order of victims that a seed gives."""
        return random.Random(self.chance.random())

    def kill(self, victim, processes):
        if victim == "server":
            self.server.process.kill()
            self.server.process.wait()
            wait_for_exit([*processes, *self.server.processes()])
            return self.require_nothing_running()
        pids = [pid for pid, command in processes.items() if ("storage.disk" in command) == (victim == "disk server")]
        assert pids
        # Most monitors are spares, so it takes half of them to be likely to hit one at work.
        doomed = self.aside().sample(pids, -(-len(pids) // 2))
        for pid in doomed:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_for_exit(doomed)

    def work(self, chance, killing):
        """Returns whether the kill made a call fail. That is allowed, so long as the error is one that was foreseen."""
        try:
            while not killing.is_set():
                with suppress(treesearch.NodePruned):
                    self.act(chance)
        except treesearch.TreesearchError as error:
            if not killing.is_set() or isinstance(error, treesearch.Damaged) or "unexpected" in str(error):
                raise
            return True
        finally:
            self.progress.release(2)  # The round must not wait for a client that has failed.
        return False

    def act(self, chance):
        client = self.server.client
        (node, steps), step = chance.choice(list(self.known.copy().items())), chance.randrange(1, 1000)
        line = bump(step) + chance.choice(["", "; sync"])
        match chance.choice(VERBS):
            case "expand":
                self.acknowledge(client.node(node).expand([line])[0], (*steps, step))
            case "checkpoint" | "rollback" as verb:
                [box] = client.node(self.first if verb == "rollback" else node).branch()
                if verb == "rollback":
                    self.boxes[box.id] = [(), steps]
                    box.rollback(node)
                self.boxes[box.id] = [steps]
                box.run(line)
                self.boxes[box.id] = [steps, (*steps, step)]
                self.acknowledge(box.checkpoint(), (*steps, step))
                self.boxes[box.id] = [(*steps, step)]
                box.close()
                del self.boxes[box.id]
            case "prune" if node != self.first:
                self.known.pop(node, None)
                client.node(node).prune(subtree=False)
            case "gc":
                client.gc()

    def acknowledge(self, node, steps):
        assert node.observation.stdout == after(*steps)
        self.known[node.id] = steps
        self.unaudited.append(node.id)
        self.progress.release()

    def audit_sandboxes(self, crashed):
        for box in self.server.client.sandboxes():
            assert box.recovered == crashed
            if box.id in self.boxes:
                seen = (box if crashed else box.rollback(box.node)).run(LOOK).stdout
                assert seen in [after(*steps) for steps in self.boxes[box.id]]
            box.close()
        self.boxes.clear()

    def audit(self, nodes):
        """These are restored. `check` hashes all that any other node needs."""
        client = self.server.client
        for node in self.known.keys() & nodes:
            with client.node(node).branch()[0] as box:
                assert box.run(LOOK_AT_DISK).stdout == after(*self.known[node])
        assert client.check().problems == []
        assert client.server()["running_vms"] == 0
        self.server.wait_for_compression()
        assert not list((self.server.data_dir / "store" / "staging").iterdir())

    def require_nothing_running(self):
        assert self.server.processes() == {}
        assert str(self.server.data_dir) not in Path("/proc/self/mounts").read_text()

    def finish(self):
        self.server.stop()
        self.server.start(**SETTINGS)
        self.audit(list(self.known))
        self.server.client.get_tree(self.tree).delete()
        assert self.server.stored_bytes() == self.empty
        assert self.server.stop() == 0
        self.require_nothing_running()
        assert not (self.server.data_dir / "run").exists()

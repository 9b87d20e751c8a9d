"""Cases for the NIXL plugin. nixl.rs runs each class in a process of its own."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from cuda_tensor import CudaTensor

os.environ["NIXL_LOG_LEVEL"] = "WARN"
import nixl_cu12 as nixl
from nixl_cu12 import _bindings as errors

SIZE = 1 << 16
# Agents with equal settings would share an engine.
ANOTHER_ENGINE = {"engine.slice": "128KiB"}
OVER_TCP = {"network.listen": "127.0.0.1:0", "select.transports": "tcp"}


def start(name: str, parameters: dict[str, str] | None = None) -> Any:
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    agent.create_backend("CORELANE", parameters or {})
    return agent


def register(agent: Any, arrays: Any) -> Any:
    return agent.register_memory(
        [(it.ctypes.data, it.nbytes, 0, "") for it in arrays], "DRAM"
    )


def until(holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def finish(agent: Any, handle: Any) -> None:
    agent.transfer(handle)
    until(lambda: agent.check_xfer_state(handle) == "DONE")


def own_memory() -> None:
    """The other process of a test, which offers its memory until it is killed."""
    agent, memory = start("owner"), np.ones(SIZE, np.uint8)
    remote = register(agent, [memory]).trim()
    pickle.dump((agent.get_agent_metadata(), remote), sys.stdout.buffer)
    sys.stdout.flush()
    sys.stdin.read()


def deregister_when_told() -> None:
    agent, memory = start("owner"), np.ones(SIZE, np.uint8)
    registered = register(agent, [memory])
    print("registered", file=sys.stderr, flush=True)
    sys.stdin.read()
    agent.deregister_memory(registered)
    print("freed", file=sys.stderr, flush=True)


def read_when_told() -> None:
    """Reads with one prepared handle for each line of input, and says how that went."""
    a = start("a", OVER_TCP | {"network.peer_timeout": "2s"})
    b = start("b", {"socket": sys.argv[2]})
    here, there = np.zeros(SIZE, np.uint8), np.ones(SIZE, np.uint8)
    local, remote = register(a, [here]).trim(), register(b, [there]).trim()
    a.add_remote_agent(b.get_agent_metadata())
    handle = a.initialize_xfer("READ", local, remote, "b", b"read")
    for line in sys.stdin:
        there[:] = int(line)
        try:
            finish(a, handle)
        except errors.nixlBackendError:
            handle = a.initialize_xfer("READ", local, remote, "b", b"read")
            print(f"read {int(line)} failed", file=sys.stderr, flush=True)
            continue
        assert (here == there).all()
        until(lambda: b.get_new_notifs() == {"a": [b"read"]})
        print(f"read {int(line)} worked", file=sys.stderr, flush=True)


class Transfers(unittest.TestCase):
    def test_more_parts_than_an_operation_holds_arrive_unattended_before_the_notification(
        self,
    ) -> None:
        a, b = start("a", OVER_TCP), start("b", OVER_TCP | ANOTHER_ENGINE)
        # Each of 70 regions here sends a word to each of 70 there: 4,900 parts.
        source = np.arange(70 * 70).reshape(70, 70)
        sink = np.zeros_like(source)
        register(a, source)
        register(b, sink)
        local, remote = (
            a.get_xfer_descs(
                [(it.ctypes.data + 8 * int(n), 8, 0) for n in order.flat], "DRAM"
            )
            for it, order in ((source, source), (sink, source.T))
        )
        a.add_remote_agent(b.get_agent_metadata())
        handle = a.initialize_xfer("WRITE", local, remote, "b", b"all")
        a.transfer(handle)
        until(lambda: b.get_new_notifs() == {"a": [b"all"]})
        np.testing.assert_array_equal(sink, source.T)

    def test_a_flood_of_notifications_keeps_its_order(self) -> None:
        a, b = start("a"), start("b")
        a.add_remote_agent(b.get_agent_metadata())
        notes = [
            b"%d" % number * (10_000 if number % 100 == 0 else 1)
            for number in range(3000)
        ]
        for note in notes:
            a.send_notif("b", note)
        until(lambda: len(b.update_notifs().get("a", [])) == len(notes))
        self.assertEqual(b.notifs["a"], notes)

    def test_removed_agents_and_dead_keys_are_errors(self) -> None:
        a, b = start("a"), start("b")
        here, there = np.zeros(SIZE, np.uint8), np.ones(SIZE, np.uint8)
        local, remote = register(a, [here]), register(b, [there])
        metadata = b.get_agent_metadata()
        a.add_remote_agent(metadata)
        a.remove_remote_agent("b")
        self.assertRaises(errors.nixlNotFoundError, a.send_notif, "b", b"gone")
        a.add_remote_agent(metadata)
        handle = a.initialize_xfer("READ", local.trim(), remote.trim(), "b")
        finish(a, handle)
        self.assertTrue(here.all())
        b.deregister_memory(remote)
        self.assertRaises(errors.nixlNotFoundError, finish, a, handle)

    def test_a_paused_agent_is_left_and_a_dead_one_is_disconnected(self) -> None:
        a, here = start("a"), np.zeros(SIZE, np.uint8)
        local = register(a, [here]).trim()
        command = [sys.executable, __file__, "own_memory"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as owner:
            self.addCleanup(owner.kill)
            assert owner.stdout
            metadata, remote = pickle.load(owner.stdout)
            a.add_remote_agent(metadata)
            owner.send_signal(signal.SIGSTOP)
            os.waitpid(owner.pid, os.WUNTRACED)
            try:
                handle = a.initialize_xfer("READ", local, remote, "owner")
                self.assertEqual(a.transfer(handle), "PROC")
                handle.release()
            finally:
                owner.send_signal(signal.SIGCONT)
            first_byte = [
                a.get_xfer_descs([(it[0][0], 1, 0)], "DRAM") for it in (local, remote)
            ]
            handle = a.initialize_xfer("READ", *first_byte, "owner")
            finish(a, handle)
            self.assertEqual(here.sum(), 1)
            owner.kill()
        self.assertRaises(errors.nixlRemoteDisconnectError, finish, a, handle)


class Vram(unittest.TestCase):
    def test_device_memory_is_read_and_written(self) -> None:
        for parameters in ({}, OVER_TCP):
            a, b = start("a", parameters), start("b", parameters | ANOTHER_ENGINE)
            contents = np.random.default_rng(1).bytes(SIZE)
            source, middle, sink = (
                CudaTensor(it) for it in (contents, bytes(SIZE), bytes(SIZE))
            )
            first, local, last = (
                agent.register_memory([(tensor.address, SIZE, 0, "")], "VRAM").trim()
                for agent, tensor in ((b, source), (a, middle), (b, sink))
            )
            a.add_remote_agent(b.get_agent_metadata())
            finish(a, a.initialize_xfer("READ", local, first, "b"))
            finish(a, a.initialize_xfer("WRITE", local, last, "b"))
            self.assertEqual(sink.contents(), contents)


class MissingKey(unittest.TestCase):
    def test_listening_needs_a_key_that_exists(self) -> None:
        self.assertRaises(
            errors.nixlBackendError, start, "a", {"network.listen": "0.0.0.0:0"}
        )
        absent = {"network.listen": "127.0.0.1:0", "network.key_file": "absent.key"}
        self.assertRaises(errors.nixlBackendError, start, "a", absent)

    def test_an_agent_on_another_host_must_listen(self) -> None:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
        elsewhere = start("b").get_agent_metadata().replace(boot, b"0" * len(boot))
        self.assertRaises(
            errors.nixlBackendError, start("a").add_remote_agent, elsewhere
        )

    def test_reaching_another_host_takes_a_key(self) -> None:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
        listening = start("b", OVER_TCP).get_agent_metadata()
        elsewhere = listening.replace(boot, b"0" * len(boot))
        self.assertRaises(
            errors.nixlBackendError, start("a").add_remote_agent, elsewhere
        )

    def test_an_agent_with_another_runtime_folder_must_listen(self) -> None:
        a = start("a")
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, XDG_RUNTIME_DIR=folder),
        ):
            apart = start("b", ANOTHER_ENGINE).get_agent_metadata()
        self.assertRaises(errors.nixlBackendError, a.add_remote_agent, apart)


if __name__ == "__main__":
    if sys.argv[1:] == ["own_memory"]:
        own_memory()
    elif sys.argv[1:] == ["deregister_when_told"]:
        deregister_when_told()
    elif sys.argv[1:2] == ["read_when_told"]:
        read_when_told()
    else:
        unittest.main()

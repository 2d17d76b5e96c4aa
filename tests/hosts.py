"""Hosts made of network, PID, mount and hostname namespaces, on a switch that is connected to nothing else."""

import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from jobs import Command, until

BOOT = (
    'hostname "$0" && mount --bind "$1" /etc/hosts && mount -t tmpfs tmpfs /dev/shm'
    ' && eval "$2" && shift 2 && exec "$@"'
)
OWN_NAMESPACES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts"]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Hosts:
    """Each has Debian's /etc/hosts, in which its own name is 127.0.1.1, and a /dev/shm that goes with it."""

    def __init__(self, folder, names, stack):
        self._folder, self._stack, self._prefix = folder, stack, f"waypost-{secrets.token_hex(4)}-"
        self._addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, 1)}
        self.commands = []
        switch = self._namespace("switch")
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for name, address in self._addresses.items():
            host = self._namespace(name)
            ip("-n", switch, "link", "add", f"to-{name}", "type", "veth", "peer", "eth0", "netns", host)
            ip("-n", host, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", host, "link", "set", "eth0", "up")
            ip("-n", host, "link", "set", "lo", "up")
            self.connect(name)
            lines = [f"{'127.0.1.1' if other == name else at} {other}\n" for other, at in self._addresses.items()]
            (folder / f"hosts-{name}").write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def _namespace(self, name):
        ip("netns", "add", self._prefix + name)
        self._stack.callback(ip, "netns", "delete", self._prefix + name)
        return self._prefix + name

    def connect(self, name):
        ip("-n", self._prefix + "switch", "link", "set", f"to-{name}", "master", "bridge0", "up")

    def cut_off(self, name):
        """Its link stays up, and its packets go nowhere."""
        ip("-n", self._prefix + "switch", "link", "set", f"to-{name}", "nomaster")

    def start(self, name, *arguments, setup="true"):
        """`setup` is a line for the host's shell, before the command."""
        self.connect(name)
        inside = ["ip", "netns", "exec", self._prefix + name, *OWN_NAMESPACES, "sh", "-c", BOOT, name]
        environment = {"TEST_NODE": name, "GLOO_SOCKET_IFNAME": "eth0"}
        command = Command(
            self._folder, *arguments, inside=[*inside, self._folder / f"hosts-{name}", setup], **environment
        )
        self.commands.append(self._stack.enter_context(command))
        return command

    def cut_power(self, name, command):
        """Its address then stays silent until a replacement starts."""
        self.cut_off(name)
        until(lambda: command.kill() or not command.pids(), "the host to die")

    @property
    def output(self):
        return "\n---\n".join(command.output for command in self.commands)


@contextmanager
def hosts(folder, *names):
    with ExitStack() as stack:
        try:
            if not all(map(shutil.which, ["ip", "unshare", "hostname"])):
                raise FileNotFoundError
            subprocess.run([*OWN_NAMESPACES, "true"], check=True, capture_output=True)
            made = Hosts(folder, names, stack)
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make namespaces")
        yield made

"""Inspecting the sockets of a command's process tree, without connecting to them."""

import contextlib
import ipaddress

import psutil


def list_listeners(command):
    """Return (address, command line) for each listening TCP socket."""
    listeners = set()
    for process in command.processes():
        with contextlib.suppress(psutil.Error):
            program = " ".join(process.cmdline())
            sockets = process.net_connections()
            listeners |= {(socket.laddr.ip, program) for socket in sockets if socket.status == psutil.CONN_LISTEN}
    return listeners


def assert_loopback_only(listeners, *expected_programs):
    for name in ("raylet", *expected_programs):
        assert any(name in program for _, program in listeners), f"{name} was not inspected"
    exposed = [(address, program) for address, program in listeners if not ipaddress.ip_address(address).is_loopback]
    assert not exposed, exposed

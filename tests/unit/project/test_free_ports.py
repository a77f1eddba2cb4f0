"""The ports that tests give to their servers."""

import socket

import pytest

from support.processes import free_port


def test_the_kernel_gives_a_reserved_port_to_nobody_else():
    reserved = {free_port() for _ in range(50)}
    assert len(reserved) == 50
    for _ in range(5000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in reserved


def test_a_port_cannot_be_reserved_twice():
    port = free_port()
    with pytest.raises(OSError, match="in use"):
        free_port(port)


def test_a_reserved_port_accepts_connections_only_while_a_server_listens():
    address = "127.0.0.1", free_port()
    for _ in range(2):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with socket.create_server(address) as listener, socket.create_connection(address) as client:
            connection, peer = listener.accept()
            connection.close()
            assert peer == client.getsockname()

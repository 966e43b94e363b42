"""A bad connection to a real server on loopback."""

import contextlib
import socket
import threading


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Relay:
    """Passes on all that a client sends to `port` to the port `target`, `delay` seconds late."""

    def __init__(self, target, port=0):
        self._listener, self._target = socket.create_server(("127.0.0.1", port)), target
        self.port, self.delay = self._listener.getsockname()[1], 0
        self._closed = threading.Event()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._target))
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, is_late):
        with contextlib.suppress(OSError), source:
            while (data := source.recv(2**20)) and not self._closed.wait(self.delay * is_late):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

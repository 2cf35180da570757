"""A TCP relay that stands for the network, and fails in the ways that networks do."""
import contextlib
import socket
import threading
import time
from urllib.parse import urlsplit

from harness import wait_for


def hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


class Direction:
    """Moves bytes one way. While `held`, it keeps them, and keeps the news of a close too."""

    def __init__(self, source, sink, held, inspect):
        self.held, self.received, self.kept = held, 0, bytearray()
        self._source, self._sink, self._inspect, self._closed = source, sink, inspect, False
        self._lock = threading.Lock()
        self.thread = threading.Thread(target=self._pump, daemon=True)
        self.thread.start()

    def _pump(self):
        while not self._closed:
            try:
                data = self._source.recv(1 << 18)
            except OSError:
                data = b""
            self._inspect(self, data)
            with self._lock:
                self.received += len(data)
                self.kept += data
                self._closed = not data
                if not self.held:
                    self._deliver()

    def _deliver(self):
        with contextlib.suppress(OSError):
            self._sink.sendall(self.kept)
            if self._closed:
                self._sink.shutdown(socket.SHUT_WR)
        self.kept = bytearray()

    def release(self):
        with self._lock:
            self.held = False
            self._deliver()


class Connection:
    def __init__(self, client, server, held, proxy):
        self.client, self.server, self._proxy = client, server, proxy
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.requests = Direction(client, server, held, self._on_request)
        self.replies = Direction(server, client, held, self._on_reply)

    def _on_request(self, direction, data):
        if self._proxy.poison and self._proxy.poison in data:
            direction.held = True
            self.cut() if self._proxy.server_notices else hang_up(self.client)

    def _on_reply(self, _direction, _data):
        if self._proxy.delay:
            time.sleep(self._proxy.delay)

    def cut(self):
        hang_up(self.client)
        hang_up(self.server)

    def release(self):
        self.requests.release()
        self.replies.release()

    def close_if_ended(self):
        if not any(way.thread.is_alive() or way.held for way in (self.requests, self.replies)):
            self.client.close()
            self.server.close()


class Proxy:
    """Connect to `uri` in place of `target`, which may be changed for later connections."""

    def __init__(self, lab, target):
        self.target = target
        self.delay = 0  # Seconds by which replies are late.
        self.poison, self.server_notices = None, True
        self._connections, self._arrivals = [], "pass"
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        port = self._listener.getsockname()[1]
        self.uri = urlsplit(target)._replace(netloc=f"127.0.0.1:{port}").geturl()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()
        lab.defer(self.close)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                with self._lock:
                    self._admit(client)

    def _admit(self, client):
        for connection in self._connections:
            connection.close_if_ended()
        if self._arrivals != "refuse":
            target = urlsplit(self.target)
            with contextlib.suppress(ConnectionError):
                server = socket.create_connection((target.hostname, target.port))
                held = self._arrivals == "hold"
                self._connections.append(Connection(client, server, held, self))
                return
        client.close()

    def _change(self, arrivals, change):
        with self._lock:
            self._arrivals = arrivals
            for connection in self._connections:
                change(connection)

    @property
    def connections(self):
        """How many have ever been relayed."""
        return len(self._connections)

    @property
    def sent(self):
        """The bytes that clients have sent, delivered or not."""
        return sum(connection.requests.received for connection in self._connections)

    @property
    def received(self):
        """The same for the server's bytes."""
        return sum(connection.replies.received for connection in self._connections)

    @property
    def held(self):
        """The bytes from clients that are being kept back."""
        return b"".join(bytes(connection.requests.kept) for connection in self._connections)

    @property
    def held_replies(self):
        return b"".join(bytes(connection.replies.kept) for connection in self._connections)

    def wait_for_traffic(self, amount):
        goal = self.sent + amount
        wait_for(lambda: self.sent >= goal, "traffic on the path")

    def hold(self):
        """Goes silent both ways, on new connections too. Neither end hears of the other's close."""
        def silence(connection):
            connection.requests.held = connection.replies.held = True
        self._change("hold", silence)

    blackhole = hold  # The two differ in how they end: with `release`, or with `heal`.

    def strand(self, arrivals="pass"):
        """After `hold`: the client sees a close, and may reconnect. The server sees nothing."""
        self._change(arrivals, lambda connection: hang_up(connection.client))

    def let_requests_through(self):
        """After `hold`: only the replies stay back."""
        wait_for(lambda: self.held, "a request")
        self._change("hold", lambda connection: connection.requests.release())

    def choke_on(self, poison, server_notices):
        """Breaks any connection at a request with these bytes, as a wrong MTU would."""
        self.poison, self.server_notices = poison, server_notices

    def release(self):
        """Delivers all that was held, however late."""
        self._change("pass", Connection.release)

    def cut(self):
        """Closes every connection, and new ones as they come."""
        self._change("refuse", Connection.cut)

    def cut_off_latest(self):
        """Like `cut`, but the earlier connections go on."""
        latest = self._connections[-1]
        self._change("refuse", lambda one: one.cut() if one is latest else one.release())

    def heal_earliest(self):
        """Like `heal`, but the later connections stay as they are."""
        self._change("pass", lambda _: None)
        self._connections[0].cut()

    def heal(self):
        """Lets new connections through. The old ones are closed, and what was held is lost."""
        self._change("pass", Connection.cut)

    def close(self):
        hang_up(self._listener)
        self._thread.join()
        self._listener.close()
        for connection in self._connections:
            connection.cut()
            connection.requests.thread.join()
            connection.replies.thread.join()
            connection.client.close()
            connection.server.close()

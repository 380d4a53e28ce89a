"""A throwaway Redis for the peers that need one. A durable one syncs every write before it answers."""

import socket

from servers import Server, find_program


class Redis(Server):
    account = "redis"

    def find_programs(self):
        return find_program("redis-server")

    def initialise(self):
        pass

    def command(self):
        durable = ["--appendonly", "yes", "--appendfsync", "always"] if self.durable else []
        return [self.find_programs(), "--bind", "127.0.0.1", "--port", self.port, "--save", "", *durable]

    def sql(self, _statement, command=b"PING"):
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(command + b"\r\n")
            if not connection.recv(100).startswith(b"+"):
                raise ConnectionError(f"Redis refused {command}")

    def new_database(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def drop_database(self, _url):
        self.sql("", b"FLUSHALL")

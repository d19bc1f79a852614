"""An S3 server on loopback that can be taken down, and buckets in it."""

import logging
import threading
import uuid

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.is_down, self.refused, self.requests = False, 0, []
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _answer(self, request, respond):
        self.requests.append((request["REQUEST_METHOD"], request["PATH_INFO"]))
        if not self.is_down:
            return self._moto(request, respond)
        self.refused += 1
        respond("503 Service Unavailable", [("Content-Length", "0")])
        return []

    def stop(self):
        self._server.shutdown()


class Bucket:
    def __init__(self, server):
        self.server, self.name = server, uuid.uuid4().hex
        self.client = boto3.client("s3", "us-east-1", endpoint_url=f"http://{server.endpoint}")
        self.client.create_bucket(Bucket=self.name)
        self.uri = self.at("my runs")

    def at(self, path):
        return f"s3://{self.name}/{path}?endpoint_override={self.server.endpoint}&scheme=http&region=us-east-1"

    def objects(self):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=f"my runs/{key}")["Body"].read()

    def upload(self, folder, prefix="my data"):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.client.put_object(Bucket=self.name, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
        return self.at(prefix)

    def downloads(self, ending):
        return sum(
            method == "GET" and self.name in path and path.endswith(ending) for method, path in self.server.requests
        )

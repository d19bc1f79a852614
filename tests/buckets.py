"""An S3 and a Google Cloud Storage server on loopback that can be taken down, and buckets in them."""

import logging
import threading
import uuid
from http.server import HTTPServer
from urllib.parse import quote, unquote

import requests


class _Server:
    def __init__(self):
        self.is_down, self.refused, self.requests = False, 0, []
        """`requests` has the method, path and size of each."""
        self.before_answer = lambda method, path, size: None
        self._server = self._listen()
        self.endpoint = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _admits(self, method, path, size):
        self.requests.append((method, path, int(size or 0)))
        self.before_answer(method, path, int(size or 0))
        self.refused += self.is_down
        return not self.is_down

    def stop(self):
        self._server.shutdown()


class S3Server(_Server):
    def _listen(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        moto = DomainDispatcherApplication(create_backend_app)

        def answer(request, respond):
            size = request.get("HTTP_X_AMZ_DECODED_CONTENT_LENGTH") or request.get("CONTENT_LENGTH")
            if self._admits(request["REQUEST_METHOD"], request["PATH_INFO"], size):
                return moto(request, respond)
            respond("503 Service Unavailable", [("Content-Length", "0")])
            return []

        return make_server("127.0.0.1", 0, answer, threaded=True)


class GcsServer(_Server):
    def _listen(self):
        from gcp_storage_emulator.server import RequestHandler
        from gcp_storage_emulator.storage import Storage

        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
        storage, admits = Storage(use_memory_fs=True), self._admits

        class Handler(RequestHandler):
            def parse_request(self):
                if not super().parse_request():
                    return False
                size = self.headers.get("Content-Length")
                # A download is told from a look at the metadata by its query.
                method = "HEAD" if self.command == "GET" and "alt=media" not in self.path else self.command
                if admits(method, unquote(self.path.partition("?")[0]), size):
                    return True
                self.rfile.read(int(size or 0))
                self.send_error(503)
                return False

        class Listener(HTTPServer):
            request_queue_size = 128

        return Listener(("127.0.0.1", 0), lambda *connection: Handler(storage, *connection))


class _Bucket:
    """Is read and filled through the store's own API, not through the package."""

    def __init__(self, server):
        self.server, self.name = server, uuid.uuid4().hex
        self._create()
        self.uri = self.at("my runs")

    def upload(self, folder, prefix="my data"):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return self.at(prefix)

    def read(self, key):
        return self.get(f"my runs/{key}")

    def downloads(self, ending):
        return sum(
            method == "GET" and self.name in path and path.endswith(ending) for method, path, _ in self.server.requests
        )


class S3Bucket(_Bucket):
    def _create(self):
        import boto3

        self._client = boto3.client("s3", "us-east-1", endpoint_url=f"http://{self.server.endpoint}")
        self._client.create_bucket(Bucket=self.name)

    def at(self, path):
        return f"s3://{self.name}/{path}?endpoint_override={self.server.endpoint}&scheme=http&region=us-east-1"

    def objects(self):
        return [entry["Key"] for entry in self._client.list_objects_v2(Bucket=self.name).get("Contents", [])]

    def get(self, key):
        return self._client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, content):
        self._client.put_object(Bucket=self.name, Key=key, Body=content)


class GcsBucket(_Bucket):
    def _call(self, method, path, **options):
        answer = requests.request(method, f"http://{self.server.endpoint}/{path}", timeout=30, **options)
        answer.raise_for_status()
        return answer

    def _create(self):
        self._call("POST", "storage/v1/b", json={"name": self.name})

    def at(self, path):
        """Without `anonymous`, Arrow would ask Google's metadata service for credentials."""
        return f"gs://anonymous@{self.name}/{path}?endpoint_override={self.server.endpoint}&scheme=http"

    def objects(self):
        return [entry["name"] for entry in self._call("GET", f"storage/v1/b/{self.name}/o").json().get("items", [])]

    def get(self, key):
        return self._call("GET", f"storage/v1/b/{self.name}/o/{quote(key, safe='')}?alt=media").content

    def put(self, key, content):
        options = {"params": {"uploadType": "media", "name": key}, "headers": {"Content-Type": "text/plain"}}
        self._call("POST", f"upload/storage/v1/b/{self.name}/o", data=content, **options)


class Disk(_Bucket):
    """A folder with the same methods, for the tests that hold on any storage."""

    def __init__(self, folder):
        self._folder = folder
        self.uri = self.at("my runs")

    def at(self, path):
        return str(self._folder / path)

    def objects(self):
        return [str(path.relative_to(self._folder)) for path in self._folder.rglob("*") if path.is_file()]

    def get(self, key):
        return (self._folder / key).read_bytes()

    def put(self, key, content):
        (self._folder / key).parent.mkdir(parents=True, exist_ok=True)
        (self._folder / key).write_bytes(content)

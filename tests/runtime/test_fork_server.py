"""The fork server by itself. Every test on a private Ray goes through it too."""

import json
import subprocess
import sys

from raytrain_jobs.runtime import fork_server
from tests.support import wait_for, write

SCRIPT = """
import json, os, sys
draws = [sys.modules["numpy.random"].rand(), sys.modules["torch"].rand(1).item()] if "torch" in sys.modules else None
print(json.dumps([sys.argv[1:], os.getcwd(), os.environ.get("GIVEN"), os.environ.get("OF_SERVER"), draws]))
"""


def test_a_fork_is_as_the_launched_process_would_be_and_the_server_ends_with_its_driver(tmp_path):
    (folder := tmp_path / ("long " * 30)).mkdir()
    command = [sys.executable, "-P", fork_server.__file__]

    def launched():
        arguments = [*command, "launch", folder, write(tmp_path / "script.py", SCRIPT), "a b"]
        *seen, draws = json.loads(subprocess.check_output(arguments, cwd=tmp_path, env={"GIVEN": "1"}, timeout=120))
        assert seen == [["a b"], str(tmp_path), "1", None]
        return draws

    assert launched() is None
    serve = [*command, "serve", folder, "numpy.random", "torch"]
    with subprocess.Popen(serve, stdin=subprocess.PIPE, env={"OF_SERVER": "1"}) as server:
        wait_for((folder / "socket").exists)
        wait_for(launched)
        assert len({*launched(), *launched()}) == 4
    assert (server.returncode, launched()) == (0, None)

"""Runs a Ray node on an EC2 spot machine, and drains it when AWS gives its two minutes' notice, so that runs save.

python cluster/spot_notice.py METADATA_URL ray start --block --address=HEAD:6379

The node drains on SIGTERM, for RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S.
"""

import subprocess
import sys

import requests

_POLL_SECONDS = 2


def has_notice(metadata: str) -> bool:
    try:
        token = requests.put(f"{metadata}/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"}, timeout=2)
        headers = {"X-aws-ec2-metadata-token": token.text}
        return requests.get(f"{metadata}/meta-data/spot/instance-action", headers=headers, timeout=2).ok
    except requests.RequestException:
        return False


def main(metadata: str, *command: str) -> int:
    with subprocess.Popen(command) as node:
        while not has_notice(metadata):
            try:
                return node.wait(_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                continue
        node.terminate()
        return node.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

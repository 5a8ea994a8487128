"""Fetch the documents that a file of rag questions lists, and check each against its hash.

python -m benchmarks.rag_documents tests/apps/rag/documents_test.json FOLDER
"""

import argparse
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

_DEBIAN = re.compile(r"Debian package (?P<name>\S+) (?P<version>\S+): /(?P<path>.+)")


def download(source: str) -> bytes:
    """`source` is a URL, or a file of a package that apt can reach."""
    package = _DEBIAN.fullmatch(source)
    if not package:
        return httpx.get(source, follow_redirects=True, timeout=60).raise_for_status().content
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(
            ["apt-get", "-qq", "download", f"{package['name']}={package['version']}"], cwd=scratch, check=True
        )
        subprocess.run(["dpkg-deb", "--extract", *Path(scratch).glob("*.deb"), scratch], check=True)
        return Path(scratch, package["path"]).read_bytes()


def fetch(questions: Path, folder: Path) -> list[str]:
    """What went wrong. Files that are already right stay."""
    folder.mkdir(parents=True, exist_ok=True)
    faults = []
    for document in json.loads(questions.read_bytes())["documents"]:
        file, source = folder / Path(document["file"]).name, document["source"]
        if file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest() == document["sha256"]:
            continue
        print(file.name, file=sys.stderr)
        try:
            data = download(source)
        except (httpx.HTTPError, subprocess.CalledProcessError, OSError) as error:
            faults.append(f"Cannot fetch {source}: {error}")
            continue
        if hashlib.sha256(data).hexdigest() == document["sha256"]:
            file.write_bytes(data)
        else:
            faults.append(f"{source} is not the version that was labelled.")
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("folder", type=Path)
    sys.exit("\n".join(fetch(**vars(parser.parse_args()))) or 0)

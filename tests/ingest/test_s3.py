"""Logs behind s3:// URLs, in a SeaweedFS server on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from pyarrow.fs import S3FileSystem

from ingest.samples import assert_same, business, plain, read
from ingest.test_files import WRITERS
from lowtail.errors import InputError
from lowtail.ingest import source_digest
from servers import running

KEY, SECRET = "tester", "only-for-this-test"
SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def isolate(patch, folder, **variables):
    """No AWS setting of the developer's own is seen, and nothing is asked of a real cloud."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    variables = {
        "AWS_SHARED_CREDENTIALS_FILE": folder / "credentials",
        "AWS_CONFIG_FILE": folder / "config",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_ports(1)[0]}",
    } | variables
    for name, value in variables.items():
        patch.setenv(name, str(value))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its URL, once it has a bucket called logs."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed on PATH")
    folder, ports = tmp_path_factory.mktemp("weed"), free_ports(2 * len(SERVICES))
    user = {"credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"name": KEY}]}))
    names = [f"{service}.port{kind}" for kind in ("", ".grpc") for service in SERVICES]
    command = [
        *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false", "-s3"),
        *("-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=16"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-master.raftHashicorp"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]
    url = f"http://127.0.0.1:{ports[SERVICES.index('s3')]}"
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, folder)
        with running(command, cwd=folder) as wait_until:
            wait_until(lambda: put(url, "ready", b"yes"))
            yield url


def put(url, key, content):
    store = S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region="us-east-1",
        endpoint_override=url,
        allow_bucket_creation=True,
    )
    store.create_dir("logs")
    with store.open_output_stream(f"logs/{key}", compression=None) as stream:
        stream.write(content)
    return f"s3://logs/{key}"


@pytest.fixture
def upload(server, monkeypatch, tmp_path):
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    isolate(monkeypatch, tmp_path, AWS_ENDPOINT_URL=server, **keys)

    def upload(key, log):
        WRITERS[key.partition(".")[2]](log, path := tmp_path / "local")
        return put(server, key, path.read_bytes())

    return upload


@pytest.mark.parametrize("suffix", ["csv.gz", "parquet", "arrow", "arrows", "jsonl"])
def test_an_object_is_read_and_digested_as_the_file_is(upload, tmp_path, suffix):
    url = upload(f"one/log [1].{suffix}", business())
    assert_same(read(url), read(business()))
    assert source_digest(url) == source_digest(tmp_path / "local")


def test_formats_that_are_read_whole(upload, server, tmp_path):
    import h5py

    arrays = {cells.name: cells.to_numpy() for cells in plain()}
    np.savez(tmp_path / "log.npz", **arrays)
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(arrays)
    plain().write_excel(tmp_path / "log.xlsx")
    for name in ("log.npz", "log.h5", "log.xlsx"):
        assert_same(read(put(server, name, (tmp_path / name).read_bytes())), read(plain()))


def test_prefixes_and_globs(upload, server):
    upload("many/day=1/a.csv", business()[:7])
    upload("many/day=2/b.parquet", business()[7:])
    upload("many/_temporary/c.csv", plain())
    upload("many-more/d.csv", plain())
    put(server, "many/README.txt", b"Exported on Monday")
    for pattern in ("many", "many/", "many/day=*", "many/d*/*", "many/**/[ab].*"):
        assert_same(read(f"s3://logs/{pattern}"), read(business()))
    assert_same(read("s3://logs/*/*.csv"), read(plain()))


def test_a_changed_object_changes_the_digest(upload):
    before = source_digest(upload("changing/log.csv", business()))
    assert source_digest("s3://logs/changing") == before
    assert source_digest(upload("changing/log.csv", business(seed=1))) != before


def test_faults_name_the_url(upload, server, monkeypatch):
    put(server, "minari/data/metadata.json", b"{}")
    put(server, "minari/data/0/part-0.parquet", b"PAR1")
    faults = {
        upload("bad.csv", plain(reward=[1, None, 3, 4, 5])): "row 3, column 'reward'",
        put(server, "cut.parquet", b"PAR1"): "Check that the file is complete",
        "s3://logs/absent.csv": "no such file",
        "s3://absent/log.csv": "no such file",
        "s3://logs/minari": "Minari",
        "s3://*/log.csv": "no S3 URL",
    }
    for url, problem in faults.items():
        with pytest.raises(InputError, match=problem) as caught:
            read(url)
        assert url in str(caught.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match=r"Cannot list s3://logs/bad.csv.*credentials"):
        read("s3://logs/bad.csv")


def test_without_credentials_or_a_server_the_message_says_so(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    with pytest.raises(InputError, match="no AWS credentials"):
        source_digest("s3://logs/log.csv")
    (tmp_path / "credentials").write_text(
        f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    )
    with pytest.raises(InputError, match=r"Cannot list.*AWS_ENDPOINT_URL"):
        source_digest("s3://logs/log.csv")


def test_instance_metadata_is_never_asked_by_default(monkeypatch, tmp_path):
    """One server on loopback stands in for both the store and the metadata service."""
    asked = []

    class Refusing(BaseHTTPRequestHandler):
        def refuse(self):
            asked.append(self.path)
            self.send_error(403)

        do_GET = do_HEAD = do_PUT = refuse

    with HTTPServer(("127.0.0.1", 0), Refusing) as stand_in:
        url = f"http://127.0.0.1:{stand_in.server_port}"
        isolate(monkeypatch, tmp_path, AWS_ENDPOINT_URL=url, AWS_EC2_METADATA_SERVICE_ENDPOINT=url)
        (tmp_path / "config").write_text("[default]\noutput = json\n")
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        command = [sys.executable, "-m", "lowtail", "ingest", "s3://logs/log.csv"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        stand_in.shutdown()
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "/logs/log.csv" in asked
    assert not any(path.startswith("/latest/") for path in asked)

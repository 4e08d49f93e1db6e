"""The Compose stack, without Docker: its files, and its wiring on real servers started natively.

Each service gets a loopback address of its own, which stands for its name, its 0.0.0.0 and its
127.0.0.1. So the ports, options, variables and health checks are the Compose file's.
"""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests
import yaml

import servers
import worlds

ROOT = Path(__file__).parents[1]
COMPOSE = ROOT / "docker" / "compose.yaml"
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text().replace("\\\n", " ")
SERVICES = yaml.safe_load(COMPOSE.read_text())["services"]
PASSWORDS = {"POSTGRES_PASSWORD": "p@ss/" + secrets.token_hex(8), "S3_SECRET": secrets.token_hex(8)}
PATH = os.pathsep.join([servers.PATH, *map(str, Path("/usr/lib/postgresql").glob("*/bin"))])


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        give_up = pytest.fail if os.environ.get("LOWTAIL_REQUIRE_SERVERS") else pytest.skip
        give_up(f"needs {', '.join(missing)}: see .ci/run")


def instructions(name):
    return re.findall(rf"^{name} +(.*)$", DOCKERFILE, re.MULTILINE)


def compose_config(variables):
    options = ["--file", COMPOSE, "--env-file", os.devnull, "--profile", "*"]
    command = ["docker-compose", *options, "config", "--format", "json"]
    return subprocess.run(command, env={"PATH": PATH} | variables, capture_output=True, text=True)


def test_the_image_is_not_root_and_gets_only_what_it_copies():
    assert int(instructions("USER")[-1]) > 0
    copies = [line.split()[:-1] for line in instructions("COPY") if "--from" not in line]
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    sent = {rule[1:] for rule in rules if rule.startswith("!")}
    assert "*" in rules and sent == {source for sources in copies for source in sources}
    assert all((ROOT / source).exists() for source in sent)


def test_ports_are_on_loopback_and_no_password_has_a_value():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
    variables = [pair for service in SERVICES.values() for pair in service["environment"].items()]
    passwords = [value for name, value in variables if re.search("PASSWORD|SECRET", name)]
    assert len(passwords) == 4 and all(re.fullmatch(r"\$\{\w+:\?.*\}", p) for p in passwords)


def test_compose_accepts_the_file_only_with_its_passwords():
    require("docker-compose")
    accepted = compose_config(PASSWORDS)
    assert (accepted.returncode, accepted.stderr) == (0, "")
    for name in PASSWORDS:
        assert name in compose_config(PASSWORDS | {name: ""}).stderr


class Native:
    """The services of the Compose file, as processes."""

    def __init__(self, folder, stack):
        self.services = json.loads(compose_config(PASSWORDS).stdout)["services"]
        network = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}"
        self.addresses = {name: f"{network}.{i + 1}" for i, name in enumerate(self.services)}
        self.folder, self.stack = folder, stack

    def translate(self, name, text):
        """Names resolve only between services that share a network."""
        text = re.sub(r"0\.0\.0\.0|127\.0\.0\.1(?!:\*)", self.addresses[name], text)
        for other, address in self.addresses.items():
            if self.services[other]["networks"].keys() & self.services[name]["networks"].keys():
                text = re.sub(rf"\b{other}(?=:\d)", address, text)
        return text.replace("=/data", f"={self.folder}")

    def environment(self, name):
        service = self.services[name]
        built = (
            re.findall(r'(\w+)="?([^" ]*)', instructions("ENV")[0]) if "build" in service else []
        )
        own = {key: self.translate(name, value) for key, value in service["environment"].items()}
        source = {key: os.environ[key] for key in ("PYTHONPATH",) if key in os.environ}
        return dict(built) | own | source | {"PATH": PATH, "HOME": str(self.folder)}

    def start(self, name, program, **options):
        """Gives a function that waits for the service's own health check."""
        service, env = self.services[name], self.environment(name)
        command = [self.translate(name, word) for word in [*program, *(service["command"] or [])]]
        check = [self.translate(name, word) for word in service["healthcheck"]["test"][1:]]
        server = servers.running(command, env=env, cwd=self.folder, **options)
        wait_until = self.stack.enter_context(server)
        return lambda: wait_until(
            lambda: not subprocess.run(check, env=env, capture_output=True).returncode
        )

    def start_postgres(self):
        """As its image does: a cluster, a user with a password, and a database."""
        env, data = self.environment("postgres"), self.folder / "database"
        user, password = "postgres" if os.geteuid() == 0 else None, self.folder / "password"
        data.mkdir()
        password.write_text(env["POSTGRES_PASSWORD"])
        if user:  # PostgreSQL refuses to run as root
            self.folder.chmod(0o755)
            shutil.chown(data, user)
        options = {"env": env, "user": user, "cwd": data, "check": True, "capture_output": True}
        login = [
            f"--username={env['POSTGRES_USER']}",
            f"--pwfile={password}",
            "--auth=scram-sha-256",
        ]
        subprocess.run(["initdb", "--no-sync", "--encoding=UTF8", *login, data], **options)
        creation = f"CREATE DATABASE {env['POSTGRES_DB']}".encode()
        subprocess.run(["postgres", "--single", "-D", data, "postgres"], input=creation, **options)
        program = ["postgres", "-D", str(data), "-h", "0.0.0.0", "-k", "", "-F"]
        return self.start("postgres", program, user=user, stop=signal.SIGQUIT)

    def pipeline(self, *arguments):
        command = [*json.loads(instructions("ENTRYPOINT")[0]), *arguments]
        done = subprocess.run(
            command, env=self.environment("pipeline"), capture_output=True, text=True
        )
        assert done.returncode == 0 and "MLflow at" not in done.stderr, done.stderr
        return done.stdout


@pytest.fixture
def native():
    require("docker-compose", "weed", "initdb", "wget")
    if sys.platform != "linux":
        pytest.skip("needs all of 127.0.0.0/8")
    with ExitStack() as stack:
        native = Native(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        sockets = [f"-{part}.localSocket={native.folder}/{part}.sock" for part in ("filer", "s3")]
        native.services["seaweedfs"]["command"] += sockets
        storage_is_up = native.start("seaweedfs", ["weed"])
        native.start_postgres()()
        tracking_is_up = native.start("mlflow", native.services["mlflow"]["entrypoint"])
        storage_is_up()
        tracking_is_up()
        yield native


def test_a_run_and_its_model_reach_postgresql_and_s3(native):
    import boto3
    import psycopg2

    worlds.log(worlds.GAMBLE, 100, 3).write_csv("logs.csv")
    native.pipeline("run", "logs.csv", "--out", "run", "--updates", "20", "--baselines", "none")
    for _ in range(2):  # repeating the command adds nothing
        assert "models:/gamble/1" in native.pipeline("export", "run", "--register", "gamble")

    login = {"host": native.addresses["postgres"], "user": "mlflow"}
    with psycopg2.connect(**login, password=PASSWORDS["POSTGRES_PASSWORD"]).cursor() as cursor:
        cursor.execute("SELECT name FROM runs WHERE status = 'FINISHED'")
        assert {"run", "fit", "report", "rep-lcb"} <= {name for (name,) in cursor}
        cursor.execute("SELECT r.name FROM logged_models JOIN runs r ON run_uuid = source_run_id")
        assert cursor.fetchall() == [("run",)]

    env, written = native.environment("mlflow"), Path("run/export/rep-lcb/policy.onnx").read_bytes()
    keys = {key.lower(): env[key] for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    s3 = boto3.client("s3", "us-east-1", endpoint_url=env["MLFLOW_S3_ENDPOINT_URL"], **keys)
    stored = [each["Key"] for each in s3.list_objects_v2(Bucket="artifacts")["Contents"]]
    (key,) = [key for key in stored if key.endswith("/policy.onnx")]
    assert any(each.endswith("/report.html") for each in stored)
    assert s3.get_object(Bucket="artifacts", Key=key)["Body"].read() == written
    assert requests.get(f"{env['MLFLOW_S3_ENDPOINT_URL']}/artifacts/{key}").status_code == 403
    server = native.environment("pipeline")["MLFLOW_TRACKING_URI"]
    assert requests.get(f"{server}/api/2.0/mlflow-artifacts/artifacts/{key}").content == written
    for host, status in (("127.0.0.1:5001", 200), ("localhost:5000", 200), ("other.test", 403)):
        assert requests.get(server, headers={"Host": host}).status_code == status

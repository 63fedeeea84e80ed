"""TLS, tokens and roles, and where a job may read and write."""

import json
import secrets
import shutil
import subprocess

import pytest
from harness import (
    Cluster,
    halfstep,
    history,
    make_certificate,
    need,
    output_of,
    sets,
    start,
    wait_for,
    wait_for_steps,
)

VIEWING = {"GetJob", "ListJobs", "WatchJob", "GetHistory", "GetLogs", "ListWorkers"}
# An empty request to change a file names the volume's root.
NOT_FOR_OWNERS = {"CordonWorker", "UploadFile", "RemoveFile"}


def share(cluster, job):
    for name in ("train.txt", "valid.txt"):
        shutil.copy(job.parent / name, cluster.volume)


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def test_every_rpc_refuses_no_token_a_wrong_one_and_each_wrong_role(team):
    guarded = team
    grpc = pytest.importorskip("grpc")
    reflection = pytest.importorskip("grpc_reflection.v1alpha.proto_reflection_descriptor_database")
    from google.protobuf.descriptor_pool import DescriptorPool

    tls = grpc.ssl_channel_credentials((guarded.keys / "tls.crt").read_bytes())
    channel = grpc.secure_channel(guarded.address, tls, [("grpc.enable_http_proxy", 0)])
    database = reflection.ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(database)
    services = [name for name in database.get_services() if not name.startswith("grpc.")]
    methods = [
        (name, method.name) for name in services for method in pool.FindServiceByName(name).methods
    ]
    assert len(methods) >= 22

    def code(service, method, header):
        call = channel.stream_stream(f"/{service}/{method}")
        # A worker is known by its greeting, and this empty one is not a script's.
        fields = pool.FindServiceByName(service).methods_by_name[method].input_type.fields_by_name
        request = bytes([fields["hello"].number << 3 | 2, 0]) if "hello" in fields else b""
        stream = call(
            iter([request]), metadata=[("authorization", header)] if header else [], timeout=30
        )
        try:
            list(stream)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    roles = ("viewer", "submitter", "submitter.ana", "worker")
    tokens = {role: guarded.token(role) for role in roles}
    for service, method in methods:
        for header in (None, "Bearer " + "0" * 32, "Bearer", tokens["submitter"]):
            assert code(service, method, header) == "UNAUTHENTICATED", method
        allowed = {"viewer", "submitter"} if method in VIEWING else {"submitter"}
        if method not in NOT_FOR_OWNERS:
            allowed.add("submitter.ana")
        for role, token in tokens.items():
            answer = code(service, method, "Bearer " + token)
            assert answer != "UNAUTHENTICATED"
            is_allowed = role == "worker" if "Worker" in service else role in allowed
            assert (answer != "PERMISSION_DENIED") == is_allowed, (method, role)


def test_grpcurl_submits_a_job_and_follows_it_by_reflection_alone(guarded, job):
    need("grpcurl")
    token = (guarded.keys / "submitter").read_text().strip()

    def call(method, request):
        trust = ("-cacert", guarded.keys / "tls.crt", "-H", f"authorization: Bearer {token}")
        return output_of("grpcurl", *trust, "-d", json.dumps(request), guarded.address, method)

    assert "SERVING" in call("grpc.health.v1.Health/Check", {})
    share(guarded, job)
    guarded.hire()
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 12, "n_positions": 8}
    spec = {"model": {"config": config}, "data": {"train": ["train.txt"]}, "steps": 2}
    submitted = json.loads(call("halfstep.v1.JobService/SubmitJob", {"spec": spec}))
    watched = call("halfstep.v1.JobService/WatchJob", {"job": submitted["job"]["id"]})
    assert "JOB_STATE_SUCCEEDED" in watched


def test_secrets_rotate_under_a_running_job_and_reach_no_log(guarded, job, tmp_path):
    share(guarded, job)
    guarded.hire()
    folder = guarded.submit_endless(job)
    old = {role: (guarded.keys / role).read_text() for role in ("submitter", "worker")}
    (tmp_path / "old").write_text(old["submitter"])
    (tmp_path / "old.crt").write_text((guarded.keys / "tls.crt").read_text())
    make_certificate(tmp_path / "next")
    for name in ("tls.key", "tls.crt"):
        replace(guarded.keys / name, (tmp_path / "next" / name).read_text())
    new = {role: secrets.token_hex(16) for role in old}
    for role, token in new.items():
        replace(guarded.keys / role, f"\ufeff# rotated\r\n\r\n{token}\r\n")

    # Its old token is withdrawn, so it comes back with the new one, to the new certificate.
    wait_for(lambda: history(folder, "warning"))
    wait_for_steps(folder, 3)
    guarded.call("list")
    assert (
        "does not know this token"
        in guarded.call("list", "--token-file", tmp_path / "old", status=1).stderr
    )
    assert (
        "--ca-file is its CA"
        in guarded.call("list", "--ca-file", tmp_path / "old.crt", status=1).stderr
    )
    assert not history(folder, "rollback")
    log = guarded.volume / "halfstep-coordinator.log"
    assert "the token files have changed" in log.read_text()

    replace(guarded.keys / "viewer", "short-secret\n")
    wait_for(lambda: "keeping the old tokens" in log.read_text())
    guarded.call("list")

    assert "the certificate has changed" in log.read_text()
    make_certificate(tmp_path / "unrelated")
    replace(guarded.keys / "tls.crt", (tmp_path / "unrelated" / "tls.crt").read_text())
    wait_for(lambda: "keeping the old certificate" in log.read_text().split("has changed")[-1])
    # The tokens are read once a second, so two changes of them outlast a turn of gRPC's watcher.
    for changes in (1, 2):
        before = log.read_text().count("token files have changed")
        replace(guarded.keys / "viewer", f"{'a' * 16}{changes}\n")
        wait_for(lambda before=before: log.read_text().count("token files have changed") > before)
    guarded.call("list", "--ca-file", tmp_path / "next" / "tls.crt")
    logs = "".join(path.read_text() for path in guarded.volume.glob("*.log"))
    for secret in (*old.values(), *new.values(), "short-secret", "PRIVATE KEY"):
        assert secret.strip() not in logs


def test_a_client_is_told_what_it_lacks(guarded, job):
    for flags, status, advice in [
        (("--token-file", ""), 1, "needs a token; check --token-file"),
        (("--ca-file", ""), 1, "give --ca-file if it uses TLS"),
        (("--token-file", guarded.keys / "viewer"), 1, "takes a submitter's token, not a viewer's"),
        (("--token-file", guarded.keys / "tls.crt"), 2, "is not a token"),
        (("--ca-file", guarded.keys / "viewer"), 2, "holds no certificate"),
    ]:
        assert (
            advice
            in guarded.call("pause" if status == 2 else "ls", *flags, "x", status=status).stderr
        )
    halfstep("run", job, "--dir", job.parent / "local", *sets(steps=1))


def test_a_coordinator_refuses_to_start_with_secrets_that_cannot_protect_it(guarded, tmp_path):
    keys = guarded.keys
    make_certificate(tmp_path / "other")
    (tmp_path / "twice").mkdir()
    for role in ("viewer", "worker"):
        shutil.copy(keys / "viewer", tmp_path / "twice" / role)
    for flags, why in [
        (("--listen=0.0.0.0:0", "--token-dir", keys), "--tls-cert"),
        (
            ("--tls-cert", keys / "tls.crt", "--tls-key", tmp_path / "other/tls.key"),
            "that certificate's key",
        ),
        (("--token-dir", tmp_path / "other"), "none of the files"),
        (("--token-dir", tmp_path / "twice"), "share a token"),
        (("--token-dir", keys, "--data-root", keys.parent), "can read it"),
    ]:
        places = (
            "--volume",
            guarded.volume,
            "--state-dir",
            tmp_path / "state",
            "--metrics=127.0.0.1:0",
        )
        process = start("halfstep-coordinator", *places, *flags)
        assert why in process.communicate(timeout=60)[0]
        assert process.returncode == 2


def test_no_path_takes_a_job_or_a_copy_out_of_the_roots(guarded, job, tmp_path):
    share(guarded, job)
    guarded.hire()
    outside = tmp_path / "outside"
    outside.mkdir()
    shutil.copy(job.parent / "train.txt", outside / "secret.txt")
    volume = guarded.volume
    (volume / "link").symlink_to(outside)
    (volume / "texts").mkdir()
    (volume / "texts/a.txt").symlink_to(outside / "secret.txt")
    (volume / "dangling").symlink_to(outside / "new")
    upward = f"../{tmp_path.name}/outside/secret.txt"
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    moved = shutil.copy(job, elsewhere)
    for path in (
        upward,
        "link/secret.txt",
        "texts/a.txt",
        "texts/*",
        "no/../link/*",
        f".*{upward[2:]}",
    ):
        data = sets(data__train=json.dumps(path))
        assert "outside" in guarded.call("submit", moved, "--watch", *data, status=2).stderr
        assert "outside" in guarded.call("verify", moved, *data, status=2).stderr
    assert "outside" in guarded.call("verify", moved, "--checkpoint", outside, status=2).stderr

    (volume / ".ssh").mkdir()
    shutil.copy(outside / "secret.txt", volume / ".ssh/key")
    (volume / "key").symlink_to(".ssh/key")
    for path, why in (
        (".ssh/key", "a dot"),
        ("key", "a dot"),
        ("k?y", "no file"),
        ("state/coordinator.db", "own"),
        ("st*/*.db", "no file"),
    ):
        data = sets(data__train=json.dumps(path))
        assert why in guarded.call("submit", moved, "--watch", *data, status=2).stderr

    for path in (upward, "link/secret.txt", "texts/a.txt", "state/coordinator.db", ".hidden"):
        guarded.call("cp", f"volume:{path}", tmp_path / "got", status=2)
    for path in ("../x", "link/x", "dangling", "state/coordinator.db"):
        guarded.call("cp", job, f"volume:{path}", status=2)
    guarded.call("rm", "-r", "link/", status=2)
    assert not {"link", "state", "dangling"} & {file["path"] for file in guarded.json("ls")}

    named = json.loads(guarded.call("submit", moved, "--json", *sets(name="../../x")).stdout)
    guarded.call("watch", named["id"])
    assert (volume / named["folder"]).parent == volume / "jobs"
    shutil.move(volume / "jobs", volume / "earlier")
    (volume / "jobs").symlink_to(outside)
    assert "outside" in guarded.call("submit", moved, "--watch", status=2).stderr
    assert [path.name for path in outside.iterdir()] == ["secret.txt"]


def test_a_data_root_may_be_read_and_a_client_waits_out_the_rate_limit(job, tmp_path_factory):
    cluster = Cluster(
        tmp_path_factory.mktemp("volume"), "--data-root", job.parent, "--rate-limit", 10
    )
    try:
        cluster.add_worker()
        cluster.call("submit", job, "--watch", *sets(data=f"{{train: {job.parent}/train.txt}}"))
        many = tmp_path_factory.mktemp("many")
        for number in range(15):
            (many / str(number)).write_text("x")
        assert cluster.json("cp", many, "volume:many")["files"] == 15
        need("grpcurl")
        call = ["grpcurl", "-plaintext", cluster.address, "halfstep.v1.JobService/ListWorkers"]
        wait_for(
            lambda: (
                b"the limit is 10 a second"
                in subprocess.run(call, capture_output=True, check=False).stderr
            )
        )
    finally:
        cluster.close()

"""Signed requests over TLS, with the server's certificate checked."""

import json
import tomllib
from contextlib import contextmanager
from dataclasses import replace

import pytest
from e2e.rocketmq_clients.programs import cases_of
from e2e.rocketmq_clients.targets import REAL, mqadmin, mqcluster_brokers, real_rocketmq

from tests.cluster.auth.secured import Operator


@pytest.fixture(scope="module")
def target(module_secret, tmp_path_factory):
    root = tmp_path_factory.mktemp("secured")
    operator = Operator(root / "access")
    operator.add("sender", "--produce Access*")
    operator.add("reader", "--consume Access*")
    secrets = {
        user: tomllib.loads(operator.file_of(user).read_text())["secret"] for user in ("admin", "sender", "reader")
    }
    tls = {
        "tls.enable": "true",
        "tls.test.mode.enable": "false",
        "tls.client.authServer": "true",
        "tls.client.trustCertPath": operator.server / "authorities.pem",
    }
    with (
        secured_rocketmq(root, operator, secrets, tls) if REAL else mqcluster_brokers(root, operator=operator) as target
    ):
        yield replace(target, client_properties=tls, secrets=secrets)


@contextmanager
def secured_rocketmq(root, operator, secrets, tls):
    """Real RocketMQ with the same certificate, users and rights."""
    certificate = operator.server / "certificate.pem"
    tls = tls | {"tls.server.mode": "enforcing", "tls.server.certPath": certificate, "tls.server.keyPath": certificate}
    admin = {"accessKey": "admin", "secretKey": secrets["admin"]}
    settings = {
        "initAuthenticationUser": json.dumps({"username": "admin", "password": secrets["admin"]}),
        "innerClientAuthenticationCredentials": json.dumps(admin),
    }
    for step in ("authentication", "authorization"):
        settings[f"{step}Enabled"] = "true"
        settings[f"{step}MetadataProvider"] = (
            f"org.apache.rocketmq.auth.{step}.provider.Local{step.title()}MetadataProvider"
        )
    (root / "conf").mkdir()
    (root / "conf" / "tools.yml").write_text(json.dumps(admin))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JDK_JAVA_OPTIONS", " ".join(f"-D{name}={value}" for name, value in tls.items()))
        with real_rocketmq(root, **settings) as target:
            for command in (
                f"createUser -u sender -p {secrets['sender']}",
                f"createUser -u reader -p {secrets['reader']}",
                "createAcl -s User:sender -r Topic:Access* -a Pub -d Allow",
                "createAcl -s User:reader -r Topic:Access*,Group:* -a Sub -d Allow",
            ):
                assert "success" in mqadmin(root, f"{command} -c DefaultCluster")
            yield target


@pytest.mark.parametrize("case", cases_of("Access"), ids="-".join)
def test_scenario(runs, case):
    if REAL and case == ("5.5.1", "Access.onlyAdminUpdatesTopics", "binary"):
        pytest.skip("RocketMQ miscomputes the signature of a binary header with an empty field")
    runs[case].expect_pass()

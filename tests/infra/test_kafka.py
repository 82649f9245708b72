import secrets
import subprocess
from contextlib import closing

import pytest
from msgspec.structs import replace

from rollbook.infra.hosts import free_ports
from rollbook.infra.kafka import clients, topics
from rollbook.infra.kafka.log import KafkaLog
from rollbook.schemas.config.operations import KafkaConfig
from rollbook.schemas.errors import DamagedError, InputError, RollbookError
from tests.support.services import admin, kafka_cluster, kafka_config

pytestmark = pytest.mark.kafka
SAFE = {"min.insync.replicas": "2", "retention.ms": "-1", "flush.messages": "1"}
PASSWORD = "correct-horse"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_partitions": 2}, "2 partitions, not 1"),
        ({"replication_factor": 2}, "2 replicas, and kafka.replicas is 3"),
        ({"configs": SAFE | {"min.insync.replicas": "1"}}, "min.insync.replicas is 1"),
        ({"configs": SAFE | {"cleanup.policy": "compact"}}, "cleanup.policy is compact"),
        ({"configs": SAFE | {"unclean.leader.election.enable": "true"}}, "unclean.leader.election.enable is true"),
        ({"configs": SAFE | {"max.message.bytes": "1000"}}, "max.message.bytes is 1000"),
        ({"configs": {}}, "its flush.messages is .* its retention.ms is 604800000, not -1"),
    ],
)
def test_an_unsafe_topic_is_refused(brokers, change, message):
    name, topic = secrets.token_hex(4), {"num_partitions": 1, "replication_factor": 3, "configs": SAFE}
    with admin(brokers) as client:
        client.create_topics({name: topic | change}, wait_for_metadata=True)
    with pytest.raises(InputError, match=message):
        topics.ensure(kafka_config(brokers), name, log=True)


def test_a_log_whose_topic_or_first_records_are_gone_is_damaged(brokers):
    from kafka import TopicPartition

    config, name = kafka_config(brokers), secrets.token_hex(4)
    with pytest.raises(DamagedError, match="is missing"):
        KafkaLog(config, name, 5)
    topics.ensure(config, name, log=True)
    with closing(KafkaLog(config, name, 5)) as log, admin(brokers) as client:
        for record in (b"a", b"b"):
            log.append(record)
        client.delete_records({TopicPartition(name, 0): 1})
        with pytest.raises(DamagedError, match="lacks record 0"):
            list(log.read(0))


def test_tls_and_sasl_let_in_only_the_right_password_and_certificate(tmp_path, monkeypatch):
    [port], key, certificate = free_ports(1), tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kafka -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tmp_path / "both.pem").write_text(key.read_text() + certificate.read_text())
    module = "org.apache.kafka.common.security.scram.ScramLoginModule"
    settings = {
        "listeners": f",SASL_SSL://127.0.0.1:{port}",
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": f"{module} required;",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(tmp_path / "both.pem"),
    }
    with kafka_cluster(tmp_path, 1, settings, ["--add-scram", f"SCRAM-SHA-512=[name=me,password={PASSWORD}]"]):
        secured = {"tls": True, "ca_file": str(certificate), "sasl": "SCRAM-SHA-512", "username": "me"}
        config = KafkaConfig((f"127.0.0.1:{port}",), replicas=1, **secured)
        with pytest.raises(InputError, match=clients.PASSWORD):
            topics.ensure(config, "secured", log=True)
        monkeypatch.setenv(clients.PASSWORD, PASSWORD)
        with pytest.raises(InputError, match=r"kafka.replicas is 3, and the cluster has fewer"):
            topics.ensure(replace(config, replicas=3), "secured", log=True)
        topics.ensure(config, "secured", log=True)
        with closing(KafkaLog(config, "secured", 5)) as log:
            assert (log.append(b"a"), list(log.read(0))) == (0, [(0, b"a")])
        with pytest.raises(RollbookError, match="certificate verify failed"):
            KafkaLog(replace(config, ca_file=None), "secured", 5)
        monkeypatch.setenv(clients.PASSWORD, "wrong-horse")
        with pytest.raises(RollbookError, match=r"(?i)authentication"):
            KafkaLog(config, "secured", 5)

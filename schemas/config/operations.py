"""Where a run's processes and data live, and how long the data is kept."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from rollbook.schemas.config.engines import EngineConfig
from rollbook.schemas.config.values import Amount, Count, Seconds, Section
from rollbook.schemas.errors import InputError

FIXED = ("kafka.prefix",)


class NetworkConfig(Section, frozen=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 0


class KafkaConfig(Section, frozen=True):
    brokers: tuple[str, ...] = ()
    prefix: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,200}$")] | None = None
    replicas: Annotated[int, Meta(ge=1, le=32)] = 3
    samples: bool = True
    tls: bool = False
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    sasl: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] | None = None
    username: str | None = None


class RayConfig(Section, frozen=True):
    address: str | None = None
    coordinator_cpus: Amount = 0.5
    rollout_cpus: Amount = 0.5
    engine_cpus: Amount = 1.0
    engine_gpus: Amount | None = None
    trainer_cpus: Amount = 1.0
    trainer_gpus: Amount | None = None


class ChartsConfig(Section, frozen=True):
    tensorboard: str | None = None
    wandb: str | None = None


class RetentionConfig(Section, frozen=True):
    every_seconds: Seconds | None = 600.0
    orphan_seconds: Amount = 3600.0
    sample_steps: Count | None = None


def check(kafka: KafkaConfig, ray: RayConfig, engine: EngineConfig) -> None:
    if not all(re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?", broker) for broker in kafka.brokers):
        raise InputError("each of config key kafka.brokers must be like HOST:PORT, with no scheme and no password")
    if bool(kafka.sasl) != bool(kafka.username):
        raise InputError("config keys kafka.sasl and kafka.username go together")
    if (kafka.ca_file or kafka.cert_file or kafka.sasl == "PLAIN") and not kafka.tls:
        raise InputError("config key kafka.tls must be true with a certificate, or with SASL's PLAIN password")
    if ray.address and not re.fullmatch(r"[\w.:\[\]-]+", ray.address):
        raise InputError("config key ray.address must be local, auto or HOST:PORT")
    if ray.address and engine.gpus:
        raise InputError("config key engine.gpus cannot be used with Ray, which chooses GPUs; set ray.engine_gpus")
    if any(gpus and gpus > 1 and gpus % 1 for gpus in (ray.engine_gpus, ray.trainer_gpus)):
        raise InputError("config keys ray.engine_gpus and ray.trainer_gpus must be whole numbers, or less than 1")

"""Where a run's processes and data live, and how long the data is kept."""

from typing import Annotated, Literal

from msgspec import Meta

from rollbook.schemas.config.values import Amount, Count, Seconds, Section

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
